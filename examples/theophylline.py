"""Fit a pharmacokinetic model with an absorption lag to measured concentrations, with errors.

After a lag, an oral dose passes from the gut into the blood, from which it is eliminated. The lag
is a jump of the equation, and only `jumps=` gives it a gradient.

The data are the serum concentrations (mg/L) of 12 people after a dose (mg/kg) of theophylline, from
a study by Dr. Robert Upton that Boeckmann, Sheiner and Beal report (NONMEM Users Guide: Part V,
1994). They are R's `datasets::Theoph`, as the Rdatasets collection distributes it.

The fit pools everybody. Samples from one person are not independent, so the standard errors come
from the sandwich estimator, with a cluster for each person.
"""

import pathlib

import numpy as np
import tensorflow as tf
from scipy.optimize import least_squares

import tfgrads

_TABLE = np.loadtxt(pathlib.Path(__file__).with_suffix(".csv"), delimiter=",", skiprows=1)
SUBJECT, DOSE, HOURS, MEASURED = _TABLE.T
TIMES, PLACE = np.unique(HOURS, return_inverse=True)
NAMES = ("absorption (1/h)", "elimination (1/h)", "volume (L/kg)", "lag (h)")
GUESS = np.array([1.5, 0.1, 0.5, 0.1])


def concentrations(parameters: tf.Tensor) -> tf.Tensor:
    absorption, elimination, volume, lag = tf.unstack(parameters)

    def kinetics(t: tf.Tensor, amounts: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        uptake = absorption * amounts["gut"] * tf.cast(t > lag, tf.float64)
        return {"gut": -uptake, "blood": uptake - elimination * amounts["blood"]}

    unit_dose = {"gut": np.float64(1), "blood": np.float64(0)}
    blood = tfgrads.odeint(kinetics, unit_dose, TIMES, jumps=lag)["blood"]
    return DOSE * tf.gather(blood, PLACE) / volume


@tf.function
def linearized(parameters: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The residuals and their slope in one direction. Forward mode suits so few parameters."""
    with tf.autodiff.ForwardAccumulator(parameters, direction) as accumulator:
        predicted = concentrations(parameters)
    return predicted - MEASURED, accumulator.jvp(predicted)


def residuals(parameters: np.ndarray) -> np.ndarray:
    return linearized(parameters, np.zeros(4))[0].numpy()


def jacobian(parameters: np.ndarray) -> np.ndarray:
    return np.transpose([linearized(parameters, unit)[1] for unit in np.eye(4)])


def standard_errors(slopes: np.ndarray, errors: np.ndarray) -> np.ndarray:
    scores = np.array([errors[s == SUBJECT] @ slopes[s == SUBJECT] for s in np.unique(SUBJECT)])
    influence = np.linalg.solve(slopes.T @ slopes, scores.T)
    return np.sqrt(len(scores) / (len(scores) - 1) * np.sum(influence**2, 1))


def main() -> None:
    fit = least_squares(residuals, GUESS, jacobian, x_scale=GUESS)
    print(f"{len(MEASURED)} concentrations of theophylline: estimates and standard errors")
    for name, estimate, error in zip(NAMES, fit.x, standard_errors(fit.jac, fit.fun), strict=True):
        print(f"{name:18} {estimate:9.5g} {error:9.4g}")


if __name__ == "__main__":
    main()
