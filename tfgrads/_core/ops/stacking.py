"""Ways to run an op for many rows at once, which an op's record names.

A way takes a step and its operands, each a `Stack` or a tensor that all rows share. It gives the
results with a leading axis of rows, or None to have the op run once for each row. Whatever it
accepts must have one shape in all rows. It runs eagerly too.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import FIRST, describe
from tfgrads._core.ops.stack import (
    HIGHEST_RANK,
    Stack,
    constant,
    count_of,
    may_be_compact,
    moved,
    repeated,
    vary_only,
    with_rows,
)
from tfgrads._core.ops.steps import Step
from tfgrads._core.tensors.dimensions import dimensions, folded, reshape

Way = Callable[..., Any]

_F = TypeVar("_F", bound=Way)


def stacks(*op_names: str, **facts: Any) -> Callable[[_F], _F]:
    """`describe` ops that keep stock's rule, with the decorated function as their way to stack."""

    def declare(way: _F) -> _F:
        describe(*op_names, stacking=way, **facts)
        return way

    return declare


def at_once(step: Step, operands: Sequence[Any]) -> list[Stack] | None:
    """The step's results in all rows; None if its record has no way to get them at once."""
    record, tensors = step.record, [*step.inputs, *step.outputs]
    if any(x.shape.rank is None or x.shape.rank > HIGHEST_RANK for x in tensors):
        return None
    default = _fused if record.fused is not None else by_elements if record.elementwise else None
    way = record.stacking or default
    results = way(step, *operands) if way else None
    return None if results is None else as_stacks(results, step)


def as_stacks(results: Any, step: Step) -> list[Stack]:
    pairs = zip(tf.nest.flatten(results), step.outputs, strict=True)
    found = [x if isinstance(x, Stack) else Stack(x, like.shape) for x, like in pairs]
    for stack in found:
        if stack.is_full and not tf.executing_eagerly():
            stack.compact.set_shape(tf.TensorShape([None]).concatenate(stack.shape))
    return found


def on_batches(op: tf.Operation) -> _internals.OnBatches:
    """The op's way to stack, as pfor takes it."""

    def run(tensors: list[tf.Tensor], is_batched: list[bool]) -> list[tf.Tensor] | None:
        given = zip(tensors, is_batched, op.inputs, strict=True)
        results = at_once(Step.of(op), [Stack(x, y.shape) if has else x for x, has, y in given])
        return results and [x.values for x in results]

    return run


def mend_pfor(*op_names: str) -> None:
    """With the rules on, pfor stacks these ops as their records say, and else loops over them."""
    for name in op_names:
        _internals.patch_converter(name, on_batches)


def by_elements(step: Step, *operands: Any) -> list[tf.Tensor] | None:
    """For a kernel that broadcasts."""
    aligned = broadcastable(step, operands)
    return aligned and step.run(aligned)


def broadcastable(step: Step, operands: Sequence[Any]) -> list[tf.Tensor] | None:
    """The operands, ready to broadcast against each other; None if over too many axes."""
    rank, compact = step.outputs[0].shape.rank, may_be_compact(step)
    aligned = [x.of_rank(rank, compact=compact) if isinstance(x, Stack) else x for x in operands]
    if rank < HIGHEST_RANK or len(aligned) == 1:
        return aligned
    # Kernels merge neighbouring axes along which the same operands are stretched.
    axes = itertools.zip_longest(*(x.shape.as_list()[::-1] for x in aligned), fillvalue=1)
    stretched = [object() if None in sizes else [n == 1 for n in sizes] for sizes in axes]
    return aligned if len(list(itertools.groupby(stretched))) <= HIGHEST_RANK else None


def in_full(step: Step, *operands: Any) -> list[tf.Tensor]:
    """For an elementwise kernel that broadcasts nothing but scalars."""
    rank, count = step.outputs[0].shape.rank, count_of(operands)
    full = repeated(max(operands, key=lambda x: x.shape.rank), count)

    def spread(x: Any, place: int) -> tf.Tensor:
        if not isinstance(x, Stack):
            return x if place and x.shape.rank == 0 else tf.broadcast_to(x, dimensions(full))
        return tf.broadcast_to(x.of_rank(rank, compact=False), dimensions(full))

    return step.run([spread(x, place) for place, x in enumerate(operands)])


def over_leading_axes(count: int = 1) -> Way:
    """For an op that takes any leading axes, the same in each of its first `count` inputs."""

    def way(step: Step, *operands: Any) -> list[tf.Tensor] | None:
        if not vary_only(operands, range(count)):
            return None
        return step.run(with_rows(operands, range(count)))

    return way


def along_axes(place: int, values: slice = FIRST) -> Way:
    """For an op that works on the inputs `values`, along the axes that the one at `place` holds."""

    def way(step: Step, *operands: Any) -> list[tf.Tensor] | None:
        places = range(len(operands))[values]
        if not vary_only(operands, places):
            return None
        inputs, rank = with_rows(operands, places), step.inputs[places[0]].shape.rank
        inputs[place] = past_rows(operands[place], rank)
        return step.run(inputs)

    return way


def past_rows(axes: tf.Tensor, rank: int) -> tf.Tensor:
    """The same axes of a row with this rank, counted in its stack."""
    if (known := tf.get_static_value(axes)) is not None:
        return tf.constant(known % max(rank, 1) + 1, axes.dtype)
    return tf.add(tf.math.floormod(axes, max(rank, 1)), tf.ones_like(axes))


def over_examples(*places: int, sizes: int | None = None) -> Way:
    """The first axis of these inputs, and of the results, is a batch. The rows join it.

    `sizes` is the place of an input that holds the result's shape.
    """

    def way(step: Step, *operands: Any) -> list[tf.Tensor] | None:
        if not vary_only(operands, places):
            return None
        count, inputs = count_of(operands), with_rows(operands, places)
        batch = dimensions(inputs[places[0]])[1]
        for place in places:
            inputs[place] = folded(inputs[place])
        if sizes is not None:
            shape = constant(inputs[sizes]) or tf.unstack(inputs[sizes])
            if len(shape) != step.outputs[0].shape.rank:
                return None
            inputs[sizes] = tf.stack([count * batch, *shape[1:]])
        return [reshape(y, [count, batch, *dimensions(y)[1:]]) for y in step.run(inputs)]

    return way


def within_slices(step: Step, x: Any, *others: Any) -> tf.Tensor | None:
    """For an op that moves or combines whole slices x[i]. The rows become an axis of each slice."""
    if not vary_only([x, *others], [0]):
        return None
    return moved(step.run([moved(x.values, 0, 1), *others])[0], 1, 0)


def as_columns(apply: Callable[[tf.Tensor], tf.Tensor], matrices: Stack) -> tf.Tensor:
    """A map of each column, applied once to the matrices of all rows laid side by side."""
    count, size, columns = dimensions(matrices.values)
    wide = apply(reshape(moved(matrices.values, 0, 1), [size, count * columns]))
    return moved(reshape(wide, [dimensions(wide)[0], count, columns]), 1, 0)


def _fused(step: Step, *operands: Any) -> Any:
    """These kernels do not broadcast, so a slope that the rows share is computed once."""
    place = step.record.fused or 0
    gradient, point = operands[place], operands[1 - place]
    if isinstance(point, Stack):
        return step.run(with_rows(operands, [0, 1]))
    ones = tf.ones_like(point)
    [slope] = step.run([point, ones] if place else [ones, point])
    return tf.multiply(gradient.compact if may_be_compact(step) else gradient.values, slope)
