"""Where the loops, conditionals and calls that are being made get derivatives of ours."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.placement import is_compiling


class _State(threading.local):
    is_open = False
    home: Any = None  # The graph, or None for eager code.
    stores = False  # Its loops are sure to be differentiated, though no tape may follow them.
    compiles = False


state = _State()


@contextlib.contextmanager
def at_home(*, stores: bool = False, compiles: bool = False) -> Iterator[None]:
    """A block that takes those of the graph that is being built, and none in a function there."""
    before = dict(vars(state))
    compiles = compiles or state.compiles
    vars(state).update(is_open=True, home=_current(), stores=stores, compiles=compiles)
    is_hidden = compiles and not is_compiling()
    try:
        with _internals.kept_functional() if is_hidden else contextlib.nullcontext():
            yield
    finally:
        vars(state).clear()
        vars(state).update(before)


def is_at_home() -> bool:
    return state.is_open and state.home is _current()


def is_near_home() -> bool:
    """Or in the body of control flow there."""
    return state.is_open and state.home is _internals.function_around(_current(), state.home)


def will_compile() -> bool:
    return state.compiles or is_compiling()


def _current() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
