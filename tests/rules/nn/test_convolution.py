"""Convolutions for many attributes, each gradient against the forward op it must be adjoint to."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.growth import normal
from tests.support.problem import on_tape


def assert_adjoint(f, x, w, run=lambda f: f):
    """For an f that is linear in each argument."""
    x, w = tf.constant(x), tf.constant(w)
    g, u, v = (tf.constant(normal(*t.shape, seed=5)) for t in (f(x, w), x, w))
    dx, dw = run(lambda *args: on_tape(lambda *a: ([f(*a)], [g], None), args)[0])(x, w)
    assert (dx.shape, dw.shape) == (x.shape, w.shape)
    actual, expected = [np.sum(dx * u), np.sum(dw * v)], [np.sum(f(u, w) * g), np.sum(f(x, v) * g)]
    np.testing.assert_allclose(actual, expected, 1e-9, 1e-10)


@pytest.mark.parametrize("seed", range(40))
def test_any_stride_dilation_padding_and_groups(seed):
    random = np.random.default_rng(seed)
    strides, dilations, taps = random.integers(1, 4, [3, 2]).tolist()
    batch, groups, depth, filters = random.integers(1, 4, 4).tolist()
    explicit = [[0, 0], *random.integers(0, 6, [2, 2]).tolist(), [0, 0]]
    padding = ["SAME", "VALID", explicit][seed % 3]
    dilations = dilations if seed % 4 else [1, 1]
    x = normal(batch, *random.integers(7, 10, 2), groups * depth)
    f = lambda x, w: tf.nn.conv2d(x, w, strides, padding, dilations=dilations)
    run = modes.dynamic if seed < 8 else lambda f: f
    assert_adjoint(f, x, normal(*taps, depth, groups * filters), run)


@pytest.mark.every_release
@pytest.mark.parametrize("run", [lambda f: f, modes.dynamic], ids=["eager", "dynamic"])
@pytest.mark.parametrize(("channels", "dilations"), [(2, 1), (4, 1), (2, 2), (4, 2)])
def test_an_empty_batch(channels, dilations, run):
    f = lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", dilations=dilations)
    assert_adjoint(f, normal(0, 4, 4, channels), normal(2, 2, 2, 2), run)


@pytest.mark.parametrize("depth", [2, 1], ids=["plain", "grouped"])
def test_the_jacobian_in_a_filter_with_explicit_padding(depth):
    x, w = tf.constant(normal(1, 3, 3, 2)), tf.constant(normal(2, 2, depth, 2))
    f = lambda w: tf.nn.conv2d(x, w, 2, [[0, 0], [2, 0], [0, 1], [0, 0]]) ** 2
    np.testing.assert_allclose(modes.jacobian(f)(w), modes.reverse(f)(w), 1e-10)


def test_the_jacobian_of_a_transposed_convolution_with_explicit_padding():
    x, w = tf.constant(normal(1, 3, 2, 2)), tf.constant(normal(2, 2, 1, 2))
    f = lambda w: (
        tf.nn.conv2d_transpose(x, w, [1, 4, 3, 1], 2, [[0, 0], [2, 0], [0, 1], [0, 0]]) ** 2
    )
    np.testing.assert_allclose(modes.jacobian(f)(w), modes.reverse(f)(w), 1e-10)


def test_channels_first_with_groups_under_xla():
    f = modes.xla(lambda x, w: tf.nn.conv2d(x, w, 2, "SAME", "NCHW"))
    assert_adjoint(f, normal(2, 4, 5, 4), normal(2, 3, 2, 6))


def test_a_fused_convolution_warns_of_its_wrong_value_for_a_batch():
    same = {"paddings": [[0, 0]] * 4, "mode": "REFLECT", "strides": [1] * 4, "padding": "VALID"}
    f = lambda x: tf.raw_ops.FusedPadConv2D(input=x, filter=tf.fill([1] * 4, 3.0), **same)
    with pytest.warns(UserWarning, match="later images"):
        np.testing.assert_array_equal(modes.reverse(f)(tf.ones([2, 2, 2, 1])), 3)
