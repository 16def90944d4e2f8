"""The derivatives of betainc, against mpmath."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.support import modes, oracle
from tests.support.compare import assert_close
from tests.support.partials import partial

A, B, X = range(3)
INF, NAN = math.inf, math.nan
SHAPES = (1e-3, 0.08, 1, 2, 11, 97.5, 1e6)
betainc = tf.math.betainc


@functools.cache
def tail(a, b, x):
    """I(a, b, x) up to a constant, from the series of positive terms at the nearer end point."""
    if x > 0.5:
        return -tail(b, a, 1 - x)
    series = mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**6)
    return density(a, b, x) * x * (1 - x) / a * series


def density(a, b, x):
    log_beta = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)
    return mp.exp((a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta)


def exact(wrt, points):
    rest = list(wrt)
    if X in wrt:
        rest.remove(X)
    sizes = lambda a, b, x: (a, b, min(x, 1 - x))
    return oracle.exact(density if X in wrt else tail, rest, points, digits=70, sizes=sizes)


@functools.cache
def across_the_range(dtype):
    """Quantiles from 1e-9 to 1 − 1e-9, as far as the dtype can hold them."""
    a, b, p = np.array(list(itertools.product(SHAPES, SHAPES, (1e-9, 0.3)))).T
    x = np.r_[special.betaincinv(a, b, p), 1 - special.betaincinv(b, a, p)]
    limits = np.finfo(dtype)
    x = np.clip(x, 1.3 * limits.tiny, 1 - float(limits.epsneg))
    points = np.c_[np.tile(a, 2), np.tile(b, 2), x].astype(dtype).astype(float)
    return [tuple(point) for point in points.tolist()]


def both_slopes(a, b, x):
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        y = betainc(a, b, x)
    return tape.gradient(y, [a, b])


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("index", [A, B, X])
def test_first_derivatives(index, dtype, rtol):
    points = across_the_range(dtype)
    actual = partial(betainc, [index], points, dtype)
    assert_close(actual, exact([index], points), rtol, scale=0)


@pytest.mark.parametrize("wrt", [[A, A], [A, B], [B, B], [A, X], [X, B]], ids=str)
def test_second_derivatives(wrt):
    points = across_the_range("float64")
    assert_close(partial(betainc, wrt, points), exact(wrt, points), 1e-8, scale=0)


@pytest.mark.parametrize("wrt", [[X, X], [A, A, A], [B, B, B], [X, B, X], [X, X, X]], ids=str)
def test_higher_derivatives(wrt):
    points = [(2, 1, 0.5), (2, 3, 0.4), (0.3, 7.5, 0.9), (40, 0.02, 0.97), (2e4, 3e4, 0.401)]
    np.testing.assert_allclose(partial(betainc, wrt, points), exact(wrt, points), 1e-9, 1e-30)


def test_slopes_taken_together_match_those_taken_alone_to_second_order():
    points = across_the_range("float64")[::4]
    for index in (A, B):
        slope = lambda *args, index=index: both_slopes(*args)[index]
        for wrt in ([], [B]):
            alone = partial(betainc, [index, *wrt], points)
            np.testing.assert_allclose(partial(slope, wrt, points), alone, 1e-10)


@pytest.mark.parametrize(
    ("wrt", "point", "limit"),
    [
        ([A], (0.5, 0.5, 0), 0),
        ([A], (0.5, 0.5, 1), 0),
        ([B, B], (2, 1, 1), 0),
        ([X], (0.5, 3, 0), INF),
        ([X], (1, 3, 0), 3),
        ([X], (3, 1, 1), 3),
        ([X], (2, 3, 0), 0),
        ([X, X], (1, 3, 0), -6),
        ([X, X], (2, 3, 0), 12),
        ([X, X], (3, 2, 1), -12),
        ([X, X], (1.5, 3, 0), INF),
        ([X, X, X], (2, 3, 0), -48),
        ([X, X, X], (1, 1, 1), 0),
        ([X, A], (1, 3, 0), -INF),
        ([X, B], (1, 3, 0), 1),
        ([A, X], (2, 3, 0), 0),
        ([X, X, A], (2, 3, 0), -INF),
    ],
)
def test_end_points_have_their_one_sided_limits(wrt, point, limit):
    np.testing.assert_allclose(partial(betainc, wrt, [point]), limit, 1e-13)


@pytest.mark.parametrize("wrt", [[A], [B], [X], [A, A], [X, B]], ids=str)
def test_nan_outside_the_domain_and_only_there(wrt):
    outside = [
        (0, 1, 0.5),
        (1, -1, 0.5),
        (1, 1, 2),
        (1, 1, -1),
        (NAN, 1, 0),
        (1, 1, NAN),
        (INF, 1, 1),
    ]
    inside = (2.5, 1.5, 0.3)
    *invalid, valid = partial(betainc, wrt, [*outside, inside])
    assert np.isnan(invalid).all()
    assert valid == partial(betainc, wrt, [inside])[0]


def test_far_beyond_the_range():
    n = 1e20  # The distribution is normal, with a variance of 1 / 8n.
    np.testing.assert_allclose(partial(betainc, [X], [(n, n, 0.5)]), 2 * math.sqrt(n / math.pi))
    in_b = partial(betainc, [B], [(n, n, 0.5)])
    np.testing.assert_allclose(in_b, 0.5 / math.sqrt(n * math.pi), 1e-15 * math.sqrt(n))
    for wrt in ([A], [X], [X, X, X]):
        assert not partial(betainc, wrt, [(1e300, 2, 0.5), (1e6, 1e6, 0.1)]).any()


def test_an_unused_branch_contributes_zero():
    f = lambda a, b, x: tf.where(x < 1, betainc(a, b, x), 1)
    for index in (A, B, X):
        assert partial(f, [index], [(2, 3, 1.5)]) == 0


def test_the_slope_in_x_alone_runs_no_quadrature():
    def reductions(index):
        spec = tf.TensorSpec([3], tf.float64)
        traced = modes.graph(modes.reverse(betainc, index)).get_concrete_function(spec, spec, spec)
        functions = traced.graph.as_graph_def().library.function
        return sum(node.op == "Sum" for f in functions for node in f.node_def)

    assert reductions(X) == 0 < reductions(A)
