"""TensorFlow Probability's gamma sampler, whose own rule holds the sample fixed."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.batched import without_gradient
from tfgrads._core.primitives.pathwise import pathwise
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, function_rule
from tfgrads._numerics.special.gamma_sample import sample_slope

_NAME = "tfp.distributions.Gamma"


@function_rule(_NAME)
def gamma_slopes(stock: Callable[..., Any], draw: tf.Tensor, *arguments: Any) -> Any:
    """Its samples, and so those of `Beta`, `Dirichlet` and `StudentT`, are right to any order."""
    *parameters, in_logs = arguments
    places = [i for i, x in enumerate(parameters) if x is not None]

    def slopes(sample: tf.Tensor, *given: tf.Tensor) -> Partials:
        named = dict(zip(places, given, strict=True))
        found = stock(sample, *map(named.get, range(len(parameters))), in_logs)
        return [lambda g, i=i: times(tf.convert_to_tensor(found[i], g.dtype), g) for i in places]

    return stock(pathwise(slopes, draw, *(parameters[i] for i in places)), *arguments)


def _slope(kernel: Callable[..., tf.Tensor], alpha: Any, sample: Any, **options: Any) -> tf.Tensor:
    """The kernel is off at large shapes. Without the rule above, it is stock's and raises."""
    if _internals.is_intercepted(_NAME):
        return sample_slope(*map(tf.convert_to_tensor, (alpha, sample)))
    message = "draw gamma samples with tfgrads.random.gamma for derivatives past the first"
    return without_gradient(kernel(alpha=alpha, sample=sample, **options), message)


_internals.patch_tfp_gamma_slope(_slope)
