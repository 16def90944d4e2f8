"""A function and its arguments, as the tools that examine a gradient take them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.callbacks import has_parameters, with_autograph
from tfgrads._core.structures import (
    fresh,
    is_differentiable,
    is_module,
    packed,
    paths,
    to_tensors,
    variables_of,
    with_lists_joined,
)


class Subject:
    """`f(*args)`, or `f()` if it has no parameters, as a function of its float leaves.

    Python integers stay as they are, unless there is nothing else to differentiate in.

    Attributes:
        sources: copies of the float tensors, and the float variables, those of modules included.
        names: what to call each source.
    """

    def __init__(
        self, tool: str, f: Callable[..., Any], args: tuple[Any, ...], real: tf.DType | None = None
    ) -> None:
        if not callable(f):
            raise TypeError(f"f must be callable, got {f!r:.60}")
        if not tf.executing_eagerly():
            raise RuntimeError(f"{tool} needs values, so call it outside tf.function")
        joined = with_lists_joined(args)
        self.args = to_tensors(joined, keep_integers=True, real=real)
        if not any(is_differentiable(x) or is_module(x) for x in tf.nest.flatten(self.args)):
            self.args = to_tensors(joined, real=real)
        self._f, self.takes_arguments = f, has_parameters(f)
        self.sources: list[Any] = []
        self.names: list[str] = []
        self._positions: dict[int, int] = {}
        leaves = zip(tf.nest.flatten(self.args), _names(f, self.args), strict=True)
        for position, (leaf, name) in enumerate(leaves):
            if is_module(leaf):
                for index, variable in enumerate(variables_of(leaf)):
                    self._add(variable, f"variable {index} ({variable.name}) of {name}")
            elif is_differentiable(leaf):
                is_new = isinstance(leaf, tf.Variable) and not self._holds(leaf)
                self._positions[position] = len(self.sources)
                self._add(leaf if is_new or not self.takes_arguments else fresh(leaf), name)

    def __call__(self, sources: Sequence[Any]) -> Any:
        """Call `f` with these in place of `self.sources`."""
        args = self.arranged(sources, keep_others=True) if self.takes_arguments else ()
        return with_autograph(self._f)(*args)

    def arranged(self, values: Sequence[Any], *, keep_others: bool = False) -> Any:
        """A value for each source, in the structure of the arguments."""
        leaves = [x if keep_others else None for x in tf.nest.flatten(self.args)]
        for position, index in self._positions.items():
            leaves[position] = values[index]
        return packed(self.args, leaves)

    def _holds(self, variable: tf.Variable) -> bool:
        return any(variable is source for source in self.sources)

    def _add(self, source: Any, name: str) -> None:
        self.sources.append(source)
        self.names.append(name)


def _names(f: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """A name for each leaf, such as `args[0]['w'] (parameters)`."""
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return paths(args, "args")
    notes = [f" ({p.name})" for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [
        path + (notes[index] if index < len(notes) else "")
        for index, argument in enumerate(args)
        for path in paths(argument, f"args[{index}]")
    ]
