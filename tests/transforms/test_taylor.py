"""Directional derivatives and Laplacians, against mpmath and closed forms."""

import functools

import keras
import mpmath
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tfgrads import directional_derivatives, laplacian

eager = lambda f: f
rng = np.random.default_rng(0)
X, V = rng.uniform(0.3, 1.3, (2, 3)), rng.normal(size=(2, 3))
sigmoid = lambda x: 1 / (1 + mpmath.exp(-x))

ELEMENTWISE = {
    "tanh": (tf.tanh, mpmath.tanh),
    "sigmoid": (tf.sigmoid, sigmoid),
    "softplus": (tf.nn.softplus, lambda x: mpmath.log1p(mpmath.exp(x))),
    "silu": (tf.nn.silu, lambda x: x * sigmoid(x)),
    "elu": (lambda x: tf.nn.elu(-x), lambda x: mpmath.expm1(-x)),
    "relu": (lambda x: tf.nn.relu(x) ** 3 - tf.nn.relu(-x), lambda x: x**3),
    "sin": (tf.sin, mpmath.sin),
    "tan": (tf.tan, mpmath.tan),
    "asin": (lambda x: tf.asin(x * x), lambda x: mpmath.asin(x * x)),
    "erf": (tf.math.erf, mpmath.erf),
    "log": (lambda x: tf.math.log(1 + x), mpmath.log1p),
    "roots": (lambda x: tf.sqrt(1 + x) - tf.math.rsqrt(x), lambda x: (1 + x) ** 0.5 - x**-0.5),
    "power": (lambda x: x**x, lambda x: x**x),
    "quotient": (lambda x: (2 - x) / (1 + x * x), lambda x: (2 - x) / (1 + x * x)),
    "lgamma": (tf.math.lgamma, mpmath.loggamma),
}


def exact(f, order, at=0):
    with mpmath.workdps(40):
        return [float(x) for x in mpmath.diffs(f, mpmath.mpf(at), order)]


def along(f, order):
    """The derivatives along V of a scalar function of an mpmath matrix."""
    return exact(lambda t: f(mpmath.matrix(X) + t * mpmath.matrix(V)), order)


def wide(x):
    return tf.constant(x, tf.float64)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_to_sixth_order(name, either_switch):
    f, reference = ELEMENTWISE[name]
    found = directional_derivatives(lambda x: f(tf.sin(x)), wide(0.5), wide(1), 6)
    assert_allclose(found, exact(lambda x: reference(mpmath.sin(x)), 6, 0.5), 1e-9)


@pytest.mark.parametrize("run", [modes.graph, modes.unranked, modes.session])
@pytest.mark.every_release
def test_elementwise_in_a_graph(run, either_switch):
    fs, references = zip(
        *map(ELEMENTWISE.get, ["tanh", "softplus", "silu", "quotient"]), strict=True
    )
    series = lambda x: directional_derivatives(lambda x: sum(f(x) for f in fs), x, x / x, 4)
    expected = exact(lambda x: sum(f(x) for f in references), 4, 0.5)
    assert_allclose(run(series)(wide(0.5)), expected, 1e-10)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_tanh_at_zero(dtype):
    assert_allclose(
        directional_derivatives(tf.tanh, tf.zeros([], dtype), 1, 5), [0, 1, 0, -2, 0, 16]
    )


def gram(x):
    return tf.matmul(x, x, transpose_b=True)


exponentials = lambda x: [mpmath.exp(z) for z in x[0, :]]
COUPLED = {
    "softmax": (
        lambda x: tf.nn.softmax(x)[0, 1] + tf.nn.log_softmax(x)[0, 0] * tf.reduce_logsumexp(x[0]),
        lambda x: (
            mpmath.exp(x[0, 1]) / (s := sum(exponentials(x)))
            + (x[0, 0] - mpmath.log(s)) * mpmath.log(s)
        ),
    ),
    "reductions": (
        lambda x: tf.reduce_prod(x[1]) * tf.reduce_max(x) + tf.norm(x) / tf.reduce_mean(x),
        lambda x: mpmath.fprod(x[1, :]) * max(x) + 6 * mpmath.mnorm(x, "f") / sum(x),
    ),
    "rearranged": (
        lambda x: tf.reduce_sum(tf.concat(tf.unstack(x), 0)[::-1] * tf.gather(x[0], [1] * 6) ** 3),
        lambda x: sum(x) * x[0, 1] ** 3,
    ),
    "matrices": (
        lambda x: tf.linalg.inv(gram(x))[0, 1] + tf.linalg.cholesky(gram(x))[1, 1],
        lambda x: ((x * x.T) ** -1)[0, 1] + mpmath.cholesky(x * x.T)[1, 1],
    ),
    "complex": (
        lambda x: tf.math.imag(tf.exp(tf.signal.fft(tf.complex(x[0], x[1]))))[0],
        lambda x: mpmath.exp(sum(x[0, :])) * mpmath.sin(sum(x[1, :])),
    ),
}


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("name", COUPLED)
def test_ops_that_couple_elements(name, run):
    f, reference = COUPLED[name]
    found = run(lambda x: directional_derivatives(f, x, V, 3))(wide(X))
    assert_allclose(found, along(reference, 3), 1e-8)


def squared_twice(x):
    return tf.while_loop(lambda _: True, lambda y: [y * y], [x], maximum_iterations=2)[0]


FOURTH_POWERS = {
    "loop": squared_twice,
    "cond": lambda x: tf.cond(x[0] > 0, lambda: x**4, lambda: x),
    "call": modes.graph(lambda x: tf.square(x * x)),
    "map": lambda x: tf.map_fn(lambda y: tf.square(y * y), x),
}


@pytest.mark.parametrize("run", [eager, modes.graph, modes.xla])
@pytest.mark.parametrize("name", FOURTH_POWERS)
def test_control_flow_and_calls(name, run):
    f, x = FOURTH_POWERS[name], X[0]
    found = run(lambda x: directional_derivatives(f, x, np.ones(3), 2))(wide(x))
    assert_allclose(found, [x**4, 4 * x**3, 12 * x**2], 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("run", [modes.graph, modes.xla])
@pytest.mark.parametrize("name", ["loop", "cond", "call"])
def test_control_flow_at_third_order_and_in_a_laplacian(name, run):
    f, x = FOURTH_POWERS[name], X[0]
    both = lambda x: [directional_derivatives(f, x, np.ones(3), 3)[3], laplacian(f, x)]
    assert_allclose(run(both)(wide(x)), [24 * x, 12 * x**2], 1e-12)


def with_cube_as_slope(kind):
    """The value of the sine, with a rule that is nothing like its derivative."""
    if kind is tfgrads.custom_jvp:
        f = kind(lambda x: tf.sin(x))
        f.defjvp(lambda x, t: (f(*x), x[0] ** 3 * t[0]))
        return f
    return kind(lambda x: (tf.sin(x), lambda g: g * x**3))


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("kind", [tf.custom_gradient, tfgrads.custom_gradient, tfgrads.custom_jvp])
@pytest.mark.every_release
def test_custom_rules_are_followed(kind, run):
    f, x = with_cube_as_slope(kind), np.linspace(1, 2, 9)
    both = lambda x: [*directional_derivatives(f, x, np.ones(9), 3), laplacian(f, x)]
    assert_allclose(run(both)(wide(x)), [np.sin(x), x**3, 3 * x**2, 6 * x, 3 * x**2], 1e-12)


def test_an_overridden_rule_and_a_stopped_gradient_are_followed():
    with tfgrads.override({"Neg": lambda op, g: 3 * g}):
        assert_allclose(directional_derivatives(lambda x: tf.square(-x), 1.0, 1.0, 2), [1, -6, 18])
    assert_allclose(
        directional_derivatives(lambda x: tf.stop_gradient(x) * x, 3.0, 1.0, 2), [9, 3, 0]
    )


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_zeros_absorb(run):
    f = lambda x: tf.sqrt(tf.nn.relu(x))
    found = run(lambda x: directional_derivatives(f, x, [1.0, 1.0], 2))(tf.constant([-1.0, 4.0]))
    assert_allclose(found, [[0, 2], [0, 1 / 4], [0, -1 / 32]])


@pytest.mark.parametrize("f", [tf.tanh, tf.sin, tf.nn.softplus, tf.nn.softmax])
def test_the_ops_grow_as_the_square_of_the_order(f):
    def count(order):
        traced = modes.graph(lambda x: directional_derivatives(lambda x: f(tf.exp(x)), x, x, order))
        return len(traced.get_concrete_function(tf.ones(2)).graph.get_operations())

    assert count(8) < 2**2.5 * count(4)  # Nested tapes would make it 25 times as many.


def one_layer(x, a, w):
    """tanh(x w) a, with its Laplacian in x."""
    y = tf.tanh(x @ w)
    return y @ a, (-2 * y * (1 - y * y) * tf.reduce_sum(w * w, 0)) @ a


@pytest.mark.parametrize("run", [eager, modes.graph, modes.xla, modes.dynamic])
def test_laplacian_of_a_layer_and_its_gradient_in_the_weights(run, either_switch):
    a, w = (tf.Variable(rng.normal(size=shape)) for shape in ((4, 2), (10, 4)))
    x = wide(rng.normal(size=(3, 10)) / 4)
    with_gradient = lambda f: tf.nest.flatten(tfgrads.value_and_gradient(f, a, w))
    found = run(lambda x: with_gradient(lambda: laplacian(lambda x: one_layer(x, a, w)[0], x, 1)))(
        x
    )
    for ours, expected in zip(found, with_gradient(lambda: one_layer(x, a, w)[1]), strict=True):
        assert_allclose(ours, expected, 1e-10)


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_a_keras_model_against_finite_differences(run):
    keras.utils.set_random_seed(0)
    dense = lambda units, activation: keras.layers.Dense(units, activation, dtype="float64")
    layers = [
        dense(4, "gelu"),
        keras.layers.UnitNormalization(dtype="float64"),
        dense(2, "softmax"),
    ]
    model, h = keras.Sequential([keras.Input([3], dtype="float64"), *layers]), 1e-4
    second = lambda v: (model(X + h * v) - 2 * model(X) + model(X - h * v)) / h**2
    both = lambda x: (directional_derivatives(model, x, V, 2)[2], laplacian(model, x, 1))
    assert_allclose(run(both)(wide(X)), [second(V), sum(map(second, np.eye(3)))], 1e-4, 1e-6)


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_a_watched_constant_is_not_folded_into_a_weight(run):
    def slope(x):
        third = lambda p: directional_derivatives(lambda x: tf.square(p * x) ** p, x, 1.0, 3)[3]
        return tfgrads.value_and_gradient(lambda: third(two), two := wide(2))[1]

    expected = exact(lambda p: p ** (2 * p) * 2 * p * (2 * p - 1) * (2 * p - 2), 1, 2)[1]
    assert_allclose(run(slope)(wide(1)), expected, 1e-12)


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_they_nest(run):
    def nested(x):
        inner = lambda x: laplacian(lambda x: tf.reduce_sum(x * x) ** 2, x)
        pushed = modes.forward(inner)(x)
        return laplacian(inner, x), directional_derivatives(inner, x, x, 1)[1], pushed

    x = np.linspace(0, 1, 9)  # In n dimensions the Laplacian of r⁴ is 4 (n + 2) r².
    assert_allclose(run(nested)(wide(x)), [44 * 18, 88 * x @ x, 88 * x.sum()], 1e-12)


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_structures_and_closures(run):
    w, b = tf.Variable([[1.0], [2.0]]), keras.Variable(3.0)
    f = lambda: {"y": tf.gather(w, 1)[0] ** 3 * b * b, "count": tf.constant(1), "flat": tf.ones(2)}
    both = lambda: (
        directional_derivatives(f, [w, b], [[[0.0], [1.0]], 1.0], 2),
        laplacian(f, [w, b]),
    )
    series, summed = run(both)()
    assert [float(x["y"]) for x in (*series, summed)] == [72, 156, 268, 124]
    assert series[1]["count"] is None
    assert_allclose([series[1]["flat"], summed["flat"]], np.zeros((2, 2)))


def test_edge_cases():
    assert directional_derivatives(tf.square, 3.0, 1.0, 0) == [9]
    assert laplacian(tf.reduce_sum, tf.zeros([0])) == 0
    assert laplacian(tf.sin, tf.zeros([0, 9]), 1).shape == (0, 9)
    z = 1 + 2j
    assert_allclose(
        directional_derivatives(lambda z: z**3, z, 1j, 2), [z**3, 3j * z**2, -6 * z], 1e-5
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: directional_derivatives(tf.sin, X, V, -1), ValueError, "order must be"),
        (lambda: directional_derivatives(tf.sin, X, V, 1.5), ValueError, "order must be"),
        (lambda: laplacian(tf.reduce_sum, X, 1), ValueError, r"f\(x\) has shape"),
        (lambda: laplacian(tf.sin, tf.constant(1)), TypeError, "real float"),
        (lambda: directional_derivatives(tf.sin, X, V, 171), ValueError, "order .* at most 170"),
        (lambda: laplacian(tf.sin, X, 10**9), ValueError, "batch_dims must be at most 254"),
        (lambda: tfgrads.audit(tf.sin, X, order=13), ValueError, "order must be at most 12"),
        (lambda: tfgrads.testing.check_gradients(tf.sin, X, order=13), ValueError, "at most 12"),
        (lambda: laplacian(None, X), TypeError, "f must be callable"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.every_release
@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("kind", [tf.custom_gradient, tfgrads.custom_gradient])
@pytest.mark.parametrize("name", ["Identity", "captured_value", "swish_impl", "Tfgrads", "Neg"])
def test_a_custom_rule_is_followed_whatever_its_name(name, kind, run):
    def f(x):
        return x, lambda g: g * x**3

    def clipping(x):
        return x, lambda g: tf.clip_by_value(g, -2, 2)

    for function in (f, clipping):
        function.__name__ = function.__qualname__ = name
    x, weights = np.linspace(1, 2, 9), np.arange(18.0).reshape(2, 9)

    def everything(x):
        tall = tfgrads.jacobian(lambda x: kind(clipping)(x) * weights, x)
        along = directional_derivatives(kind(f), x, np.ones(9), 2)[1:]
        return *along, laplacian(kind(f), x), *tf.unstack(tf.linalg.diag_part(tall))

    expected = [x**3, 3 * x**2, 3 * x**2, *np.minimum(weights, 2)]
    assert_allclose(run(everything)(wide(x)), expected, 1e-12)


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("gather", [tf.gather, lambda w, i: w.gather_nd(np.reshape(i, [-1, 1]))])
def test_through_a_lookup_in_a_variable(gather, run, either_switch):
    w = tf.Variable(np.linspace(1, 2, 10).reshape(5, 2))
    f = lambda: gather(w, [3, 3, 0, 1, 2, 4]) ** 3

    def everything():
        series = directional_derivatives(f, w, np.ones((5, 2)), 3)
        return *series, laplacian(f, w), tf.reduce_sum(tfgrads.jacobian(f, w), [2, 3])

    y = w.numpy()[[3, 3, 0, 1, 2, 4]]
    assert_allclose(run(everything)(), [y**3, 3 * y**2, 6 * y, 6 + 0 * y, 6 * y, 3 * y**2], 1e-12)


CHAINS = {
    "negations": (tf.negative, lambda x: -x),
    "sines": (tf.sin, mpmath.sin),
    "halves": (lambda x: tf.negative(x * 0.5 * 2.0), lambda x: -x),
    "products": (lambda x: x * 1.001, lambda x: x * 1.001),
}


@pytest.mark.parametrize(
    ("name", "run"), [*((name, eager) for name in CHAINS), ("negations", modes.graph)]
)
def test_a_long_chain_of_ops(name, run):
    chained = lambda step, x: functools.reduce(lambda y, _: step(y), range(1500), x)
    step, reference = CHAINS[name]
    found = run(lambda x: directional_derivatives(lambda x: tf.sin(chained(step, x)), x, 1, 2))
    expected = exact(lambda x: mpmath.sin(chained(reference, x)), 2, 0.5)
    assert_allclose(found(wide(0.5)), expected, 1e-9)


def test_the_highest_order():
    assert_allclose(directional_derivatives(tf.sin, wide(0), 1, 170)[-3:], [0, 1, 0])


@pytest.mark.parametrize("run", [modes.eager, modes.dynamic, modes.unranked])
@pytest.mark.parametrize("v", [[1.0, 2.0], [[1.0, 2.0]], [[1.0], [2.0], [3.0]], 2.0])
def test_one_direction_serves_a_batch(run, v):
    x = np.arange(6.0).reshape(3, 2)
    found = run(lambda x: directional_derivatives(lambda x: x**3, x, v, 2)[2])(tf.constant(x))
    np.testing.assert_allclose(found, 6 * x * np.square(v), 1e-14)


@pytest.mark.parametrize("shape", [[3], [2, 3, 2]])
def test_a_direction_that_does_not_broadcast(shape):
    with pytest.raises(ValueError, match=r"v has shape .*, but \(3, 2\) in x"):
        directional_derivatives(tf.sin, tf.ones([3, 2]), tf.ones(shape), 1)
