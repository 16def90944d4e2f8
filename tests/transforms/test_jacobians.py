"""Jacobians and Hessians in both modes, against finite differences and closed forms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tfgrads import diag_jacobian, hessian, jacobian

eager = lambda f: f
rng = np.random.default_rng(0)
X, W = tf.constant(rng.uniform(0.3, 1.3, (3, 4))), tf.constant(rng.normal(size=(4, 4)))
KERNEL = tf.constant(rng.normal(size=(2, 2, 1, 2)))


def differences(f, x, h=1e-5):
    units = np.eye(np.size(x)).reshape(-1, *x.shape)
    columns = np.stack([(f(x + h * unit) - f(x - h * unit)) / (2 * h) for unit in units], -1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


def positive(x):
    return tf.matmul(x, x, transpose_b=True) + tf.eye(3, dtype=x.dtype)


def image(x):
    return tf.nn.conv2d(tf.reshape(x, [1, 3, 4, 1]), KERNEL, 1, "SAME")


# Each has 12 outputs or more. Together they meet every way of stacking rows.
FUNCTIONS = {
    "layers": lambda x: tf.nn.softmax(tf.sigmoid(tf.nn.bias_add(x @ W, x[0]))) * tf.nn.relu(x - 1),
    "products": lambda x: tf.einsum("bi,bj->bij", x, x) @ (x[:, :, None] * W)[:, ::-1],
    "broadcasts": lambda x: x / tf.reduce_sum(x * x, 0) * tf.tile(x[:1], [3, 1]) * tf.reduce_max(x),
    "selections": lambda x: tf.where(x > 0.8, tf.gather(x, [2, 0, 0]), tf.clip_by_value(x, 0, 0.6)),
    "solves": lambda x: tf.linalg.solve(positive(x), tf.linalg.cholesky(positive(x)) @ x),
    "images": lambda x: tf.nn.max_pool2d(tf.sin(image(x)), 2, 1, "VALID"),
    "pieces": lambda x: tf.concat([x[:, ::-2], W[1:, :1], tf.slice(x, [0, 1], [-1, 1])], -1) ** 2,
    "stacks": lambda x: tf.stack([x[-1], W[0], x[0] * x[1]], -1)[..., None, :] * x[1, 2],
    "ragged sizes": lambda x: x * tf.reduce_sum(tf.boolean_mask(x, x > 0.8)),
}


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_modes_against_finite_differences(name, run):
    f = FUNCTIONS[name]
    few, many = lambda x: tf.reshape(f(x), [-1])[:11], lambda x: tf.stack([f(x), x[0, 0] * f(x)])
    found = run(lambda x: (jacobian(few, x), jacobian(many, x)))(X)
    for ours, g in zip(found, (few, many), strict=True):
        assert_allclose(ours, differences(g, X), 1e-6, 1e-8)


def test_products_of_large_matrices_that_both_vary():
    units = np.cos(np.arange(9 * 162**2)).reshape(9, 162, 162)

    def f(x):
        a = tf.tensordot(x, units, 1)
        return tf.reduce_sum(tf.matmul(a, a, transpose_b=True), 0)

    expected = 2 * np.einsum("kij,klj->l", units, units)
    assert_allclose(tfgrads.laplacian(f, tf.ones(9, tf.float64)), expected, 1e-9)


def test_the_mode_follows_the_shapes():
    def most_rows(inputs, outputs):
        f = lambda x: tf.sin(tf.ones([outputs]) * tf.reduce_sum(x))
        traced = modes.graph(lambda x: jacobian(f, x)).get_concrete_function(tf.ones(inputs))
        return max(y.shape.num_elements() for op in traced.graph.operations for y in op.outputs)

    assert most_rows(10, 5000) == most_rows(5000, 10) == 10 * 5000


def layer(x):
    return tf.tanh(x @ W)


@pytest.mark.parametrize("run", [eager, modes.xla, modes.dynamic])
@pytest.mark.every_release
def test_shaped_as_the_tape_shapes_them(run, either_switch):
    outer = lambda x: layer(x)[:, :, None] * x[:, None]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X)
        y, z = layer(X), outer(X)
    found = run(lambda x: (jacobian(layer, x), jacobian(layer, x, 1), jacobian(outer, x, 1)))(X)
    assert_allclose(found[0], tape.jacobian(y, X, experimental_use_pfor=False), 1e-12)
    for ours, target in zip(found[1:], (y, z), strict=True):
        assert_allclose(ours, tape.batch_jacobian(target, X, experimental_use_pfor=False), 1e-12)


DATA = rng.normal(size=(6, 11))


def logistic(w):
    return tf.reduce_sum(tf.nn.softplus(DATA @ w[:, None]))


@pytest.mark.parametrize(
    ("run", "chunk_size"),
    [
        (eager, 1),
        (eager, 4),
        (modes.graph, 1),
        (modes.xla, 4),
        (modes.dynamic, 4),
        (modes.unranked, 4),
    ],
)
def test_chunks_change_nothing(run, chunk_size):
    w = np.linspace(-1, 1, 11)
    p = 1 / (1 + np.exp(-DATA @ w))
    found = run(lambda w: hessian(logistic, w, chunk_size=chunk_size))(tf.constant(w))
    assert_allclose(found, DATA.T * p * (1 - p) @ DATA, 1e-12)


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_a_tape_around_compiled_chunks(chunk_size):
    matrix = lambda x: hessian(lambda x: tf.reduce_sum(x * x * x), x, chunk_size=chunk_size)
    assert_allclose(modes.mix(matrix, "xla reverse")(tf.ones(9)), np.full(9, 6))


@pytest.mark.parametrize(("chunk_size", "most"), [(None, 2**28 // 4), (50, 50 * 2000)])
def test_chunks_bound_the_memory(chunk_size, most):
    def curvature(w, x):
        loss = lambda w: tf.reduce_sum(tf.nn.softplus(tf.linalg.matvec(x, w)) ** 2)
        return hessian(loss, w, chunk_size=chunk_size)

    specs = tf.TensorSpec([5000]), tf.TensorSpec([2000, 5000])
    definition = (
        modes.graph(curvature).get_concrete_function(*specs).graph.as_graph_def(add_shapes=True)
    )
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    shapes = [tf.TensorShape(s) for node in nodes for s in node.attr["_output_shapes"].list.shape]
    by_row_and_example = [
        s for s in shapes if s.rank and s.rank > 1 and 2000 in s and 5000 not in s
    ]
    assert 2000 < max(s.num_elements() for s in by_row_and_example) <= most


@pytest.mark.parametrize("run", [eager, modes.dynamic])
def test_hessians_of_a_batch(run):
    each = lambda x: tf.reduce_sum(x, -1) ** 3
    both = lambda x: [hessian(each, x, 1), hessian(lambda x: tf.reduce_sum(each(x)), x, 1)]
    expected = 6 * np.sum(X, -1)[:, None, None] * np.ones((4, 4))
    assert_allclose(run(both)(X), [expected, expected], 1e-12)


def test_nested_structures():
    f = lambda x: {"product": x["a"] * x["b"], "pair": (x["a"], tf.constant(1))}
    blocks = jacobian(f, {"a": 2.0, "b": [1.0, 3.0]})
    assert_allclose(blocks["product"]["a"], [1, 3])
    assert_allclose(blocks["product"]["b"], 2 * np.eye(2))
    assert_allclose(np.hstack(tf.nest.flatten(blocks["pair"][0])), [1, 0, 0])
    assert blocks["pair"][1] is None


@pytest.mark.parametrize("run", [eager, modes.graph])
@pytest.mark.parametrize("points", [2, 30], ids=["reverse", "forward"])
def test_in_the_weights_of_a_model(run, points):
    model, x = keras.layers.Dense(1, dtype="float64"), rng.normal(size=(points, 10))
    model.build(x.shape)
    kernel, bias = run(lambda: jacobian(lambda: model(x)[:, 0], model.trainable_variables))()
    assert_allclose(kernel, x[:, :, None])
    assert_allclose(bias, np.ones((points, 1)))


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_a_rule_that_is_not_linear_sees_each_row(run):
    clipped = tf.custom_gradient(lambda x: (x, lambda g: tf.clip_by_value(g, -2, 2)))
    weights = np.arange(10.0)
    found = run(lambda x: jacobian(lambda x: clipped(x) * weights, x))(tf.constant(1, tf.float64))
    assert_allclose(found, np.minimum(weights, 2))


@pytest.mark.parametrize("steps", ["reverse", "forward", "reverse graph", "graph reverse"])
@pytest.mark.every_release
def test_a_rule_inside_a_rule_survives_vectorizing(steps):
    tripled = tfgrads.custom_gradient(lambda g: (g, lambda u: 3 * u))
    passed = tfgrads.custom_gradient(lambda x: (x, tripled))
    diagonal = lambda w: tf.linalg.diag_part(jacobian(lambda x: passed(x) * w, tf.ones(9)))
    assert_allclose(modes.mix(diagonal, steps)(tf.ones(9)), np.full(9, 3))


def test_a_rule_that_needs_values():
    doubled = tf.custom_gradient(lambda x: (2 * x, lambda g: tf.constant(2 * g.numpy())))
    assert_allclose(jacobian(doubled, tf.ones(9)), 2 * np.eye(9))


@pytest.mark.parametrize("run", [modes.graph, modes.xla])
def test_through_control_flow_and_calls(run):
    def f(x):
        [y] = tf.while_loop(lambda _: True, lambda y: [y * x], [x], maximum_iterations=2)
        return tf.cond(x[0] > 0, lambda: modes.graph(tf.sin)(y), lambda: y)

    x = np.linspace(0.5, 1, 9)
    found = run(lambda x: jacobian(f, x))(tf.constant(x))
    assert_allclose(found, np.diag(3 * x**2 * np.cos(x**3)), 1e-12)


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_random_numbers_are_drawn_once(run):
    def with_value(x):
        outputs = []
        f = lambda x: outputs.append(x * tf.random.normal([9])) or outputs[0]
        return diag_jacobian(f, x), outputs[0]

    assert_allclose(*run(with_value)(tf.ones(9)))


@pytest.mark.parametrize("run", [eager, modes.graph])
def test_an_infinite_slope_stays_in_its_own_entry(run):
    twice = lambda x: tf.stack([tf.sqrt(x)] * 2)
    found = run(lambda x: [jacobian(tf.sqrt, x), jacobian(twice, x)[0]])(tf.range(9.0) ** 2)
    assert_allclose(found, [np.diag([np.inf, *(0.5 / np.arange(1, 9))])] * 2, 1e-6)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.complex64])
def test_other_dtypes(dtype):
    x = tf.cast(tf.range(9.0), dtype)
    found = jacobian(lambda x: tf.stack([x * x, x]), x)
    assert found.dtype == dtype
    assert_allclose(tf.cast(found, tf.complex64), [np.diag(2 * np.arange(9)), np.eye(9)])


@pytest.mark.parametrize("run", [eager, modes.dynamic])
def test_empty_tensors(run):
    shapes = lambda x: [tf.shape(jacobian(tf.sin, x, batch_dims)) for batch_dims in (0, 1)]
    assert [list(x) for x in run(shapes)(tf.zeros([0, 9]))] == [[0, 9, 0, 9], [0, 9, 9]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jacobian(tf.sin, X, chunk_size=0), ValueError, "chunk_size must be a positive"),
        (lambda: jacobian(tf.sin, X, -1), ValueError, "batch_dims must be"),
        (lambda: jacobian(tf.transpose, X, 1), ValueError, "the batch has shape"),
        (lambda: jacobian(tf.sin, tf.constant(1)), TypeError, "x must have a float"),
        (lambda: hessian(tf.sin, X, 1), ValueError, "real scalar for each example"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
