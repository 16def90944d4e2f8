"""The switches of a traced f, and f with their levels held, which is smooth.

A switch in time is always located, so that no pulse is stepped over. One in the state is located if
f jumps there. From the second derivative on a kink is too, as the first derivative's slope jumps.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import post_order, with_bodies
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, product, reshape
from tfgrads._core.tensors.precision import epsilon
from tfgrads._solvers.ode import continuity, levels
from tfgrads._solvers.ode.program import MOVING, PYTHON_OPS, Build, Follows, Node, Program, Value


@dataclasses.dataclass(frozen=True)
class Switch:
    """A tensor of levels."""

    kind: levels.Kind
    a: Value
    b: Value | float

    @property
    def operands(self) -> list[Node]:
        return [x.node for x in (self.a, self.b) if isinstance(x, Value)]

    @property
    def is_timed(self) -> bool:
        return not any(x.follows & Follows.STATE for x in self.operands)


class Reading(NamedTuple):
    """Of one switch, in float64."""

    position: tf.Tensor
    rounding: tf.Tensor  # Of the position.
    level: tf.Tensor
    b: tf.Tensor


class Switches:
    """Those that are `located`, in order. With `kinks`, continuous ones are among them.

    Attributes:
        is_blind: whether f may jump, or with `kinks` have one, where no switch shows it.
        hides_time: whether it may do so at some time, and hide a pulse.
    """

    def __init__(self, program: Program, kinks: bool) -> None:
        self._program, self._kinks = program, kinks
        nodes = list(post_order([program.results[0].node], _differentiated))
        self._uses: dict[Node, list[tuple[Switch, int]]] = {}
        self._users: dict[Switch, dict[Node, int]] = {}
        for node in filter(self._can_be_located, nodes):
            for switch in _switches_of(node):
                self._note(node, switch)
        self.located = self._chosen(nodes)
        others = [x for x in nodes if x.given & MOVING and x not in self._uses]
        unseen = list(filter(self._is_rough, others))
        calls_python = any(op.type in PYTHON_OPS for op in program.ops)
        screened = set(post_order(nodes[-1:], _written_by_user)) - set(nodes)
        is_screened = any(x.given & Follows.TIME and levels.may_jump(x.op) for x in screened)
        self.is_blind = calls_python or any(not x.given & Follows.STOPPED for x in unseen)
        self.hides_time = calls_python or is_screened or any(x.given & Follows.TIME for x in unseen)

    def read(
        self, arguments: Tensors, held: tf.Tensor | None, before: Sequence[Reading] = ()
    ) -> tuple[Build, list[Reading]]:
        """The program and its switches, with the levels that the vector `held` begins with.

        Without it each switch takes its own level, and so does one that has moved since `before`.
        """
        found: dict[Switch, Reading] = {}
        build, offset = self._program.build(arguments, functools.partial(self._frozen, found)), 0
        for i, switch in enumerate(self.located):
            operands = [build(x) if isinstance(x, Value) else x for x in (switch.a, switch.b)]
            a, b = (tf.cast(x, tf.float64) for x in operands)
            position = switch.kind.position(a, b)
            size = tf.abs(a) + tf.abs(b) if switch.kind is levels.SIGN else tf.abs(position)
            rounding = epsilon(switch.a.tensor.dtype) * tf.stop_gradient(size)
            own = lambda switch=switch, position=position, b=b: switch.kind.level(position, b)
            if held is None:
                level = own()
            else:
                shape = dimensions(position)
                level = reshape(held[offset : (offset := offset + product(shape))], shape)
                level.set_shape(position.shape)
            if before:
                has_stayed = tf.abs(position - before[i].position) <= 4 * before[i].rounding
                level = tf.where(has_stayed & tf.math.is_finite(rounding), level, own())
            found[switch] = Reading(position, rounding, tf.stop_gradient(level), b)
        return build, list(found.values())

    def _note(self, node: Node, switch: Switch) -> None:
        """a > b and b > a read one switch, with opposite signs."""
        mirrored, sign = Switch(switch.kind, switch.b, switch.a), 1  # type: ignore[arg-type]
        if switch.kind is levels.SIGN and mirrored in self._users:
            switch, sign = mirrored, -1
        self._users.setdefault(switch, {})[node] = sign
        self._uses.setdefault(node, []).append((switch, sign))

    def _chosen(self, nodes: list[Node]) -> list[Switch]:
        needed = [s for s in self._users if self._kinks or s.is_timed or self._jumps(s, nodes)]
        # A position must be smooth, so whatever it reads is held too.
        before = list(post_order([x for s in needed for x in s.operands], _differentiated))
        chosen = {*needed, *(s for node in before for s, _ in self._uses.get(node, ()))}
        # A position that is flat but for a bell, as exp(−t²) is, is looked at where it turns.
        turns = [Switch(levels.SIGN, x.inputs[0], 0.0) for x in before if _turns_in_time(x)]
        return list(dict.fromkeys([*(x for x in self._users if x in chosen), *turns]))

    def _frozen(self, found: dict[Switch, Reading], node: Node, inputs: Tensors) -> Any:
        uses = self._uses.get(node)
        if not (uses and all(switch in found for switch, _ in uses)):
            return None
        held = [found[s].level if sign > 0 else -found[s].level for s, sign in uses]
        return levels.FORMULAS[node.op.type].result(node.op, inputs, *held)

    def _can_be_located(self, node: Node) -> bool:
        is_seen = not node.given & (Follows.HIDDEN | Follows.STOPPED) and self._program.can_be_built
        return bool(is_seen and node.given & MOVING and levels.formula_of(node.op))

    def _jumps(self, switch: Switch, nodes: list[Node]) -> bool:
        users = self._users[switch]
        jumping = [x for x in users if not levels.FORMULAS[x.op.type].is_continuous]
        if not jumping:
            return False
        if switch.kind is not levels.SIGN or any("Grad" in x.op.type for x in jumping):
            return True
        a, b, result = switch.a, switch.b, self._program.results[0]
        if isinstance(b, Value) and not a.node.follows & MOVING:
            a, b = b, a
        return not continuity.is_continuous(nodes, users, a, b, result)

    def _is_rough(self, node: Node) -> bool:
        if node.op.type in ("Equal", "NotEqual"):  # A moving value meets a fixed one for no time.
            return all(x.follows & MOVING for x in node.sources)
        return any(
            levels.may_jump(op) or (self._kinks and levels.may_kink(op))
            for op in ([] if node.branches else with_bodies([node.op]))
        )


def _switches_of(node: Node) -> list[Switch]:
    formula, found = levels.FORMULAS[node.op.type], []
    for pair in formula.pairs:
        a, b = (node.inputs[x] if isinstance(x, int) else x for x in pair)
        assert isinstance(a, Value)
        if formula.kind is levels.SIGN:
            if isinstance(b, Value) and _is_zero(b):
                b = 0.0
            if b == 0.0 and a.node.op.type == "Sub":
                a, b = a.node.inputs
        found.append(Switch(formula.kind, a, b))
    return found


def _turns_in_time(node: Node) -> bool:
    is_square = node.op.type == "Mul" and node.inputs[0] == node.inputs[1]
    is_even = is_square or node.op.type in ("Square", "Pow", "Cosh")
    return (
        is_even
        and node.inputs[0].node.follows & MOVING == Follows.TIME
        and node.op.inputs[0].dtype.is_floating
    )


def _is_zero(x: Value) -> bool:
    return (
        x.node.op.type == "Const" and x.tensor.shape.rank == 0 and not tf.get_static_value(x.tensor)
    )


def _written_by_user(node: Node) -> list[Node]:
    """The sources of a node, less the insides of our own functions, which are smooth."""
    is_ours = node.op.type == "IdentityN" and _internals.has_graph_gradient(node.op)
    return _differentiated(node) if is_ours else node.sources


def _differentiated(node: Node) -> list[Node]:
    """The sources of a node, less those for whose derivative the user has other plans."""
    op = node.op
    if op.type == "StopGradient":
        return []
    if not _internals.has_custom_rule(op):
        return node.sources
    sources = node.sources
    results = [x for x, y in zip(sources, op.outputs, strict=True) if y.consumers()]
    # A primitive lists its results among its arguments too.
    for result in results * (1 + _internals.has_graph_gradient(op)):
        if result in sources:
            sources.remove(result)
    return sources
