import numpy as np
from scipy import stats

import tfgrads
from examples import survival as example


def test_the_likelihood_is_scipys():
    model = stats.gamma(1.5, scale=20)
    expected = model.logpdf(example.RELAPSED).sum() + model.logsf(example.CENSORED).sum()
    np.testing.assert_allclose(example.negative_log_likelihood(np.array([1.5, 0.05])), -expected)


def test_estimates_and_standard_errors(capsys):
    example.main()
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    np.testing.assert_allclose(printed, [1.677009, 0.0539334, 0.676756, 0.0327916], rtol=2e-6)


def test_stock_says_what_fails(capsys):
    with tfgrads.enabled(False):
        example.main()
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert "the Hessian fails" in last_line
    assert "IgammaGradA" in last_line
