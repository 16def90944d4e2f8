"""Matching the gradients that a rule returns to the arguments of a call."""

import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfgrads._authoring.call import carrier, fitted, is_receiver
from tfgrads._calls.structures import paths, unwrapped


class Slots:
    """The leaves of a call's arguments, in the order of the function's parameters."""

    def __init__(self, function: str, bound: inspect.BoundArguments) -> None:
        passed = set(bound.arguments)
        bound.apply_defaults()
        self._function = function
        self._names: list[str] = []
        self.leaves: list[Any] = []
        # The indices of each argument's leaves, and of those that the caller passed.
        self._arguments: list[range] = []
        self._passed: list[range] = []
        for parameter, name, value in _arguments(bound):
            start = len(self.leaves)
            self._names += paths(value, name)
            self.leaves += tf.nest.flatten(value)
            self._arguments.append(range(start, len(self.leaves)))
            if parameter in passed:
                self._passed.append(self._arguments[-1])
        found = enumerate(map(carrier, self.leaves))
        self._carriers = {index: x for index, x in found if x is not None}
        self.tensors = list(self._carriers.values())

    def gradients(self, returned: Any) -> list[Any]:
        """A checked gradient or None for each of `tensors`."""
        by_leaf = self._by_argument(returned) or self._by_count(tf.nest.flatten(returned))
        rule = f"The gradient that the rule of {self._function} gives"
        return [
            fitted(by_leaf.get(index), x, f"{rule} for {self._names[index]}")
            for index, x in self._carriers.items()
        ]

    def _by_argument(self, returned: Any) -> dict[int, Any] | None:
        """Read an entry per argument, where one None may stand for a whole structure."""
        for arguments in (self._passed, self._arguments):
            if isinstance(returned, list | tuple) and len(returned) == len(arguments):
                pairs = zip(arguments, returned, strict=True)
                given = [(leaves, tf.nest.flatten(g)) for leaves, g in pairs if g is not None]
                if all(
                    len(leaves) == len(flat) and any(i in self._carriers for i in leaves)
                    for leaves, flat in given
                ):
                    return {
                        i: g for leaves, flat in given for i, g in zip(leaves, flat, strict=True)
                    }
        return None

    def _by_count(self, flat: list[Any]) -> dict[int, Any]:
        """Read an entry per leaf. The layouts contain one another, so a count decides."""
        every = range(len(self.leaves))
        tensors = [i for i in every if tf.is_tensor(unwrapped(self.leaves[i]))]
        arrays = [i for i in every if i in tensors or hasattr(self.leaves[i], "__array__")]
        passed = [i for leaves in self._passed for i in leaves]
        numeric = [i for i in passed if i in arrays or isinstance(self.leaves[i], float | complex)]
        for layout in (passed, every, numeric, arrays, tensors, list(self._carriers)):
            if len(layout) == len(flat):
                return dict(zip(layout, flat, strict=True))
        if not self._carriers and all(g is None for g in flat):
            return {}
        names = ", ".join(self._names[i] for i in self._carriers)
        raise ValueError(
            f"The gradient rule of {self._function} returned {len(flat)} gradient"
            f"{'s' * (len(flat) != 1)}, but must return {len(self._carriers)}, for: {names}"
        )


def _arguments(bound: inspect.BoundArguments) -> Iterator[tuple[str, str, Any]]:
    """Each argument's parameter, name and value, with `*args` and `**kwargs` spread out."""
    for parameter, value in bound.arguments.items():
        kind = bound.signature.parameters[parameter].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from ((parameter, f"{parameter}[{i}]", x) for i, x in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            yield from ((parameter, key, value[key]) for key in sorted(value))
        elif not is_receiver(parameter, value):
            yield parameter, parameter, value
