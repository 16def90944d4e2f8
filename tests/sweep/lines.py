"""Compare a function's first two derivatives with differences, wherever it has them."""

import numpy as np
import tensorflow as tf

from tests.support.modes import dense

# A step and the tolerance that goes with it, for double precision and for single.
FINE, COARSE = (1e-3, 1e-5), (2e-2, 1e-2)
_NODES = np.arange(6.0)
_ONE_SIDED = np.linalg.inv(np.vander(_NODES, increasing=True))[1:3] * [[1], [2]]


def points(shapes):
    """By name, a generic point and the special ones."""
    random = np.random.default_rng(0)
    spaced = lambda n: random.permutation(np.linspace(0.15, 0.85, n + 1)[:n])
    generic = [(spaced(int(np.prod(s))) + random.uniform(0, 0.05)).reshape(s) for s in shapes]
    each = lambda change: [change(x) for x in generic]
    is_first = lambda x, count: np.arange(x.size).reshape(x.shape) < count
    found = {
        "a generic point": generic,
        "a negative point": each(np.negative),
        "0": each(np.zeros_like),
        "1": each(np.ones_like),
        "one 0": each(lambda x: np.where(is_first(x, 1), 0, x)),
        "a tie": each(lambda x: np.where(is_first(x, 2), 0.95, x)),
        "all tied": each(lambda x: np.full_like(x, 0.4)),
    }
    if any(len(s) == 2 for s in shapes):
        found["the identity"] = each(lambda x: np.eye(*x.shape) if x.ndim == 2 else x)
    if len(shapes) > 1:
        like_first = lambda x, sign: sign * generic[0] if x.shape == shapes[0] else x
        found["equal arguments"] = each(lambda x: like_first(x, 1))
        found["opposite arguments"] = [generic[0], *(like_first(x, -1) for x in generic[1:])]
        for i, x in enumerate(generic):
            for value in (0, 1):
                changed = [*generic[:i], np.full_like(x, value), *generic[i + 1 :]]
                found[f"{value} in argument {i}"] = changed
    return found


def summed(result):
    """A weighted sum of a result's floats, or None if it has none."""
    parts = []
    for y in tf.nest.flatten(result, expand_composites=True):
        if tf.is_tensor(y) and (y.dtype.is_floating or y.dtype.is_complex):
            parts += [tf.math.real(y), tf.math.imag(y)] if y.dtype.is_complex else [y]
    weights = lambda y: np.cos(np.arange(y.shape.num_elements()) ** 2 + 0.5).reshape(y.shape)
    return sum(tf.reduce_sum(tf.cast(y, tf.float64) * weights(y)) for y in parts) if parts else None


def fault(f, point):
    """What is wrong with the derivatives of the scalar f, if it is smooth at the point."""
    random = np.random.default_rng(1)
    u, v = ([random.uniform(-1, 1, x.shape) for x in point] for _ in range(2))
    if not np.isfinite(_value(f, point)):
        return None
    actual = _derivatives(f, point, u)
    for step, tolerance in (FINE, COARSE):
        along = lambda direction, step=step: _sides(f, point, direction, step)
        left, right = along(u)
        slack = tolerance * np.maximum(1, np.abs(right))
        if not abs(left[0] - right[0]) < slack[0]:
            continue
        is_wrong = ~(np.abs(actual - right) < 4 * slack)
        if not is_wrong.any():
            return None
        # Smooth on one line is not enough: the slopes must add, and the curvatures as squares do.
        plus, minus = ([a + sign * b for a, b in zip(u, v, strict=True)] for sign in (1, -1))
        sides = np.array([(left, right), along(v), along(plus), along(minus)])
        gaps = [sides[:, 0] - sides[:, 1]]
        gaps += [sides[2] + sides[3] - 2 * sides[0] - [0, 2] * sides[1]]
        is_smooth = np.logical_and.accumulate(np.abs(np.concatenate(gaps)).max(0) < 4 * slack)
        for order in np.flatnonzero(is_wrong & is_smooth):
            return f"order {order + 1} is {actual[order]:.6g}, not {right[order]:.6g}"
        if step == FINE[0] and is_smooth[0] and abs(left[1] - right[1]) < 1e4 * slack[1]:
            return None
    return None


def _value(f, point):
    try:
        return float(f(*map(tf.constant, point)))
    except (tf.errors.InvalidArgumentError, ValueError):  # Outside its domain.
        return np.nan


def _sides(f, point, direction, step):
    """The first two derivatives along the direction, from the left and from the right."""
    at = lambda t: _value(f, [x + t * d for x, d in zip(point, direction, strict=True)])
    values = np.array([at(k * step) for k in range(1 - len(_NODES), len(_NODES))])
    middle = len(_NODES) - 1
    with np.errstate(invalid="ignore"):
        sides = (values[middle::-1], -step), (values[middle:], step)
        return [_ONE_SIDED @ (y - y[0]) / [h, h * h] for y, h in sides]


def _derivatives(f, point, direction):
    xs = list(map(tf.constant, point))

    def slope(g):
        def along():
            with tf.GradientTape() as tape:
                tape.watch(xs)
                y = g()
            found = zip(tape.gradient(y, xs), xs, direction, strict=True)
            slopes.append(sum(tf.reduce_sum(dense(g, x) * d) for g, x, d in found))
            return slopes[-1]

        return along

    slopes = []
    try:
        slope(slope(lambda: f(*xs)))()
    except (tf.errors.InvalidArgumentError, LookupError, NotImplementedError):
        slopes += [np.nan] * (2 - len(slopes))
    return np.array(list(map(float, slopes)))
