"""Gradients for the arithmetic of a custom op library, computed with that library's own ops."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import require_callable
from tfgrads._core.rules import registry
from tfgrads._core.rules.declare import Partial, is_wanted, shared
from tfgrads._core.rules.passage import Rule
from tfgrads._core.tensors.broadcasting import static_plan
from tfgrads._internals import static_shape

Function = Callable[..., tf.Tensor]

_BINARY = ("add", "subtract", "multiply", "divide")


def register_arithmetic(
    *,
    op_names: Mapping[str, str] | Sequence[str],
    add: Function,
    negate: Function,
    multiply: Function,
    divide: Function,
    reduce_sum: Function,
) -> None:
    """Register broadcast-aware gradients for a custom op library's arithmetic.

    They take effect at once, whether the rules are on or off, and `disable()` leaves them.

    Args:
        op_names: the op for any of "add", "subtract", "multiply", "divide" and "negate", or the
            first four of those as a sequence.
        add, negate, multiply, divide: the library's functions. The binary ones broadcast.
        reduce_sum: its `reduce_sum(x, axes)`. The axes are a list, or else, where shapes are
            unknown, an int32 vector that may be empty. It may keep the summed axes or drop them.
    """
    library = _Library(add, negate, multiply, divide, reduce_sum)
    for argument, function in vars(library).items():
        require_callable(function, argument)
    names = _checked_names(op_names)
    registry.register_beneath({name: library.rule(role) for role, name in names.items()})


@dataclasses.dataclass(frozen=True)
class _Library:
    add: Function
    negate: Function
    multiply: Function
    divide: Function
    reduce_sum: Function

    def rule(self, role: str) -> Rule:
        def gradient(op: tf.Operation, g: Any) -> list[tf.Tensor | None]:
            g = tf.convert_to_tensor(g)
            if role == "negate":
                return [self.negate(g)]
            x, y = op.inputs
            in_x, in_y = self._partials(role, x, y, op.outputs[0])
            if x is y:  # TensorFlow would add the two shares with its own arithmetic.
                return [self.add(in_x(g), in_y(g)), None]
            return [
                self._unbroadcast(in_x(g), x, y) if is_wanted(op, 0) else None,
                self._unbroadcast(in_y(g), y, x) if is_wanted(op, 1) else None,
            ]

        return gradient

    def _partials(
        self, role: str, x: tf.Tensor, y: tf.Tensor, out: tf.Tensor
    ) -> tuple[Partial, Partial]:
        if role == "add":
            return (lambda g: g), (lambda g: g)
        if role == "subtract":
            return (lambda g: g), self.negate
        if role == "multiply":
            return (lambda g: self.multiply(g, y)), (lambda g: self.multiply(g, x))
        # Squaring y would overflow or vanish in fixed point.
        in_x = shared(lambda g: self.divide(g, y))
        return in_x, lambda g: self.negate(self.multiply(in_x(g), out))

    def _unbroadcast(self, g: tf.Tensor, x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
        plan = static_plan(static_shape(x), [static_shape(other)])
        if plan == (0, []):
            return g
        if plan is None:
            axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(other))
        else:
            axes = [*range(plan[0]), *plan[1]]
        return tf.reshape(self.reduce_sum(g, axes), tf.shape(x))


def _checked_names(op_names: Any) -> dict[str, str]:
    if isinstance(op_names, list | tuple) and len(op_names) == len(_BINARY):
        op_names = dict(zip(_BINARY, op_names, strict=True))
    if not isinstance(op_names, Mapping) or not op_names:
        raise TypeError(f"op_names must give the op for each of {_BINARY}, got {op_names!r:.80}")
    for role, name in op_names.items():
        if role not in (*_BINARY, "negate"):
            raise ValueError(f"op_names: {role!r} is not one of {(*_BINARY, 'negate')}")
        definition = isinstance(name, str) and _internals.op_definition(name)
        if not definition:
            raise ValueError(f"op_names: {name!r} is not an op; load its library first")
        if hasattr(tf.raw_ops, name):
            raise ValueError(f"op_names: {name!r} is TensorFlow's own; see tfgrads.override")
        arity = 1 if role == "negate" else 2
        if (len(definition.input_arg), len(definition.output_arg)) != (arity, 1):
            raise ValueError(f"op_names: to {role}, {name!r} must have {arity} inputs and 1 output")
        if list(op_names.values()).count(name) > 1:
            raise ValueError(f"op_names: {name!r} is given twice")
    return dict(op_names)
