"""The suite's one source of exact derivatives: central differences in mpmath."""

import itertools
import math

import mpmath as mp
import numpy as np


def derivative(f, wrt, *point, digits=80, sizes=None):
    """The derivative of f by the arguments `wrt` in turn, as an mpmath number.

    A step is 2^(−digits/2) of its argument's size, so the relative error is about 10^(−0.3 digits)
    up to fourth order. `sizes(*point)` gives other sizes. An infinite argument has slope 0.
    """
    with mp.workdps(digits):
        point = list(map(mp.mpf, point))
        lengths = sizes(*point) if sizes else [abs(x) if 0 < abs(x) < mp.inf else 1 for x in point]
        steps = [mp.ldexp(length, -(digits // 2)) for length in lengths]
        orders = [list(wrt).count(i) for i in range(len(point))]
        terms = []
        for back in itertools.product(*(range(n + 1) for n in orders)):
            axes = list(zip(point, steps, orders, back, strict=True))
            weight = math.prod((-1) ** k * math.comb(n, k) for *_, n, k in axes)
            terms.append(weight * f(*(x + (n - 2 * k) * h for x, h, n, k in axes)))
        total = mp.fsum(terms)
        is_rounding = abs(total) < 256 * mp.eps * max(map(abs, terms))
        return mp.mpf(0) if is_rounding else total / mp.fprod(2 * steps[i] for i in wrt)


def exact(f, wrt, points, **options):
    """`derivative` at each of the points, in double precision."""
    points = np.array(points, float).tolist()
    return np.array([float(derivative(f, wrt, *point, **options)) for point in points])
