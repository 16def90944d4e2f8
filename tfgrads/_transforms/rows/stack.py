"""The values that one tensor has in many rows, and the table of how ops treat them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads._core.tensors.dimensions import Size, dimensions, reshape
from tfgrads._transforms.steps import Step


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
    def is_full(self) -> bool:
        return self.shape.is_compatible_with(self.compact.shape[1:])

    @property
    def values(self) -> tf.Tensor:
        if self.is_full:
            return self.compact
        return tf.broadcast_to(self.compact, [self.count, *self.shape])

    def of_rank(self, rank: int, *, compact: bool) -> tf.Tensor:
        """The values, with axes of size 1 after the first so that a row has this rank."""
        values = self.compact if compact else self.values
        if rank == self.shape.rank:
            return values
        count, *sizes = dimensions(values)
        return reshape(values, [count, *[1] * (rank - len(sizes)), *sizes])


# A stacking rule takes a step and its operands: a Stack, or a tensor that all rows share. It gives
# the only output, or None to leave the step to `tf.vectorized_map`.
StackingRule = Callable[..., Stack | tf.Tensor | None]
STACKING_RULES: dict[str, StackingRule] = {}

_F = TypeVar("_F", bound=StackingRule)


def stacks(*op_types: str) -> Callable[[_F], _F]:
    def declare(function: _F) -> _F:
        STACKING_RULES.update(dict.fromkeys(op_types, function))
        return function

    return declare


def count_of(operands: Sequence[Any]) -> Size:
    return next(x.count for x in operands if isinstance(x, Stack))


def repeated(x: Any, count: Size) -> tf.Tensor:
    """The values of an operand in every row."""
    if isinstance(x, Stack):
        return x.values
    return tf.broadcast_to(x, tf.concat([[count], tf.shape(x)], 0))


def constant(x: Any) -> Any:
    """An operand that all rows share as Python integers; None if it is not known now."""
    value = None if isinstance(x, Stack) else tf.get_static_value(x)
    return None if value is None else value.tolist()


def has_static_shape(step: Step) -> bool:
    return step.outputs[0].shape.is_fully_defined()
