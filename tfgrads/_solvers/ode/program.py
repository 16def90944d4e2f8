"""A traced function of the time and the state, as one graph of nodes that can be built again.

Calls are inlined and equal ops are merged, so that `y[0] > 1` is one node wherever it is written.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import effects, functions_in, post_order, with_bodies
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.rules import registry
from tfgrads._core.tensors.dimensions import assumed_size
from tfgrads._solvers.ode.levels import is_flat

_MOST_OPS_UNCOMPILED = 300  # A longer function with `jit_compile` stays a call.
PYTHON_OPS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")


class Follows(enum.Flag):
    """How a value depends on the arguments."""

    NOTHING = 0
    TIME = enum.auto()  # This and the next are along a path of floats.
    STATE = enum.auto()
    LEVELS = enum.auto()  # Through whole numbers or truths.
    STOPPED = enum.auto()  # Through `tf.stop_gradient`.
    HIDDEN = enum.auto()  # Through an op whose rate of change cannot be had.


MOVING = Follows.TIME | Follows.STATE


@dataclasses.dataclass(eq=False)
class Node:
    """An op. The `branches` of a conditional list their results, and then their effects."""

    op: tf.Operation
    inputs: list["Value"]
    follows: Follows
    scope: dict[int, "Value"]
    branches: list[list["Value"]] = dataclasses.field(default_factory=list)

    @property
    def sources(self) -> list["Node"]:
        return [x.node for group in (self.inputs, *self.branches) for x in group]

    @property
    def given(self) -> Follows:
        """What its sources follow."""
        return functools.reduce(Follows.__or__, (x.follows for x in self.sources), Follows.NOTHING)


class Value(NamedTuple):
    node: Node
    place: int

    @property
    def tensor(self) -> tf.Tensor:
        return self.node.op.outputs[self.place]


class Program:
    """A concrete function of a time and a state."""

    def __init__(self, function: Any) -> None:
        graph = function.graph
        self.ops = list(with_bodies(graph.get_operations()))
        self._has_effects = bool(effects(graph.get_operations()))
        self._merged: dict[Hashable, Node] = {}
        roles = [Follows.TIME, Follows.STATE, *[Follows.NOTHING] * (len(graph.inputs) - 2)]
        self.arguments = [Node(x.op, [], r, {}) for x, r in zip(graph.inputs, roles, strict=True)]
        self.results = self._read(graph, [Value(x, 0) for x in self.arguments], 1, False)

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it is made of ops whose gradients can be transposed at little cost."""
        is_opaque = lambda op: op.type in PYTHON_OPS or op.type.endswith("While")
        return not any(is_opaque(op) or _internals.has_custom_rule(op) for op in self.ops)

    @functools.cached_property
    def can_be_built(self) -> bool:
        """A copy of a loop loses the custom gradients in its body."""
        inside = with_bodies(op for op in self.ops if op.type.endswith("While"))
        return not any(map(_internals.has_custom_rule, inside))

    @functools.cached_property
    def work(self) -> int:
        """How many numbers it computes."""
        made = [y for op in self.ops if op.inputs for y in op.outputs if y.shape.rank is not None]
        return sum(map(assumed_size, made))

    def build(self, arguments: Tensors, replace: "Replace" = lambda *_: None) -> "Build":
        return Build({x: [y] for x, y in zip(self.arguments, arguments, strict=True)}, replace)

    def _read(self, graph: Any, given: list[Value], count: int, in_branch: bool) -> list[Value]:
        """The first `count` outputs of a function's graph, and then the ops that it must run."""
        scope = dict(zip(map(id, graph.inputs), given, strict=True))
        outputs, acting = graph.outputs[:count], list[Value]()
        is_acting = lambda op: bool(effects([op])) or op.type == "Assert"
        makers = lambda tensors: [x.op for x in tensors if id(x) not in scope]
        ops = [op for op in graph.get_operations() if op.type != "Placeholder"]
        # A custom rule may read any tensor.
        has_rule = any(op.type == "IdentityN" for op in ops)
        roots = [*(ops if has_rule else filter(is_acting, ops)), *makers(outputs)]
        for op in post_order(roots, lambda op: makers(op.inputs)):
            inputs = [scope[id(x)] for x in op.inputs]
            if op.type == "Identity":
                values = inputs
            elif _is_inlined(op):
                values = self._read(functions_in(op)[0].graph, inputs, len(op.outputs), in_branch)
                acting += values[len(op.outputs) :]
            else:
                node = self._node(op, inputs, scope, in_branch)
                values = [Value(node, i) for i in range(len(op.outputs))]
                acts = any(len(x) > len(values) for x in node.branches) or is_acting(op)
                acting += [Value(node, 0)] * acts
            scope.update(zip(map(id, op.outputs), values, strict=False))
        return [*(scope[id(y)] for y in outputs), *acting]

    def _node(self, op: tf.Operation, inputs: list[Value], scope: Any, in_branch: bool) -> Node:
        is_read = op.type == "ReadVariableOp" and not self._has_effects
        is_pure = is_read or not (_internals.is_stateful(op) or op.type == "IdentityN")
        key = (_internals.without_names(op), *inputs) if is_pure else object()
        if key not in self._merged:
            node = self._merged[key] = Node(op, inputs, Follows.NOTHING, scope)
            if op.type.endswith(("If", "Case")):
                bodies = [function.graph for function in functions_in(op)]
                node.branches = [self._read(x, inputs[1:], len(op.outputs), True) for x in bodies]
            node.follows = self._follows(node, in_branch)
        return self._merged[key]

    def _follows(self, node: Node, in_branch: bool) -> Follows:
        op, given = node.op, node.given
        if record_of(op.type).reads_only_shape:
            return Follows.NOTHING
        # What a branch compares is computed outside it too, where an index may be out of range.
        if in_branch and any(x.node.follows and x.tensor.dtype.is_integer for x in node.inputs):
            given |= Follows.HIDDEN
        if not given & MOVING or node.branches:
            return given
        if is_flat(op):
            return given & ~MOVING | Follows.LEVELS
        if op.type == "StopGradient":
            return given | Follows.STOPPED
        is_opaque = op.type in PYTHON_OPS or functions_in(op) or registry.lookup(op.type) is None
        return given | Follows.HIDDEN if is_opaque else given


Replace = Callable[[Node, Tensors], tf.Tensor | None]


class Build:
    """A program's values in the graph that is being built. `replace(node, inputs)` may step in."""

    def __init__(self, made: dict[Node, Tensors], replace: Replace) -> None:
        self._made, self._replace = made, replace

    def __call__(self, value: Value) -> Any:
        missing = lambda values: [x.node for x in values if x.node not in self._made]
        for node in post_order(missing([value]), lambda node: missing(node.inputs)):
            inputs = [self._made[x.node][x.place] for x in node.inputs]
            found = self._replace(node, inputs)
            self._made[node] = self._copy(node, inputs) if found is None else [found]
        return next(iter(self._made[value.node][value.place :]), None)

    def results(self, values: Sequence[Value], count: int) -> list[tf.Tensor]:
        """The first `count` of them. The rest are effects."""
        for value in values[count:]:
            self(value)
        return list(map(self, values[:count]))

    def _inner(self) -> "Build":
        return Build(dict(self._made), self._replace)

    def _copy(self, node: Node, inputs: Tensors) -> Tensors:
        op = node.op
        if node.branches:
            taken = lambda branch: lambda: self._inner().results(branch, len(op.outputs))
            branches = list(map(taken, node.branches))
            if op.type.endswith("Case"):
                return tf.nest.flatten(tf.switch_case(inputs[0], branches))
            return tf.nest.flatten(tf.cond(tf.cast(inputs[0], tf.bool), *branches))
        copy = _internals.copy_of(op, inputs)
        if _internals.is_custom_gradient(op):
            _internals.set_graph_gradient(copy, lambda _, *g: self._by_custom_rule(node, g))
        return copy.outputs

    def _by_custom_rule(self, node: Node, upstream: Sequence[Any]) -> Any:
        """The rule closes over tensors of the traced function, for which ours stand in."""
        used = {i: tf.convert_to_tensor(g) for i, g in enumerate(upstream) if g is not None}

        def rule(*given: tf.Tensor) -> Any:
            by_place = dict(zip(used, given, strict=True))
            return _internals.graph_rule(node.op)(*map(by_place.get, range(len(upstream))))

        specs = [tf.TensorSpec(g.shape, g.dtype) for g in used.values()]
        with node.op.graph.as_default():
            traced = tf.function(rule, autograph=False).get_concrete_function(*specs)
        build = self._inner()
        captures = [
            build(node.scope[id(x)]) if id(x) in node.scope else x for x in traced.captured_inputs
        ]
        return _internals.call_with_captures(traced, list(used.values()), captures)


def _is_inlined(op: tf.Operation) -> bool:
    if not (op.type.endswith("PartitionedCall") and functions_in(op)):
        return False
    return not _internals.must_compile(op) or len(list(with_bodies([op]))) <= _MOST_OPS_UNCOMPILED
