"""The ops that jump or have a kink, each as a smooth formula in its inputs and some *levels*.

A level is a whole number that an op reads off its inputs: the sign of a difference, a quotient that
is rounded, a place in a sorted list. It stays the same while a *position* lies between two edges.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.steps import runs_functions
from tfgrads._core.tensors.selection import filled_like, keep_where, replace_where

_SELU_SCALE, _SELU_DEPTH = 1.0507009873554805, 1.7580993408473768


class Kind(NamedTuple):
    """Of level. The functions take float64 tensors, and `b` is the second operand."""

    position: Callable[[Any, Any], tf.Tensor]  # From the two operands.
    level: Callable[[Any, Any], tf.Tensor]  # From the position and b.
    edges: Callable[[Any, Any], tuple[Any, Any]]  # From the level and b.
    neighbours: Callable[[Any], tuple[Any, Any]] = lambda n: (n - 1, n + 1)


def _rounding(level: Callable[[Any], Any], below: Callable[[Any], Any]) -> Kind:
    """`below(n)` is the edge between the levels n − 1 and n."""
    return Kind(tf.divide, lambda x, _: level(x), lambda n, _: (below(n), below(n + 1)))


def _searching(side: str) -> Kind:
    def edges(n: tf.Tensor, knots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        end = filled_like(knots[:, :1], math.inf)
        padded, n = tf.concat([-end, knots, end], 1), tf.cast(n, tf.int32)
        return tf.gather(padded, n, batch_dims=1), tf.gather(padded, n + 1, batch_dims=1)

    level = lambda x, knots: tf.cast(tf.searchsorted(knots, x, side), x.dtype)
    return Kind(lambda x, _: x, level, edges)


def _edges_of_sign(n: tf.Tensor, _: Any) -> tuple[tf.Tensor, tf.Tensor]:
    zero = tf.zeros([], n.dtype)
    return replace_where(n < 0, zero, -math.inf), replace_where(n > 0, zero, math.inf)


SIGN = Kind(
    tf.subtract,
    lambda x, _: tf.sign(x),
    _edges_of_sign,
    lambda n: (-tf.ones_like(n), tf.ones_like(n)),
)
_DOWN, _UP = _rounding(tf.floor, lambda n: n), _rounding(tf.math.ceil, lambda n: n - 1)
_NEAREST = _rounding(tf.round, lambda n: n - 0.5)
_TO_ZERO = _rounding(
    lambda x: tf.sign(x) * tf.floor(tf.abs(x)), lambda n: tf.where(n > 0, n, n - 1)
)


class Formula(NamedTuple):
    """`result(op, inputs, *levels)`, with a level of this kind for each pair of operands.

    An operand is the place of an input, or a float that stands for itself.
    """

    kind: Kind
    pairs: list[tuple[int, int | float]]
    result: Callable[..., tf.Tensor]
    is_continuous: bool = False


def _level(op: tf.Operation, _: Any, n: tf.Tensor) -> tf.Tensor:
    return tf.cast(n, op.outputs[0].dtype)


def _remainder(op: tf.Operation, x: Any, n: tf.Tensor) -> tf.Tensor:
    return x[0] - _level(op, x, n) * x[1]


def _leaky(op: tf.Operation, x: Any, n: tf.Tensor) -> tf.Tensor:
    return tf.where(n > 0, x[0], op.get_attr("alpha") * x[0])


def _elu(x: tf.Tensor, n: tf.Tensor, scale: float = 1, depth: float = 1) -> tf.Tensor:
    return tf.where(n > 0, scale * x, depth * tf.math.expm1(replace_where(n > 0, x)))


def _kink(result: Callable[..., tf.Tensor], *edges: int | float) -> Formula:
    return Formula(SIGN, [(0, edge) for edge in edges], result, is_continuous=True)


FORMULAS = {
    "Greater": Formula(SIGN, [(0, 1)], lambda _, x, n: n > 0),
    "GreaterEqual": Formula(SIGN, [(0, 1)], lambda _, x, n: n >= 0),
    "Less": Formula(SIGN, [(0, 1)], lambda _, x, n: n < 0),
    "LessEqual": Formula(SIGN, [(0, 1)], lambda _, x, n: n <= 0),
    "Sign": Formula(SIGN, [(0, 0.0)], _level),
    "ReluGrad": Formula(SIGN, [(1, 0.0)], lambda _, x, n: keep_where(n > 0, x[0])),
    "LeakyReluGrad": Formula(SIGN, [(1, 0.0)], _leaky),
    "Floor": Formula(_DOWN, [(0, 1.0)], _level),
    "Ceil": Formula(_UP, [(0, 1.0)], _level),
    "Round": Formula(_NEAREST, [(0, 1.0)], _level),
    "Rint": Formula(_NEAREST, [(0, 1.0)], _level),
    "Cast": Formula(_TO_ZERO, [(0, 1.0)], _level),
    "FloorDiv": Formula(_DOWN, [(0, 1)], _level),
    "FloorMod": Formula(_DOWN, [(0, 1)], _remainder),
    "TruncateDiv": Formula(_TO_ZERO, [(0, 1)], _level),
    "TruncateMod": Formula(_TO_ZERO, [(0, 1)], _remainder),
    "Mod": Formula(_TO_ZERO, [(0, 1)], _remainder),
    "LowerBound": Formula(_searching("left"), [(1, 0)], _level),
    "UpperBound": Formula(_searching("right"), [(1, 0)], _level),
    "Abs": _kink(lambda op, x, n: x[0] * _level(op, x, n), 0.0),
    "Relu": _kink(lambda _, x, n: keep_where(n > 0, x[0]), 0.0),
    "LeakyRelu": _kink(_leaky, 0.0),
    "Elu": _kink(lambda _, x, n: _elu(x[0], n), 0.0),
    "Selu": _kink(lambda _, x, n: _elu(x[0], n, _SELU_SCALE, _SELU_DEPTH), 0.0),
    "Relu6": _kink(lambda _, x, n, m: keep_where(m < 0, keep_where(n > 0, x[0]), 6), 0.0, 6.0),
    "Maximum": _kink(lambda _, x, n: tf.where(n >= 0, *x), 1),
    "Minimum": _kink(lambda _, x, n: tf.where(n <= 0, *x), 1),
    "ClipByValue": _kink(lambda _, x, n, m: tf.where(m > 0, x[2], tf.where(n >= 0, *x[:2])), 1, 2),
}


def formula_of(op: tf.Operation) -> Formula | None:
    if not (op.inputs and op.inputs[0].dtype.is_floating):
        return None
    return (
        None if op.type == "Cast" and not op.outputs[0].dtype.is_integer else FORMULAS.get(op.type)
    )


def is_flat(op: tf.Operation) -> bool:
    """Whether it turns floats into a result that moves only in steps."""
    if formula := formula_of(op):
        return not (formula.is_continuous or formula.result is _remainder or "Grad" in op.type)
    is_discrete = all(y.dtype.is_integer or y.dtype.is_bool for y in op.outputs)
    return is_discrete and bool(op.outputs) and not runs_functions(op.type)


def may_jump(op: tf.Operation) -> bool:
    """Whether its result may jump as its float inputs move. A test of finiteness does not."""
    is_inert = op.type.startswith("Is") or record_of(op.type).reads_only_shape
    if is_inert or runs_functions(op.type) or not any(x.dtype.is_floating for x in op.inputs):
        return False
    if formula := formula_of(op):
        return not formula.is_continuous
    is_discrete = any(y.dtype.is_integer or y.dtype.is_bool for y in op.outputs)
    is_slope = op.type.endswith("Grad") and may_kink(op)
    return is_discrete or is_slope or op.type.startswith("FakeQuant")


def may_kink(op: tf.Operation) -> bool:
    words = "Max", "Min", "Relu", "Selu", "Abs", "Clip", "Softsign"
    return op.type == "Elu" or any(word in op.type for word in words)
