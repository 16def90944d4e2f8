"""Where the accuracy sweep looks, and the exact derivatives there, from mpmath."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import mpmath as mp
import numpy as np
import scipy.special

Point = tuple[float, ...]
Wrt = tuple[int, ...]  # An argument's index for each order.

DIGITS = 100
STEP = 2.0**-83
TAIL_MASSES = (1e-9, 1e-3, 0.3)


@dataclasses.dataclass(frozen=True)
class Case:
    """A function, its arguments' names, and the leading ones among them that get a row."""

    name: str
    arguments: Sequence[str]
    points: Sequence[Point]
    exact: Callable[[Point, Wrt], mp.mpf]
    rows: int = 1


def differences(f: Callable[..., mp.mpf], room: Callable[..., Point] | None = None) -> Callable:
    """Derivatives of f by forward differences, in steps far below each argument's `room`."""
    value = functools.cache(f)

    def derivative(point: Point, wrt: Wrt) -> mp.mpf:
        sizes = room(*point) if room else point

        def difference(at: list[mp.mpf], wrt: Wrt) -> mp.mpf:
            if not wrt:
                return value(*at)
            ahead = [x + mp.mpf(sizes[i]) * STEP * (i == wrt[0]) for i, x in enumerate(at)]
            return difference(ahead, wrt[1:]) - difference(at, wrt[1:])

        with mp.workdps(DIGITS):
            start = list(map(mp.mpf, point))
            change = difference(start, wrt)
            if len(wrt) > 1 and abs(change) < 1e-20 * STEP * abs(difference(start, wrt[1:])):
                return mp.mpf(0)  # All that is left is the error of the difference.
            return change / mp.fprod(mp.mpf(sizes[i]) * STEP for i in wrt)

    return derivative


@functools.cache
def igamma(a: mp.mpf, x: mp.mpf) -> mp.mpf:
    series = mp.hyp1f1(1, a + 1, x, maxterms=10**7)
    return mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * series


def gamma_sample(point: Point, wrt: Wrt) -> mp.mpf:
    """The slope of x in a at a fixed P(a, x), and that slope's partials."""
    partial = functools.partial(differences(igamma), point)
    with mp.workdps(DIGITS):
        slope = -partial((0,)) / partial((1,))
        if len(wrt) == 1:
            return slope
        return -(partial((0, wrt[1])) + slope * partial((1, wrt[1]))) / partial((1,))


def betainc(a: mp.mpf, b: mp.mpf, x: mp.mpf) -> mp.mpf:
    """By the continued fraction, since mpmath's own series does not converge at large shapes."""
    if x > (a + 1) / (a + b + 2):
        return 1 - betainc(b, a, 1 - x)
    fraction, ahead, behind = mp.mpf(1), mp.mpf(1), mp.mpf(0)
    for n in itertools.count(1):
        m = n // 2
        term = (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n))
        ahead, behind = 1 + term / ahead, 1 / (1 + term * behind)
        fraction *= ahead * behind
        if abs(ahead * behind - 1) < 1e5 * mp.eps:
            return x**a * (1 - x) ** b / (a * mp.beta(a, b) * fraction)
    raise AssertionError


def zeta(s: mp.mpf, q: mp.mpf) -> mp.mpf:
    with mp.extradps(max(int(s * mp.log10(q)), 0)):  # mpmath's tolerance is absolute.
        return mp.zeta(s, q)


def von_mises_cdf(kappa: mp.mpf, x: mp.mpf) -> mp.mpf:
    """Its Fourier series, summed from the far end with the ratios of Bessel functions."""
    ratio = total = mp.mpf(0)
    for n in range(int(24 * mp.sqrt(kappa)) + 80, 0, -1):
        ratio = kappa / (2 * n + kappa * ratio)
        total = ratio * (mp.sin(n * x) / n + total)
    return 0.5 + (x / 2 + total) / mp.pi


def cases(fineness: int = 1) -> list[Case]:
    """Every case, on grids whose number of points along each axis grows with `fineness`."""

    def span(low: float, high: float, steps: int) -> list[float]:
        return np.geomspace(low, high, steps * fineness + 1).tolist()

    def curve(name: str, f: Callable[[mp.mpf], mp.mpf], points: Sequence[float]) -> Case:
        return Case(name, ["x"], [(x,) for x in points], differences(f))

    gamma_points = [
        (a, float(quantile(a, mass)))
        for a in [1, 2, 10, *span(1e-3, 1e6, 20)]
        for quantile in (scipy.special.gammaincinv, scipy.special.gammainccinv)
        for mass in TAIL_MASSES
    ]
    beta_points = [
        (a, b, float(quantile(a, b, mass)))
        for a, b in itertools.product([1, 2, *span(1e-3, 1e6, 5)], repeat=2)
        for quantile in (scipy.special.betaincinv, scipy.special.betainccinv)
        for mass in TAIL_MASSES
    ]
    beta_points = [point for point in beta_points if point[2] < 1]
    zeta_points = list(itertools.product(np.add(1, span(1e-3, 49, 7)), span(0.01, 1e4, 6)))
    angles = [
        (kappa, -3 * z / (z * z + 9 * kappa + 4) ** 0.5)
        for kappa in span(1e-3, 1e4, 10)
        for z in (0.3, 2, 5)
    ]
    wide, bounded = span(1e-8, 1e8, 37), span(1e-8, 80, 37)
    signed = [sign * x for x in span(0.01, 30, 19) for sign in (-1, 1)]
    beta_room = lambda a, b, x: (a, b, min(x, 1 - x))
    log_igammac = lambda a, x: mp.log1p(-igamma(a, x))
    return [
        Case("igamma", ["a", "x"], gamma_points, differences(igamma), rows=2),
        Case("log_igammac", ["a", "x"], gamma_points, differences(log_igammac), rows=2),
        Case("gamma sample", ["alpha", "x"], gamma_points, gamma_sample),
        Case("betainc", ["a", "b", "x"], beta_points, differences(betainc, beta_room), rows=3),
        Case("zeta", ["s", "q"], zeta_points, differences(zeta), rows=2),
        Case("von_mises_cdf", ["κ", "x"], angles, differences(von_mises_cdf)),
        curve("lgamma", lambda x: mp.loggamma(x).real, wide + [x * 0.99 for x in signed]),
        curve("digamma", mp.digamma, wide + [x * 0.99 for x in signed]),
        curve("bessel_i0e", lambda x: mp.besseli(0, x) * mp.exp(-x), wide),
        curve("bessel_i1e", lambda x: mp.besseli(1, x) * mp.exp(-x), wide),
        curve("bessel_k0e", lambda x: mp.besselk(0, x) * mp.exp(x), wide),
        curve("bessel_i1", lambda x: mp.besseli(1, x), bounded),
        curve("bessel_j1", lambda x: mp.besselj(1, x), span(1e-8, 1e5, 37)),
        curve("dawsn", lambda x: x * mp.hyp1f1(1, 1.5, -x * x), wide),
        curve("spence", lambda x: mp.polylog(2, 1 - x).real, [1 + 1e-6, *span(1e-3, 1e3, 19)]),
        curve("expint", mp.ei, bounded),
        curve("fresnel_sin", mp.fresnels, span(1e-4, 1234.5, 37)),
        curve("log_ndtr", lambda x: mp.log(mp.ncdf(x)), [*np.negative(wide), *span(0.1, 9, 9)]),
        curve("sigmoid", lambda x: 1 / (1 + mp.exp(-x)), signed),
    ]
