"""Wherever an array op runs, its gradient runs too and agrees with differences of the op."""

import numpy as np
import pytest
import tensorflow as tf

from tests.rules.array.uses import USES
from tests.support import modes
from tests.support.row import uniform

STEP = 2.0**-24


def value_and_gradients(use):
    """A loss in which every output has its own weight, and the loss's gradients."""

    def run(*args):
        floats = list(args[: len(use.shapes)])
        integers = args[len(floats) :] or map(tf.constant, use.integers)
        with tf.GradientTape() as tape:
            tape.watch(floats)
            y = use.f(*floats, *integers)
        weights = tf.reshape(tf.sin(tf.cast(tf.range(tf.size(y)) + 1, y.dtype)), tf.shape(y))
        gradients = tape.gradient(y, floats, weights)
        return tf.reduce_sum(tf.reshape(y * weights, [-1])), list(
            map(modes.dense, gradients, floats)
        )

    return run


def points(use, seed):
    return [tf.constant(uniform(*shape, seed=seed + i)) for i, shape in enumerate(use.shapes)]


def with_fed_integers(run, use):
    return lambda *floats: run(*floats, *map(tf.constant, use.integers))


RUNNERS = {
    "eager": lambda run, use: run,
    "dynamic": lambda run, use: modes.dynamic(run),
    "unranked": lambda run, use: with_fed_integers(modes.unranked(run), use),
    "xla": lambda run, use: modes.xla(run),
}


@pytest.mark.parametrize(
    ("use", "mode"),
    [
        pytest.param(use, mode, id=f"{use.name}-{mode}")
        for use in USES
        for mode in RUNNERS
        if mode not in use.without
    ],
)
def test_gradient_matches_differences(use, mode):
    run = RUNNERS[mode](value_and_gradients(use), use)
    x, directions = points(use, seed=0), points(use, seed=10)
    gradients = run(*x)[1]
    assert [g.shape for g in gradients] == [part.shape for part in x]
    ahead, behind = (
        run(*(part + h * v for part, v in zip(x, directions, strict=True)))[0]
        for h in (STEP, -STEP)
    )
    slope = sum(np.vdot(g, v) for g, v in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(slope, (ahead - behind) / (2 * STEP), rtol=1e-6, atol=1e-6)
