"""A function and its arguments, as the tools that examine a gradient take them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls import structures
from tfgrads._calls.callbacks import has_parameters, require_callable, with_autograph


class Subject:
    """`f(*args)`, or `f()` if it has no parameters, as a function of its float leaves.

    Python integers stay as they are, unless there is nothing else to differentiate in. A ragged
    or sparse tensor stands for its values.

    Attributes:
        sources: copies of the float tensors, and the float variables, those of modules included.
        names: what to call each source.
    """

    def __init__(
        self,
        tool: str,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        real: tf.DType | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        require_callable(f)
        if not tf.executing_eagerly():
            raise RuntimeError(f"{tool} needs values, so call it outside tf.function")
        self._keywords = list(kwargs or ())
        joined = structures.with_lists_joined((*args, *(kwargs or {}).values()))
        self.args = structures.to_tensors(joined, keep_integers=True, real=real)
        if not any(
            structures.is_differentiable(_values(x)) or structures.is_module(x)
            for x in tf.nest.flatten(self.args)
        ):
            self.args = structures.to_tensors(joined, real=real)
        self._tool, self._f, self.takes_arguments = tool, f, has_parameters(f)
        self.sources: list[Any] = []
        self.names: list[str] = []
        self._positions: dict[int, int] = {}
        leaves = zip(tf.nest.flatten(self.args), _names(f, self.args, self._keywords), strict=True)
        for position, (leaf, name) in enumerate(leaves):
            if structures.is_module(leaf):
                for index, variable in enumerate(structures.with_variables(leaf)):
                    self._add(variable, f"variable {index} ({variable.name}) of {name}")
            elif structures.is_differentiable(leaf := _values(leaf)):
                is_new = isinstance(leaf, tf.Variable) and not self._holds(leaf)
                self._positions[position] = len(self.sources)
                self._add(
                    leaf if is_new or not self.takes_arguments else structures.fresh(leaf), name
                )

    def __call__(self, sources: Sequence[Any]) -> Any:
        """Call `f` with these in place of `self.sources`."""
        if not self.takes_arguments:
            return with_autograph(self._f)()
        args, count = self.arranged(sources, keep_others=True), len(self.args) - len(self._keywords)
        kwargs = dict(zip(self._keywords, args[count:], strict=True))
        return with_autograph(self._f)(*args[:count], **kwargs)

    def arranged(self, values: Sequence[Any], *, keep_others: bool = False) -> Any:
        """A value for each source, in the structure of the arguments."""
        given = tf.nest.flatten(self.args)
        leaves = [x if keep_others else None for x in given]
        for position, index in self._positions.items():
            leaves[position] = _with_values(given[position], values[index])
        return structures.packed(self.args, leaves)

    def nothing_to_differentiate(self) -> TypeError:
        found = ", ".join(
            x.dtype.name if isinstance(_values(x), tf.Tensor | tf.Variable) else type(x).__name__
            for x in tf.nest.flatten(self.args)
        )
        return TypeError(
            f"{self._tool} needs a float or complex argument or trainable variable, since others "
            f"have no gradient; got {found or 'none'}"
        )

    def _holds(self, variable: tf.Variable) -> bool:
        return any(variable is source for source in self.sources)

    def _add(self, source: Any, name: str) -> None:
        self.sources.append(source)
        self.names.append(name)


def _values(x: Any) -> Any:
    if isinstance(x, tf.RaggedTensor):
        return x.flat_values
    return x.values if isinstance(x, tf.SparseTensor) else x


def _with_values(x: Any, values: Any) -> Any:
    if isinstance(x, tf.RaggedTensor):
        return x.with_flat_values(values)
    return x.with_values(values) if isinstance(x, tf.SparseTensor) else values


def _names(f: Callable[..., Any], args: tuple[Any, ...], keywords: list[str]) -> list[str]:
    """A name for each leaf, such as `args[0]['w'] (parameters)`. Keywords' come last."""
    count = len(args) - len(keywords)
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    notes = [f" ({p.name})" for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    positional = [
        path + (notes[index] if index < len(notes) else "")
        for index, argument in enumerate(args[:count])
        for path in structures.paths(argument, f"args[{index}]")
    ]
    named = zip(args[count:], keywords, strict=True)
    return positional + [
        path for argument, name in named for path in structures.paths(argument, name)
    ]
