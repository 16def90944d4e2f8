"""Compare a function's first two derivatives with differences, wherever it has them."""

import contextlib

import numpy as np
import tensorflow as tf

from tests.support.modes import dense

RIGHT, NOT_SMOOTH = "right", "not smooth"
_NEAR = 2e-4
# Steps, each with its tolerance. The longer ones are for what computes in single precision.
_STEPS = (1e-3, 4e-5), (2e-3, 1e-2), (2e-2, 2e-2)
_NODES = np.arange(5.0)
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


def verdict(f, point):
    """RIGHT, NOT_SMOOTH, or what is wrong with the derivatives of the scalar f at the point."""
    random = np.random.default_rng(1)
    u, v = (
        [random.uniform(0.3, 1, x.shape) * random.choice([-1, 1], x.shape) for x in point]
        for _ in range(2)
    )
    value, *actual = _derivatives(f, point, u)
    if not np.isfinite(value):
        return NOT_SMOOTH
    before, after = (_value(f, point, u, t) for t in (-_NEAR, _NEAR))
    central = (after - before) / (2 * _NEAR), (after - 2 * value + before) / _NEAR**2
    if np.allclose(actual, central, 1e-5, 1e-5):
        return RIGHT
    found = NOT_SMOOTH
    for step, tolerance in _STEPS:
        sides = _sides(f, point, u, step)
        expected, slack = sides.mean(0), tolerance * np.maximum(1, np.abs(sides[0]))
        is_smooth = np.logical_and.accumulate(np.abs(sides[0] - sides[1]) < slack)
        error = np.nan_to_num(np.abs(actual - expected), nan=np.inf)
        if (is_smooth & (error > slack)).any():
            bend = _bend(f, point, u, v, step)
            is_smooth &= np.logical_and.accumulate(bend < 4 * slack)
            for k in np.flatnonzero(is_smooth & (error > slack + 10 * bend)):
                return f"order {k + 1} is {actual[k]:.6g}, not {expected[k]:.6g}"
        if is_smooth[0] and error[0] < slack[0]:
            found = RIGHT
            if is_smooth[1]:
                break
    return found


def _bend(f, point, u, v, step):
    """How far from smooth f is across lines: slopes must add, and curvatures as squares do."""
    plus, minus = ([a + sign * b for a, b in zip(u, v, strict=True)] for sign in (1, -1))
    sides = np.array([_sides(f, point, direction, step) for direction in (u, v, plus, minus)])
    gaps = [sides[:, 0] - sides[:, 1], sides[2] + sides[3] - 2 * sides[0] - [0, 2] * sides[1]]
    gaps.append(
        sides[0] - _sides(f, point, u, step / 2)
    )  # An odd jump looks alike from both sides.
    return np.abs(np.concatenate(gaps)).max(0)


def _value(f, point, direction, t):
    try:
        return float(f(*(tf.constant(x + t * d) for x, d in zip(point, direction, strict=True))))
    except tf.errors.InvalidArgumentError:  # Outside its domain.
        return np.nan


def _sides(f, point, direction, step):
    """The first two derivatives along the direction, from the left and from the right."""
    nodes = range(1 - len(_NODES), len(_NODES))
    values = np.array([_value(f, point, direction, k * step) for k in nodes])
    middle = len(_NODES) - 1
    with np.errstate(invalid="ignore"):
        sides = (values[middle::-1], -step), (values[middle:], step)
        return np.array([_ONE_SIDED @ (y - y[0]) / [h, h * h] for y, h in sides])


def _derivatives(f, point, direction):
    """The value and two derivatives along the direction. NaN stands for one that raises."""
    xs, found = list(map(tf.constant, point)), []

    def up_to(order):
        if not order:
            return found.append(f(*xs))
        with tf.GradientTape() as tape:
            tape.watch(xs)
            up_to(order - 1)
        gradients = zip(tape.gradient(found[-1], xs), xs, direction, strict=True)
        found.append(sum(tf.reduce_sum(dense(g, x) * d) for g, x, d in gradients))

    with contextlib.suppress(tf.errors.InvalidArgumentError, LookupError, NotImplementedError):
        up_to(2)
    return [*map(float, found), *[np.nan] * (3 - len(found))]
