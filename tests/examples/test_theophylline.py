import numpy as np
from scipy.optimize import least_squares

from examples import theophylline as example


def closed_form_residuals(parameters):
    absorption, elimination, volume, lag = parameters
    t = np.maximum(example.HOURS - lag, 0)
    blood = (
        absorption
        / (absorption - elimination)
        * (np.exp(-elimination * t) - np.exp(-absorption * t))
    )
    return example.DOSE * blood / volume - example.MEASURED


def test_the_fit_is_that_of_the_closed_form(capsys):
    example.main()
    lines = capsys.readouterr().out.splitlines()[1:]
    estimates, errors = np.array([line.split()[-2:] for line in lines], float).T
    fit = least_squares(closed_form_residuals, example.GUESS, "3-point", ftol=1e-12)
    np.testing.assert_allclose(estimates, fit.x, 5e-4)
    influences = [
        np.linalg.pinv(fit.jac) @ (fit.fun * (s == example.SUBJECT)) for s in range(1, 13)
    ]
    np.testing.assert_allclose(errors, np.sqrt(12 * np.var(influences, 0, ddof=1)), 2e-3)
