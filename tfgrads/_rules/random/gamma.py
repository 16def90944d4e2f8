"""Gamma samplers, differentiated at a fixed quantile (Figurnov, Mohamed and Mnih, 2018)."""

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.broadcasting import Gradient, unbroadcast
from tfgrads._core.declare import Partials, elementwise, rule
from tfgrads._core.precision import narrow, widen
from tfgrads._numerics.gamma_sample import sample_slope, sample_slope_partials


@rule("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3")
def gamma_sample(op: tf.Operation, g: Gradient) -> list[tf.Tensor | None]:
    """Any order; right at large shapes; works in float16. Zeros absorb."""
    *others, alpha = op.inputs
    slope = sample_slope(widen(alpha), widen(op.outputs[0]))
    gradient = unbroadcast(times(slope, widen(tf.convert_to_tensor(g))), alpha, [slope])
    return [*(None for _ in others), narrow(gradient, alpha.dtype)]


@elementwise("RandomGammaGrad")
def random_gamma_grad(alpha: tf.Tensor, sample: tf.Tensor) -> Partials:
    """Stock has no rule."""
    return sample_slope_partials(alpha, sample)
