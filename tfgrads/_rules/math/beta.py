"""The regularized incomplete beta function."""

import functools

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import apply_partials, is_wanted, rule
from tfgrads._core.sparse import densify
from tfgrads._numerics.beta import betainc_slopes


# Not `elementwise`: the slopes in a and b share their work, so the rule must know which are wanted.
@rule("Betainc")
def betainc(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Adds the gradients in a and b; right at large parameters and at x = 0 and 1; zeros absorb."""
    wanted = functools.partial(is_wanted, op)
    slopes = betainc_slopes([wanted(i) for i in range(3)], *op.inputs)
    partials = [functools.partial(times, slope) for slope in slopes]
    return apply_partials(partials, list(op.inputs), densify(g), wanted)
