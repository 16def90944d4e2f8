"""Telling whether a function is continuous across a comparison, as `where(y > 0, y, y / 10)` is.

The formula around the comparison is evaluated with both its outcomes, where its two sides are equal
and all else is random. Analytic expressions that agree at random points are the same. A formula
that is not understood counts as a jump, which costs time and no accuracy.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._solvers.ode.program import Node, Value

_SIDES = np.array([[1.0], [-1.0]])
_POINTS = 4
_BY_SIDE: dict[str, Callable[[Any], Any]] = {
    "Greater": lambda n: n > 0,
    "GreaterEqual": lambda n: n > 0,
    "Less": lambda n: n < 0,
    "LessEqual": lambda n: n < 0,
    "Sign": lambda n: n,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Cast": lambda x: x * 1.0,
    "LogicalNot": np.logical_not,
    "SelectV2": np.where,
}


def is_continuous(
    nodes: Sequence[Node], users: dict[Node, int], a: Value, b: Value | float, result: Value
) -> bool:
    """Whether `result` is continuous where a = b.

    Args:
        nodes: those that lead to the result, in order.
        users: the comparisons of a with b, with −1 if they have b first, and else 1.
    """
    random = np.random.default_rng(0)
    known: dict[Value, Any] = {}
    jumping: set[Node] = set()

    def value(x: Value | float) -> Any:
        if not isinstance(x, Value):
            return x
        if x not in known:
            known[x] = _filling(x, lambda: random.uniform(0.5, 2, _POINTS))
        return known[x]

    known[a] = value(b) * np.ones(_POINTS)
    if a.node.op.type == "Abs":
        known[a.node.inputs[0]] = known[a] * np.resize([1, -1], _POINTS)
    moved = {x.node for x in known if x != b}
    for node in nodes:
        own, kind, jumps = Value(node, 0), node.op.type, _any_in(node.sources, jumping)
        if node in users and kind in _BY_SIDE:
            known[own], jumps = _BY_SIDE[kind](users[node] * _SIDES), True
        elif own in known or not (jumps or _any_in(node.sources, moved)):
            continue
        elif (found := _evaluated(node, list(map(value, node.inputs)), jumping)) is not None:
            known[own] = found
            moved.add(node)
        elif jumps:
            return False
        if jumps and not (kind in ("SelectV2", "Mul") and _agree(known[own])):
            jumping.add(node)
    return result.node not in jumping


def _evaluated(node: Node, inputs: list[Any], jumping: Collection[Node]) -> Any:
    """None for an op that is not analytic, or whose result has lost its digits."""
    op = node.op
    is_other_choice = op.type == "SelectV2" and node.inputs[0].node not in jumping
    is_rounding = op.type == "Cast" and not op.outputs[0].dtype.is_floating
    if op.type not in _FUNCTIONS or is_other_choice or is_rounding:
        return None
    with np.errstate(all="ignore", under="raise"):
        try:
            return _FUNCTIONS[op.type](*inputs)
        except FloatingPointError:
            return None


def _filling(x: Value, otherwise: Callable[[], Any]) -> Any:
    """The one number that a constant holds."""
    op = x.node.op
    if op.type == "ZerosLike":
        return 0.0
    if op.type == "Fill":
        return _filling(x.node.inputs[1], otherwise)
    numbers = np.unique(tf.get_static_value(x.tensor) if op.type == "Const" else [])
    return float(numbers[0]) if len(numbers) == 1 and x.tensor.dtype.is_floating else otherwise()


def _agree(sides: Any) -> bool:
    one, other = np.broadcast_to(sides, [2, _POINTS])
    return bool(np.isfinite(one).all() and np.allclose(one, other, rtol=1e-14, atol=0))


def _any_in(nodes: Sequence[Node], chosen: Collection[Node]) -> bool:
    return any(node in chosen for node in nodes)
