import mpmath as mp
import numpy as np
import pytest
import scipy.linalg

from tests.linalg.lines import Line, exact_slopes, gradient, noise
from tests.support import modes
from tfgrads.linalg import expm


@pytest.mark.parametrize("a", [np.zeros((2, 2)), 3 * noise(3, 3, dtype="complex128")])
def test_to_third_order(a):
    np.testing.assert_allclose(expm(a), scipy.linalg.expm(a), 1e-12)
    Line(expm, a).check(mp.expm, [1e-11] * 3)


@pytest.mark.parametrize(
    ("a", "dtype", "tolerance"),
    [
        ([[-1e8, 1], [0, -1]], "float32", 2e-7),
        ([[-1e15, 1], [0, -1]], "float64", 1e-13),
        ([[-40, 1], [2, -50]], "float64", 1e-12),
        ([[-1e8, 1e8], [1, -1]], "float32", 2e-7),
    ],
    ids=["stiff", "stiffer", "decayed", "markov"],
)
def test_every_entry_of_a_stiff_generator(a, dtype, tolerance):
    a = np.array(a, dtype)
    with mp.workdps(60):
        value = np.array(mp.expm(mp.matrix(a.tolist())).tolist(), float)
    entries = np.eye(4).reshape(4, 2, 2)
    slopes = [exact_slopes(mp.expm, a, e, 1, dtype)[0] for e in entries]
    np.testing.assert_allclose(expm(a), value, tolerance)
    np.testing.assert_allclose(gradient(expm, a).ravel(), slopes, 10 * tolerance)


@pytest.mark.parametrize(
    "steps", ["jacobian", "forward forward", "xla reverse", "reverse forward xla"]
)
def test_modes(steps):
    line = Line(expm, 2 * noise(2, 2, dtype="complex128"))
    expected = exact_slopes(mp.expm, line.a, line.e, modes.order_of(steps), "complex128")[-1]
    np.testing.assert_allclose(modes.mix(line, steps)(line.t), expected, 1e-11)
