"""One traced row: which ops differ from row to row, and whether they can run side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import Step, effects, post_order, with_bodies
from tfgrads._core.tensors.dimensions import assumed_size

_VIEWS = ("Reshape", "ExpandDims", "Squeeze", "Identity", "IdentityN")  # These take no memory.


class CannotVectorize(Exception):
    """The rows must be computed one after another. The message says why."""


class Plan(Trace):
    """The `row_ops` that compute the `outputs` of one row from its `index`, in the current graph.

    Attributes:
        needed: the ops between the index and the outputs, in order.
        measured: the tensors whose shape is read, and might follow the row.
        shared: the tensors that these read, or that are outputs, and that all rows share.
    """

    def __init__(self, row: Callable[[Any], Sequence[tf.Tensor]]) -> None:
        self.index = tf.compat.v1.placeholder_with_default(0, [])
        local = lambda k: list(map(tf.identity, row(k)))
        super().__init__(local, self.index, isolate=False, taped=False)
        self.row_ops = self.ops()
        self._varying = {id(self.index)}
        self._moving: list[tf.Operation] = []
        self.measured: list[tf.Tensor] = []
        for op in self.row_ops:
            varying = list(filter(self.varies, op.inputs))
            if reads_only_shape(op):
                self.measured += [x for x in varying if not x.shape.is_fully_defined()]
            elif varying or any(record_of(inner.type).draws for inner in with_bodies([op])):
                self._moving.append(op)
                self._varying.update(map(id, op.outputs))
        wanted = self._makers_of([*self.outputs, *self.measured])
        self.needed = list(post_order(wanted, lambda op: self._makers_of(op.inputs)))
        read = [*self.outputs, *(x for op in self.needed for x in op.inputs)]
        self.shared = [x for x in read if not self.varies(x)]

    def varies(self, x: tf.Tensor) -> bool:
        return id(x) in self._varying

    def require_feasible(self, *, replayed: bool) -> None:
        """With `replayed`, the shared ops must run again too."""
        for op in effects(self.row_ops):
            if not record_of(op.type).draws:
                raise CannotVectorize(f"{op.type} has an effect")
        for op in with_bodies(self.row_ops if replayed else self._moving):
            if not hasattr(tf.raw_ops, op.type):
                raise CannotVectorize(f"{op.type} comes from an op library, and cannot be rerun")
        for op in with_bodies(self._moving):
            if not op.outputs and _internals.is_stateful(op):
                raise CannotVectorize(f"{op.type} must see every row")

    def bytes_per_row(self, *, summed: bool) -> int:
        """The size of all that a row computes, as if nothing were freed or fused."""
        made = [y for op in with_bodies(self.needed) if op.type not in _VIEWS for y in op.outputs]
        sums = post_order(self.outputs if summed else (), self.summands)
        spared = {id(y) for y in sums if self.summands(y) or adds_up_rows(y.op)}
        held = [x for x in (*made, *([] if summed else self.outputs)) if id(x) not in spared]
        return sum(assumed_size(x) * max(x.dtype.size, 1) for x in held)

    def summed_places(self, y: tf.Tensor) -> Sequence[int]:
        """The inputs of its op whose sums over the rows give that of y."""
        if not self.varies(y) or y is self.index:
            return ()
        step = Step(y.op.type, y.op.inputs, ())
        varying = [i for i, x in enumerate(step.inputs) if self.varies(x)]
        if set(varying) <= set(step.linear_places) and not _leaves_floats(y):
            return step.linear_places
        alone = [*step.record.factors, step.record.fused]
        return varying if len(varying) == 1 and varying[0] in alone and y.value_index == 0 else ()

    def summands(self, y: tf.Tensor) -> list[tf.Tensor]:
        return [y.op.inputs[i] for i in self.summed_places(y)]

    def _makers_of(self, tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
        return [x.op for x in tensors if self.varies(x) and x is not self.index]


def reads_only_shape(op: tf.Operation) -> bool:
    """The zeros of a list are as many as its elements."""
    return record_of(op.type).reads_only_shape and op.inputs[0].dtype != tf.variant


def adds_up_rows(op: tf.Operation) -> bool:
    """Whether an op sums over the first axis of its first two inputs, which the rows can join."""
    if op.type == "MatMul":
        return op.get_attr("transpose_a") and not op.get_attr("transpose_b")
    return op.type == "UnsortedSegmentSum" and op.inputs[1].shape.rank == 1


def writes(ops: Sequence[tf.Operation]) -> bool:
    return not all(_internals.is_seeded_by_attributes(op.type) for op in effects(ops))


def loses_a_rule(ops: Sequence[tf.Operation]) -> bool:
    """Whether copies of these ops would have other derivatives than they have."""
    return any(map(_internals.has_custom_rule, with_bodies(ops)))


def _leaves_floats(y: tf.Tensor) -> bool:
    """A cast to or from integers is not linear."""
    tensors = (y, y.op.inputs[0]) if y.op.type == "Cast" else (y,)
    return not all(x.dtype.is_floating or x.dtype.is_complex for x in tensors)
