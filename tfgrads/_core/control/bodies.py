"""An op that runs functions, and which of its inputs each of its outputs depends on."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import functions_in, may_vary, post_order, runs_functions, with_bodies
from tfgrads._core.rules.passes import is_control_flow

Places = frozenset[int]
# The places of the inputs that count, for an op that runs no function.
Edges = Callable[[tf.Operation], Iterable[int]]
NOISE = -1  # Stands among the places for a random draw.

_F = TypeVar("_F", bound=Callable[..., Any])
_READERS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


@dataclasses.dataclass(eq=False)
class Control:
    """One loop, conditional or call.

    Attributes:
        kind: "While", "If", "Case" or "Call".
        graphs: a loop's condition and body, the branches, or the function.
        operands: its inputs. A conditional's first chooses the branch. A loop's first two are its
            counter and the most turns that it may take.
        outputs: for a call, the function's own.
        must_compile: for a call, whether it has `jit_compile=True`. For the others, whether XLA
            compiles them, though it may not say so when their derivatives are traced.
        most: the value of a loop's second operand, if it is known. It is −1 for no limit.
    """

    kind: str
    graphs: Sequence[Any]
    operands: Sequence[Any]
    outputs: Sequence[tf.Tensor]
    must_compile: bool = False
    is_lowered: bool = True
    parallel_iterations: int = 10
    most: int | None = None

    @classmethod
    def of(cls, op: tf.Operation) -> "Control | None":
        is_call = op.type.endswith("PartitionedCall")
        if not ((is_call or is_control_flow(op.type)) and (functions := functions_in(op))):
            return None
        graphs, inputs = [function.graph for function in functions], list(op.inputs)
        if is_call:
            return cls("Call", graphs, inputs, op.outputs, _internals.must_compile(op))
        kind = op.type.removeprefix("Stateless")
        control = cls(kind, graphs, inputs, op.outputs, is_lowered=_internals.is_lowered(op))
        if kind == "While":
            most = tf.get_static_value(inputs[1])
            control.parallel_iterations = op.get_attr("parallel_iterations")
            control.most = None if most is None else int(most)
        return control

    @property
    def skipped(self) -> int:
        """How many operands come before those that its functions take."""
        return int(self.kind in ("If", "Case"))

    def with_values(self) -> "Control":
        """The same, with each variable read now. The rest takes a value for a handle."""
        is_variable = lambda x: x.dtype == tf.resource and _internals.variable_dtype(x)
        values = [_read(x) if is_variable(x) else x for x in self.operands]
        return dataclasses.replace(self, operands=values)

    def bare(self) -> "Control":
        """The same without any tensor from outside its functions, for a table to keep."""
        outputs = self.graphs[-1].outputs[: len(self.outputs)]
        if self.kind != "Call":
            outputs = list(map(tf.TensorSpec.from_tensor, self.outputs))
        return dataclasses.replace(self, operands=(), outputs=outputs)

    def reach(self, edges: Edges) -> list[Places]:
        """For each output, the operands that it depends on."""
        count = len(self.outputs)
        found = [_reach_of(graph, edges)[:count] for graph in self.graphs]
        if self.kind == "Call":
            return found[0]
        steering = frozenset() if edges is slopes else self._choosing(edges)
        if self.kind != "While":
            shifted = lambda places: [i if i == NOISE else i + 1 for i in places]
            return [steering.union(*map(shifted, each)) for each in zip(*found, strict=True)]
        moving = {i: x | steering for i, x in enumerate(found[1]) if not self.is_invariant(i)}
        return [closure([i], lambda j: moving.get(j, ())) for i in range(count)]

    def steering(self, edges: Edges) -> Places:
        """The operands on which the branch depends, or the number of turns."""
        return self.reach(edges)[0] if self.kind == "While" else self._choosing(edges)

    def _choosing(self, edges: Edges) -> Places:
        return _reach_of(self.graphs[0], edges)[0] | {1} if self.kind == "While" else frozenset([0])

    def is_invariant(self, place: int) -> bool:
        """Whether a loop hands this variable on as it is."""
        body = self.graphs[-1]
        return original(body.outputs[place]) is body.inputs[place]


def _read(handle: tf.Tensor) -> tf.Tensor:
    """Recorded as a copy, since nested accumulators fail on the bare op."""
    with _internals.stop_recording():
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=_internals.variable_dtype(handle))
    passed_on = lambda g: [g]
    _internals.record_operation(_internals.Author.COPY, [value], [handle], passed_on, passed_on)
    return value


def values(op: tf.Operation) -> Iterable[int]:
    return range(len(op.inputs))


def slopes(op: tf.Operation) -> Iterable[int]:
    is_cut = _internals.has_no_gradient(op) or record_of(op.type).reads_only_shape
    return () if is_cut else [i for i, x in enumerate(op.inputs) if may_vary(x)]


def closure(start: Iterable[int], sources: Callable[[int], Iterable[int]]) -> Places:
    found, pending = set(start), list(start)
    while pending:
        new = set(sources(pending.pop())) - found
        found |= new
        pending += new
    return frozenset(found)


def original(y: tf.Tensor) -> tf.Tensor:
    """The tensor of which y is a copy, derivatives and all."""
    while is_copy(y.op):
        y = y.op.inputs[y.value_index]
    return y


def is_copy(op: tf.Operation) -> bool:
    return op.type == "Identity" or (op.type == "IdentityN" and not _internals.has_custom_rule(op))


def read_by(op: tf.Operation, edges: Edges) -> Sequence[Collection[int]]:
    """For each output of any op, the places of the inputs that it depends on."""
    if control := Control.of(op):
        return control.reach(edges)
    if is_copy(op):
        return [[i] for i in range(len(op.outputs))]
    return [list(edges(op))] * len(op.outputs)


def kept_with(graph: Any) -> dict[Any, Any]:
    """A table that lives as long as the graph, though its entries refer to that."""
    if not hasattr(graph, "_tfgrads_kept"):
        graph._tfgrads_kept = {}
    return graph._tfgrads_kept


def once_per_graph(function: _F) -> _F:
    """Keep a result with its graph, until TensorFlow's own gradient adds to that."""

    @functools.wraps(function)
    def kept(graph: Any, *arguments: Any) -> Any:
        found = kept_with(graph)
        key = function, graph.num_operations(), len(graph.outputs), *arguments
        if key not in found:
            found[key] = function(graph, *arguments)
        return found[key]

    return cast(_F, kept)


@once_per_graph
def ops_of(graph: Any) -> list[tf.Operation]:
    """In order, the ops behind a function's outputs. A custom gradient may read any other."""
    given = set(map(id, graph.inputs))
    makers = lambda tensors: [x.op for x in tensors if id(x) not in given]
    behind = lambda tensors: list(post_order(makers(tensors), lambda op: makers(op.inputs)))
    needed = behind(graph.outputs)
    if not any(map(_internals.has_custom_rule, with_bodies(needed))):
        return needed
    return behind([y for op in graph.get_operations() for y in op.outputs])


@once_per_graph
def has_rule(graph: Any) -> bool:
    return any(map(_internals.has_custom_rule, with_bodies(ops_of(graph))))


@once_per_graph
def _reach_of(graph: Any, edges: Edges) -> list[Places]:
    if edges is values and has_rule(graph):
        return [frozenset(range(len(graph.inputs)))] * len(graph.outputs)
    found = {id(x): frozenset([i]) for i, x in enumerate(graph.inputs)}
    for op in ops_of(graph):
        for y, places in zip(op.outputs, read_by(op, edges), strict=True):
            parts = ([NOISE] if i == NOISE else found[id(op.inputs[i])] for i in places)
            is_cut = edges is slopes and not may_vary(y)
            found[id(y)] = frozenset() if is_cut else frozenset().union(*parts)
    return [found[id(y)] for y in graph.outputs]


def is_draw(op: tf.Operation) -> bool:
    """Whether the op draws noise that has no derivative."""
    return _internals.is_seeded_by_attributes(op.type) and _internals.has_no_gradient(op)


@once_per_graph
def can_run_again(graph: Any, but_for_draws: bool = False) -> bool:
    """Whether a copy of a function's ops gives its results again, from its variables' values."""
    is_table = lambda x: (
        x.dtype == tf.resource and x.consumers() and not _internals.variable_dtype(x)
    )
    returned = {id(original(y)) for y in graph.outputs if y.dtype == tf.resource}
    handed_on = {
        id(x) for x, y in zip(graph.inputs, graph.outputs, strict=False) if original(y) is x
    }
    if any(map(is_table, graph.inputs)) or returned - handed_on:
        return False
    return all(
        _can_run_again(op) or (but_for_draws and is_draw(op)) for op in graph.get_operations()
    )


def _can_run_again(op: tf.Operation) -> bool:
    if runs_functions(op.type):
        control = Control.of(op)
        return control is not None and all(map(can_run_again, control.graphs))
    if op.type in ("Identity", "IdentityN", *_READERS):
        return _internals.has_custom_rule(op) or not _internals.has_graph_gradient(op)
    if _internals.has_graph_gradient(op) or any(x.dtype == tf.resource for x in op.inputs):
        return False
    # What only prints or asserts is left out of a copy.
    return not (_internals.is_stateful(op) and op.outputs) or record_of(op.type).harmless
