"""Mixed partials of an elementwise op at many points, and their comparison with exact ones."""

import numpy as np
import tensorflow as tf

from tests.support import modes
from tfgrads._core.compiled import BUCKETS


def partial(f, wrt, points, dtype="float64"):
    """The derivative by the arguments `wrt` in turn. Short batches share one compilation."""
    derivative = modes.mix(f, "reverse " * len(wrt), wrt)
    points = np.array(points, dtype)
    batches = np.split(points, range(BUCKETS[0], len(points), BUCKETS[0]))
    return np.concatenate([derivative(*map(tf.constant, batch.T)) for batch in batches])


def assert_close_where_normal(actual, exact, rtol):
    """Relative error, wherever the exact value is a normal number of the actual one's dtype."""
    exact, limits = np.array(exact, float), np.finfo(actual.dtype)
    normal = (np.abs(exact) >= limits.tiny) & (np.abs(exact) <= limits.max)
    assert normal.mean() > 0.5
    np.testing.assert_allclose(actual[normal], exact[normal], rtol)
    assert not np.isnan(actual).any()
