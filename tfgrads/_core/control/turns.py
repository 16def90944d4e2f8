"""The part that each variable of a loop plays, which tells what its backward pass must be given."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import (
    Control,
    can_run_again,
    has_rule,
    is_copy,
    is_draw,
    once_per_graph,
    ops_of,
    original,
)
from tfgrads._core.ops.steps import with_bodies
from tfgrads._core.rules.passes import is_control_flow

GET, SET = "TensorListGetItem", "TensorListSetItem"
MEASURES = ("TensorListLength", "TensorListElementShape")
_SIGNS = {"Add": 1, "AddV2": 1, "Sub": -1}


class Access(NamedTuple):
    """How a turn uses a list: its writes in order, and each read with the writes before it."""

    writes: list[tf.Operation]
    reads: dict[tf.Operation, Sequence[tf.Operation]]


class Turn:
    """The body of a loop. Each table is by the place of a variable.

    Attributes:
        counters: the whole number by which each grows.
        sums: those that are only added to, so that no derivative depends on their values.
        lists: those that a turn changes.
        picks: the ops that read a few elements of a variable that never changes.
        kept: the tensors of a turn that its backward pass cannot compute.
        stores: by identity, each tensor that a list keeps for every turn: that list, and the
            counter and the offset that give the index.
        is_plain: whether all its lists are of these kinds.
    """

    def __init__(self, body: Any) -> None:
        self._body, self._users = body, collections.defaultdict(list)
        for op in (op for op in ops_of(body) if not is_copy(op)):
            for i, x in enumerate(op.inputs):
                self._users[id(original(x))].append((op, i))
        self._ends = list(map(original, body.outputs))
        self._places = {id(x): i for i, x in enumerate(body.inputs)}
        moving = [i for i, x in enumerate(body.inputs) if self._ends[i] is not x]
        steps = {i: self._offset(self._ends[i]) for i in moving}
        self.counters = {i: step[1] for i, step in steps.items() if step and step[0] == i}
        self.sums = set(filter(self._is_sum, moving))
        others = [i for i in moving if i not in self.sums and i not in self.counters]
        lists = {i: self._access(i) for i in others if body.inputs[i].dtype == tf.variant}
        self.lists = {i: access for i, access in lists.items() if access}
        self.is_plain = len(lists) == len(self.lists)
        self.picks = {
            i: [op for op, place in self._users[id(x)] if place == 0 and is_pick(op)]
            for i, x in enumerate(body.inputs)
            if i not in moving
        }
        states = [body.inputs[i] for i in others if i not in lists]
        self.kept = [x for x in states if self._is_read(x) or not x.shape.is_fully_defined()]
        read = [op for access in self.lists.values() for op in access.reads]
        self.kept += [y for op in (*read, *filter(is_draw, ops_of(body))) for y in op.outputs]
        self.stores = {
            id(original(access.writes[0].inputs[2])): (i, *index)
            for i, access in self.lists.items()
            if (index := self.fresh_index(access.writes))
        }

    @property
    def missing(self) -> list[tf.Tensor]:
        return [x for x in self.kept if id(x) not in self.stores]

    def fresh_index(self, ops: Sequence[tf.Operation]) -> tuple[int, int] | None:
        """For a single read or write at a new index in each turn: the counter, and the offset."""
        found = len(ops) == 1 and self._offset(ops[0].inputs[1])
        return found if found and self.counters.get(found[0]) else None

    def indexing(self, places: Collection[int]) -> set[int]:
        """The counters that give an index of a tensor, or of the lists at these places."""
        accesses = [self.lists[i] for i in places if i in self.lists]
        ops = [op for access in accesses for op in (*access.writes, *access.reads)]
        ops += [op for picks in self.picks.values() for op in picks]
        indices = [op.inputs[1] for op in ops if len(op.inputs) > 1]
        found = (self._offset(x.op.inputs[0] if x.op.type == "Pack" else x) for x in indices)
        return {index[0] for index in found if index and self.counters.get(index[0])}

    def is_only_picked(self, place: int) -> bool:
        x = self._body.inputs[place]
        users = [op for op, _ in self._users[id(x)] if op.type not in MEASURES]
        return len(users) == len(self.picks[place]) and self._count_of_ends(x) == 1

    def _is_read(self, x: tf.Tensor) -> bool:
        return bool(self._users[id(x)] or self._count_of_ends(x)) or has_rule(self._body)

    def _count_of_ends(self, x: tf.Tensor) -> int:
        return sum(x is y for y in self._ends)

    def _offset(self, x: tf.Tensor) -> tuple[int, int] | None:
        """A whole number as the variable at some place, and a constant that is added to it."""
        x = original(x)
        if not (x.dtype.is_integer and x.shape.rank == 0):
            return None
        if id(x) in self._places:
            return self._places[id(x)], 0
        if x.op.type == "Cast" and x.op.inputs[0].dtype.is_integer:
            return self._offset(x.op.inputs[0])
        if x.op.type not in _SIGNS or (term := original(x.op.inputs[1])).op.type != "Const":
            return None
        found = id(term) not in self._places and self._offset(x.op.inputs[0])
        return (
            (found[0], found[1] + _SIGNS[x.op.type] * int(tf.get_static_value(term)))
            if found
            else None
        )

    def _is_sum(self, place: int) -> bool:
        x, end = self._body.inputs[place], self._ends[place]
        while x is not end:
            if len(self._users[id(x)]) != 1 or self._count_of_ends(x):
                return False
            [(op, i)] = self._users[id(x)]
            is_ours = _internals.is_from_backward_pass(op)
            keeps_shape = is_ours or (x.shape.is_fully_defined() and not has_rule(self._body))
            adds = op.type in ("AddV2", "AddN") or (
                op.type in ("Sub", "TensorScatterAdd") and not i
            )
            if not (adds and keeps_shape and not x.dtype.is_integer):
                return False
            x = op.outputs[0]
        return not self._users[id(x)] and self._count_of_ends(x) == 1

    def _access(self, place: int) -> Access | None:
        x, access = self._body.inputs[place], Access([], {})
        while True:
            users = self._users[id(x)]
            writes = [op for op, i in users if op.type == SET and i == 0]
            reads = [op for op, _ in users if op.type in (GET, *MEASURES)]
            is_end = x is self._ends[place]
            if len(writes) + len(reads) < len(users) or len(writes) != (not is_end):
                return None
            if self._count_of_ends(x) != is_end or any(map(_holds_lists, (*writes, *reads))):
                return None
            access.reads.update(dict.fromkeys(reads, tuple(access.writes)))
            if is_end:
                return access
            access.writes.extend(writes)
            x = writes[0].outputs[0]


@once_per_graph
def turn_of(body: Any) -> Turn:
    return Turn(body)


def can_go_inside(graphs: Sequence[Any], is_loop: bool, may_draw: bool = False) -> bool:
    """Whether a loop, a conditional or a call with these functions can have our derivatives."""
    *others, last = graphs
    if not (all(map(can_run_again, others)) and can_run_again(last, is_loop and may_draw)):
        return False
    return all(map(_has_plain_loops, graphs)) and (not is_loop or turn_of(last).is_plain)


@once_per_graph
def _has_plain_loops(graph: Any) -> bool:
    inner = filter(None, map(Control.of, ops_of(graph)))
    return all(can_go_inside(control.graphs, control.kind == "While") for control in inner)


@once_per_graph
def has_control_flow(graph: Any) -> bool:
    return any(is_control_flow(op.type) for op in with_bodies(ops_of(graph)))


def _holds_lists(op: tf.Operation) -> bool:
    return op.type in (GET, SET) and op.get_attr("element_dtype") == tf.variant


def is_pick(op: tf.Operation) -> bool:
    """Whether the op takes elements, or slices along the first axes, by their indices."""
    if op.type == "StridedSlice":
        masks = [op.get_attr(f"{name}_mask") for name in ("shrink_axis", "ellipsis", "new_axis")]
        return masks == [1, 0, 0] and op.inputs[1].shape == [1]
    if op.type in ("GatherV2", "ResourceGather"):
        is_first = op.type != "GatherV2" or tf.get_static_value(op.inputs[2]) == 0
        return is_first and op.get_attr("batch_dims") == 0
    return op.type in ("GatherNd", "ResourceGatherNd") or (op.type == GET and not _holds_lists(op))
