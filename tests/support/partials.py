"""Mixed partials of an elementwise op at many points."""

import numpy as np
import tensorflow as tf

from tests.support import modes
from tfgrads._core.primitives.compiled import BUCKETS


def by(f, wrt):
    """The derivative by the arguments `wrt` in turn, on nested tapes."""
    return modes.mix(f, "reverse " * len(wrt), wrt)


def partial(f, wrt, points, dtype="float64"):
    """That derivative at the points. Short batches share one compilation."""
    points = np.array(points, dtype)
    batches = np.split(points, range(BUCKETS[0], len(points), BUCKETS[0]))
    return np.concatenate([by(f, wrt)(*map(tf.constant, batch.T)) for batch in batches])
