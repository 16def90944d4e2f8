import numpy as np
from scipy import stats

from examples import nile as example

# With no filter: the yearly changes are jointly normal, and their covariance is linear in the two
# variances, with these slopes.
CHANGES = np.diff(example.FLOWS)
DIFFERENCES = np.diff(np.eye(len(example.FLOWS)), axis=0)
SLOPES = np.array([DIFFERENCES @ DIFFERENCES.T, np.eye(len(CHANGES))])


def information(variances):
    """Minus the Hessian of the changes' log density, in closed form."""
    precision = np.linalg.inv(np.tensordot(variances, SLOPES, 1))
    parts, weighted = precision @ SLOPES, precision @ CHANGES
    entry = lambda a, b: CHANGES @ a @ b @ weighted - np.trace(a @ b) / 2
    return np.array([[entry(a, b) for a in parts] for b in parts])


def test_the_likelihood_is_that_of_the_yearly_changes():
    variances = np.array([9000.0, 4000.0])
    expected = stats.multivariate_normal(cov=np.tensordot(variances, SLOPES, 1)).logpdf(CHANGES)
    np.testing.assert_allclose(example.negative_log_likelihood(variances), -expected, 1e-12)


def test_estimates_and_standard_errors(capsys, either_switch):
    example.main()
    lines = capsys.readouterr().out.splitlines()[2:]
    estimates, errors = np.array([line.split()[-2:] for line in lines], float).T
    np.testing.assert_allclose(estimates, [15099, 1469.1], 1e-4)
    np.testing.assert_allclose(errors**2, np.diag(np.linalg.inv(information(estimates))), 1e-5)
