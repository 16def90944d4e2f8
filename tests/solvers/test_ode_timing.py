"""Steps that the state alone would not ask for: jumps, pulses, and derivatives that oscillate."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads import odeint

SLOPE = (1 - np.cos(50)) / 5


def forced(a):
    return odeint(lambda t, y: a * tf.sin(5 * t), tf.ones_like(a), [0, 10])[-1]


@pytest.mark.parametrize(
    ("steps", "dtype", "atol"),
    [
        ("reverse graph", tf.float64, 5e-8),
        ("reverse", tf.float32, 2e-5),
        ("forward graph", tf.float32, 2e-5),
    ],
)
def test_the_gradient_meets_the_tolerances_where_the_state_is_flat(steps, dtype, atol):
    """The slope swings by 0.4 on its way, so a few times rtol is as close as it can be held."""
    slope = modes.mix(forced, steps)
    for a in [0, 0.001] if "graph" in steps else [0]:
        np.testing.assert_allclose(slope(tf.constant(a, dtype)), SLOPE, atol=atol)


def test_float64_times_keep_their_precision_beside_a_float32_state():
    times = 1.7e9 + np.arange(3.0)
    found = odeint(lambda t, y: -y, tf.ones([]), times)
    np.testing.assert_allclose(found, np.exp(-np.arange(3)), 2e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too coarse"):
        odeint(lambda t, y: y * (t * 0), tf.ones([]), times)


def infusion(edges, **options):
    """y′ = 2 − y while the infusion runs, and −y otherwise."""
    f = lambda t, y: 2 * tf.cast((t > edges[0]) & (t < edges[1]), y.dtype) - y
    return odeint(f, np.float64(0), [0, 2, 5], **options)[-1]


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        pytest.param("reverse", {}, marks=pytest.mark.slow),
        ("reverse graph", {}),
        ("reverse graph", {"adjoint": "backsolve"}),
        pytest.param("reverse xla", {"method": "stiff"}, marks=pytest.mark.slow),
    ],
)
def test_gradients_reach_the_jumps(steps, options):
    slope = modes.mix(lambda edges: infusion(edges, jumps=edges[::-1], **options), steps)
    # Both inside; one at a requested time; and one past the end, which has no effect.
    for edges in [[3, 3.1], [2, 4], [1, 7]] if steps != "reverse" else [[4, 4.1]]:
        expected = [-2, 2] * np.exp(np.subtract(edges, 5)) * np.less(edges, 5)
        np.testing.assert_allclose(slope(tf.constant(edges, tf.float64)), expected, 1e-6)


def test_max_step_finds_a_pulse():
    found = modes.graph(lambda: infusion([3, 3.1], max_step=0.05))()
    np.testing.assert_allclose(found, 2 * (np.exp(-1.9) - np.exp(-2)), 1e-5)
