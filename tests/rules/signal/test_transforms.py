import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.linear import assert_adjoint, assert_gradient
from tests.support.row import complex_uniform, uniform

signal = tf.signal
TRANSFORMS = {
    1: (signal.rfft, signal.irfft),
    2: (signal.rfft2d, signal.irfft2d),
    3: (signal.rfft3d, signal.irfft3d),
}
LENGTHS = [[1], [2], [3], [4], [7], [1, 2], [2, 5], [4, 3], [3, 1, 2], [1, 4, 3], [2, 2, 6]]


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
def test_cropped_padded_and_odd(lengths):
    forward, inverse = TRANSFORMS[len(lengths)]
    shape = (2, 3, 3)[-len(lengths) :]
    assert_adjoint(lambda x: forward(x, lengths), uniform(*shape), 1e-13)
    assert_adjoint(lambda x: inverse(x, lengths), complex_uniform(*shape), 1e-13)


@pytest.mark.every_release
@pytest.mark.parametrize("length", [3, 4])
def test_a_length_that_is_known_only_at_run_time(length):
    lengths = tf.Variable([2, length])
    f = lambda x: signal.irfft2d(signal.rfft2d(x, lengths) * 1j, lengths - 1)
    assert_gradient(f, uniform(3, 4), 1, 1e-13, modes.unranked)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: signal.stft(x, 6, 2, 4),
        lambda x: signal.stft(x, 4, 3, 3, pad_end=True),
        lambda x: signal.inverse_stft(signal.stft(x, 6, 2, 8), 4, 2, 4),
        lambda x: tf.stack([signal.dct(x, kind, 6) for kind in (1, 2, 3, 4)]),
        lambda x: signal.inverse_mdct(signal.mdct(x, 4), norm="ortho"),
    ],
    ids=["short stft", "odd stft", "inverse stft", "dct", "mdct"],
)
def test_transforms_that_are_built_on_them(f):
    assert_adjoint(f, uniform(8), 1e-12)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_signals(shape):
    x = tf.zeros(shape)
    assert modes.reverse(lambda x: tf.math.real(signal.rfft(x)))(x).shape == shape
    assert modes.reverse(lambda x: signal.irfft(tf.complex(x, x)))(x).shape == shape


def test_long_transforms_keep_their_digits():
    """Parseval: the gradient of the energy of the whole spectrum is 2 N x."""
    x = tf.constant(uniform(400, 4, low=-1, high=1), tf.float32)
    energy = lambda x: tf.abs(signal.rfft2d(x)) ** 2 * [1.0, 2, 1]
    np.testing.assert_allclose(modes.reverse(energy)(x) / 3200, x, atol=2e-6)
