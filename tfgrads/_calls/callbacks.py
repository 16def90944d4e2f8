"""Calling a user's function from ours, with AutoGraph as the user's own call would have it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads import _internals

_F = TypeVar("_F", bound=Callable[..., Any])


def calls_user_code(function: _F) -> _F:
    """Keep AutoGraph out of a public function, but leave it on for `with_autograph`.

    `without_autograph` would switch it off for everything that the function calls.
    """
    return _internals.skipped_by_autograph(function)


def require_callable(f: Any, argument: str = "f") -> None:
    if not callable(f):
        raise TypeError(f"{argument} must be callable, got {f!r:.60}")


def with_autograph(f: Callable[..., Any], argument: str = "f") -> Callable[..., Any]:
    """`f`, converted by AutoGraph if the `tf.function` that is being traced uses it."""
    require_callable(f, argument)
    autograph = _internals.autograph
    status = autograph.control_status_ctx()
    if tf.executing_eagerly() or status.status.name != "ENABLED":
        return f
    return autograph.tf_convert(f, status)


def has_parameters(f: Callable[..., Any]) -> bool:
    """Whether `f` takes arguments. One that does not is differentiated through its closure."""
    try:
        return bool(inspect.signature(f).parameters)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return True
