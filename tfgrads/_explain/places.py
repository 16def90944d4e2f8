"""Finding the user's source line on the stack."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable
from typing import Any, NamedTuple

from tfgrads import _internals

_LIBRARIES = frozenset(
    {"tfgrads", "tensorflow", "keras", "tf_keras", "tensorflow_probability", "optree", "tree"}
)


class Place(NamedTuple):
    """A line outside libraries, and the Keras layer that it was running, if any."""

    filename: str
    lineno: int
    layer: str | None = None


class Here(NamedTuple):
    """What the stack shows.

    Attributes:
        called: the last of our functions that the user's line called.
        solver: the same, if that is a solver.
        rule: the op whose rule a tape is running there, and the tensors kept of it.
    """

    place: Place
    called: str
    solver: str
    rule: tuple[str, list[Any]] | None


def current_place(boundary: Callable[..., Any]) -> Here:
    """The innermost line outside libraries. Our frames beyond `boundary` are the tool's own."""
    frame, called, solver, is_inside = inspect.currentframe(), "", "", True
    layer = rule = None
    while frame is not None:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        package = module.partition(".")[0]
        if package not in _LIBRARIES and not _is_standard_library(code.co_filename):
            return Here(Place(code.co_filename, frame.f_lineno, layer), called, solver, rule)
        is_inside = is_inside and code is not boundary.__code__
        if package == "tfgrads" and is_inside and _is_public(module, code.co_name):
            called = code.co_name
            solver = called if module.startswith("tfgrads._solvers") else solver
        if package == "keras" and code.co_name == "call" and is_inside:
            layer = layer or getattr(frame.f_locals.get("self"), "name", None)
        rule = rule or _internals.rule_in(frame)
        frame = frame.f_back
    return Here(Place("<unknown>", 0, layer), called, solver, rule)


def _is_public(module: str, function: str) -> bool:
    is_tool = module.startswith(("tfgrads._explain", "tfgrads.testing"))
    return not (is_tool or function.startswith(("_", "<")))


@functools.lru_cache(maxsize=256)
def _is_standard_library(filename: str) -> bool:
    top = os.path.relpath(filename, sysconfig.get_path("stdlib")).split(os.sep)[0]
    return top.removesuffix(".py") in sys.stdlib_module_names
