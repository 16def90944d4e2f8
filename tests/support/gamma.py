"""The incomplete gamma functions and gamma samples in mpmath, and points to check them at."""

import functools

import mpmath as mp
import numpy as np
import scipy.special

from tests.support.oracle import derivative

A, X = range(2)
DIGITS = 80
SHAPES = [1e-3, 0.1, 1, 3, 9.99, 10, 300, 1e6]
FAR_TAILS = [
    (1e-3, 1e-30),
    (2, 1e-20),
    (50, 0.5),
    (3, 60),
    (1e4, 1.1e4),
    (1e4, 9e3),
    (1e5, 99e3),
]


def log_density(a, x):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a)


@functools.cache
def tails(a, x):
    """P and Q, each to `DIGITS` digits."""
    if x > 2 * a + 400:
        upper = mp.gammainc(a, x, mp.inf, regularized=True)
        return 1 - upper, upper
    lost = int(-log_density(a, x) / 2) if x > a else 0
    with mp.workdps(DIGITS + max(lost, 0) + max(-int(mp.log10(a)), 0)):
        lower = mp.exp(log_density(a, x)) * x / a * mp.hyp1f1(1, a + 1, x, maxterms=10**7)
        return lower, 1 - lower


def lower(a, x):
    return tails(a, x)[0]


def log_lower(a, x):
    p, q = tails(a, x)
    return mp.log(p) if p < q else mp.log1p(-q)


def log_upper(a, x):
    p, q = tails(a, x)
    return mp.log(q) if q < p else mp.log1p(-p)


def lower_derivative(wrt, a, x):
    """A derivative of P, taken of the smaller tail so that it keeps its digits."""
    return derivative(lower if x < a else lambda a, x: -tails(a, x)[1], wrt, a, x)


def sample_slope(a, x):
    with mp.workdps(DIGITS):
        return -lower_derivative([A], a, x) / mp.exp(log_density(mp.mpf(a), mp.mpf(x)))


def quantile_grid(shapes, tail_masses=(1e-9, 1e-3, 0.3)):
    """Pairs (a, x) in both tails of each shape, where x is a normal float64."""
    a, mass = (v.ravel() for v in np.meshgrid(shapes, tail_masses))
    x = np.concatenate([scipy.special.gammaincinv(a, mass), scipy.special.gammainccinv(a, mass)])
    return np.stack([np.tile(a, 2), x], 1)[x > 1e-307]


def seams(shapes):
    """Pairs (a, x) on both sides of where one expansion hands over to the next."""
    edges = [(a, x) for a in shapes for x in ([4 + 0.4 * a] if a < 10 else [0.36 * a, 2.2 * a])]
    return np.array([(a, x * side) for a, x in edges for side in (0.9999, 1.0001)])


def checked_points(*extra):
    """The quantiles, seams and far tails, rounded so that float32 holds those in its range."""
    points = np.concatenate([quantile_grid(SHAPES), seams(SHAPES[:-1]), FAR_TAILS, *extra])
    return np.where(points > 1e-37, points.astype(np.float32), points)


def held_by(dtype, points):
    """The points whose arguments are normal numbers of the dtype."""
    return points[(points >= np.finfo(dtype).tiny).all(1)]
