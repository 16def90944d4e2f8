"""The pattern holds at every point, and holds no more than it must."""

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tfgrads
from tests.sparse.support import SIZE, assert_matrix, by_rows, point
from tests.support import loops, modes
from tfgrads import sparse
from tfgrads._core.ops import wiring
from tfgrads._transforms.sparsity import patterns

RNG = np.random.default_rng(1)
MASK = np.arange(SIZE) % 3 == 0
BAND = np.diag(RNG.normal(size=SIZE)) + np.diag(RNG.normal(size=SIZE - 2), 2)
EAGER_BAND, EAGER_MASK = tf.constant(BAND), tf.constant(MASK * 1.0)
WEIGHTS, KERNEL = tf.Variable(RNG.normal(size=(4, 4))), tf.Variable(RNG.normal(size=(2, 3, 2, 2)))
CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0.0]])[:, :, None, None]
IDS, EDGES = RNG.integers(0, 7, SIZE), RNG.integers(0, SIZE, (30, 2))
SPARSE_BAND = tf.sparse.from_dense(BAND)

rows = lambda x: tf.reshape(x, [6, 4])
blocks = lambda x: tf.reshape(x, [6, 2, 2]) / 4 + np.eye(2) * 2
image = lambda x, channels=1: tf.reshape(x, [1, 4 // channels, 6, channels])
stepped = lambda x: tf.sin(x) + tf.roll(x, 1, 0)


def repeated(step, count):
    body = lambda i, x: (i + 1, step(x))
    return lambda x: tf.while_loop(lambda i, _: i < count, body, (0, x))[1]


def written(x):
    body = lambda i, out: (i + 1, out.write(i, x[i] * x[2 * i]))
    return tf.while_loop(lambda i, _: i < 9, body, (0, tf.TensorArray(x.dtype, 9)))[1].stack()


@tf.custom_gradient
def shifted_gradient(x):
    return tf.round(x), lambda g: tf.roll(g, 1, 0) * x


# Their first and second derivatives have exactly the entries that the search finds.
SMOOTH = {
    "stencil": lambda x: x[2:] * x[1:-1] - tf.sin(x[:-2]),
    "periodic": lambda x: tf.roll(rows(x), 1, 0) * tf.roll(rows(x), -1, 1),
    "padded": lambda x: tf.exp(tf.pad(rows(x), [[1, 2], [0, 1]], "REFLECT")),
    "transposed": lambda x: tf.transpose(rows(x)) * tf.reshape(x, [4, 6]),
    "broadcast": lambda x: x[:4, None] * x[None, 10:13],
    "gathered": lambda x: tf.sin(tf.gather(x, EDGES[:, 0]) - 2 * tf.gather(x, EDGES[:, 1])),
    "computed indices": lambda x: tf.gather(x, (tf.range(tf.size(x)) * 5 + 1) % SIZE) * x,
    "boolean mask": lambda x: tf.boolean_mask(x, MASK) ** 2,
    "where": lambda x: tf.where(MASK, x, x[::-1] ** 2),
    "mask": lambda x: tf.sin(x * MASK) * x[::-1],
    "one less a mask": lambda x: EAGER_MASK * x + (1 - EAGER_MASK) * x[::-1],
    "matrix": lambda x: tf.tanh(tf.linalg.matvec(BAND, x)),
    "captured matrix": lambda x: tf.tanh(tf.linalg.matvec(EAGER_BAND, x, transpose_a=True)),
    "adjacency": lambda x: tf.reduce_sum(BAND * tf.sin(x[:, None] - 2 * x), 1),
    "masked weights": lambda x: rows(x) @ tf.linalg.band_part(WEIGHTS, 0, 1),
    "einsum": lambda x: tf.einsum("bij,bj->bi", blocks(x), rows(x)[::-1, :2]),
    "softmax": lambda x: tf.nn.softmax(tf.nn.bias_add(rows(x) @ WEIGHTS, WEIGHTS[0])),
    "moments": lambda x: tf.stack(tf.nn.moments(rows(x), 0)),
    "running sum": lambda x: tf.cumsum(rows(x), 1, exclusive=True, reverse=True),
    "segments": lambda x: tf.math.unsorted_segment_sum(x * x, IDS, 8),
    "sorted segments": lambda x: tf.math.segment_mean(rows(x), [0, 0, 2, 2, 2, 3]),
    "sparse segments": lambda x: tf.sparse.segment_sum(rows(x), [5, 0, 1], [0, 0, 1]),
    "scatter": lambda x: tf.tensor_scatter_nd_add(x[:7], IDS[:, None], x * x),
    "overwritten": lambda x: tf.tensor_scatter_nd_update(x, [[0], [5]], x[8:10] ** 2),
    "partition": lambda x: tf.concat(tf.dynamic_partition(x, MASK * 1, 2), 0) * x,
    "sparse matrix": lambda x: tf.sparse.sparse_dense_matmul(SPARSE_BAND, x[:, None] ** 2),
    "sparse values": lambda x: tf.sparse.sparse_dense_matmul(
        tf.sparse.reorder(tf.SparseTensor([[2, 1], [0, 0], [1, 3]], x[:3], [3, 6])), rows(x)
    ),
    "ragged": lambda x: tf.reduce_sum(tf.RaggedTensor.from_row_lengths(x, [4, 0, 20]), 1),
    "inverses": lambda x: tf.linalg.inv(blocks(x)),
    "solves": lambda x: tf.linalg.solve(blocks(x), rows(x)[::-1, :2, None]),
    "determinants": lambda x: tf.linalg.det(blocks(x)),
    "convolution": lambda x: tf.nn.conv2d(image(x, 2), KERNEL, [1, 2], "SAME"),
    "constant kernel": lambda x: tf.nn.conv2d(image(x), CROSS, 1, "SAME"),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(image(x, 2), KERNEL, [1] * 4, "VALID"),
    "transposed convolution": lambda x: tf.nn.conv2d_transpose(
        image(x, 2), KERNEL, [1, 4, 12, 2], 2, "SAME"
    ),
    "pool": lambda x: tf.nn.avg_pool2d(tf.sin(image(x)), 2, 2, "VALID"),
    "transform": lambda x: tf.abs(tf.signal.rfft(tf.reshape(x, [8, 3]))),
    "complex": lambda x: tf.math.real(tf.exp(tf.complex(x[1:], x[:-1]))),
    "stopped": lambda x: x * tf.stop_gradient(tf.nn.softmax(x)) + tf.floor(x[::-1]),
    "call": lambda x: tf.function(lambda y: y[1:] * y[:-1], autograph=False)(x),
    "loop": repeated(stepped, 3),
    "scan": lambda x: tf.scan(lambda a, b: tf.sin(a) * b, rows(x), reverse=True),
    "map": lambda x: tf.map_fn(lambda r: r * r[0], rows(x)),
    "tensor array": written,
    "known branch": lambda x: tf.cond(tf.size(x) > 3, lambda: x * x, lambda: x[::-1]),
    "gradient": modes.reverse(lambda x: tf.reduce_sum(tf.sin(x[1:] * x[:-1]))),
}
# Each entry of these is 0 at some points, and the search finds those that are not 0 at all.
PIECEWISE = {
    "where": lambda x: tf.where(x > 0, x * x, x[::-1]),
    "relu": lambda x: tf.nn.relu(x[1:] - x[:-1]),
    "maximum": lambda x: tf.reduce_max(rows(x), 1),
    "segment maximum": lambda x: tf.math.unsorted_segment_max(x, np.arange(SIZE) % 8, 8),
    "max pool": lambda x: tf.nn.max_pool2d(image(x), 2, 2, "VALID"),
    "sort": lambda x: tf.sort(tf.reshape(x, [8, 3])),
    "data index": lambda x: tf.gather(rows(x), tf.argmax(rows(x), 1), batch_dims=1),
    "data row": lambda x: tf.reshape(x, [3, 8])[tf.argmax(x[:3])],
    "data segments": lambda x: tf.math.unsorted_segment_sum(
        rows(x), tf.cast(x[:6] > 0, tf.int32), 2
    ),
    "cond": lambda x: tf.cond(x[0] > 0, lambda: x * x, lambda: x[::-1]),
    "case": lambda x: tf.switch_case(
        tf.argmax(x[:3], output_type=tf.int32), [lambda k=k: tf.roll(x, k, 0) for k in range(3)]
    ),
    "custom gradient": lambda x: shifted_gradient(x) * x,
}


@pytest.mark.every_release
@pytest.mark.parametrize("name", SMOOTH)
def test_jacobians_have_exactly_their_entries(name, either_switch):
    f = SMOOTH[name]
    jacobian, expected = sparse.jacobian(f, tf.zeros(SIZE, tf.float64)), by_rows(f, point())
    assert_matrix(jacobian(point()), expected)
    assert (jacobian.pattern.toarray() == (expected != 0)).all()


@pytest.mark.parametrize("name", SMOOTH)
def test_hessians_have_exactly_their_entries(name):
    loss = lambda x: tf.reduce_sum(tf.sin(SMOOTH[name](x) + 1))
    with tfgrads.enabled():
        hessian = sparse.hessian(loss, tf.TensorSpec([SIZE], tf.float64))
        expected = by_rows(modes.reverse(loss), point())
        assert_matrix(hessian(point()), expected)
    assert (hessian.pattern.toarray() == (expected != 0)).all()


@pytest.mark.parametrize("name", PIECEWISE)
def test_a_pattern_holds_at_every_point(name, either_switch):
    f, seen = PIECEWISE[name], False
    jacobian = sparse.jacobian(f, point(99))
    for seed in range(30):
        expected = (
            by_rows(f, point(seed)) if seed < 3 else tf.sparse.to_dense(jacobian(point(seed)))
        )
        assert_matrix(jacobian(point(seed)), expected)
        seen |= np.asarray(expected) != 0
    assert (jacobian.pattern.toarray() == seen).all()


@pytest.mark.parametrize("name", PIECEWISE)
def test_second_derivatives_of_piecewise_functions(name):
    loss = lambda x: tf.reduce_sum(tf.sin(PIECEWISE[name](x)))
    with tfgrads.enabled():
        hessian = sparse.hessian(loss, point(99))
        for seed in range(2):
            assert_matrix(hessian(point(seed)), by_rows(modes.reverse(loss), point(seed)))


@pytest.mark.parametrize("name", loops.PROGRAMS)
def test_control_flow(name):
    f, x = loops.PROGRAMS[name], tf.constant(loops.POINT)
    with tfgrads.enabled():
        assert_matrix(sparse.jacobian(f, -x)(x), loops.expected(name, "jacobian"), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", loops.PROGRAMS)
def test_hessians_of_control_flow(name):
    f, x = loops.total(loops.PROGRAMS[name]), tf.constant(loops.POINT)
    with tfgrads.enabled():
        assert_matrix(sparse.hessian(f, -x)(x), loops.expected(name, "hessian"), 1e-9)


def test_a_weight_that_is_zero_today_and_an_index_that_changes():
    weights, index = tf.Variable(np.zeros((4, 4))), tf.Variable([0, 0])
    f = lambda x: tf.gather(tf.tanh(rows(x) @ weights), index, axis=1)
    jacobian = sparse.jacobian(f, point())
    weights.assign(WEIGHTS), index.assign([3, 1])
    assert_matrix(jacobian(point()), by_rows(f, point()))
    assert jacobian.passes == 2


@pytest.mark.parametrize("width", [8, 80], ids=["before its limit is taken", "after"])
def test_a_loop_of_unknown_length_keeps_its_examples_apart(width):
    count = tf.Variable(2)
    f = repeated(lambda x: tf.sin(x) + tf.pad(x[:, 1:], [[0, 0], [0, 1]]), count)
    x = tf.reshape(point(size=3 * width), [3, width])
    jacobian = sparse.jacobian(f, x)
    assert jacobian.passes == width
    count.assign(width)
    assert_matrix(jacobian(x), tf.reshape(tfgrads.jacobian(f, x), [3 * width] * 2), 1e-9)


def test_a_long_loop_is_not_followed_to_its_end():
    f = repeated(lambda x: x + tf.sin(x[:, ::-1]) / 1e9, 10**9)
    assert sparse.jacobian(f, rows(point())).pattern.nnz == 2 * SIZE


def test_the_hessian_of_a_long_map():
    f = lambda x: tf.reduce_sum(tf.map_fn(lambda r: tf.sin(r[0] * r[1]), x))
    assert sparse.hessian(f, tf.ones([50, 2])).pattern.nnz == 200


@pytest.mark.slow
def test_a_differential_equation_in_two_modes():
    x = tf.exp(point(size=3))
    jacobian = sparse.jacobian(lambda x: tfgrads.odeint(lambda _, y: -y * y, x, [0, 1])[-1], x)
    for mode in (modes.eager, modes.xla):
        assert_matrix(mode(jacobian)(x), np.diag((1 + x) ** -2), 1e-6)


def test_a_loop_that_reaches_a_new_element_late():
    step = lambda i, y: (i + 1, y + tf.where(tf.equal(i, 50), y[::-1], 0 * y))
    f = lambda x: tf.while_loop(lambda i, _: i < 60, step, (0, x))[1]
    assert_matrix(sparse.jacobian(f, point())(point()), by_rows(f, point()))


def test_shapes_that_follow_the_data_are_dense_inside_and_refused_outside():
    positive = lambda x: tf.boolean_mask(x[:5], x[:5] > 0)
    f = lambda x: tf.concat([[tf.reduce_sum(positive(x) ** 2)], x[5:]], 0)
    jacobian = sparse.jacobian(f, -point())
    assert_matrix(jacobian(point()), by_rows(f, point()))
    assert jacobian.pattern.nnz == SIZE
    with pytest.raises(ValueError, match="shapes do not depend on the data"):
        sparse.jacobian(positive, point())


def test_python_code_is_dense_among_its_own_elements():
    inner = lambda y: tf.ensure_shape(tf.py_function(lambda y: y * y[::-1], [y], y.dtype), [4])
    f = lambda x: tf.concat([inner(x[:4]), x[4:]], 0)
    with tfgrads.enabled():
        jacobian = sparse.jacobian(f, point())
        assert_matrix(jacobian(point()), by_rows(f, point()))
    assert jacobian.pattern.nnz == 16 + SIZE - 4


def test_a_rule_that_is_not_linear_gets_a_pass_for_each_row():
    clipped = tf.custom_gradient(lambda x: (x, lambda g: tf.clip_by_norm(g, 1.5)))
    f = lambda x: tf.concat([clipped(x[:3])] * 2, 0) * x[:6]
    assert_matrix(sparse.jacobian(f, point())(point()), by_rows(f, point()))


def test_a_stock_rule_that_is_right_only_in_reverse(either_switch):
    f = lambda x: tf.nn.max_pool2d(image(x), [3, 2], [2, 1], "SAME")
    for x in (point(), -tf.abs(point(1))):
        jacobian = sparse.jacobian(f, x)
        assert_matrix(jacobian(x), by_rows(f, x))
        assert either_switch or not any(x.is_forward for x in jacobian._compression.sweeps)


def test_the_pattern_follows_an_override():
    f = lambda x: tf.round(x[::-1]) * x
    jacobian = sparse.jacobian(f, point())
    assert jacobian.pattern.nnz == SIZE
    with tfgrads.override({"Round": lambda _, g: g}):
        assert_matrix(jacobian(point()), by_rows(f, point()))
        assert jacobian.pattern.nnz == 2 * SIZE


def test_our_own_functions_and_solvers():
    f = lambda x: tfgrads.linalg.expm(blocks(x)) * tfgrads.sparse.solve(SPARSE_BAND, x)[0]
    assert_matrix(sparse.jacobian(f, point())(point()), by_rows(f, point()), 1e-9)
    with tfgrads.enabled():
        special = lambda x: tf.math.igamma(tf.exp(x[1:]), tf.exp(x[:-1]))
        assert sparse.hessian(lambda x: tf.reduce_sum(special(x)), point()).passes == 3


def test_a_keras_network(either_switch):
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Input((12, 12, 1)),
            layers.Conv2D(2, 3, activation="gelu", padding="same"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Conv2D(2, 2, activation="silu"),
            layers.UpSampling2D(interpolation="bilinear"),
        ]
    )
    x = tf.cast(tf.reshape(point(size=288), [2, 12, 12, 1]), tf.float32)
    jacobian = sparse.jacobian(model, x)
    assert_matrix(jacobian(x), tf.reshape(tfgrads.jacobian(model, x), [400, 288]), 1e-5)
    assert jacobian.passes <= (80 if either_switch else 128)


def test_the_zeros_of_a_large_factor_are_given_up(monkeypatch):
    monkeypatch.setattr(wiring, "_MOST_TERMS", 8)
    for name in ("matrix", "running sum", "constant kernel"):
        jacobian, expected = sparse.jacobian(SMOOTH[name], point()), by_rows(SMOOTH[name], point())
        assert_matrix(jacobian(point()), expected)
        assert jacobian.pattern.nnz > np.count_nonzero(expected)


def test_a_dense_derivative_is_refused_before_it_is_built(monkeypatch):
    like = tf.TensorSpec([10**6], tf.float32)
    for f in (lambda x: x - tf.reduce_mean(x), tf.cumsum, lambda x: tf.gather(x, tf.argsort(x))):
        with pytest.raises(ValueError, match="f is not sparse"):
            sparse.jacobian(f, like)
    monkeypatch.setattr(patterns, "MOST_ENTRIES", SIZE**2)
    assert sparse.jacobian(tf.nn.softmax, point()).pattern.nnz == SIZE**2


@pytest.mark.slow
def test_a_million_unknowns_are_never_dense():
    x = point(size=10**6)
    jacobian = sparse.jacobian(
        lambda x: tf.concat([x[1:] * x[:-1] + x[0], [tf.reduce_sum(x)]], 0), x
    )
    assert jacobian.passes <= 5
    found, x, v = jacobian(x), x.numpy(), point(1, 10**6).numpy()
    matrix = scipy.sparse.coo_array((found.values, found.indices.numpy().T))
    np.testing.assert_allclose(
        matrix @ v, [*(v[1:] * x[:-1] + x[1:] * v[:-1] + v[0]), v.sum()], atol=1e-9
    )
