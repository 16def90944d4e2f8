"""Process-wide settings that a user's program may run under, as blocks that undo them."""

import contextlib
import logging
from unittest import mock

import tensorflow as tf
from tensorflow.python.debug.lib import check_numerics_callback  # noqa: TID251
from tensorflow.python.framework import ops  # noqa: TID251
from tensorflow.python.ops.numpy_ops import np_dtypes  # noqa: TID251
from tensorflow.python.util import tf_stack  # noqa: TID251


@contextlib.contextmanager
def checking_numerics():
    """Its message only names the op: formatting a traceback for every node is most of the cost."""
    brief = lambda slot, count, op_type, *_, **__: f"output {slot} of {op_type}"
    tf.debugging.enable_check_numerics()
    try:
        with mock.patch.object(check_numerics_callback, "get_check_numerics_error_message", brief):
            yield
    finally:
        tf.debugging.disable_check_numerics()


def without_op_tracebacks():
    """New graph nodes share one traceback, as walking pytest's deep stack for each is slow."""
    shared = tf_stack.extract_stack()
    return mock.patch.object(tf_stack, "extract_stack", lambda stacklevel=1: shared)


@contextlib.contextmanager
def numpy_behavior(dtype_conversion_mode="legacy"):
    """TensorFlow has no way back, so this restores what `enable_numpy_behavior` overwrites."""
    flags = [(ops, "_dtype_conversion_mode"), (ops, "_numpy_style_slicing")]
    methods = dict(vars(tf.Tensor))
    with contextlib.ExitStack() as stack:
        for module, name in [*flags, (np_dtypes, "_prefer_float32")]:
            stack.enter_context(mock.patch.object(module, name, getattr(module, name)))
        stack.callback(_restore, tf.Tensor, methods)
        with mock.patch.object(logging.Logger, "warning"):
            tf.experimental.numpy.experimental_enable_numpy_behavior(False, dtype_conversion_mode)
        yield


def _restore(kind, attributes):
    for name, value in list(vars(kind).items()):
        if name not in attributes:
            delattr(kind, name)
        elif value is not attributes[name]:
            setattr(kind, name, attributes[name])
