import numpy as np

from examples import whitening as example


def test_only_our_gradient_at_the_identity_is_the_closed_form():
    x = example.features()
    exact = ((np.eye(16) - x.T @ x / len(x)) / 2).ravel()
    found = example.gradients_at_the_start(x)
    np.testing.assert_allclose(found["tfgrads"], exact, atol=1e-13)
    np.testing.assert_allclose(found["differences"], exact, atol=1e-6)
    assert abs(found["stock"]).max() < 1e-13 < 0.3 < abs(exact).max()


def test_only_ours_learns_to_whiten(capsys):
    example.main()
    stock, ours = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours < 1e-3 and stock > 0.5
