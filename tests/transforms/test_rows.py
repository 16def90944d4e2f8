"""Rows side by side agree with rows one by one, on both sides of each threshold."""

import subprocess
import sys
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tfgrads._core.ops.records import RECORDS
from tfgrads._transforms.rows import batch, steps

rng = np.random.default_rng(0)
RUNNERS = [modes.eager, modes.graph]


def one_by_one(f, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
    return tape.jacobian(y, x, experimental_use_pfor=False)


def through_pfor(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.jacobian(y, x)


def channels_first(*shape):
    def f(x):
        images = tf.sin(tf.reshape(x[: np.prod(shape)], shape))
        return tf.raw_ops.BiasAdd(value=images, bias=x[-3:], data_format="NCHW")

    return f


def sparse_sums(x):
    table = tf.reshape(x, [9, 3])
    return tf.sparse.segment_sum(table, [0, 8, 8, 3], [0, 0, 2, 3], num_segments=5)


ALTERNATING = rng.normal(size=(1, 2, 1, 2, 1))
# Functions of 27 numbers, most of which pfor's converters get wrong.
AWKWARD = {
    "roll": lambda x: tf.roll(tf.reshape(x, [3, 3, 3]), 1, -1),
    "fftshift": lambda x: tf.signal.fftshift(tf.reshape(x, [9, 3]), -2),
    "bias at rank 3": channels_first(3, 3, 3),
    "bias at rank 5": channels_first(1, 3, 3, 1, 3),
    "sparse sum": sparse_sums,
    "sparse mean": lambda x: tf.sparse.segment_mean(tf.reshape(x, [9, 3]), [0, 8, 3], [0, 0, 3]),
    "rank 5": lambda x: tf.reshape(x, [3, 1, 3, 1, 3]) * ALTERNATING,
    "clip": lambda x: tf.raw_ops.ClipByValue(
        t=x[:9], clip_value_min=x[9:18] - 1, clip_value_max=x[18:] + 1
    ),
}
X = tf.constant(rng.uniform(-2, 2, 27))


@pytest.mark.every_release
@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("name", AWKWARD)
def test_ops_that_are_awkward_to_stack(name, run):
    scales = lambda y: np.cos(np.arange(y.shape.num_elements()))
    flat = lambda y: tf.reshape(y, [-1])
    size = flat(AWKWARD[name](X)).shape[0]
    f = lambda x: tf.sin(tf.reshape(AWKWARD[name](x), [size])) * scales(tf.zeros(size))
    few, many = lambda x: f(x)[:9], lambda x: tf.tile(f(x), [4])
    loss = lambda x: tf.reduce_sum(f(x)) ** 2

    def everything(x):
        matrices = tfgrads.jacobian(few, x), tfgrads.jacobian(many, x), tfgrads.hessian(loss, x)
        return *matrices, tfgrads.laplacian(loss, x)

    second = one_by_one(modes.reverse(loss), X)
    expected = one_by_one(few, X), one_by_one(many, X), second, np.trace(second)
    for ours, right in zip(run(everything)(X), expected, strict=True):
        assert_allclose(ours, right, 1e-10, 1e-12)


@pytest.mark.every_release
@pytest.mark.parametrize("name", list(AWKWARD)[:6])
def test_a_tapes_jacobian_and_a_vectorized_map(name):
    f = lambda x: tf.sin(AWKWARD[name](x))
    assert_allclose(through_pfor(f, X), one_by_one(f, X), 1e-12)
    points = tf.stack([X, -X, X / 2])
    assert_allclose(tf.vectorized_map(f, points), list(map(f, points)), 1e-12)


@pytest.mark.parametrize("name", ["roll", "bias at rank 3", "sparse sum", "sparse mean"])
def test_with_the_rules_off(name):
    f = lambda x: tf.reshape(tf.sin(AWKWARD[name](x)), [-1])[:12]
    with tfgrads.enabled(False):
        assert_allclose(tfgrads.jacobian(f, X), one_by_one(f, X), 1e-12)


@pytest.mark.parametrize("jacobian", [tfgrads.jacobian, through_pfor])
def test_the_kernel_of_a_grouped_convolution_under_xla(jacobian):
    images, kernel = rng.normal(size=(1, 3, 3, 4)), tf.constant(rng.normal(size=(2, 2, 2, 4)))
    halves = lambda k: [
        tf.nn.conv2d(images[..., i : i + 2], k[..., i : i + 2], 1, "VALID") for i in (0, 2)
    ]
    found = modes.xla(lambda k: jacobian(lambda k: tf.nn.conv2d(images, k, 1, "VALID"), k))(kernel)
    assert_allclose(found, one_by_one(lambda k: tf.concat(halves(k), -1), kernel), 1e-10, 1e-12)


def image_layers(data_format):
    def f(images, kernel):
        y = tf.nn.conv2d(images, kernel, 1, "SAME", data_format)
        y = tf.nn.depthwise_conv2d(tf.sin(y), kernel, [1] * 4, "SAME", data_format)
        y = tf.nn.max_pool2d(y, 2, 1, "SAME", data_format)
        return tf.nn.avg_pool2d(y, 2, 1, "VALID", data_format)

    return f


@pytest.mark.parametrize("outputs", [9, 108], ids=["rows", "columns"])
def test_channels_first_images_under_xla(outputs):
    """A CPU may have no other kernels for this format. All the sizes are 3."""
    point = [tf.constant(rng.normal(size=shape), tf.float32) for shape in [(3,) * 4, (1, 2, 3, 3)]]
    to_first, to_last = (
        lambda x, order=order: tf.transpose(x, order) for order in ([0, 3, 1, 2], [0, 2, 3, 1])
    )
    flat = lambda y: tf.reshape(y, [-1])[:outputs]
    first = lambda x: flat(to_last(image_layers("NCHW")(to_first(x[0]), x[1])))
    last = lambda x: flat(image_layers("NHWC")(*x))
    found = modes.xla(lambda x: tfgrads.jacobian(first, x))(point)
    for ours, expected in zip(found, one_by_one(last, point), strict=True):
        assert_allclose(ours, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("run", [modes.graph, modes.xla])
def test_each_example_keeps_its_own_gradient_through_a_roll(run):
    w, examples = tf.Variable(rng.normal(size=9)), rng.normal(size=(9, 9))
    loss = lambda x: tf.reduce_sum(tf.roll(x, 1, -1) * w)
    found = run(lambda x: tfgrads.per_example_gradients(loss, w, x))(tf.constant(examples))
    assert_allclose(found, np.roll(examples, 1, -1))


def test_a_vectorized_map_rolls_each_example_by_its_own_shifts():
    images, shifts = rng.normal(size=(3, 3, 4)), np.array([[1, -1], [0, 5], [-4, 2]])
    roll = lambda example: tf.roll(*example, [-2, 1])
    traced = modes.graph(lambda *batch: tf.vectorized_map(roll, batch))
    graph = traced.get_concrete_function(tf.constant(images), tf.constant(shifts)).graph
    assert not any("While" in op.type for op in graph.get_operations())
    expected = [np.roll(x, shift, (0, 1)) for x, shift in zip(images, shifts, strict=True)]
    assert_allclose(traced(tf.constant(images), tf.constant(shifts)), expected)


@pytest.mark.parametrize(("count", "passes"), [(8, 8), (9, 2)])
def test_past_eight_rows_an_eager_rule_runs_for_the_first_and_is_traced_once(count, passes):
    calls = []
    counted = tf.custom_gradient(lambda x: (x, lambda g: calls.append(g) or g))
    x = tf.range(float(count))
    assert_allclose(tfgrads.jacobian(lambda x: counted(x) ** 2, x), np.diag(2 * x))
    assert len(calls) == passes


def test_an_eager_chunk_is_freed_before_the_next_without_the_garbage_collector():
    alive, stacked = [], batch.Batch.stacked

    def noting(self, x):
        assert [chunk for chunk in alive if chunk() not in (None, self)] == []
        alive.append(weakref.ref(self))
        return stacked(self, x)

    with mock.patch.object(batch.Batch, "stacked", noting):
        assert_allclose(tfgrads.jacobian(tf.sin, X, chunk_size=9), np.diag(np.cos(X)))
    assert len(alive) == 3


@pytest.mark.parametrize("run", RUNNERS)
def test_a_fault_in_the_vectorizer_is_not_hidden(run):
    with (
        mock.patch.object(steps, "at_once", side_effect=NameError("broken")),
        pytest.raises(NameError),
    ):
        run(lambda x: tfgrads.jacobian(tf.sin, x))(X)


@pytest.mark.parametrize(
    ("run", "count"),
    [(modes.eager, 65), (modes.graph, 64), (modes.graph, 65), (modes.xla, 8), (modes.xla, 9)],
)
def test_an_op_without_a_record_runs_once_for_each_row(run, count, monkeypatch):
    monkeypatch.delitem(RECORDS, "Cumsum")
    x = tf.constant(rng.normal(size=count))
    matrix = lambda x: tfgrads.jacobian(lambda x: tf.cumsum(x) * x, x)
    found, slope = run(lambda x: (matrix(x), modes.reverse(matrix)(x)))(x)
    assert_allclose(found, np.tril(np.outer(x, np.ones(count))) + np.diag(np.cumsum(x)), 1e-12)
    assert_allclose(slope, np.full(count, count + 1), 1e-12)


@pytest.mark.parametrize("count", [256, 257])
def test_many_examples_of_a_convolution(count):
    images, kernel = rng.normal(size=(count, 1, 3, 3, 1)), tf.Variable(np.ones((2, 2, 1, 1)))
    loss = lambda x: tf.reduce_sum(tf.nn.conv2d(x, kernel, 1, "VALID") ** 2) / 2
    found = modes.graph(lambda x: tfgrads.per_example_gradients(loss, kernel, x))(images)
    windows = np.lib.stride_tricks.sliding_window_view(images[:, 0, :, :, 0], (2, 2), (1, 2))
    expected = np.einsum("nij,nijkl->nkl", windows.sum((3, 4)), windows)
    assert_allclose(found[..., 0, 0], expected, 1e-10)


CALLS = {
    "call": modes.graph(lambda x: tf.sin(x) * tf.reduce_sum(x)),
    "compiled": modes.xla(lambda x: tf.sin(x) * tf.reduce_sum(x)),
    "unknown sizes": modes.dynamic(lambda x: tf.sin(x) * tf.reduce_sum(x)),
    "branch": modes.graph(
        lambda x: tf.cond(x[0] < 9, lambda: tf.sin(x), lambda: x) * tf.reduce_sum(x)
    ),
}


@pytest.mark.every_release
@pytest.mark.parametrize("run", RUNNERS)
@pytest.mark.parametrize("name", CALLS)
def test_rows_pass_through_calls_and_shared_branches_side_by_side(name, run):
    with mock.patch("tfgrads._transforms.rows.mapping.looped", side_effect=AssertionError):
        found = run(lambda x: tfgrads.jacobian(CALLS[name], x))(X)
    assert_allclose(found, np.sin(X)[:, None] + np.diag(np.cos(X) * np.sum(X)), 1e-12)


def test_a_size_that_follows_the_example_is_not_taken_from_the_first():
    w, examples = tf.Variable(1.0), np.tril(np.ones((9, 9), "float32"))
    loss = lambda x: w * tf.cast(tf.size(tf.where(x > 0)), tf.float32)
    found = modes.graph(lambda x: tfgrads.per_example_gradients(loss, w, x))(tf.constant(examples))
    assert_allclose(found, np.arange(1, 10))


@pytest.mark.parametrize("count", [8, 9])
def test_eager_python_runs_once_for_each_example(count):
    w, noise = tf.Variable(1.0), np.random.default_rng(1)
    found = tfgrads.per_example_gradients(lambda x: w * noise.normal(), w, tf.zeros(count))
    assert_allclose(found, np.random.default_rng(1).normal(size=count), 1e-6)


NOISES = {
    "gamma": lambda: tf.random.gamma([], 2.0, seed=3),
    "normal": lambda: tf.random.normal([], seed=3),
    "in a call": modes.graph(lambda: tf.random.gamma([], 2.0, seed=3)),
    "global seed": lambda: tf.random.gamma([], 2.0),
}


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize(("count", "chunk_size"), [(8, 1), (9, None), (9, 4)])
@pytest.mark.parametrize("name", NOISES)
def test_each_example_draws_its_own_seeded_noise(name, count, chunk_size, writes):
    keras.utils.set_random_seed(0)
    w, calls = tf.Variable(1.0), tf.Variable(0)

    def loss(_):
        if writes:
            calls.assign_add(1)
        return w * NOISES[name]()

    gradients = lambda: tfgrads.per_example_gradients(
        loss, w, tf.zeros(count), chunk_size=chunk_size
    )
    assert len(np.unique(modes.graph(gradients)())) == count
    assert calls == count * writes


@pytest.mark.slow
@pytest.mark.every_release
def test_an_eager_conditional_of_a_rule_needs_no_second_thread():
    program = """
import numpy as np, tensorflow as tf, tfgrads.register
tf.config.threading.set_inter_op_parallelism_threads(1)
x = tf.range(12, dtype=tf.float64)
found = tfgrads.jacobian(lambda x: tf.reduce_prod(tf.stack([tf.tile(x, [2])] * 2), 0), x)
np.testing.assert_allclose(found[:12], np.diag(2 * x))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
