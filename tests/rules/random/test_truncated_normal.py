import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tests.support import modes
from tests.support.sampling import assert_truncated_normal_derivatives, gradients

INF = np.inf
POINTS = [
    (0.5, 2, 0, 3),
    (0, 1, 0, INF),
    (1, 3, -INF, 2),
    (0, 1, -INF, 1e4),
    (0, 1, 9, INF),
    (0, 1, -41, -40),
    (2, 0.5, 22, INF),
    (0, 1, 1, 1 + 2**-10),
    (0, 1, 40, 40 + 2**-10),
]


def sample(*parameters, shape=None):
    shape = tf.shape(parameters[0]) if shape is None else shape
    return tf.random.stateless_parameterized_truncated_normal(shape, [1, 2], *parameters)


def columns(points, dtype):
    return [tf.constant(column, dtype) for column in np.array(points, float).T]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-10)])
def test_two_orders_in_tails_on_narrow_intervals_and_with_infinite_bounds(dtype, tolerance):
    found = gradients(sample, columns(POINTS, dtype), 2)
    assert_truncated_normal_derivatives(found, POINTS, tolerance)


def test_third_order():
    points = [POINTS[0], POINTS[6]]
    found = gradients(sample, columns(points, "float64"), 3)
    assert_truncated_normal_derivatives(found, points, 1e-10)


def test_half_precision():
    points = POINTS[:7]
    found = gradients(sample, columns(points, "float16"), 1)
    assert {x.dtype for x in found.values()} == {tf.float16}
    assert_truncated_normal_derivatives(found, points, 1e-3, smallest=2**-24)


def test_forward_mode_with_infinite_bounds():
    args = columns(POINTS, "float64")
    for index in range(4):
        expected = modes.reverse(sample, index)(*args)
        np.testing.assert_allclose(modes.forward(sample, index)(*args), expected, 1e-14)


@pytest.mark.parametrize("run", [lambda f: f, modes.unranked], ids=["eager", "unranked"])
def test_broadcast_parameters_collect_the_slopes_of_their_samples(run):
    shapes = [(2, 1), (3,), (), (1, 3)]
    args = [tf.fill(shape, np.float64(x)) for shape, x in zip(shapes, POINTS[0], strict=True)]
    slopes = lambda *x: gradients(lambda *x: sample(*x, shape=[4, 2, 3]), x, 1)
    samples, *found = run(lambda *x: list(slopes(*x).values()))(*args)
    mean, stddev, low, high = POINTS[0]
    t, alpha, beta = ((x - mean) / stddev for x in (samples.numpy(), low, high))
    u, density = stats.truncnorm.cdf(t, alpha, beta), stats.norm.pdf
    in_low, in_high = (1 - u) * density(alpha) / density(t), u * density(beta) / density(t)
    exact = [
        (1 - in_low - in_high).sum((0, 2))[:, None],
        (t - alpha * in_low - beta * in_high).sum((0, 1)),
        in_low.sum(),
        in_high.sum((0, 1))[None],
    ]
    for slope, expected in zip(found, exact, strict=True):
        assert slope.shape == expected.shape
        np.testing.assert_allclose(slope, expected, 1e-12)
