"""Holding a step's derivatives to the tolerances.

Steps that suit the state can be far too long for its derivatives: y′ = a sin 5t is flat at a = 0.
The derivative of a step's error estimate estimates the error of the step's derivative.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.loops import choose
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems.vectors import limits, max_norm
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.ode.equation import Equation

_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0
# Differentiating an error of the fifth power of (rate · h) multiplies it by about 5. So without
# this allowance, most steps that suit an ordinary equation would be split for little gain.
ALLOWANCE = 10.0
# An f that computes fewer numbers has few kinks, and each is worth some more steps.
_FEW_KINKS = 500
# In a tensor this long, an entry's error counts against the largest entry, and not its own size.
_LONG = 100


def growth(ratio: tf.Tensor) -> tf.Tensor:
    """The factor on the size of a step whose error was `ratio` times its tolerance."""
    factor = _SAFETY * tf.pow(ratio, tf.constant(-0.2, ratio.dtype))
    return tf.cast(tf.minimum(tf.maximum(factor, _MOST_SHRINKAGE), _MOST_GROWTH), tf.float64)


def floors(
    control: Control,
    upstream: tf.Tensor,
    scales: tf.Tensor,
    peak: tf.Tensor,
    parameters: Tensors,
    effect: tf.Tensor,
) -> list[tf.Tensor]:
    """The absolute tolerances of the gradients in the state, and in each parameter.

    By default they also follow the `effect` that a relative change of the state has on the loss.
    """
    scales = keep_where(scales > 0, scales, 1)
    usual = control.atol * max_norm(upstream * scales)
    if not control.follows_scale:
        return [usual / scales, *[usual] * len(parameters)]
    own = keep_where(effect > 0, control.atol * effect, math.inf)
    sizes = [tf.maximum(tf.cast(tf.abs(x), own.dtype), 1) for x in parameters]
    return [tf.minimum(usual / scales, own / peak), *(tf.minimum(usual, own / x) for x in sizes)]


def error_ratio(
    before: Tensors, after: Tensors, errors: Sequence[Any], floors: Tensors, control: Control
) -> tf.Tensor:
    """The largest error over its tolerance, among gradients before and after a step.

    A gradient that is not finite is passed on as it is: no shorter step would mend it.
    """
    groups = [x for x in zip(before, after, floors, errors, strict=True) if x[-1] is not None]
    dtype = floors[0].dtype
    if not groups:
        return tf.zeros([], dtype)
    magnitude = lambda x: tf.cast(tf.abs(x), dtype)
    sizes = [finite_part(tf.maximum(magnitude(a), magnitude(b))) for a, b, *_ in groups]
    peaks = list(map(max_norm, sizes))
    eps, tiny, _ = limits(floors[0])
    # A gradient that cancels to 0 keeps the rounding errors of the others.
    rounding, ratios = eps * tf.reduce_max(peaks) + tiny, []
    for size, peak, (*_, floor, error) in zip(sizes, peaks, groups, strict=True):
        share = tf.minimum(tf.cast(tf.size(size), dtype) / _LONG, 1.0)
        rtol = max(control.rtol, epsilon(error.dtype))
        tolerance = floor + rounding + rtol * tf.maximum(size, share * peak)
        ratios.append(max_norm(finite_part(magnitude(error) / tolerance)))
    return tf.reduce_max(ratios)


class Judge(NamedTuple):
    """Accepts or refuses steps by the error of their derivatives.

    Where f has a kink, as relu has, the derivative's own slope jumps and its error falls only as
    fast as the step size. That shows when a shorter retry gains little, and the tolerance is then
    relaxed, to √rtol at most, and for some tens of steps.
    """

    slack: tf.Tensor
    refused_ratio: tf.Tensor  # Of the last try, or 0 if that was accepted.
    refused_size: tf.Tensor

    @classmethod
    def strict(cls) -> "Judge":
        return cls(*(tf.constant(x, tf.float64) for x in (1, 0, 1)))

    def verdict(
        self, ratio: tf.Tensor, size: tf.Tensor, equation: Equation, aim: float = 1
    ) -> tuple[tf.Tensor, tf.Tensor, "Judge"]:
        """Whether a step of this size is accepted, the factor on its size, and the next judge.

        The factor aims at this many times the tolerance.
        """
        control, haste = equation.control, 1.3 if equation.work < _FEW_KINKS else math.inf
        ratio, most = tf.cast(ratio, tf.float64), 1 / math.sqrt(control.rtol or control.atol)
        expected = self.refused_ratio * tf.square(size / self.refused_size)
        is_rough = (ratio > tf.maximum(expected, ALLOWANCE * self.slack)) & (
            ratio <= tf.minimum(self.refused_ratio, most)
        )
        slack = tf.where(is_rough, tf.minimum(ratio / 3, haste * self.slack), self.slack)
        accepted = ratio <= ALLOWANCE * slack
        factor = growth(ratio / (aim * slack))
        if_accepted = tf.maximum(0.9 * slack, 1.0), tf.zeros_like(ratio), tf.maximum(factor, 1.0)
        slack, ratio, factor = choose(accepted, if_accepted, (slack, ratio, factor))
        return accepted, factor, Judge(slack, ratio, size)
