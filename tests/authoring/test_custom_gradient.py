"""The rules here are twice their bodies' own gradients, so a bypassed rule shows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.support import modes
from tfgrads import custom_gradient, enabled, jvp, value_and_gradient

X, Y = np.array([0.3, -0.4]), np.array([0.5, 0.2])


@custom_gradient
def scaled_exp(x, label, y, scale=2.0):
    growth = tf.exp(x)
    return growth * y, lambda g: (scale * g * growth * y, scale * g * growth)


def by_keyword(x, y):
    return scaled_exp(y=y, label="a label", x=x)


def point():
    return tf.constant(X), tf.constant(Y)


@pytest.mark.parametrize("steps", modes.FIRST_ORDER + modes.SECOND_ORDER)
def test_rule_holds_in_every_mix_of_modes(steps):
    expected = 2 * np.exp(X) * (Y if steps in modes.FIRST_ORDER else 1)
    assert_allclose(modes.mix(by_keyword, steps, [0, 1])(*point()), expected, 1e-13)


@pytest.mark.parametrize("steps", ["reverse", "forward", "reverse reverse"])
def test_saved_model(steps, tmp_path):
    loaded = modes.saved_and_loaded(by_keyword, point(), tmp_path)
    with enabled(False):
        assert_allclose(modes.mix(loaded, steps)(*point()), 2 * np.exp(X) * Y, 1e-13)


class Scale(tf.Module):
    def __init__(self, make=tf.Variable):
        self.w = make(np.float64(3.0), dtype="float64")

    @custom_gradient
    def __call__(self, x):
        def rule(g, variables):
            assert len(variables) == 1
            return 2 * g * self.w**2, [tf.reduce_sum(4 * g * self.w * x)]

        return x * self.w**2, rule


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, modes.xla])
@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_variables_to_second_order(make, wrap):
    scale, x = Scale(make), tf.constant(X)
    f = wrap(scale)
    in_w = lambda: value_and_gradient(lambda: f(x), scale.w)[1]
    assert_allclose(value_and_gradient(f, x)[1], [18, 18])
    assert_allclose(in_w(), 12 * X.sum())
    assert_allclose(value_and_gradient(in_w, scale.w)[1], 4 * X.sum())
    assert_allclose(value_and_gradient(in_w, x)[1], [12, 12])


def test_variables_in_forward_mode_and_saved_models(tmp_path):
    scale, x = Scale(), tf.constant(X)
    with tf.autodiff.ForwardAccumulator(scale.w, tf.ones_like(scale.w)) as accumulator:
        y = scale(x)
    assert_allclose(accumulator.jvp(y), 12 * X)
    scale.f = tf.function(scale, input_signature=[tf.TensorSpec([None], tf.float64)])
    tf.saved_model.save(scale, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.w.assign(1.0)
    _, (in_x, in_w) = value_and_gradient(lambda: loaded.f(x), x, loaded.w)
    assert_allclose([*in_x, in_w], [2, 2, 4 * X.sum()])


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_variable_as_an_argument(make, either_switch):
    x = make(1.0)
    assert_allclose(value_and_gradient(lambda: by_keyword(x, 3.0), x)[1], 6 * np.e, 1e-6)


@pytest.mark.parametrize(
    "layout",
    [
        lambda a, b: (a, b),
        lambda a, b: ({"a": a, "b": b}, None),
        lambda a, b: ({"a": a, "b": b}, None, None),
        lambda a, b: (a, b, None, None),
    ],
)
def test_python_arguments_may_be_skipped_or_given_none(layout):
    @custom_gradient
    def f(pair, shape, flag=True):
        return tf.reshape(pair["a"] + pair["b"], shape), lambda g: layout(g[0, 0], 2 * g[0, 0])

    assert_allclose(value_and_gradient(lambda a, b: f({"b": b, "a": a}, (1, 1)), 1, 1)[1], [1, 2])


@pytest.mark.parametrize("steps", ["reverse", "forward", "graph reverse"])
def test_unused_integer_and_ragged_values(steps):
    @custom_gradient
    def f(rows):
        def rule(in_rows, in_count, in_total):
            return 2 * in_rows + in_total

        return (rows, tf.size(rows), tf.reduce_sum(rows)), rule

    through = lambda x: f(tf.RaggedTensor.from_row_lengths(x, [0, 2]))[0].flat_values
    assert_allclose(modes.mix(through, steps)(tf.constant(X)), [2, 2])


@custom_gradient
def calls_itself(x):
    return tf.stop_gradient(tf.exp(x)), lambda g: g * calls_itself(x)


@custom_gradient
def opens_a_tape(x):
    return tf.stop_gradient(tf.exp(x)), lambda g: g * value_and_gradient(tf.exp, x)[1]


@pytest.mark.parametrize("f", [calls_itself, opens_a_tape])
@pytest.mark.parametrize("steps", ["forward reverse", "reverse forward"])
def test_elaborate_rules(f, steps):
    assert_allclose(modes.mix(f, steps)(tf.constant(X)), np.exp(X), 1e-13)


@custom_gradient
def square_with_a_nested_rule(y):
    """The rule's slope in g, 2y, is right, and its own rule says 6y."""
    return y * y, custom_gradient(lambda g: (2 * y * g, lambda upstream: 6 * y * upstream))


@pytest.mark.parametrize(
    "steps",
    ["reverse reverse", "reverse forward", "reverse reverse graph", "graph reverse reverse"],
)
def test_a_nested_rule_may_close_over_the_input(steps):
    assert_allclose(modes.mix(square_with_a_nested_rule, steps)(tf.constant(X)), [2, 2])
    found = modes.mix(lambda y: tf.exp(square_with_a_nested_rule(y)), steps)(tf.constant(X))
    # Forward mode transposes the rule, so there the slope of y² is 6y as well.
    assert_allclose(found, np.exp(X**2) * (2 + (36 if "forward" in steps else 12) * X**2))


def test_a_value_computed_outside_the_body_counts_once():
    def exp(x):
        y = tf.exp(x)
        slope = custom_gradient(lambda x: (y, lambda g: g * y))
        return custom_gradient(lambda x: (y, lambda g: g * slope(x)))(x)

    for steps in ("reverse", "reverse reverse"):
        assert_allclose(modes.mix(exp, steps)(tf.constant(X)), np.exp(X))


def in_a_branch(f):
    return lambda x: tf.cond(x > 0, lambda: f(x), lambda: x)


def in_a_loop(f):
    return lambda x: tf.while_loop(lambda i, x: i < 1, lambda i, x: (i + 1, f(x)), (0, x))[1]


@pytest.mark.every_release
@pytest.mark.parametrize("steps", ["reverse graph", "graph reverse"])
@pytest.mark.parametrize("inside", [in_a_branch, in_a_loop, lambda f: in_a_loop(in_a_branch(f))])
def test_a_rule_reads_variables_inside_control_flow(inside, steps):
    scale, x = Scale(), tf.constant(X[0])
    assert_allclose(modes.mix(inside(scale), steps)(x), 18)
    assert_allclose(value_and_gradient(lambda: modes.graph(inside(scale))(x), scale.w)[1], 12 * x)


def test_forward_mode_past_ops_without_a_gradient():
    no_gradient = lambda x: tf.raw_ops.IgammaGradA(a=x, x=x)

    @custom_gradient
    def f(x):
        y = no_gradient(x)
        return y, lambda g: g * y

    with enabled(False):
        assert_allclose(modes.forward(f)(tf.constant(Y)), no_gradient(Y))
        with pytest.raises(LookupError):
            modes.mix(f, "forward forward")(tf.constant(Y))


def test_body_runs_once():
    @custom_gradient
    def noisy(x):
        mask = tf.random.uniform([])
        return x * mask, lambda g: g * mask

    assert_allclose(*value_and_gradient(noisy, 1.0))
    assert_allclose(*jvp(noisy, (1.0,), (1.0,)))


def test_autograph_converts_the_body():
    @custom_gradient
    def f(x):
        if x > 0:
            x = 2 * x
        return x, lambda g: 5 * g

    assert_allclose(value_and_gradient(tf.function(lambda x: f(x)), 1.0), [2, 5])


@pytest.mark.parametrize("steps", ["reverse", "forward", "graph reverse"])
@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda g: g, ValueError, "faulty returned 1 gradient, but must return 2, for: x, bias"),
        (lambda g: (g, g, g), ValueError, "faulty returned 3 gradients"),
        (lambda g: (g, g), ValueError, r"faulty gives for bias has shape \(2,\)"),
        (lambda g: (tf.ones(2), None), TypeError, "faulty gives for x is float32"),
    ],
)
def test_wrong_gradients_are_named(rule, error, message, steps):
    @custom_gradient
    def faulty(x, bias):
        return x + bias, rule

    with pytest.raises(error, match=message):
        modes.mix(faulty, steps)(tf.constant(X), tf.constant(Y[0]))


def test_wrong_shape_is_named_at_run_time():
    @custom_gradient
    def faulty(x, bias):
        return x + bias, lambda g: (g, g)

    with pytest.raises(tf.errors.InvalidArgumentError, match="faulty gives for bias"):
        modes.mix(faulty, "reverse dynamic", [1])(tf.constant(X), tf.constant(Y[:1]))


def test_bad_functions():
    w = tf.Variable(1.0)
    with pytest.raises(TypeError, match="must take `variables=`"):
        custom_gradient(lambda x: (x * w, lambda g: g))(1.0)
    with pytest.raises(TypeError, match=r"must return a pair \(output, gradient rule\)"):
        custom_gradient(lambda x: x)(1.0)
