"""Rules that need more of an op than a tape keeps by itself, and warnings of a lost gradient."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from tfgrads import _internals
from tfgrads._core.rules.declare import RULES, formula

_WAY_OUT = "Switch the rules on before the forward pass"

_F = TypeVar("_F", bound=Callable[..., Any])

_warned: set[str] = set()


class LostGradient(UserWarning):
    """Made of two sentences: why a derivative is lost, and the way out."""

    def __str__(self) -> str:
        return " ".join(f"{sentence}." for sentence in self.args)


def warn_withheld(op_type: str, lost: str, instead: str) -> None:
    """Say, once per process, what becomes of `lost` ("its gradient", say)."""
    warn_once(f"{_complaint(op_type, lost)}, which {instead}", _WAY_OUT)


def warn_once(cause: str, way_out: str) -> None:
    if cause not in _warned:
        warnings.warn(LostGradient(cause, way_out), stacklevel=2)
        _warned.add(cause)  # Not before: a warning that is made an error raises every time.


def refuse_withheld(op_type: str, lost: str) -> NoReturn:
    """For a gradient that raises on stock too."""
    raise NotImplementedError(f"{_complaint(op_type, lost)}. {_WAY_OUT}.")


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
    *op_names: str, stock_raises: bool = False, needs_inputs: bool = True, **options: Any
) -> Callable[[_F], _F]:
    """`formula` for ops whose inputs a tape keeps only if the rules are on when the op runs.

    Without them the result is stock's, an error or None, and names the way out. A formula that
    can do something without them says `needs_inputs=False`.
    """

    def declare(function: _F) -> _F:
        formula(*op_names, **options)(function)
        declared = RULES[op_names[0]]

        @functools.wraps(declared)
        def gradient(op: Any, *upstream: Any) -> Any:
            if op.inputs or not needs_inputs:
                return declared(op, *upstream)
            if stock_raises:
                refuse_withheld(op.type, "its gradient")
            warn_withheld(op.type, "its gradient", "stays None")
            return [None] * _internals.input_count(op)

        for name in op_names:
            RULES[name] = gradient
            _internals.keep_operands(name)
        return function

    return declare


def _complaint(op_type: str, lost: str) -> str:
    return f"{op_type} ran with the rules off, so the tape kept too little for {lost}"
