"""Stacking the ops that work element by element, rearrange, or reduce.

Unlike `tf.vectorized_map`'s converters these run eagerly too, and put off broadcasting.
"""

from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, folded, reshape
from tfgrads._internals import apply_rule
from tfgrads._transforms.kinds import FUSED_GRADIENTS, is_overridden
from tfgrads._transforms.rows.stack import (
    Stack,
    constant,
    count_of,
    has_static_shape,
    repeated,
    stacks,
)
from tfgrads._transforms.steps import Step

RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Identity", "IdentityN", "EnsureShape")


@stacks("Cast", "StopGradient", "SelectV2", "Sign", "Floor", "Round", "Conj", "Real", "Imag")
@stacks("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
@stacks("LogicalAnd", "LogicalOr", "LogicalNot", "IsFinite", "IsInf", "IsNan")
def elementwise(step: Step, *operands: Any) -> tf.Tensor | None:
    rank, compact = step.outputs[0].shape.rank, has_static_shape(step)
    aligned = [x.of_rank(rank, compact=compact) if isinstance(x, Stack) else x for x in operands]
    return step.run(aligned)[0]


@stacks(*FUSED_GRADIENTS)
def fused_gradient(step: Step, *operands: Any) -> tf.Tensor:
    """These kernels do not broadcast, so a slope that the rows share is computed once."""
    place = FUSED_GRADIENTS[step.type]
    gradient, point = operands[place], operands[1 - place]
    if isinstance(point, Stack):
        return step.run([repeated(x, point.count) for x in operands])[0]
    ones = tf.ones_like(point)
    [slope] = step.run([point, ones] if place else [ones, point])
    values = gradient.compact if has_static_shape(step) else gradient.values
    return tf.multiply(values, slope)


@stacks("ClipByValue")
def clip(step: Step, x: Any, *bounds: Any) -> tf.Tensor | None:
    """This kernel broadcasts nothing but scalar bounds."""
    if any(isinstance(bound, Stack) or bound.shape.rank != 0 for bound in bounds):
        return None
    return step.run([x.compact, *bounds])[0]


@stacks("Select")
def select(step: Step, *operands: Any) -> tf.Tensor | None:
    rank = step.outputs[0].shape.rank
    if operands[0].shape.rank not in (0, rank):  # A vector of conditions chooses whole slices.
        return None
    compact = has_static_shape(step)
    return tf.where(
        *(x.of_rank(rank, compact=compact) if isinstance(x, Stack) else x for x in operands)
    )


@stacks("AddN")
def add_n(step: Step, *operands: Any) -> tf.Tensor:
    terms = [x.compact if isinstance(x, Stack) else x for x in operands]
    if all(isinstance(x, Stack) and x.is_full for x in operands):
        return tf.add_n(terms)
    total = terms.pop()
    for term in terms:
        total = tf.add(total, term)
    return total


@stacks("BiasAdd")
def bias_add(step: Step, x: Any, bias: Any) -> tf.Tensor | None:
    if step.attributes["data_format"] != b"NHWC":
        return None
    return elementwise(Step("AddV2", step.inputs, step.outputs, {}), x, bias)


@stacks("BiasAddGrad")
def bias_gradient(step: Step, g: Stack) -> tf.Tensor | None:
    if step.attributes["data_format"] != b"NHWC":
        return None
    return tf.reduce_sum(g.values, list(range(1, g.shape.rank)))


@stacks("Identity", "EnsureShape")
def identity(step: Step, x: Stack) -> Stack:
    shape = step.outputs[0].shape
    return Stack(x.compact, shape, x.pick)


@stacks("Reshape", "ExpandDims", "Squeeze")
def reshaped(step: Step, x: Any, sizes: Any = None) -> Stack | None:
    shape = step.outputs[0].shape
    if not isinstance(x, Stack) or isinstance(sizes, Stack):
        return None
    if shape.is_fully_defined():
        values = reshape(x.values, [x.count, *shape])
        return Stack(values, shape, x.pick if x.is_full else None)
    if step.type != "Reshape":
        return None
    return Stack(tf.reshape(x.values, tf.concat([[x.count], tf.cast(sizes, tf.int32)], 0)), shape)


@stacks("StridedSlice", "StridedSliceGrad")
def strided(step: Step, *operands: Any) -> Stack | tf.Tensor | None:
    is_slice = step.type == "StridedSlice"
    x, bounds = operands[0 if is_slice else 4], list(map(constant, operands[1:4]))
    if None in bounds or not isinstance(x, Stack) or not has_static_shape(step):
        return None
    shape, (begin, end, strides) = step.outputs[0].shape, bounds
    if x.shape.num_elements() == shape.num_elements() and min(strides, default=1) > 0:
        return reshaped(step, x)  # An index such as `[:, None]`.
    masks = {name: mask << 1 for name, mask in step.attributes.items() if name.endswith("_mask")}
    masks |= {name: masks[name] | 1 for name in ("begin_mask", "end_mask")}  # A leading `:`.
    bounds = [[0, *begin], [0, *end], [1, *strides]]
    inputs = [x.values, *bounds] if is_slice else [[x.count, *shape], *bounds, x.values]
    return step.run(inputs, **masks)[0]


@stacks("ConcatV2")
def concatenation(step: Step, *operands: Any) -> tf.Tensor | None:
    *parts, axis = operands
    if (known := constant(axis)) is None:
        return None
    return tf.concat([repeated(x, count_of(parts)) for x in parts], known + (known >= 0))


@stacks("Pack")
def pack(step: Step, *parts: Any) -> tf.Tensor:
    axis = step.attributes["axis"]
    return tf.stack([repeated(x, count_of(parts)) for x in parts], axis + (axis >= 0))


@stacks("Slice")
def block(step: Step, x: Any, begin: Any, size: Any) -> tf.Tensor | None:
    begin, size = constant(begin), constant(size)
    return None if None in (begin, size) else tf.slice(x.values, [0, *begin], [-1, *size])


@stacks("BroadcastTo", "Tile")
def broadcast(step: Step, x: Any, sizes: Any) -> Stack | None:
    shape = step.outputs[0].shape
    if not isinstance(x, Stack) or isinstance(sizes, Stack):
        return None
    values = x.of_rank(shape.rank, compact=True)
    if shape.is_fully_defined() and values.shape[1:].is_fully_defined():
        only_stretches = all(
            n in (1, full) for n, full in zip(values.shape[1:], shape, strict=True)
        )
        return Stack(values, shape, x.pick) if only_stretches else None
    if step.type == "Tile":
        return None
    return Stack(
        tf.broadcast_to(values, tf.concat([[x.count], tf.cast(sizes, tf.int32)], 0)), shape
    )


@stacks("Transpose")
def transpose(step: Step, x: Any, permutation: Any) -> tf.Tensor | None:
    order = constant(permutation)
    if order is None:
        return None
    return tf.transpose(x.compact, [0, *(axis % len(order) + 1 for axis in order)])


@stacks("Sum", "Mean", "Max", "Min", "Any", "All")
def reduction(step: Step, x: Any, axes: Any) -> Stack | tf.Tensor | None:
    known = constant(axes)
    if known is None:
        return None
    shifted = [axis % x.shape.rank + 1 for axis in tf.nest.flatten(known)]
    return step.run([x.values, tf.constant(shifted, tf.int32)])[0] if shifted else x


@stacks("OneHot")
def one_hot(step: Step, index: Any, *settings: Any) -> Stack | None:
    if any(isinstance(x, Stack) for x in settings) or step.attributes["axis"] != -1:
        return None
    is_unit = index.shape.rank == 0 and [constant(x) for x in settings[1:]] == [1, 0]
    values = step.run([index.values, *settings])[0]
    return Stack(values, step.outputs[0].shape, index.pick if is_unit else None)


@stacks("GatherV2")
def gather(step: Step, table: Any, index: Any, axis: Any) -> tf.Tensor | None:
    if isinstance(table, Stack) or constant(axis) != 0 or step.attributes["batch_dims"]:
        return None
    return tf.gather(table, index.values)


@stacks("Conv2D", "DepthwiseConv2dNative", "MaxPool", "MaxPoolGrad", "AvgPool")
def over_examples(step: Step, *operands: Any) -> tf.Tensor | None:
    """An op whose first axis is a batch takes the rows as more examples."""
    weights = operands[1:] if "Conv" in step.type else ()
    if any(isinstance(x, Stack) for x in weights):
        return None
    count = count_of(operands)
    images = [folded(repeated(x, count)) for x in operands[: len(operands) - len(weights)]]
    if step.type == "MaxPoolGrad" and not is_overridden("MaxPool"):
        # For so many examples, the pool's rule may have a faster way than this kernel.
        x, y, g = images
        found = apply_rule(("MaxPool", [x], step.flat_attributes, [y]), (), [g])
        return unfolded(tf.nest.flatten(found)[0], count)
    return unfolded(step.run([*images, *weights])[0], count)


@stacks("Conv2DBackpropInput")
def convolution_in_image(step: Step, sizes: Any, kernel: Any, g: Any) -> tf.Tensor | None:
    known = constant(sizes)
    if isinstance(kernel, Stack) or known is None or len(known) != 4:
        return None
    more = tf.stack([g.count * known[0], *known[1:]])
    return unfolded(step.run([more, kernel, folded(g.values)])[0], g.count)


@stacks("Softmax", "LogSoftmax", "MatrixBandPart", "MatrixDiagPartV3", "MatrixDiagV3")
def over_last_axes(step: Step, x: Any, *settings: Any) -> tf.Tensor | None:
    if any(isinstance(setting, Stack) for setting in settings):
        return None
    return step.run([x.values, *settings])[0]


@stacks("MatrixSetDiagV3")
def with_diagonal(step: Step, x: Any, diagonal: Any, offset: Any) -> tf.Tensor | None:
    if isinstance(offset, Stack):
        return None
    count = count_of([x, diagonal])
    return step.run([repeated(x, count), repeated(diagonal, count), offset])[0]


def unfolded(x: tf.Tensor, count: Any) -> tf.Tensor:
    examples, *rest = dimensions(x)
    return reshape(x, [count, examples // count, *rest])
