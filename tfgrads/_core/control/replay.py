"""Running the ops of a function again, in the graph that is being built."""

import collections
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.bodies import Control, has_rule, is_copy, ops_of, read_by, values
from tfgrads._core.control.rebuilding import Bodies, rebuilt
from tfgrads._core.control.state import will_compile
from tfgrads._core.ops.steps import with_bodies
from tfgrads._core.primitives.attach import author_of_link, link, localize
from tfgrads._core.rules import provenance
from tfgrads._core.rules.flow import Flow, carried, carrying
from tfgrads._core.rules.passage import listed

Known = MutableMapping[int, Any]
# From an op, its operands and the places of the outputs that are needed, a value for each output.
Run = Callable[[tf.Operation, list[Any], list[int]], Sequence[Any]]


def walk(graph: Any, known: Known, results: Sequence[tf.Tensor], run: Run) -> list[Any]:
    """The values of `results`, from those that are `known` by identity. It adds the others."""
    needed, steps = set(map(id, results)), []
    for op in reversed(ops_of(graph)):
        if live := [i for i, y in enumerate(op.outputs) if id(y) in needed]:
            reads = read_by(op, values)
            needed.update(id(op.inputs[j]) for i in live for j in reads[i])
            steps.append((op, live))
    for op, live in reversed(steps):
        operands = [known.get(id(x)) for x in op.inputs]
        found = operands if is_copy(op) else run(op, operands, live)
        known.update((id(op.outputs[i]), found[i]) for i in live)
    return [known[id(y)] for y in results]


class Replay(Bodies):
    """Copies with the same derivatives. A variable's value stands for its handle.

    Args:
        instead: for some ops, what gives their results from their operands and all that is known.
    """

    def __init__(
        self,
        outer: Known | None = None,
        instead: Mapping[tf.Operation, Callable[[list[Any], Known], Any]] | None = None,
    ) -> None:
        self._outer, self._instead = outer or {}, instead or {}

    def run(self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]) -> list[Any]:
        own = dict(zip(map(id, graph.inputs), arguments, strict=True))
        own.update((id(x), own.get(id(inner))) for x, inner in graph.captures)
        known = collections.ChainMap(own, self._outer)
        read = [y for op in ops_of(graph) for y in op.outputs] if has_rule(graph) else []

        def copy(op: tf.Operation, operands: list[Any], live: list[int]) -> Sequence[Any]:
            with _internals.named_as(op):
                if op in self._instead:
                    return listed(self._instead[op](operands, known))
                return _copy(op, operands, live, known)

        return walk(graph, known, [*results, *read], copy)[: len(results)]


def _copy(op: tf.Operation, operands: list[Any], live: Collection[int], known: Known) -> Any:
    if (control := Control.of(op)) and not _is_kept_whole(op, control):
        found = rebuilt(control, operands, live, Replay(known))
        for i, y in found.items():
            y.set_shape(None if op.outputs[i].dtype == tf.resource else op.outputs[i].shape)
        return found
    if op.type == "IdentityN":
        return _with_its_rule(op, list(map(localize, operands)), known)
    if op.type in _internals.ONLY_READING:
        return [read_variable(op, *operands)]
    if any(x is None for x in operands):  # A list that only the loop's own derivative knows.
        return [None] * len(op.outputs)
    copy = _internals.copy_of(op, operands)
    if hasattr(op, "pfor_converter"):
        copy.pfor_converter = op.pfor_converter
    for y, again in zip(op.outputs, copy.outputs, strict=True):
        provenance.carry_over(y, again)
    return copy.outputs


def _is_kept_whole(op: tf.Operation, control: Control) -> bool:
    """A compiled kernel, or a call that has its own way to stack."""
    is_special = (control.must_compile and not will_compile()) or _internals.vectorized_as(op)
    has_closure = any(map(_internals.has_custom_rule, with_bodies([op]) if is_special else ()))
    return bool(is_special) and not (has_closure or any(x.dtype == tf.resource for x in op.inputs))


def read_variable(op: tf.Operation, value: tf.Tensor, indices: Any = None) -> tf.Tensor:
    if op.type == "ResourceGather":
        batch_dims = op.get_attr("batch_dims")
        return tf.raw_ops.GatherV2(
            params=value, indices=indices, axis=batch_dims, batch_dims=batch_dims
        )
    if op.type == "ResourceGatherNd":
        return tf.raw_ops.GatherNd(params=value, indices=indices)
    return tf.shape(value, op.outputs[0].dtype) if op.type == "VariableShape" else value


def _with_its_rule(op: tf.Operation, operands: list[Any], known: Known) -> dict[int, Any]:
    """A custom gradient closes over tensors of the function, for which the copies stand in."""
    used = [i for i, y in enumerate(op.outputs) if y.consumers() or _is_result(y)]

    def substituted(compute: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            with _internals.substituting(known):
                return compute(*arguments)

        return run

    def backward(*upstream: Any) -> list[Any]:
        given = dict(zip(used, upstream, strict=True))
        zeros = lambda x: tf.zeros_like(x) if x.dtype.is_floating or x.dtype.is_complex else None
        every = [given[i] if i in given else zeros(x) for i, x in enumerate(operands)]
        gradients = listed(substituted(_internals.graph_rule(op))(*every))
        sources = list(filter(None, map(carried, upstream)))
        for g in gradients:  # A probe runs the rule again, later.
            if (flow := carried(g)) and flow not in sources:
                carrying(g, Flow(g, flow.facts, substituted(flow.probe), sources))
        return gradients

    copies = link([operands[i] for i in used], operands, backward, None, name=author_of_link(op))
    return dict(enumerate(operands)) | dict(zip(used, copies, strict=True))


def _is_result(y: tf.Tensor) -> bool:
    return any(y is result for result in y.graph.outputs)
