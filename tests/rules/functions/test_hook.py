"""A function with a rule is still the function that it was."""

import inspect
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.process import python
from tests.sweep import calls, lines
from tfgrads import _internals
from tfgrads._rules import FUNCTION_RULES

pytestmark = pytest.mark.every_release
celu = getattr(keras.activations, "celu", None)  # An alias from before the rules were on.
if celu is None:
    pytest.skip("this Keras has no celu", allow_module_level=True)

NAMES = [name for name in calls.names() if name.replace(".math.", ".") in FUNCTION_RULES]


@pytest.mark.parametrize("name", FUNCTION_RULES)
def test_this_release_has_the_hook(name):
    home, last = name.rsplit(".", 1)
    if home.startswith("tfp.") or (home == "keras.ops" and not hasattr(keras.ops, last)):
        pytest.skip("the function is not installed")
    assert _internals.is_intercepted(name)
    with tfgrads.enabled(exclude=[name]):
        assert not _internals.is_intercepted(name)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NAMES)
def test_values_are_stocks_bit_for_bit(name, dtype, runner):
    f, shapes = calls.on_tensors(name)
    points = [[tf.constant(x, dtype) for x in xs] for xs in lines.points(shapes).values()][:3]

    def taped(*xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            return f(*xs)

    def bits(on):
        with tfgrads.enabled(on):
            g = runner(taped)
            return [y.numpy().tobytes() for xs in points for y in tf.nest.flatten(g(*xs))]

    assert bits(True) == bits(False)


def test_every_alias_follows_and_the_switch_takes_it_back():
    aliases = [celu, keras.ops.celu, keras.layers.Activation("celu"), tf.function(celu)]
    assert [modes.reverse(f)(tf.zeros([1]))[0] for f in aliases] == [1] * 4
    assert modes.reverse(tf.function(tf.experimental.numpy.logaddexp))(*tf.zeros([2])) == 0.5
    for options in ({"on": False}, {"exclude": "keras.ops.celu"}):
        with tfgrads.enabled(**options):
            assert modes.reverse(celu)(tf.zeros([1])) == 2


def test_signatures_errors_and_dispatch_stay():
    functions = tf.experimental.numpy.hypot, tf.image.hsv_to_rgb, tf.linalg.pinv, tf.raw_ops.OneHot
    x = tf.Variable([1.0, 2])
    mistakes = [
        lambda: tf.experimental.numpy.hypot(x),
        lambda: tf.image.hsv_to_rgb(x),
        lambda: tf.linalg.expm(x),
        lambda: tf.linalg.pinv(x),
        lambda: tf.nn.weighted_cross_entropy_with_logits([1.0], x, 2),
    ]

    def error_of(mistake):
        with pytest.raises((TypeError, ValueError, tf.errors.OpError)) as caught:
            mistake()
        return caught.exconly().removesuffix(" name:")  # Which only the fast path adds.

    def seen():
        with tf.GradientTape():
            errors = list(map(error_of, mistakes))
            ragged = tf.tanh(tf.RaggedTensor.from_row_lengths(tf.cast(x, tf.float64), [2, 0]))
            sparse = tf.tanh(tf.sparse.from_dense(tf.cast(x, tf.float64)))
        described = [(inspect.signature(f), inspect.getsource(f), f.__doc__) for f in functions]
        return errors, ragged.to_list(), sparse.values.numpy().tolist(), described

    with tfgrads.enabled(False):
        expected = seen()
    assert seen() == expected
    assert pickle.loads(pickle.dumps(celu)) is celu


def test_a_name_that_is_nearly_right():
    with pytest.raises(ValueError, match=r"nearest is 'tf\.nn\.moments'"):
        tfgrads.enable(exclude=["nn.moments"])


def test_a_saved_model_keeps_the_rule(tmp_path):
    x = tf.zeros([1])
    loaded = modes.saved_and_loaded(lambda x: celu(x), [x], tmp_path)
    with tfgrads.enabled(False):
        np.testing.assert_array_equal(modes.reverse(loaded)(x), [1])


@pytest.mark.slow
def test_a_release_without_the_hook_keeps_stocks_function():
    program = """
import functools, tensorflow as tf
tf.linalg.pinv = functools.partial(tf.linalg.pinv)
del tf.linalg.eigh_tridiagonal
import tfgrads.register
from tfgrads._internals import is_intercepted
print(*map(is_intercepted, ["tf.linalg.pinv", "tf.linalg.eigh_tridiagonal", "tf.linalg.expm"]))
"""
    assert python("-c", program).stdout.split() == ["False", "False", "True"]


@pytest.mark.parametrize(
    ("name", "f", "x"),
    [
        ("keras.ops.celu", celu, [0.0]),
        ("tf.linalg.pinv", lambda a: tf.linalg.pinv(a)[0, 1], np.eye(2)),
    ],
)
def test_the_audit_names_the_function_that_stock_has_wrong(name, f, x):
    [finding] = tfgrads.audit(lambda x: f(x), tf.constant(x)).findings
    assert (finding.kind, finding.op, finding.filename) == ("stock wrong", name, __file__)


@pytest.mark.parametrize(
    ("f", "x", "order", "kind"),
    [
        (lambda x: tf.norm(x) ** 2, [0.0, 0], 2, "absorbed nan"),
        (lambda x: tf.cos(tf.sqrt(x)), 0.0, 1, "absorbed"),
        (
            lambda a: (lambda w, v: ((v * w**2) @ tf.transpose(v))[0, 1])(*tf.linalg.eigh(a)),
            np.eye(2),
            1,
            "tied",
        ),
    ],
)
def test_the_audit_reports_what_stays_wrong(f, x, order, kind):
    kinds = {finding.kind for finding in tfgrads.audit(f, tf.constant(x), order=order).findings}
    assert kinds & set(kind.split())
