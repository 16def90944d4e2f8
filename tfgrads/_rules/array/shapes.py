"""Ops that pass a tensor on, change only its shape, or read only that. They keep stock's rules."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops.bounds import ONE, ZERO, Known, Origin
from tfgrads._core.ops.records import FIRST, describe
from tfgrads._core.ops.stack import Stack, prefixed, vary_only
from tfgrads._core.ops.stacking import past_rows, stacks
from tfgrads._core.ops.steps import Step
from tfgrads._core.ops.wiring import in_order
from tfgrads._core.tensors.dimensions import reshape


@stacks(
    "Identity",
    "EnsureShape",
    elementwise=True,
    linear=FIRST,
    selects=True,
    uses_all=True,
    counts=FIRST,
)
def identity(step: Step, x: Stack) -> Stack:
    return Stack(x.compact, step.outputs[0].shape, x.pick)


describe("StopGradient", elementwise=True, selects=True, flat=True)
describe("PreventGradient", elementwise=True, selects=True)
describe("CheckNumerics", "CheckNumericsV2", elementwise=True, selects=True, harmless=True)


@stacks(
    "Reshape", "ExpandDims", "Squeeze", linear=FIRST, selects=True, uses_all=True, reads=in_order
)
def reshaped(step: Step, x: Any, *settings: Any) -> Any:
    shape = step.outputs[0].shape
    if not vary_only([x, *settings], [0]):
        return None
    if shape.is_fully_defined():
        return Stack(reshape(x.values, [x.count, *shape]), shape, x.pick if x.is_full else None)
    if step.type == "Reshape":
        return tf.reshape(x.values, prefixed(x.count, tf.reshape(settings[0], [-1])))
    if step.type == "ExpandDims":
        return tf.expand_dims(x.values, past_rows(settings[0], shape.rank))
    axes = [axis % x.shape.rank + 1 for axis in step.attributes["squeeze_dims"]]
    return tf.squeeze(x.values, axes) if axes else None


# Sizes count as positive: a mean over no elements has no gradient to divide by 0.
describe("Shape", "ShapeN", "Size", reads_only_shape=True, gives=Known(Origin.SMOOTH, 1))
describe("Rank", reads_only_shape=True)
describe("OnesLike", reads_only_shape=True, gives=ONE)
describe("ZerosLike", reads_only_shape=True, gives=ZERO)
