"""Fit a pharmacokinetic model to all the subjects of a study at once, and predict repeated doses.

After a lag, an oral dose passes from the gut into the blood, from which it is eliminated. Each
subject has a rate of absorption, a rate of elimination, a volume and a lag, and the fit starts with
all of them tied. Their logarithms scatter normally around the population's, with the spreads below.
The fit is the mode of that posterior, and its standard errors come from the exact Hessian there.

The data are the serum concentrations (mg/L) of 12 people after a dose (mg/kg) of theophylline, from
a study by Dr. Robert Upton that Boeckmann, Sheiner and Beal report (NONMEM Users Guide: Part V,
1994). They are R's `datasets::Theoph`, as the Rdatasets collection distributes it.
"""

import pathlib

import numpy as np
import tensorflow as tf
from scipy.optimize import minimize

import tfgrads

_TABLE = np.loadtxt(pathlib.Path(__file__).with_suffix(".csv"), delimiter=",", skiprows=1)
_, _FIRST_ROWS, SUBJECT = np.unique(_TABLE[:, 0], return_index=True, return_inverse=True)
DOSES, HOURS, MEASURED = _TABLE[_FIRST_ROWS, 1], _TABLE[:, 2], _TABLE[:, 3]
TIMES, PLACE = np.unique(HOURS, return_inverse=True)
NAMES = ("absorption (1/h)", "elimination (1/h)", "volume (L/kg)", "lag (h)")
GUESS = np.log([1.5, 0.1, 0.5, 0.1])
# Assumed, and not fitted: the spreads between subjects, and that of a measurement in mg/L.
SPREADS, NOISE = np.array([0.6, 0.2, 0.2, 0.4]), 0.6
INTERVAL, DOSE_COUNT, REPEATED_DOSE = 8.0, 10, 4.0


def concentrations(
    logs: tf.Tensor, doses: np.ndarray, dose_times: np.ndarray, times: np.ndarray
) -> tf.Tensor:
    """For each time and subject, from a row of log parameters and a dose for each subject.

    A dose enters the gut a lag after it is taken.
    """
    absorption, elimination, volume, lag = tf.unstack(tf.exp(logs), axis=1)

    def kinetics(_: tf.Tensor, amounts: tf.Tensor) -> tf.Tensor:
        gut, blood = tf.unstack(amounts)
        return tf.stack([-absorption * gut, absorption * gut - elimination * blood])

    def swallow(i: tf.Tensor, amounts: tf.Tensor) -> tf.Tensor:
        dose = doses * tf.one_hot(i % len(doses), len(doses), dtype=tf.float64)
        return amounts + tf.stack([dose, 0 * dose])

    empty, arrivals = np.zeros((2, len(doses))), dose_times[:, None] + lag
    return tfgrads.odeint(kinetics, empty, times, impulses=(arrivals, swallow))[:, 1] / volume


def misfit(logs: tf.Tensor) -> tf.Tensor:
    """Minus the log posterior, with the population's values at the subjects' mean."""
    predicted = tf.gather_nd(concentrations(logs, DOSES, np.zeros(1), TIMES), np.c_[PLACE, SUBJECT])
    scatter = (logs - tf.reduce_mean(logs, 0)) / SPREADS
    return (tf.reduce_sum(((predicted - MEASURED) / NOISE) ** 2) + tf.reduce_sum(scatter**2)) / 2


def population(logs: np.ndarray, hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The population's log parameters and their covariance, with the subjects' scatter in it."""
    mean = np.tile(np.eye(4), len(logs)) / len(logs)
    covariance = mean @ np.linalg.solve(hessian, mean.T) + np.diag(SPREADS**2) / len(logs)
    return logs.mean(0), covariance


def main() -> None:
    flat = lambda x: misfit(tf.reshape(x, [len(DOSES), 4]))
    slope = tf.function(lambda x: tfgrads.value_and_gradient(flat, x), jit_compile=True)
    start = np.tile(GUESS, len(DOSES))
    fit = minimize(lambda x: [y.numpy() for y in slope(x)], start, jac=True, method="BFGS")
    hessian = tf.function(lambda x: tfgrads.hessian(flat, x), jit_compile=True)(fit.x)
    typical, covariance = population(fit.x.reshape(-1, 4), hessian.numpy())
    print(f"{len(MEASURED)} concentrations in {len(DOSES)} subjects: estimates and standard errors")
    for name, value, variance in zip(NAMES, np.exp(typical), np.diag(covariance), strict=True):
        print(f"{name:18} {value:9.5g} {value * np.sqrt(variance):9.4g}")

    hours = INTERVAL * np.arange(DOSE_COUNT + 1)
    troughs = lambda logs: concentrations(logs[None], np.array([REPEATED_DOSE]), hours[:-1], hours)[
        1:, 0
    ]
    slopes = tfgrads.jacobian(troughs, typical).numpy()
    errors = np.sqrt(np.sum(slopes @ covariance * slopes, 1))
    print(f"{REPEATED_DOSE:g} mg/kg every {INTERVAL:g} h: a typical subject's troughs (mg/L)")
    for hour, value, error in zip(hours[1:], troughs(typical), errors, strict=True):
        print(f"{hour:4.0f} h {value:21.5g} {error:9.4g}")


if __name__ == "__main__":
    main()
