"""Gamma samplers, differentiated at a fixed quantile (Figurnov, Mohamed and Mnih, 2018)."""

import warnings
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.attach import link
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, elementwise, formula
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._internals import patch_tfp_gamma_slope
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


def _warn_if_differentiated(slope: tf.Tensor) -> tf.Tensor:
    """Stock raises here for want of the rule above, which cannot know that the sample moves."""

    def warn(*derivatives: Any) -> list[Any]:
        warnings.warn(
            "Second derivatives of TensorFlow Probability's gamma samples are wrong, because its "
            "own rule holds the sample fixed. Draw them with tfgrads.random.gamma, or with "
            "tfgrads.random.beta, dirichlet or student_t.",
            RuntimeWarning,
            stacklevel=2,
        )
        return list(derivatives)

    return link([slope], [slope], warn, warn)[0]


patch_tfp_gamma_slope(_warn_if_differentiated)
