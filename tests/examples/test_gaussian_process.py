import numpy as np
import pytest

import tfgrads
from examples import gaussian_process as example
from tests.support.row import uniform


@pytest.mark.parametrize("log_parameters", [np.zeros(12), uniform(12, low=-1, high=3)])
def test_the_gradient_is_scikit_learns(log_parameters):
    x, y = example.standardized_data()
    reference = example.reference_model(10, optimizer=None).fit(x, y)
    likelihood, expected = reference.log_marginal_likelihood(log_parameters, eval_gradient=True)
    loss, gradient = example.loss_and_gradient(log_parameters, x, y)
    np.testing.assert_allclose(-loss, likelihood, rtol=1e-12)
    np.testing.assert_allclose(-gradient, expected, rtol=0, atol=1e-8)


def test_stock_cannot_start(capsys):
    with tfgrads.enabled(False):
        example.main()
    assert "not finite" in capsys.readouterr().out


def test_the_fit_reaches_scikit_learns_likelihood(capsys, monkeypatch):
    x, y = example.standardized_data()
    monkeypatch.setattr(example, "standardized_data", lambda: (x[:120, :4], y[:120]))
    example.main()
    ours, theirs = (float(line.split()[3]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours == pytest.approx(theirs, abs=1e-3)
