"""The derivatives of the Hurwitz zeta function, against mpmath."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import oracle
from tests.support.compare import assert_close
from tests.support.partials import partial

S, Q = range(2)
INF, NAN = math.inf, math.nan
RANGE = np.float32(
    list(itertools.product((1.001, 1.3, 2, 5.5, 12, 50), (0.01, 0.9, 1, 2, 7.3, 1e4)))
).tolist()
zeta = tf.math.zeta


@functools.cache
def hurwitz(s, q):
    # mpmath's error here is absolute, so the digits must cover the value's smallness.
    with mp.extradps(int(s * mp.log10(q + 1))):
        return mp.zeta(s, q)


exact = functools.partial(oracle.exact, hurwitz, digits=64)


@pytest.mark.parametrize("index", [S, Q])
def test_first_derivatives(index):
    expected = exact([index], RANGE)
    assert_close(partial(zeta, [index], RANGE), expected, 1e-12, scale=0)
    assert_close(partial(zeta, [index], RANGE, "float32"), expected, 1e-6, scale=0)


@pytest.mark.parametrize("wrt", [[S, S], [S, Q], [Q, Q], [S, S, S], [Q, S, Q]], ids=str)
def test_higher_derivatives(wrt):
    points = [(1.001, 0.01), (1.001, 1e4), (2.5, 1.5), (6, 1), (12, 7.3), (50, 1), (50, 0.9)]
    assert_close(partial(zeta, wrt, points), exact(wrt, points), 1e-11, scale=0)


def test_a_whole_exponent_has_a_slope_at_negative_q():
    points = [(2, -1.5), (3, -1.5), (2, -0.001), (5, -40.3)]
    with mp.workdps(30):
        terms = lambda s, q: mp.fsum((mp.mpf(q) + k) ** -(s + 1) for k in range(50))
        expected = [-s * (terms(s, q) + mp.zeta(s + 1, mp.mpf(q) + 50)) for s, q in points]
    np.testing.assert_allclose(partial(zeta, [Q], points), np.float64(expected), 1e-13)
    assert np.isnan(partial(zeta, [S], points)).all()


@pytest.mark.parametrize("wrt", [[S], [Q], [S, Q]], ids=str)
def test_nan_outside_the_domain_and_only_there(wrt):
    outside = [(1, 2), (0.5, 2), (2.5, -1.5), (2.5, 0), (NAN, 1), (2, NAN)]
    *invalid, valid = partial(zeta, wrt, [*outside, (2.5, 1.5)])
    assert np.isnan(invalid).all()
    assert valid == partial(zeta, wrt, [(2.5, 1.5)])[0]


def test_limits():
    points = [(2, INF), (INF, 2), (1e30, 3), (INF, 0.5), (2, 1e-300)]
    assert partial(zeta, [S], points).tolist() == [0, 0, 0, INF, INF]
    assert partial(zeta, [Q], points).tolist() == [0, 0, 0, -INF, -INF]


def test_an_unused_branch_contributes_zero():
    f = lambda s, q: tf.where(s > 1, zeta(s, q), 0)
    assert partial(f, [S], [(0.5, 2)]) == partial(f, [Q], [(0.5, 2)]) == 0
