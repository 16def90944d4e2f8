"""The regularized incomplete beta function."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.ops import in_full
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, elementwise
from tfgrads._numerics.special.beta import betainc_slopes


@elementwise("Betainc", stacking=in_full)
def betainc(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, *, wanted: Callable[[int], bool]) -> Partials:
    """Adds the slopes in a and b; right at large parameters and at 0 and 1; selections absorb."""
    slopes = betainc_slopes([wanted(i) for i in range(3)], a, b, x)
    return [functools.partial(times, slope) for slope in slopes]
