"""Real Fourier transforms, which crop their input to the transform's lengths.

With N points in all, and c = 2 for each bin that also stands for its mirror image and 1 for the
others, the adjoint of rfft is g ↦ irfft(g · N / c), and that of irfft is g ↦ rfft(g) · c / N.
"""

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import FIRST, Site, Wiring, at_the_ends, describe, over_leading_axes
from tfgrads._core.primitives.linear import linear_pair
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors import dimensions as dims


def _transformed(site: Site) -> Wiring:
    rank = {"2D": 2, "3D": 3}.get(site.step.type[-2:], 1)
    return at_the_ends(site, leading=len(site.shape) - rank)


@formula("RFFT", "RFFT2D", "RFFT3D", linear=FIRST, stacking=over_leading_axes(), reads=_transformed)
def real_fft(signal: tf.Tensor, lengths: tf.Tensor, *, op_type: str) -> Partial:
    """Right for a cropped input and in three dimensions; one inverse transform, and no matrices."""
    return lambda g: _fitted(_rfft_adjoint(g, dims.integers(lengths), op_type), signal)


@formula(
    "IRFFT", "IRFFT2D", "IRFFT3D", linear=FIRST, stacking=over_leading_axes(), reads=_transformed
)
def inverse_real_fft(spectrum: tf.Tensor, lengths: tf.Tensor, *, op_type: str) -> Partial:
    """Right for a cropped input and in three dimensions."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        known, forward = dims.integers(lengths), op_type.removeprefix("I")
        return _fitted(_rfft(g, known, forward) * _shares(known, spectrum.dtype), spectrum)

    return partial


describe(
    "FFT",
    "FFT2D",
    "FFT3D",
    "IFFT",
    "IFFT2D",
    "IFFT3D",
    linear=FIRST,
    stacking=over_leading_axes(),
    reads=_transformed,
)


def _transform(signal: tf.Tensor, lengths: dims.Dimensions, op_type: str) -> tf.Tensor:
    dtype = tf.complex128 if signal.dtype == tf.float64 else tf.complex64
    return getattr(tf.raw_ops, op_type)(input=signal, fft_length=lengths, Tcomplex=dtype)


def _adjoint(g: tf.Tensor, lengths: dims.Dimensions, op_type: str) -> tf.Tensor:
    g *= _shares(lengths, g.dtype, inverted=True)
    return getattr(tf.raw_ops, f"I{op_type}")(input=g, fft_length=lengths, Treal=g.dtype.real_dtype)


_rfft, _rfft_adjoint = linear_pair(_transform, _adjoint)


def _shares(lengths: dims.Dimensions, dtype: tf.DType, inverted: bool = False) -> tf.Tensor:
    """c / N, or N / c, along the last axis."""
    if isinstance(lengths, list):
        bins = np.arange(lengths[-1] // 2 + 1)
        copies = np.where((bins == 0) | (2 * bins == lengths[-1]), 1.0, 2.0)
        count = max(np.prod(lengths), 1)
        return tf.constant(count / copies if inverted else copies / count, dtype)
    bins = tf.range(lengths[-1] // 2 + 1)
    is_mirrored = tf.not_equal(bins, 0) & tf.not_equal(2 * bins, lengths[-1])
    copies = 1 + tf.cast(is_mirrored, dtype.real_dtype)
    count = tf.maximum(tf.reduce_prod(tf.cast(lengths, dtype.real_dtype)), 1)
    return tf.cast(count / copies if inverted else copies / count, dtype)


def _fitted(gradient: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Zeros for what the op cropped. Only an empty input can be shorter than its transform."""
    have, want = dims.dimensions(gradient), dims.dimensions(x)
    if dims.are_known(have, want) and have == want:
        return gradient
    have, want = tf.convert_to_tensor(have, tf.int32), tf.convert_to_tensor(want, tf.int32)
    start, kept = tf.zeros_like(want), tf.minimum(have, want)
    gradient = tf.pad(tf.slice(gradient, start, kept), tf.stack([start, want - kept], 1))
    return dims.shaped_like(gradient, x)
