"""Draws against SciPy's distributions, and their gradients against those of analytic moments."""

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tests.support.oracle import derivative
from tests.support.sampling import assert_truncated_normal_derivatives, gradients
from tfgrads import random

SEED, COUNT, INF = [3, 4], 60_000, np.inf


def truncated(mean, stddev, low, high):
    return stats.truncnorm((low - mean) / stddev, (high - mean) / stddev, mean, stddev).cdf


def log_gamma_cdf(alpha, beta):
    return stats.loggamma(alpha, loc=-np.log(beta)).cdf


def von_mises_cdf(kappa, loc):
    cdf = stats.vonmises(kappa, loc).cdf
    return lambda x: cdf(x) - cdf(-np.pi)


DRAWS = [
    (
        random.gamma,
        lambda alpha, beta: stats.gamma(alpha, scale=1 / beta).cdf,
        [(0.1, 1), (0.999, 3), (1, 0.01), (7.5, 2), (1e6, 1e3)],
    ),
    (random.log_gamma, log_gamma_cdf, [(1e-3, 1), (0.5, 4), (30, 0.5)]),
    (random.beta, lambda a, b: stats.beta(a, b).cdf, [(0.5, 0.5), (0.1, 3), (2, 5), (1e4, 3e4)]),
    (random.student_t, lambda df: stats.t(df).cdf, [(0.5,), (1,), (4,), (1e9,), (INF,)]),
    (
        random.truncated_normal,
        truncated,
        [
            (0.5, 2, -1, 6),
            (0, 1, -INF, INF),
            (0, 1, 0, INF),
            (3, 1, -INF, -37),
            (0, 1, 40, 40.02),
            (1, 1, 0, 1e-6),
            (0, 1, -0.3, 0.6),
        ],
    ),
    (random.von_mises, von_mises_cdf, [(0, 0), (0.3, 1), (2, -3), (10.5, 9), (1e3, 0), (1e8, 0)]),
]


@pytest.mark.parametrize(
    ("sampler", "cdf", "point"),
    [(sampler, cdf, point) for sampler, cdf, points in DRAWS for point in points],
    ids=lambda x: str(x) if isinstance(x, tuple) else x.__name__,
)
def test_draws_follow_the_distribution(sampler, cdf, point):
    draws = sampler([20_000], SEED, *point).numpy().astype(float)
    assert stats.kstest(draws, cdf(*point)).pvalue > 1e-3


def test_dirichlet_has_beta_marginals():
    alpha = np.array([0.2, 1.0, 5.0])
    draws = random.dirichlet([20_000, 3], SEED, alpha).numpy()
    np.testing.assert_allclose(draws.sum(-1), 1, 1e-14)
    for column, a in zip(draws.T, alpha, strict=True):
        assert stats.kstest(column, stats.beta(a, alpha.sum() - a).cdf).pvalue > 1e-3


def test_neighbouring_seeds_and_elements_are_uncorrelated():
    seeds = [[0, 0], [0, 1], [1, 0], [-1, 0], [2**32, 0], [0, 2**32]]
    rows = [random.gamma([COUNT], seed, 2.0).numpy() for seed in seeds]
    correlations = np.corrcoef([*rows, np.roll(rows[0], 1)]) - np.eye(len(seeds) + 1)
    assert np.abs(correlations).max() < 4.5 / np.sqrt(COUNT)


def truncated_mean(mean, stddev, low, high):
    a, b = (low - mean) / stddev, (high - mean) / stddev
    return mean + stddev * (mp.npdf(a) - mp.npdf(b)) / (mp.ncdf(-a) - mp.ncdf(-b))


def mean_cosine(kappa, loc):
    return mp.besseli(1, kappa) / mp.besseli(0, kappa) * mp.cos(loc)


def first_of_dirichlet(shape, seed, *alpha):
    return random.dirichlet([*shape, 3], seed, tf.stack(alpha, -1))[:, 0]


MOMENTS = [
    (random.gamma, tf.square, lambda a, b: a * (a + 1) / b**2, (0.6, 2)),
    (random.gamma, tf.square, lambda a, b: a * (a + 1) / b**2, (1e5, 50)),
    (random.log_gamma, tf.identity, lambda a, b: mp.digamma(a) - mp.log(b), (1e-3, 2)),
    (random.beta, tf.identity, lambda a, b: a / (a + b), (2, 0.7)),
    (random.beta, tf.identity, lambda a, b: a / (a + b), (0.01, 0.02)),
    (first_of_dirichlet, tf.identity, lambda a, b, c: a / (a + b + c), (0.5, 2, 1)),
    (random.student_t, tf.square, lambda df: df / (df - 2), (12,)),
    (random.truncated_normal, tf.identity, truncated_mean, (0.5, 2, 0, 3)),
    (random.truncated_normal, tf.identity, truncated_mean, (0, 1, 40, INF)),
    (random.von_mises, tf.cos, mean_cosine, (0, 0)),
    (random.von_mises, tf.cos, mean_cosine, (10.5, 2.5)),
    (random.von_mises, tf.cos, mean_cosine, (1e8, 0)),
]


@pytest.mark.parametrize(
    ("sampler", "statistic", "moment", "point"),
    MOMENTS,
    ids=[f"{sampler.__name__}{point}" for sampler, *_, point in MOMENTS],
)
def test_two_orders_of_gradients_average_to_those_of_a_moment(sampler, statistic, moment, point):
    args = [tf.fill([COUNT], np.float64(x)) for x in point]
    found = gradients(lambda *x: statistic(sampler([COUNT], SEED, *x)), args, 2)
    for wrt, estimates in found.items():
        error = abs(np.mean(estimates) - float(derivative(moment, wrt, *point)))
        assert error <= 4.5 * stats.sem(estimates) + 1e-12 * np.mean(np.abs(estimates)), wrt


def test_truncated_normal_paths_where_float64_has_few_digits_to_spare():
    points = [(0, 1, 1e4, INF), (1, 1, 0, 1e-3), (-3, 0.1, -INF, -7), (0, 1, -INF, INF)]
    args = list(map(tf.constant, np.array(points).T))
    found = gradients(lambda *x: random.truncated_normal([4], SEED, *x), args, 2)
    assert_truncated_normal_derivatives(found, points, 1e-10)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_rounding_keeps_samples_in_the_support_and_gradients_finite(dtype):
    supports = [
        (lambda p: random.gamma([COUNT], SEED, p), 0, INF),
        (lambda p: random.beta([COUNT], SEED, p, p), 0, 1),
        (lambda p: random.dirichlet([COUNT // 4, 4], SEED, tf.reshape(p, [-1, 4])), 0, 1 + 1e-9),
        (lambda p: random.von_mises([COUNT], SEED, p * 1e4, np.pi), -np.pi, np.pi),
    ]
    for sample, low, high in supports:
        found = gradients(sample, [tf.constant(0.01, dtype, [COUNT])], 1)
        draws, slopes = (x.numpy().astype(float) for x in found.values())
        assert low < draws.min() and draws.max() < high
        assert np.isfinite(slopes).all()
