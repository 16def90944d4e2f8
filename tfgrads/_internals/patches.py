"""Every change that tfgrads makes to TensorFlow's own objects, but for the gradient registry."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

from tfgrads._internals.modules import unsupported

PATCHES: list["Patch"] = []

_lock = threading.RLock()
_switched: list[Any] = [False]


class Patch:
    """A replacement for one of TensorFlow's objects, which is in place while anything holds it.

    Args:
        path: the attributes, or the keys of dicts, that lead there from `root`, joined by dots.
        wrap: makes the replacement from the original.
        with_rules: whether the switch holds it while the rules are on.
        name: by which the switch can be told to exclude it.
    """

    def __init__(
        self,
        root: Any,
        path: str,
        wrap: Callable[[Any], Any],
        *,
        with_rules: bool = True,
        name: str = "",
    ) -> None:
        self.path, self.with_rules, self.name = path, with_rules, name
        self._root, self._wrap = root, wrap
        self._holders: set[object] = set()
        self._original = self._replacement = None
        PATCHES.append(self)

    @property
    def is_in_place(self) -> bool:
        return self._replacement is not None

    @property
    def is_switched_on(self) -> bool:
        return switch_patches in self._holders

    def hold(self, holder: object, holds: bool) -> None:
        with _lock:
            if holds and not self.is_in_place:
                self._original = self.current()
                self._put(replacement := self._wrap(self._original))
                self._replacement = replacement
            (self._holders.add if holds else self._holders.discard)(holder)
            # What another library has since put on top of ours is not ours to take away.
            if not self._holders and self.is_in_place and self.current() is self._replacement:
                self._put(self._original)
                self._replacement = None

    def current(self) -> Any:
        try:
            return functools.reduce(_step, self.path.split("."), self._root)
        except (AttributeError, KeyError) as error:
            raise unsupported(error) from error

    def _put(self, value: Any) -> None:
        *steps, name = self.path.split(".")
        owner = functools.reduce(_step, steps, self._root)
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, value)


def require_patches() -> None:
    """Raise if this TensorFlow lacks anything that the switch would patch."""
    for patch in PATCHES:
        if patch.with_rules:
            patch.current()


def switch_patches(on: bool, exclude: Collection[str] = ()) -> None:
    with _lock:
        _switched[:] = on, exclude
        for patch in PATCHES:
            if patch.with_rules:
                patch.hold(switch_patches, on and patch.name not in exclude)


def switch_new_patches() -> None:
    """For those of a library that was imported after the switch was set."""
    with _lock:
        switch_patches(*_switched)


def _step(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)
