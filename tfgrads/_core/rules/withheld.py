"""Rules that need what a tape does not keep: finding it elsewhere, or warning once.

What a tape keeps of each op is compiled into TensorFlow. A graph keeps everything.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.declare import RULES, formula

_IN_A_FUNCTION = "Call it inside a tf.function, and open the tape outside that function"

_F = TypeVar("_F", bound=Callable[..., Any])

_warned: set[str] = set()


class LostGradient(UserWarning):
    """Made of two sentences: why a derivative is lost, and the way out."""

    def __str__(self) -> str:
        return " ".join(f"{sentence}." for sentence in self.args)


def warn_withheld(
    op_type: str,
    lost: str,
    way_out: str = _IN_A_FUNCTION,
    instead: str = "stays as TensorFlow has it",
) -> None:
    """Say, once per process, what becomes of `lost` ("its gradient", say)."""
    warn_once(f"{_complaint(op_type, lost)}, which {instead}", way_out)


def warn_once(cause: str, way_out: str) -> None:
    if cause not in _warned:
        warnings.warn(LostGradient(cause, way_out), stacklevel=2)
        _warned.add(cause)  # Not before: a warning that is made an error raises every time.


def refuse_withheld(op_type: str, lost: str, way_out: str = _IN_A_FUNCTION) -> NoReturn:
    """For a gradient that raises on stock too."""
    raise NotImplementedError(f"{_complaint(op_type, lost)}. {way_out}.")


def forget() -> None:
    """Make each warning appear once more."""
    _warned.clear()


@contextlib.contextmanager
def collected() -> Iterator[list[warnings.WarningMessage]]:
    """A block whose warnings go to a list, and do not count as having been given."""
    before = set(_warned)
    forget()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        forget()
        _warned.update(before)


def withheld_formula(
    *op_names: str,
    way_out: str = _IN_A_FUNCTION,
    stock_raises: bool = False,
    needs_inputs: bool = True,
    **options: Any,
) -> Callable[[_F], _F]:
    """`formula` for ops whose inputs a tape drops. They are restored where they can be found.

    With no input at all, the result is stock's, an error or None, and names the way out.
    A formula that can do something without them says `needs_inputs=False`.
    """

    def declare(function: _F) -> _F:
        formula(*op_names, **options)(function)
        declared = RULES[op_names[0]]

        @functools.wraps(declared)
        def gradient(op: Any, *upstream: Any) -> Any:
            op = _restored(op, len(upstream))
            if op.inputs or not needs_inputs:
                return declared(op, *upstream)
            if stock_raises:
                refuse_withheld(op.type, "its gradient", way_out)
            warn_withheld(op.type, "its gradient", way_out, "stays None")
            return [None] * _internals.input_count(op)

        RULES.update(dict.fromkeys(op_names, gradient))
        return function

    return declare


def _complaint(op_type: str, lost: str) -> str:
    return f"A GradientTape does not keep the tensors of {op_type} that are needed for {lost}"


def _restored(op: Any, output_count: int) -> Any:
    """The tape's stand-in for an op, with all its tensors if the graph being traced has them."""
    if tf.executing_eagerly() or isinstance(op, tf.Operation):
        return op
    count = _internals.input_count(op)
    tensors = _internals.forward_mode_operands(op.type) or _from_consumers(op)
    if not tensors:
        return op
    whole = copy.copy(op)
    whole.inputs, whole.outputs = tensors[:count], tensors[count : count + output_count]
    return whole


def _from_consumers(op: Any) -> list[tf.Tensor]:
    """The tensors of the graph's op, if only one of this type reads the inputs that were kept."""
    kept = {i: x for i, x in enumerate(op.inputs or ()) if tf.is_symbolic_tensor(x)}
    readers = {
        reader
        for x in kept.values()
        for reader in x.consumers()
        if reader.type == op.type and all(reader.inputs[i] is y for i, y in kept.items())
    }
    if len(readers) != 1:
        return []
    [reader] = readers
    return [*reader.inputs, *reader.outputs]
