"""A broken member of a batch that nothing uses leaves the rest alone."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.linalg.lines import gradient, score, slopes
from tests.support import modes

la = tf.linalg
GOOD = np.array([[2, 0.5], [0.5, 1]])
NAN, ZERO = np.full((2, 2), np.nan), np.zeros((2, 2))


def tridiagonal(a):
    diagonals = tf.concat([a[..., :1, :], a[..., :1, :] * 3, a[..., 1:, :]], -2)
    return la.tridiagonal_solve(diagonals, a[..., :1])


BROKEN = {
    "det": (la.det, NAN),
    "slogdet": (lambda a: la.slogdet(a)[1], NAN),
    "singular-slogdet": (lambda a: la.slogdet(a)[1], ZERO),
    "cholesky": (la.cholesky, -GOOD),
    "qr": (lambda a: la.qr(a)[0], NAN),
    "singular-qr": (lambda a: la.qr(a)[0], ZERO),
    "svd": (lambda a: la.svd(a)[1] ** 2, NAN),
    "singular-values": (lambda a: la.svd(a, compute_uv=False), NAN),
    "sqrtm": (la.sqrtm, -GOOD),
    "singular-sqrtm": (la.sqrtm, np.diag([1.0, 0])),
    "logm": (lambda a: la.logm(tf.complex(a, a)), np.diag([1.0, 0])),
    "triangular": (lambda a: la.triangular_solve(a, a), ZERO),
    "shared-triangle": (lambda a: la.triangular_solve(a[0], a), NAN),
    "solve": (lambda a: la.solve(tf.stack([a[0], a[0]]), a), NAN),
    "tridiagonal": (tridiagonal, ZERO),
    "lstsq": (lambda a: la.lstsq(a, a * a, fast=False), NAN),
}


def first_member(f, other):
    return lambda t: score(f(tf.stack([GOOD, other]) + t * np.array([[1, 0.25], [0.25, -1]]))[0])


@pytest.mark.parametrize(("f", "broken"), BROKEN.values(), ids=BROKEN)
def test_to_second_order(f, broken):
    t = tf.zeros([], tf.float64)
    expected = slopes(first_member(f, GOOD), t, 2)
    np.testing.assert_allclose(slopes(first_member(f, broken), t, 2), expected, 1e-10, 1e-13, False)


def test_under_xla_where_a_singular_matrix_does_not_raise():
    f = lambda a: la.inv(a) + la.solve(a, a * a) + la.cholesky(a)
    t, slope = tf.zeros([], tf.float64), lambda other: modes.reverse(first_member(f, other))
    np.testing.assert_allclose(modes.xla(slope(ZERO))(t), slope(GOOD)(t), 1e-10, equal_nan=False)


@pytest.mark.parametrize("name", ["det", "slogdet", "cholesky", "singular-sqrtm", "logm"])
def test_a_broken_member_that_is_used_stays_loud(name):
    f, broken = BROKEN[name]
    found = gradient(f, np.stack([GOOD, broken]))
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


def test_without_absorption_it_is_nan():
    with tfgrads.enabled(absorb_zeros=False):
        assert np.isnan(modes.reverse(first_member(la.cholesky, -GOOD))(tf.zeros([], tf.float64)))
