"""Local response normalization: y = x n^−β, where n = bias + α Σ x² over nearby channels."""

import functools

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import no_pole, over_examples, within_last
from tfgrads._core.rules.declare import Partial, Partials, formula, shared
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.rules.restated import pull_back
from tfgrads._core.tensors.dimensions import are_known, product, reshape, shaped_like, sizes_of
from tfgrads._core.tensors.placement import is_compiling, is_on_cpu
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._rules.nn.windows import expected_count

_ops = tf.raw_ops

# Below this many elements, launching `_backward`'s dozen ops takes longer than stock's one kernel.
_FEWEST_ELEMENTS = 4096
# Sums over nearby channels are a product with a band matrix. Past this many, it goes by blocks.
_MOST_CHANNELS, _BLOCK = 256, 32


@formula("LRN", bounds=no_pole, stacking=over_examples(0), reads=within_last(1))
def normalization(
    x: tf.Tensor, out: tf.Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Partial:
    """Faster on a CPU."""
    is_eager_and_deep = tf.executing_eagerly() and x.shape[-1] > _MOST_CHANNELS
    is_small = expected_count(x.shape) < _FEWEST_ELEMENTS
    if is_small or is_eager_and_deep or is_compiling() or not is_on_cpu(x):
        same = {"depth_radius": depth_radius, "bias": bias, "alpha": alpha, "beta": beta}
        return lambda g: _ops.LRNGrad(input_grads=g, input_image=x, output_image=out, **same)
    return lambda g: narrow(_backward(depth_radius, bias, alpha, beta, widen(g), widen(x)), x.dtype)


@formula(
    "LRNGrad", widened=True, bounds=no_pole, stacking=over_examples(0, 1, 2), reads=within_last(1)
)
def normalization_backward(
    *inputs: tf.Tensor, depth_radius: int, bias: float, alpha: float, beta: float
) -> Partials:
    """Stock has no rule."""
    backward = functools.partial(_backward, depth_radius, bias, alpha, beta)
    gradients = shared(lambda v: pull_back(backward, inputs, v))
    return [lambda v, i=i: gradients(v)[i] for i in range(3)]


def _backward(
    radius: int,
    bias: float,
    alpha: float,
    beta: float,
    g: tf.Tensor,
    x: tf.Tensor,
    y: tf.Tensor | None = None,
) -> tf.Tensor:
    """g n^−β − 2αβ x Σ g y / n. Without y, it can run beside the forward kernel."""
    norm = _nearby_sums(tf.square(x), radius, alpha) + bias
    if alpha >= 0 and tf.is_symbolic_tensor(norm):  # Bounded away from 0, it needs no NaN masks.
        assume(norm, known(norm)._replace(low=bias))
    direct = g * _inverse_power(norm, beta)
    weighted = direct * x if y is None else g * y
    through_norm = _nearby_sums(weighted / norm, radius, -2 * alpha * beta)
    return shaped_like(direct + x * through_norm, x)


def _inverse_power(norm: tf.Tensor, beta: float) -> tf.Tensor:
    """`Pow` is several times slower than `Exp`, but a whole power also takes a negative norm."""
    if beta % 1 == 0:
        return tf.math.reciprocal(norm) if beta == 1 else tf.pow(norm, -beta)
    return tf.exp(tf.math.log(norm) * -beta)


def _nearby_sums(x: tf.Tensor, radius: int, factor: float) -> tf.Tensor:
    """`factor` times the sum over the channels that are at most `radius` away."""

    def band(rows: range, columns: range) -> tf.Tensor:
        return tf.constant(factor * (np.abs(np.subtract.outer(rows, columns)) <= radius), x.dtype)

    *pixels, channels = sizes = sizes_of(x, 4)
    if is_compiling():  # XLA fuses these, and on 2.22 can miscompile a fusion of the products.
        padded = tf.pad(x, [[0, 0]] * 3 + [[radius, radius]])
        return factor * sum(padded[..., i : i + channels] for i in range(2 * radius + 1))
    rows = reshape(x, [product(pixels), channels])
    if are_known(channels) and channels <= max(_MOST_CHANNELS, 2 * radius):
        return reshape(rows @ band(range(channels), range(channels)), sizes)
    # The band repeats down the diagonal, so one block of it is the filter of a convolution.
    block = band(range(-radius, _BLOCK + radius), range(_BLOCK))[None, :, None]
    spare = -channels % _BLOCK
    padded = tf.pad(rows, [[0, 0], [radius, radius + spare]])[:, None, :, None]
    sums = tf.nn.conv2d(padded, block, [1, _BLOCK], "VALID")
    return reshape(reshape(sums, [product(pixels), channels + spare])[:, :channels], sizes)
