"""Ops of which a tape keeps nothing, and ops that only warn."""

import tensorflow as tf

from tests.support.checks import CHECKS
from tests.support.row import Row, uniform
from tests.table.images import NO_XLA, SINGLE, traced

_ops = tf.raw_ops


def checked_elsewhere(op, f, reason):
    skip = dict.fromkeys((check.__name__ for check in CHECKS), reason)
    return Row(op, f, [uniform(3)], dtypes=SINGLE, skip=skip, corner=True)


def draws(x):
    normal = _ops.ParameterizedTruncatedNormal
    return tf.random.shuffle(x), normal(shape=[3, 2], means=x, stdevs=x, minvals=-x, maxvals=x)


def opaque(x):
    table = tf.raw_ops.AnonymousMutableHashTable(key_dtype=tf.int32, value_dtype=x.dtype)
    return {
        "CTCBeamSearchDecoder": tf.nn.ctc_beam_search_decoder(x[None, None], [1])[1],
        "LookupTableFindV2": _ops.LookupTableFindV2(table_handle=table, keys=1, default_value=x[0]),
        "PyFunc": tf.numpy_function(abs, [x], x.dtype),
        "PyFuncStateless": tf.numpy_function(max, [x[0], x[1]], x.dtype, stateful=False),
        "ReduceDataset": tf.data.Dataset.range(2).reduce(x, lambda state, _: state * x),
    }


ROWS = [
    Row(
        "OneHot",
        lambda on, off: tf.one_hot([2, -1, 0], 3, on, off, axis=0),
        [0.9, 0.2],
        corner=True,
    ),
    Row(
        "RaggedRange",
        lambda starts, delta: tf.ragged.range(starts, 2.0, delta).values,
        [[0.25, 3.0, 1.25], 0.6],
        skip=NO_XLA,
        corner=True,
    ),
    Row(
        "ParallelConcat",
        traced(lambda x, y: tf.parallel_stack([tf.reshape(v, [3]) for v in (x, y)])),
        [uniform(3), uniform(3, seed=1)],
        skip=NO_XLA,
        corner=True,
    ),
    checked_elsewhere(
        ("RandomShuffle", "ParameterizedTruncatedNormal"),
        traced(draws),
        "each call draws anew; see tests/rules/test_withheld.py",
    ),
    checked_elsewhere(
        "EagerPyFunc",
        lambda x: tf.py_function(tf.sin, [x], x.dtype),
        "the kernel runs Python; see tests/rules/test_python.py",
    ),
    checked_elsewhere(
        ("CTCBeamSearchDecoder", "LookupTableFindV2", "PyFunc", "PyFuncStateless", "ReduceDataset"),
        traced(opaque),
        "the rule only warns; see tests/rules/test_withheld.py",
    ),
]
