"""A graph leaves out a mask only where it can prove that no zero meets an infinity."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, singular
from tfgrads._core.ops.bounds import Origin
from tfgrads._core.rules.provenance import known

INF, NAN = np.inf, np.nan
FLAT = {
    "relu": (tf.nn.relu, -1.0),
    "square": (tf.square, 0.0),
    "product": (lambda x: x * tf.sin(x), 0.0),
}
SQUARE_ROOTS = {
    "directly": tf.sqrt,
    "of a sum": lambda y: tf.sqrt(tf.reduce_sum(tf.reshape(2 * y, [1, -1]))),
    "after a matrix product": lambda y: tf.sqrt(y[None] @ tf.ones([1, 1])),
    "as a power": lambda y: y**0.5,
    "in a function": tf.function(tf.sqrt),
    "in a branch": lambda y: tf.cond(y[0] < 1, lambda: tf.sqrt(y), lambda: y),
    "in a loop": singular.loop(lambda y: y**0.5),
    "in a map": lambda y: tf.map_fn(lambda y: y**0.5, y),
    "after einsum": lambda y: tf.sqrt(tf.einsum("i,j->", y, tf.constant([1.0, 0.0]))),
}


@pytest.mark.parametrize("root", SQUARE_ROOTS)
def test_a_kink_has_its_subgradient_wherever_the_root_lies(root):
    def gradients(*points):
        slope = lambda f: modes.mix(lambda x: SQUARE_ROOTS[root](f(x)), "reverse")
        return [slope(f)(x) for (f, _), x in zip(FLAT.values(), points, strict=True)]

    points = [tf.constant([x]) for _, x in FLAT.values()]
    np.testing.assert_array_equal(modes.graph(gradients)(*points), 0)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_a_pole_stays_loud_where_a_matrix_product_mixes_it_with_a_kink(steps):
    def f(x):
        y = tf.square(x)[None] @ tf.ones([1, 2])
        return tf.sqrt(y[:, 0]) + tf.math.log(y[:, 1])

    assert np.isnan(modes.mix(f, steps)(tf.zeros([1])))


@pytest.mark.parametrize("source", ["argument", "constant"])
def test_only_a_gate_absorbs_an_infinite_upstream_gradient(source):
    infinite = tf.constant([INF])

    def gradients(argument, *points):
        upstream = argument if source == "argument" else infinite
        with tf.GradientTape() as tape:
            tape.watch(points)
            values = [f(x) for (f, _), x in zip(FLAT.values(), points, strict=True)]
        return tape.gradient(values, points, [upstream] * len(values))

    points = [tf.constant([x]) for _, x in FLAT.values()]
    np.testing.assert_array_equal(modes.graph(gradients)(infinite, *points), [[0], [NAN], [NAN]])


TEMPERED = {
    "by hand": lambda w, logits: tf.math.log(tf.reduce_sum(tf.exp(tf.tanh(w) * logits))),
    "softmax": lambda w, logits: tf.nn.softmax(logits / w)[0] ** 2,
    "log-softmax": lambda w, logits: tf.nn.log_softmax(logits * w)[0],
    "log-sum-exp": lambda w, logits: tf.reduce_logsumexp(logits / w),
    "cross entropy": lambda w, logits: tf.nn.sparse_softmax_cross_entropy_with_logits(
        0, logits / w
    ),
}


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "reverse reverse graph"])
@pytest.mark.parametrize("name", TEMPERED)
def test_a_mask_of_minus_infinity_among_the_data_is_absorbed(name, steps):
    f = TEMPERED[name]
    w, logits = tf.constant([0.5]), tf.constant([1.0, 2.0, -INF])
    expected = modes.mix(f, steps.removesuffix(" graph"), [0, 0])(w, logits[:2])
    np.testing.assert_allclose(modes.mix(f, steps, [0, 0])(w, logits), expected, 1e-5)


@pytest.mark.parametrize(
    ("f", "is_finite"),
    [
        (lambda w: tf.math.rsqrt(tf.square(w) + 1e-5), True),
        (lambda w: tf.math.rsqrt(tf.square(w) + 1e-50), False),
        (lambda w: tf.math.rsqrt(w + 1e-5), False),
        (lambda w: tf.math.log1p(tf.exp(-tf.abs(w))), True),
        (lambda w: tf.math.log(tf.sigmoid(w)), False),
        (lambda w: 1 / (2 + tf.sin(w)), True),
        (lambda w: 1 / (1 + tf.sin(w)), False),
        (lambda w: w**3, True),
        (lambda w: w**-2, False),
        (tf.exp, False),
        (tf.tan, False),
    ],
)
def test_a_pole_is_ruled_out_only_by_bounds(f, is_finite):
    w = tf.Variable(1.0)
    (y,) = tf.function(lambda: f(w), autograph=False).get_concrete_function().outputs
    assert known(y).is_finite is is_finite
    assert (known(y).origin == Origin.SINGULAR) is not is_finite


@pytest.mark.parametrize("activation", [tf.tanh, tf.sin, tf.nn.softplus, tf.nn.gelu, tf.nn.silu])
def test_a_smooth_network_has_about_as_many_ops_as_on_stock(activation):
    first, second = tf.Variable(tf.ones([2, 4])), tf.Variable(tf.ones([4, 4]))
    network = lambda x: activation(activation(x @ first) @ second)

    def count(on):
        with tfgrads.enabled(on):
            traced = tf.function(modes.mix(network, "reverse reverse reverse"), autograph=False)
            return len(traced.get_concrete_function(tf.ones([3, 2])).graph.get_operations())

    assert count(True) <= 1.5 * count(False)


@pytest.mark.parametrize("activation", [tf.nn.relu, tf.tanh, tf.sqrt])
def test_a_masked_gradient_holds_nothing_that_folds_into_a_large_constant(activation):
    def gradient(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = activation(x)
        return tape.gradient(y, x, upstream)

    large = tf.TensorSpec([10**7])
    graph = tf.function(gradient, autograph=False).get_concrete_function(large, large).graph
    assert not {"Fill", "OnesLike", "ZerosLike"} & {op.type for op in graph.get_operations()}
    assert graph.as_graph_def().ByteSize() < 10_000
