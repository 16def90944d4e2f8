"""The functions of TensorFlow Probability whose own custom gradients are wrong."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.batched import without_gradient
from tfgrads._core.primitives.pathwise import pathwise
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, function_rule
from tfgrads._numerics.quantiles import beta, gamma
from tfgrads._numerics.special.beta import betainc_slopes
from tfgrads._numerics.special.gamma_sample import sample_slope
from tfgrads._rules.functions.elementwise import Stock, sloped

_NAME = "tfp.distributions.Gamma"


@function_rule("tfp.math.betainc")
def betainc(stock: Stock, a: Any, b: Any, x: Any, *rest: Any) -> Any:
    """Right at whole and at large parameters, and so are `Beta.cdf` and `StudentT.cdf`."""

    def slopes(y: tf.Tensor, *point: tf.Tensor) -> Partials:
        slope = lambda i: betainc_slopes([i == j for j in range(3)], *point)[i]
        return [lambda g, i=i: times(slope(i), g) for i in range(3)]

    return sloped(stock, slopes, [a, b, x], rest)


@function_rule("tfp.math.betaincinv")
def betaincinv(stock: Stock, a: Any, b: Any, p: Any, *rest: Any) -> Any:
    """Right at whole and at large parameters, and so is `Beta.quantile`."""
    return sloped(stock, lambda _, *point: beta.quantile(*point).partials(), [a, b, p], rest)


@function_rule("tfp.math.igammainv")
def igammainv(stock: Stock, a: Any, p: Any, *rest: Any) -> Any:
    """Right past the first order, and so is `Gamma.quantile`."""
    return sloped(stock, lambda _, a, p: gamma.quantile(a, p, False).partials(), [a, p], rest)


@function_rule("tfp.math.igammacinv")
def igammacinv(stock: Stock, a: Any, q: Any, *rest: Any) -> Any:
    """Right past the first order, and so is `InverseGamma.quantile`."""
    return sloped(stock, lambda _, a, q: gamma.quantile(a, q, True).partials(), [a, q], rest)


@function_rule(_NAME)
def gamma_slopes(stock: Stock, draw: tf.Tensor, *arguments: Any) -> Any:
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
