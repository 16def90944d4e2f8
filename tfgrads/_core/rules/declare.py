"""Declaring rules. The switch, not a declaration, puts a rule into TensorFlow's registry.

The first line of a rule's docstring says what differs from stock; docs/ops.md is made of them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import Kinks, describe
from tfgrads._core.rules import passage
from tfgrads._core.rules.passage import Rule
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.tensors.broadcasting import Gradient, unbroadcast
from tfgrads._core.tensors.precision import HALF, narrow, widen
from tfgrads._core.tensors.sparse import densify
from tfgrads._internals import is_wanted

# A partial maps the upstream gradients, one per output, to one input's share of them.
Partial = Callable[..., Any]
Partials = Sequence[Partial | None]
Formula = Callable[..., Partial | Partials]
# For each input, how many trailing axes are its own; None if it is not broadcast at all.
CoreRanks = list[int | None] | tuple[int | None, ...] | int | None

RULES: dict[str, Rule] = {}
FUNCTION_RULES: dict[str, Callable[..., Any]] = {}

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class minus:
    """A negated partial. The sign waits until the broadcast axes are summed, which is cheaper."""

    partial: Partial

    def __call__(self, *upstream: tf.Tensor) -> tf.Tensor:
        return -self.partial(*upstream)


def shared(partial: Partial) -> Partial:
    """Work that several partials build on, done once for the upstream gradients they all get."""
    last: list[Any] = []

    def remembered(*upstream: tf.Tensor) -> Any:
        if not last or any(old is not new for old, new in zip(last[0], upstream, strict=True)):
            last[:] = upstream, partial(*upstream)
        return last[1]

    return remembered


def rule(*op_names: str, **facts: Any) -> Callable[[_F], _F]:
    """Declare a bare `function(op, *upstream)` as our rule for these ops, and their `Record`."""

    def declare(function: _F) -> _F:
        if facts:
            describe(*op_names, **facts)
        for name in op_names:
            if RULES.setdefault(name, function) is not function:
                raise ValueError(f"op {name!r} is declared twice")
        return function

    return declare


def function_rule(*names: str) -> Callable[[_F], _F]:
    """Declare `function(stock, *arguments)` to stand in for these Python functions.

    It returns stock's values, bit for bit.
    """

    def declare(function: _F) -> _F:
        for name in names:
            FUNCTION_RULES[name] = function
            _internals.intercept_named(name, function)
        return function

    return declare


def attribute(op: tf.Operation, name: str) -> Any:
    """As plain Python values. An eager tape keeps what the caller passed: a tuple, say, or None."""
    value = op.get_attr(name)
    return _plain(_default(op.type, name) if value is None else value)


def formula(
    *op_names: str,
    core_ranks: CoreRanks = None,
    holomorphic: bool = False,
    widened: bool = False,
    sparse: bool | Callable[[tf.Operation], bool] = False,
    **facts: Any,
) -> Callable[[_F], _F]:
    """Declare an op's rule from a function that returns a partial, or None, for each input.

    A partial runs only if its input's gradient is wanted. Inputs past the last partial get None.
    The function's parameters say what it reads, and what a tape dropped arrives as None:

    - the op's inputs in order, of which `*values` takes all that remain;
    - `out`, the op's output, or `outs`, all of them;
    - after `*`, its attributes by name, `op_type`, and `wanted`, which tells for an input's index.

    Args:
        core_ranks: for each input, or for all, the trailing axes that are not batch axes.
            Its gradient is summed over the batch axes along which it was broadcast.
        holomorphic: conjugate around each partial, so that real formulas serve complex dtypes.
        widened: run the formula in float32 for the half-precision dtypes.
        sparse: whether an `IndexedSlices` gradient reaches the partials as it is.
        facts: the ops' `Record`.
    """

    def declare(function: _F) -> _F:
        call = _caller(function)

        @functools.wraps(function, assigned=("__module__", "__name__", "__doc__"))
        def gradient(op: tf.Operation, *upstream: Any) -> list[Gradient | None]:
            may_be_sparse = len(upstream) > 1 or isinstance(upstream[0], tf.IndexedSlices)
            if may_be_sparse and not (sparse(op) if callable(sparse) else sparse):
                upstream = tuple(map(densify, upstream))
            dtype = next(g.dtype for g in upstream if g is not None)
            widens, conjugates = widened and dtype in HALF, holomorphic and dtype.is_complex
            if widens or conjugates:
                upstream = tuple(_each(widen if widens else tf.math.conj, upstream))
            inputs = list(op.inputs or [None] * _internals.input_count(op))
            wanted = functools.partial(is_wanted, op)
            partials = call(op, inputs, widens)
            gradients = apply_partials(partials, inputs, upstream, wanted, core_ranks)
            if widens:
                return [
                    g if g is None else narrow(g, dtype if x is None else x.dtype)
                    for g, x in zip(gradients, inputs, strict=True)
                ]
            return _each(tf.math.conj, gradients) if conjugates else gradients

        rule(*op_names, **facts)(gradient)
        return function

    return declare


def elementwise(
    *op_names: str,
    holomorphic: bool = True,
    widened: bool = True,
    sparse: bool = False,
    **facts: Any,
) -> Callable[[_F], _F]:
    """`formula` for a core rank of 0, with the defaults that suit smooth functions of numbers."""
    return formula(
        *op_names,
        core_ranks=0,
        holomorphic=holomorphic,
        widened=widened,
        sparse=sparse and _stays_sparse,
        **{"elementwise": True, "kinks": Kinks.NOWHERE, **facts},
    )


def apply_partials(
    partials: Partial | Partials,
    inputs: Sequence[Any],
    upstream: Sequence[Any],
    wanted: Callable[[int], bool],
    core_ranks: CoreRanks = 0,
) -> list[Gradient | None]:
    """Each wanted input's gradient, in that input's shape."""
    if callable(partials):
        if len(inputs) == 1:
            return [partials(*upstream)]
        partials = [partials]
    ranks = core_ranks if isinstance(core_ranks, list | tuple) else [core_ranks] * len(inputs)

    def gradient(partial: Partial, index: int) -> Gradient | None:
        g, core = passage.in_input(index, partial, upstream), ranks[index]
        if g is None or core is None or inputs[index] is None:
            return g
        others = [x for i, x in enumerate(inputs) if i != index and x is not None]
        return unbroadcast(g, inputs[index], others if core_ranks == 0 else [g], core)

    def signed(partial: Partial, index: int) -> Gradient | None:
        """Apart, since a closure that calls itself would keep the gradients until a collection."""
        if isinstance(partial, minus):
            return -gradient(partial.partial, index)  # type: ignore[operator]
        return gradient(partial, index)

    found = [p and (signed(p, i) if wanted(i) else None) for i, p in enumerate(partials)]
    return found + [None] * (len(inputs) - len(found))


def _caller(function: Formula) -> Callable[[tf.Operation, list[Any], bool], Partial | Partials]:
    """A function that hands a formula what its parameters name."""
    parameters = inspect.signature(function).parameters.values()
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.name in ("out", "outs")]
    takes_all = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    count = None if takes_all else len(parameters) - len(named)

    def call(op: tf.Operation, inputs: list[Any], widens: bool) -> Partial | Partials:
        operands = _each(_widened, inputs[:count]) if widens else inputs[:count]
        return function(*operands, **{name: _read(op, name, widens) for name in named})

    return call


def _widened(x: tf.Tensor) -> tf.Tensor:
    """What is known of x would not reach a copy in the graph of a function's backward pass."""
    return assume(widen(x), known(x)) if tf.is_symbolic_tensor(x) else widen(x)


def _read(op: tf.Operation, name: str, widens: bool) -> Any:
    if name in ("out", "outs"):
        outputs = _each(widen, op.outputs or ()) if widens else op.outputs
        return (outputs[0] if name == "out" else outputs) if outputs else None
    if name == "op_type":
        return op.type
    if name == "wanted":
        return functools.partial(is_wanted, op)
    return attribute(op, name)


def _default(op_type: str, name: str) -> Any:
    [value] = (a.default_value for a in _internals.op_definition(op_type).attr if a.name == name)
    kind = value.WhichOneof("value")
    return list(value.list.i) if kind == "list" else getattr(value, kind)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.decode() if isinstance(value, bytes) else value


def _each(function: Callable[[Any], Any], tensors: Sequence[Any]) -> list[Any]:
    return [x if x is None else function(x) for x in tensors]


def _stays_sparse(op: tf.Operation) -> bool:
    """Programs count on the form that stock gives: eagerly it is dense, but for x ± constant."""
    return not tf.executing_eagerly() or (not is_wanted(op, 1) and op.inputs[1].shape.rank == 0)
