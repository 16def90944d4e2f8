"""The one comparison of the suite. It has no absolute floor, so it fails at any scale."""

import numpy as np
import tensorflow as tf

from tests.support.problem import wide


def largest(structure):
    return max((np.max(np.abs(wide(x)), initial=0) for x in tf.nest.flatten(structure)), default=0)


def normal_range(dtype):
    dtype = tf.as_dtype(dtype).real_dtype
    tiny = np.finfo("float32" if dtype == tf.bfloat16 else dtype.name).tiny
    return float(tiny), float(np.float64(dtype.max))


def assert_close(actual, expected, rtol, noise=0.0, where="", scale=None):
    """Each tensor is within `rtol` of its own largest expected entry, plus the `noise`.

    With a `scale`, such as 0, each entry counts against the larger of itself and the scale. No
    entry goes unjudged: one that its dtype cannot hold must underflow or overflow too.
    """
    for found, e in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        a, e = wide(found), wide(e)
        assert a.shape == e.shape, where
        if scale is None:
            assert np.isfinite(e).all(), where
            np.testing.assert_allclose(a, e, rtol, rtol * largest(e) + noise, err_msg=where)
            continue
        tiny, top = normal_range(found.dtype)
        size = np.maximum(np.abs(e), scale)
        with np.errstate(all="ignore"):
            is_close = np.isfinite(e) & (np.abs(a - e) <= rtol * size + noise)
            underflows = (size < 2 * tiny) & (np.abs(a) < 4 * tiny)
            overflows = (np.abs(e) > top) & (a * np.sign(e) >= top)
        wrong = ~(is_close | underflows | overflows)
        assert not wrong.any(), (
            f"{where} entries {np.argwhere(wrong).T}: {a[wrong]}, not {e[wrong]}"
        )
