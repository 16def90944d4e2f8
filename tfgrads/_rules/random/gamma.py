"""Gamma samplers, differentiated at a fixed quantile (Figurnov, Mohamed and Mnih, 2018)."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, elementwise, formula
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._numerics.special.gamma_sample import sample_slope, sample_slope_partials


@formula("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3", widened=True)
def gamma_sample(*inputs: tf.Tensor, out: tf.Tensor) -> Partials:
    """Any order; right at large shapes; works in float16. Selections absorb."""
    *others, alpha = inputs
    in_alpha = lambda g: unbroadcast(times(sample_slope(alpha, out), g), alpha, [out])
    return *(None for _ in others), in_alpha


@elementwise("RandomGammaGrad")
def random_gamma_grad(alpha: tf.Tensor, sample: tf.Tensor) -> Partials:
    """Stock has no rule."""
    return sample_slope_partials(alpha, sample)
