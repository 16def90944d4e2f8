"""Fit a gamma model to censored survival times, with standard errors from the Hessian.

A censored time contributes `igammac(shape, rate * time)`, so the Hessian needs the second
derivative of the incomplete gamma function in its shape.
The data are the 6-MP arm of the leukaemia trial of Freireich et al. (Blood 21, 1963).
"""

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize

RELAPSED = np.array([6.0, 6, 6, 7, 10, 13, 16, 22, 23])
CENSORED = np.array([6.0, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35])
NAMES = ("shape", "rate")


def negative_log_likelihood(parameters: tf.Tensor) -> tf.Tensor:
    shape, rate = tf.unstack(parameters)
    scaled = rate * RELAPSED
    log_density = shape * tf.math.log(scaled) - scaled - tf.math.lgamma(shape) - np.log(RELAPSED)
    log_survival = tf.math.log(tf.math.igammac(shape, rate * CENSORED))
    return -tf.reduce_sum(log_density) - tf.reduce_sum(log_survival)


def fit() -> np.ndarray:
    """The maximum-likelihood shape and rate, found in log space to keep them positive."""

    def loss_and_gradient(log_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        variable = tf.Variable(log_parameters)
        with tf.GradientTape() as tape:
            loss = negative_log_likelihood(tf.exp(variable))
        return float(loss), tape.gradient(loss, variable).numpy()

    exponential = [1, len(RELAPSED) / (RELAPSED.sum() + CENSORED.sum())]
    return np.exp(minimize(loss_and_gradient, np.log(exponential), jac=True, tol=1e-8).x)


def standard_errors(parameters: np.ndarray) -> np.ndarray:
    variable = tf.Variable(parameters)
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            loss = negative_log_likelihood(variable)
        gradient = inner.gradient(loss, variable)
    hessian = outer.jacobian(gradient, variable, experimental_use_pfor=False)
    return np.sqrt(np.diag(np.linalg.inv(hessian)))


def main() -> None:
    estimates = fit()
    print(f"Weeks to relapse of {len(RELAPSED)} patients, and {len(CENSORED)} censored times")
    for name, estimate in zip(NAMES, estimates, strict=True):
        print(f"{name:5}  estimate {estimate:.7g}")
    try:
        errors = standard_errors(estimates)
    except LookupError as error:
        print("No standard errors, because the Hessian fails:", str(error).splitlines()[-1].strip())
        return
    for name, error in zip(NAMES, errors, strict=True):
        print(f"{name:5}  standard error {error:.6g}")


if __name__ == "__main__":
    main()
