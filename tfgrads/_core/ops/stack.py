"""The values that one tensor has in many rows."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.ops.steps import Step
from tfgrads._core.tensors.dimensions import Size, dimensions, joined, reshape
from tfgrads._core.tensors.placement import is_compiling, is_on_cpu

# Kernels broadcast over at most this many axes, and the rows take one.
HIGHEST_RANK = 5
_MOST_KERNELS = 256


@dataclasses.dataclass(frozen=True)
class Stack:
    """A tensor with a leading axis of rows.

    Attributes:
        compact: the values, with size 1 along any axis on which they are only broadcast.
        shape: the static shape of one row.
        pick: set if each row of `compact` is its own index, or the unit vector with that index.
            It takes those rows of a matrix, which is what a product with them comes to.
    """

    compact: tf.Tensor
    shape: tf.TensorShape
    pick: Callable[[tf.Tensor], tf.Tensor] | None = None

    @property
    def count(self) -> Size:
        return dimensions(self.compact)[0]

    @property
    def dtype(self) -> tf.DType:
        return self.compact.dtype

    @property
    def is_full(self) -> bool:
        return self.shape.is_compatible_with(self.compact.shape[1:])

    @property
    def values(self) -> tf.Tensor:
        if self.is_full:
            return self.compact
        return tf.broadcast_to(self.compact, [self.count, *self.shape])

    @property
    def suits_a_kernel_each(self) -> bool:
        """Whether a large kernel for each row is as fast as any: for few rows, on a bare CPU."""
        is_short = isinstance(self.count, int) and self.count <= _MOST_KERNELS
        return is_short and is_on_cpu(self.compact) and not is_compiling()

    def of_rank(self, rank: int, *, compact: bool) -> tf.Tensor:
        """The values, with axes of size 1 after the first so that a row has this rank."""
        values = self.compact if compact else self.values
        if rank == self.shape.rank:
            return values
        count, *sizes = dimensions(values)
        return reshape(values, [count, *[1] * (rank - len(sizes)), *sizes])


def count_of(operands: Sequence[Any]) -> Size:
    return next(x.count for x in operands if isinstance(x, Stack))


def vary_only(operands: Sequence[Any], places: Collection[int]) -> bool:
    """Whether all the rows share the operands that are not at these places."""
    return all(i in places for i, x in enumerate(operands) if isinstance(x, Stack))


def repeated(x: Any, count: Size) -> tf.Tensor:
    """The values of an operand in every row."""
    return x.values if isinstance(x, Stack) else tf.broadcast_to(x, joined([count], dimensions(x)))


def with_rows(operands: Sequence[Any], places: Collection[int]) -> list[tf.Tensor]:
    """The operands, of which those at these places have an axis of rows."""
    count = count_of(operands)
    return [repeated(x, count) if i in places else x for i, x in enumerate(operands)]


def constant(x: Any) -> Any:
    """An operand that all rows share as Python numbers; None if it is not known now."""
    value = None if isinstance(x, Stack) else tf.get_static_value(x)
    return None if value is None else value.tolist()


def prefixed(first: Any, x: tf.Tensor) -> tf.Tensor:
    """Sizes, bounds or paddings, with an entry for the axis of rows put before them."""
    if (known := constant(x)) is not None and not tf.is_tensor(first):
        return tf.constant([first, *known], x.dtype)
    return tf.concat([tf.cast([first], x.dtype), x], 0)


def with_trailing_axes(x: Any, count: int) -> Any:
    """An operand with so many more axes, of size 1, at the end of each row."""
    if not isinstance(x, Stack):
        return reshape(x, [*dimensions(x), *[1] * count])
    return Stack(with_trailing_axes(x.values, count), x.shape.concatenate([1] * count))


def moved(x: tf.Tensor, source: int, target: int) -> tf.Tensor:
    """x with one axis moved to another position."""
    order = [axis for axis in range(x.shape.rank) if axis != source % x.shape.rank]
    order.insert(target % x.shape.rank, source % x.shape.rank)
    return x if order == sorted(order) else tf.transpose(x, order)


def may_be_compact(step: Step) -> bool:
    """Whether broadcasting can be put off past this step, and be done by one kernel later."""
    shape = step.outputs[0].shape
    return shape.is_fully_defined() and shape.rank < HIGHEST_RANK
