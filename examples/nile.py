"""Fit the local level model to the flow of the Nile, with standard errors from the Hessian.

The river's level takes a random walk, and each year's flow is that level plus noise. A Kalman
filter, here a `tf.scan`, gives the likelihood of the two variances. Durbin and Koopman (Time Series
Analysis by State Space Methods, 2001) estimate them at 15099 and 1469.1.

The data are the annual flows at Aswan from 1871 to 1970, in 10⁸ m³, from Cobb (Biometrika 65,
1978). They are in the public domain, and are given as statsmodels distributes them.
"""

import pathlib

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize

import tfgrads

YEARS, FLOWS = np.loadtxt(pathlib.Path(__file__).with_suffix(".csv"), delimiter=",", skiprows=1).T
NAMES, PUBLISHED = ("noise", "level"), (15099, 1469.1)


def negative_log_likelihood(variances: tf.Tensor) -> tf.Tensor:
    """Of the later flows, given the first. Nothing else is known of the first level."""
    noise, drift = tf.unstack(variances)

    def update(state: tuple[tf.Tensor, ...], flow: tf.Tensor) -> tuple[tf.Tensor, ...]:
        level, uncertainty, _ = state
        error, variance = flow - level, uncertainty + drift + noise
        gain = (uncertainty + drift) / variance
        surprise = (tf.math.log(2 * np.pi * variance) + error * error / variance) / 2
        return level + gain * error, gain * noise, surprise

    flows = tf.constant(FLOWS)
    _, _, surprises = tf.scan(update, flows[1:], (flows[0], noise, tf.zeros_like(noise)))
    return tf.reduce_sum(surprises)


def fit() -> np.ndarray:
    """The maximum-likelihood variances, found in log space to keep them positive."""
    loss = lambda logs: negative_log_likelihood(tf.exp(logs))
    slope = tf.function(lambda logs: tfgrads.value_and_gradient(loss, logs))
    start = np.log(np.full(2, FLOWS.var() / 2))
    return np.exp(minimize(lambda x: [y.numpy() for y in slope(x)], start, jac=True, tol=1e-8).x)


def standard_errors(variances: np.ndarray) -> np.ndarray:
    hessian = tf.function(lambda x: tfgrads.hessian(negative_log_likelihood, x))(variances)
    return np.sqrt(np.diag(np.linalg.inv(hessian)))


def main() -> None:
    estimates = fit()
    print(f"The Nile's annual flow at Aswan, {YEARS[0]:.0f} to {YEARS[-1]:.0f}")
    print("variance  published   estimate  standard error")
    for row in zip(NAMES, PUBLISHED, estimates, standard_errors(estimates), strict=True):
        print("{:8} {:10g} {:10.7g} {:15.7g}".format(*row))


if __name__ == "__main__":
    main()
