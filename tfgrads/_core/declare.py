"""Declaring rules. The switch, not a declaration, puts a rule into TensorFlow's registry.

The first line of a rule's docstring says what differs from stock; docs/ops.md is made of them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads._core.broadcasting import Gradient, unbroadcast
from tfgrads._core.precision import HALF, narrow, widen
from tfgrads._core.sparse import densify

Rule = Callable[..., Any]
# A partial maps the upstream gradient to one input's share of it. None marks no gradient.
Partial = Callable[[tf.Tensor], tf.Tensor]
Partials = Sequence[Partial | None]
Formula = Callable[..., Partial | Partials]

RULES: dict[str, Rule] = {}

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class minus:
    """A negated partial. The sign waits until the broadcast axes are summed, which is cheaper."""

    partial: Partial

    def __call__(self, g: tf.Tensor) -> tf.Tensor:
        return -self.partial(g)


def shared(partial: Partial) -> Partial:
    """A partial that several others build on, computed once for their one upstream gradient."""
    last: list[tf.Tensor] = []

    def remembered(g: tf.Tensor) -> tf.Tensor:
        if not last or last[0] is not g:
            last[:] = g, partial(g)
        return last[1]

    return remembered


def rule(*op_names: str) -> Callable[[_F], _F]:
    """Declare `function(op, *upstream)` as our rule for these ops."""

    def declare(function: _F) -> _F:
        for name in op_names:
            if RULES.setdefault(name, function) is not function:
                raise ValueError(f"op {name!r} is declared twice")
        return function

    return declare


def is_wanted(op: tf.Operation, index: int) -> bool:
    """Whether anything asks for the gradient of this input. Only tapes ever say no."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


def elementwise(
    *op_names: str, holomorphic: bool = True, widened: bool = True, sparse: bool = False
) -> Callable[[_F], _F]:
    """Declare the rule of an elementwise op from a formula that returns its partials.

    The formula's parameters say what it reads: the op's inputs in order, then optionally `out`,
    its output, and after `*` its attributes. What a tape dropped arrives as None. Skipping
    unwanted inputs and summing over broadcast axes happen here, and also these:

    Args:
        holomorphic: conjugate around each partial, so that real formulas serve complex dtypes.
        widened: run the formula in float32 for the half-precision dtypes.
        sparse: hand an `IndexedSlices` gradient to the partials where stock's sum would.
    """

    def declare(formula: _F) -> _F:
        parameters = inspect.signature(formula).parameters
        attributes = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
        reads_output = "out" in parameters
        inputs_read = len(parameters) - len(attributes) - reads_output

        @functools.wraps(formula, assigned=("__module__", "__name__", "__doc__"))
        def gradient(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
            inputs = list(op.inputs or ())
            operands = inputs[:inputs_read] or [None] * inputs_read
            if reads_output:
                operands.append(op.outputs[0] if op.outputs else None)
            if isinstance(g, tf.IndexedSlices) and not (sparse and _stays_sparse(op)):
                g = densify(g)
            dtype = g.dtype
            widens = widened and dtype in HALF
            conjugates = holomorphic and dtype.is_complex
            if widens:
                g, *operands = (x if x is None else widen(x) for x in (g, *operands))
            if conjugates:
                g = tf.math.conj(g)

            partials = formula(*operands, **{name: op.get_attr(name) for name in attributes})
            gradients = apply_partials(partials, inputs, g, functools.partial(is_wanted, op))
            if conjugates:
                return [x if x is None else tf.math.conj(x) for x in gradients]
            if widens:
                return [x if x is None else narrow(x, dtype) for x in gradients]
            return gradients

        rule(*op_names)(gradient)
        return formula

    return declare


def _stays_sparse(op: tf.Operation) -> bool:
    """Programs count on the form that stock gives: eagerly it is dense, but for x ± constant."""
    return not tf.executing_eagerly() or (not is_wanted(op, 1) and op.inputs[1].shape.rank == 0)


def apply_partials(
    partials: Partial | Partials,
    inputs: list[tf.Tensor],
    g: Gradient,
    wanted: Callable[[int], bool],
) -> list[Gradient | None]:
    """Each wanted input's gradient, in that input's shape."""
    if callable(partials):
        return [partials(g)]

    def gradient(partial: Partial, index: int) -> Gradient:
        if isinstance(partial, minus):
            return -gradient(partial.partial, index)
        return unbroadcast(partial(g), inputs[index], inputs[:index] + inputs[index + 1 :])

    return [gradient(p, i) if p is not None and wanted(i) else None for i, p in enumerate(partials)]
