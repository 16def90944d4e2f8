import numpy as np
from scipy.optimize import least_squares

from examples import theophylline as example


def closed_form(logs, dose, hours):
    absorption, elimination, volume, lag = np.exp(logs).T
    t = np.where((hours - lag).real > 0, hours - lag, 0)
    blood = np.exp(-elimination * t) - np.exp(-absorption * t)
    return dose * absorption / (absorption - elimination) * blood / volume


def residuals(x):
    """The population's four log parameters come first, and are unknowns of their own."""
    logs, subject = x[4:].reshape(-1, 4), example.SUBJECT
    predicted = closed_form(logs[subject], example.DOSES[subject], example.HOURS)
    scatter = (logs - x[:4]) / example.SPREADS
    return np.r_[(predicted - example.MEASURED) / example.NOISE, scatter.ravel()]


def slopes(f, x):
    return np.array([f(x + 1e-20j * unit).imag * 1e20 for unit in np.eye(len(x))])


def troughs(logs):
    hours = example.INTERVAL * np.arange(1, example.DOSE_COUNT + 1)
    return np.cumsum(closed_form(logs, example.REPEATED_DOSE, hours))


def test_the_fit_and_the_troughs_are_those_of_the_closed_form(capsys):
    example.main()
    lines = capsys.readouterr().out.splitlines()
    found = np.array([line.split()[-2:] for line in lines[1:5] + lines[6:]], float).T
    x = least_squares(residuals, np.tile(example.GUESS, 13), "cs", ftol=1e-14, xtol=1e-14).x
    gradient = lambda x: slopes(lambda x: np.sum(residuals(x) ** 2) / 2, x)
    hessian = [(gradient(x + h) - gradient(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))]
    covariance = np.linalg.inv(hessian)[:4, :4]
    reported = lambda logs: np.r_[np.exp(logs), troughs(logs)]
    jacobian = slopes(reported, x[:4])
    np.testing.assert_allclose(found[0], reported(x[:4]), 2e-4)
    np.testing.assert_allclose(found[1], np.sqrt(np.diag(jacobian.T @ covariance @ jacobian)), 1e-3)
