"""The lists in which a loop keeps a tensor for each turn. An element that was not written is 0."""

from typing import Any

import tensorflow as tf

from tfgrads._core.control.state import will_compile
from tfgrads._core.tensors.dimensions import shaped_like

_ops = tf.raw_ops
_KEPT = "kept_turns"


def reserved(count: Any, like: tf.Tensor, shape: Any = None) -> tf.Tensor:
    """A list of so many tensors like this one, which may be of another graph."""
    shape = static_sizes(like.shape) if shape is None else shape
    return _ops.TensorListReserve(element_shape=shape, num_elements=count, element_dtype=like.dtype)


def zeros_for(elements: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The zero gradient of a list whose elements are like this tensor."""
    shape = None
    if will_compile() and like.shape.rank and not like.shape.is_fully_defined():
        measured = _ops.TensorListElementShape(input_handle=elements, shape_type=tf.int32)
        shape = tf.reshape(measured, [like.shape.rank])
    return reserved(length(elements), like, shape)


def length(elements: tf.Tensor) -> tf.Tensor:
    return _ops.TensorListLength(input_handle=elements)


def item(elements: tf.Tensor, index: Any, like: tf.Tensor, shape: Any = None) -> tf.Tensor:
    found = _ops.TensorListGetItem(
        input_handle=elements,
        index=tf.cast(index, tf.int32),
        element_shape=static_sizes(like.shape) if shape is None else shape,
        element_dtype=like.dtype,
    )
    return shaped_like(found, like)


def item_or_zeros(elements: tf.Tensor, index: Any, like: tf.Tensor) -> tf.Tensor:
    return item(
        elements, index, like, None if like.shape.is_fully_defined() else tf.shape(like, tf.int32)
    )


def with_item(elements: tf.Tensor, index: Any, x: tf.Tensor, grows: bool = False) -> tf.Tensor:
    return _ops.TensorListSetItem(
        input_handle=elements,
        index=tf.cast(index, tf.int32),
        item=x,
        resize_if_index_out_of_bounds=grows,
    )


def static_sizes(shape: tf.TensorShape) -> tf.Tensor:
    sizes = -1 if shape.rank is None else [-1 if n is None else n for n in shape.as_list()]
    return tf.constant(sizes, tf.int32)


def with_turn(elements: tf.Tensor, index: Any, x: tf.Tensor, grows: bool) -> tf.Tensor:
    """`with_item`, for a list that only a backward pass reads, so that its length is no matter."""
    with tf.name_scope(_KEPT):
        return with_item(elements, index, x, grows)


def keeps_turns(write: tf.Operation) -> bool:
    return _KEPT in write.name


def grows(write: tf.Operation) -> bool:
    return write.get_attr("resize_if_index_out_of_bounds")


def added(total: tf.Tensor, g: Any) -> tf.Tensor:
    """A dense tensor plus a gradient, which is added in place if it is sparse."""
    if isinstance(g, tf.IndexedSlices):
        return added_at(total, tf.expand_dims(g.indices, -1), g.values)
    return total if g is None else tf.add_n([total, g])


def added_at(total: tf.Tensor, indices: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """A dense tensor with g added at these indices. Older kernels need an axis to list them on."""
    if indices.shape.rank == 1:
        indices, g = tf.expand_dims(indices, 0), tf.expand_dims(g, 0)
    return _ops.TensorScatterAdd(tensor=total, indices=indices, updates=g)


def zeros_like(x: tf.Tensor) -> tf.Tensor:
    """For any tensor. XLA cannot copy a list that has no elements yet, and that is zero already."""
    is_empty = tf.is_symbolic_tensor(x) and x.op.type == "TensorListReserve"
    return x if is_empty else tf.zeros_like(x)
