"""The proof that examples are apart, beside the whole Jacobian from a tape, entry by entry."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tfgrads._calls.convention import Target
from tfgrads._transforms import independence, separation
from tfgrads._transforms.taylor import directions

rng = np.random.default_rng(0)
# All axes have one size, so that no shape gives away an axis that has moved.
X, C = (tf.constant(rng.normal(size=(2, 2, 2)), tf.float32) for _ in range(2))
W, KERNEL = C[0], tf.stack([C, C * C])
TILED = lambda x: tf.tile(x[..., None], [1, 1, 1, 2])
layers = keras.Sequential(
    [keras.Input([2, 2]), keras.layers.Dense(2, "gelu"), keras.layers.LayerNormalization()]
)

# Each function, with the most first axes that can be its batch.
FUNCTIONS = {
    "elementwise": (lambda x: tf.tanh(x) * x + C, 3),
    "silu": (tf.nn.silu, 3),
    "where": (lambda x: tf.where(x > 0, x, tf.sin(x)), 3),
    "select": (lambda x: tf.compat.v1.where([True, False], x, x * x), 3),
    "add_n": (lambda x: tf.add_n([x, C, x * x]), 3),
    "stopped": (lambda x: x * tf.stop_gradient(tf.reduce_sum(x)), 3),
    "bias": (lambda x: tf.nn.bias_add(x, W[0]), 3),
    "as the bias": (lambda x: tf.nn.bias_add(x, x[:, 0, 0]), 0),
    "moved by broadcasting": (lambda x: x + x[:, 0], 0),
    "broadcast": (lambda x: tf.broadcast_to(x[:, :, :1], [2, 2, 2]), 2),
    "broadcast to the left": (lambda x: tf.broadcast_to(x, [2, 2, 2, 2]), 0),
    "reshape": (lambda x: tf.reshape(x, [2, 4]), 1),
    "reshape and back": (lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [8])), x.shape), 0),
    "squeeze": (lambda x: tf.squeeze(tf.expand_dims(x, 2), 2), 3),
    "folded": (lambda x: tf.reshape(tf.reshape(x, [4, 2]) @ W, x.shape), 2),
    "cut across": (lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [1, 2, 4]), 2), x.shape), 1),
    "regrouped": (lambda x: tf.reshape(tf.tile(tf.reshape(x, [1, 8]), [2, 1]), [2, 2, 4]), 0),
    "times a matrix": (lambda x: x @ W, 2),
    "a matrix times": (lambda x: W @ x, 1),
    "adjoint": (lambda x: tf.matmul(x, W, adjoint_a=True), 1),
    "by itself": (lambda x: x @ x, 1),
    "rows": (lambda x: x[:, 0] @ W, 1),
    "columns": (lambda x: tf.matmul(x[:, 0], W, transpose_a=True), 0),
    "right factor": (lambda x: W @ x[:, 0], 0),
    "gram": (lambda x: tf.matmul(x[:, 0], x[:, 0], transpose_b=True), 0),
    "rows times a batch": (lambda x: x[:, 0] @ C, 0),
    "einsum": (lambda x: tf.einsum("abc,cd->abd", x, W), 2),
    "einsum of two": (lambda x: tf.einsum("abc,acb->abc", x, x), 1),
    "einsum over the batch": (lambda x: tf.einsum("abc,ad->dbc", x, W), 0),
    "einsum with dots": (lambda x: tf.einsum("...a,a...->...", x, x), 0),
    "softmax": (tf.nn.softmax, 2),
    "log_softmax": (tf.nn.log_softmax, 2),
    "transpose": (lambda x: tf.transpose(x, [0, 2, 1]), 1),
    "transposed batch": (lambda x: tf.transpose(x, [1, 0, 2]), 0),
    "index": (lambda x: x[:, :, 0], 2),
    "dots": (lambda x: x[..., ::-1], 2),
    "dots and a new axis": (lambda x: x[..., None, ::-1, 0], 1),
    "dots for nothing": (lambda x: x[..., 0, :, :], 0),
    "reversed": (lambda x: x[::-1], 0),
    "first": (lambda x: x[0], 0),
    "masked first": (lambda x: tf.strided_slice(x, [0], [1], [1], 1, 1, shrink_axis_mask=1), 0),
    "slice": (lambda x: tf.slice(x, [0, 0, 1], [2, 2, 1]), 2),
    "tile": (lambda x: tf.tile(x, [1, 2, 1]), 1),
    "pad": (lambda x: tf.pad(x, [[0, 0], [0, 0], [1, 0]]), 2),
    "mirror": (lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 0]], "REFLECT"), 1),
    "padded with an entry": (
        lambda x: tf.pad(x, [[0, 0]] * 2 + [[1, 0]], constant_values=x[0, 0, 0]),
        0,
    ),
    "convolution": (lambda x: tf.nn.conv2d(TILED(x), KERNEL, 1, "SAME"), 1),
    "as the kernel": (lambda x: tf.nn.conv2d(KERNEL, TILED(x), 1, "SAME"), 0),
    "depthwise": (lambda x: tf.nn.depthwise_conv2d(TILED(x), KERNEL, [1] * 4, "SAME"), 1),
    "average pool": (lambda x: tf.nn.avg_pool2d(TILED(x), 2, 1, "SAME"), 1),
    "max pool": (lambda x: tf.nn.max_pool2d(TILED(x), 2, 1, "SAME"), 1),
    "keras": (layers, 2),
}
ALONG_AN_AXIS = {
    **{f.__name__: f for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_prod)},
    "norm": tf.math.reduce_euclidean_norm,
    "cumsum": tf.cumsum,
    "cumprod": tf.math.cumprod,
    "reverse": lambda x, axis: tf.reverse(x, [axis]),
    "gather": lambda x, axis: tf.gather(x, [1, 0], axis=axis),
    "unstack": lambda x, axis: tf.unstack(x, axis=axis)[1],
    "stack": lambda x, axis: tf.stack([x, x * x], axis - (axis < 0)),
    "swapped halves": lambda x, axis: tf.concat(tf.split(x, 2, axis)[::-1], axis),
}
for name, f in ALONG_AN_AXIS.items():
    for axis in (0, 1, -3, -1):
        FUNCTIONS[f"{name} {axis}"] = (lambda x, f=f, axis=axis: f(x, axis), axis % 3)


def is_proved(f, x, batch_dims=1, run=modes.eager):
    proof = lambda x: separation.are_proved_apart(
        directions.observed(Target(f, x)), x.shape[:batch_dims]
    )
    return bool(run(proof)(x))


def whole_jacobian(f, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
        entries = tf.unstack(tf.reshape(y, [-1]))
    return np.reshape([modes.dense(tape.gradient(e, x), x) for e in entries], y.shape + x.shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_proved_holds(name):
    f, most = FUNCTIONS[name]
    with tfgrads.enabled():
        for run in (modes.eager, modes.graph):
            assert [is_proved(f, X, n, run) for n in (1, 2, 3)] == [n <= most for n in (1, 2, 3)]
    count = 2**most
    blocks = whole_jacobian(f, X).reshape(count, -1, count, 8 // count).transpose(0, 2, 1, 3)
    assert not blocks[~np.eye(count, dtype=bool)].any()


mixing = tf.custom_gradient(lambda x: (x, lambda g: g[::-1]))
WHOLE = tf.Variable(0)
HIDDEN = {
    "custom rule": mixing,
    "call": tf.function(lambda x: x[::-1]),
    "conditional": lambda x: tf.cond(WHOLE < 1, lambda: x[::-1], lambda: x),
    "loop": lambda x: tf.while_loop(lambda _: True, lambda y: [y[::-1]], [x], maximum_iterations=1)[
        0
    ],
    "unknown op": lambda x: tf.roll(x, 1, 0),
    "axis in a variable": lambda x: tf.cumsum(x, WHOLE),
    "python": lambda x: tf.reshape(tf.py_function(lambda x: x[::-1], [x], x.dtype), x.shape),
    "checkpoint": tf.recompute_grad(mixing),
}


@pytest.mark.parametrize("rules", [False, True])
@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize("name", HIDDEN)
def test_what_the_proof_cannot_read_defeats_it(name, run, rules):
    with tfgrads.enabled(rules):
        assert not is_proved(lambda x: tf.sin(HIDDEN[name](x * x)), X, 1, run)


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize(("op", "f"), [("Sin", tf.sin), ("Floor", tf.floor)])
def test_an_overridden_rule_defeats_it(op, f, run):
    assert is_proved(lambda x: x + f(x), X, 1, run)
    with tfgrads.override({op: lambda _, g: g[::-1]}):
        assert not is_proved(lambda x: x + f(x), X, 1, run)


@pytest.mark.parametrize(("rows", "expected"), [(6, True), (4, False), (3, False), (12, True)])
def test_rows_that_straddle_two_examples_defeat_it(rows, expected):
    f = lambda x: tf.reshape(tf.cumsum(tf.reshape(x, [rows, -1]), 1), x.shape)
    assert is_proved(f, tf.ones([6, 4])) == expected


def test_a_pool_over_the_batch_defeats_it():
    pool = lambda x: tf.nn.avg_pool2d(TILED(x), [2, 1, 1, 1], 1, "SAME")
    proofs = []
    modes.xla(lambda x: proofs.append(is_proved(pool, x))).get_concrete_function(X)
    assert proofs == [False]


def test_a_batch_of_unknown_size_defeats_it():
    assert not is_proved(tf.sin, X, 1, modes.dynamic)


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize("make", [tf.identity, tf.Variable])
def test_a_closure_is_checked(make, run):
    x = make(X)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="affect one another"):
        run(lambda: tfgrads.jacobian(lambda: tf.cumsum(x), x, 1))()


def test_every_leaf_is_read():
    with pytest.raises(ValueError, match="affect one another"):
        tfgrads.jacobian(lambda x: [x[0], x[0] * tf.cumsum(x[1])], [X, C], 1)


@pytest.mark.parametrize("run", [modes.eager, modes.graph, modes.xla])
def test_a_proof_saves_the_passes(run):
    f = lambda x: tf.sin(x @ W)
    both = lambda x: (tfgrads.jacobian(f, x, 1), tfgrads.laplacian(f, x, 1))
    with (
        mock.patch.object(independence, "if_independent", side_effect=AssertionError),
        mock.patch.object(directions, "if_independent", side_effect=AssertionError),
    ):
        slopes, sums = run(both)(X[0])
    assert_allclose(slopes, np.cos(X[0] @ W)[:, :, None] * W.numpy().T, 1e-5)
    assert_allclose(sums, -np.sin(X[0] @ W) * np.sum(W * W, 0), 1e-5)
