"""A tensor list in many rows: one list, each of whose elements has a leading axis of rows."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control import lists
from tfgrads._core.ops.stack import Stack, moved, prefixed, repeated
from tfgrads._core.ops.steps import Step
from tfgrads._core.tensors.dimensions import Size
from tfgrads._transforms.rows.plan import CannotVectorize

# A letter for each input and then for each output: a List, an Element, Many elements along a first
# axis, an element's Shape, and - for anything that all rows must share.
_ROLES = {
    "TensorListGetItem": ("L-S", "E"),
    "TensorListSetItem": ("L-E", "L"),
    "TensorListPushBack": ("LE", "L"),
    "TensorListPopBack": ("LS", "LE"),
    "TensorListFromTensor": ("MS", "L"),
    "TensorListStack": ("LS", "M"),
    "TensorListGather": ("L-S", "M"),
    "TensorListScatterV2": ("M-S-", "L"),
    "TensorListScatterIntoExistingList": ("LM-", "L"),
    "TensorListResize": ("L-", "L"),
    "TensorListLength": ("L", "-"),
    "ZerosLike": ("L", "L"),
    "AddN": ("L", "L"),
}


def with_lists(step: Step, operands: Sequence[Any], count: Size) -> list[Any]:
    """The results of a step that takes or gives a list."""
    if step.type == "TensorListElementShape":
        return [_without_rows(step, operands[0].compact)]
    if step.type not in _ROLES or step.attributes.get("element_dtype") == tf.variant:
        raise CannotVectorize(f"{step.type} takes or gives a variant")
    taken, given = _ROLES[step.type]

    def laid_out(role: str, x: Any) -> tf.Tensor:
        if role in "-S" and isinstance(x, Stack):
            raise CannotVectorize(f"the rows differ in an index of {step.type}")
        if role in "-S":
            return x if role == "-" else _with_rows(x, count)
        return moved(in_every_row(x, count), 0, 1) if role == "M" else in_every_row(x, count)

    def stacked(role: str, y: tf.Tensor, like: tf.Tensor) -> Any:
        if role in "L-":
            return y if role == "-" else Stack(y, like.shape)
        if like.shape.rank is None:
            raise CannotVectorize(f"{step.type} gives a tensor of unknown rank")
        sizes, rows = like.shape.as_list(), count if isinstance(count, int) else None
        sizes.insert(role == "M", rows)
        y.set_shape(sizes)
        return Stack(moved(y, 1, 0) if role == "M" else y, like.shape)

    results = step.run(list(map(laid_out, taken.ljust(len(operands), "L"), operands)))
    return list(map(stacked, given, results, step.outputs))


def in_every_row(x: Any, count: Size) -> tf.Tensor:
    """`repeated`, for a list too."""
    if x.dtype != tf.variant:
        return repeated(x, count)
    if isinstance(x, Stack):
        return x.compact
    if tf.is_symbolic_tensor(x) and x.op.type in ("TensorListReserve", "EmptyTensorList"):
        shape, size = x.op.inputs
        return Step.of(x.op).run([_with_rows(shape, count), size])[0]
    element = _internals.held_in(x)
    if element is None or element.dtype == tf.variant or not element.shape.is_fully_defined():
        raise CannotVectorize("the rows share a list whose elements are unknown")
    shape = lists.static_sizes(element.shape)
    dense = tf.raw_ops.TensorListStack(
        input_handle=x, element_shape=shape, element_dtype=element.dtype
    )
    rows = moved(repeated(dense, count), 0, 1)
    return tf.raw_ops.TensorListFromTensor(tensor=rows, element_shape=_with_rows(shape, count))


def _with_rows(shape: tf.Tensor, count: Size) -> tf.Tensor:
    """An element's shape is −1 where even its rank is unknown."""
    return prefixed(count, shape) if shape.shape.rank == 1 else tf.constant(-1, shape.dtype)


def _without_rows(step: Step, elements: tf.Tensor) -> tf.Tensor:
    element = _internals.held_in(step.inputs[0])
    if element is None or element.shape.rank is None:
        raise CannotVectorize("the rank of a list's elements is unknown")
    if element.shape.is_fully_defined():
        return tf.constant(element.shape.as_list(), step.outputs[0].dtype)
    return tf.reshape(step.run([elements])[0], [element.shape.rank + 1])[1:]
