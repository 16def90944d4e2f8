"""`tf.where`, and the ops that make its conditions."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import (
    Kinks,
    Step,
    aligned,
    broadcastable,
    describe,
    stacks,
    with_trailing_axes,
)
from tfgrads._core.rules.declare import Partials, elementwise
from tfgrads._core.tensors.selection import keep_where, replace_where


@elementwise("SelectV2", holomorphic=False, widened=False, linear=slice(1, 3), selects=True)
def select(condition: tf.Tensor) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return None, (lambda g: keep_where(condition, g)), (lambda g: replace_where(condition, g))


@stacks("Select", linear=slice(1, 3), selects=True, reads=aligned)
def select_slices(step: Step, condition: Any, x: Any, y: Any) -> tf.Tensor | None:
    """This op's condition spans the first axes."""
    condition = with_trailing_axes(condition, x.shape.rank - condition.shape.rank)
    aligned = broadcastable(step, [condition, x, y])
    return aligned and tf.where(*aligned)


_COMPARISONS = "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"
describe(*_COMPARISONS, elementwise=True, guards=True, kinks=Kinks.AT_TIES)
describe("LogicalAnd", "LogicalOr", "LogicalNot", "IsFinite", "IsInf", "IsNan", elementwise=True)
