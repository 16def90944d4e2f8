"""The only code that writes to TensorFlow's gradient registry."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.declare import Rule
from tfgrads._internals import RegistryEntry

LOCK = threading.RLock()

# For each op that we cover: our entry, and the entry beneath it, if there was one.
_covered: dict[str, tuple[RegistryEntry, RegistryEntry | None]] = {}


def cover(rules: Mapping[str, Rule]) -> None:
    """Make exactly these rules cover the registry's own entries. All or nothing."""
    with LOCK:
        entries, caches = _internals.gradient_entries(), _internals.forward_mode_caches()
        names = {*rules, *_covered}
        entries_before = {name: entries.get(name) for name in names}
        covered_before = dict(_covered)
        try:
            for name in names:
                _cover_one(name, rules.get(name))
        except BaseException:
            for name, entry in entries_before.items():
                _put(name, entry)
            _covered.clear()
            _covered.update(covered_before)
            raise
        finally:
            for cache in caches:
                cache.clear()


def register_beneath(rules: Mapping[str, Rule]) -> None:
    """Make these rules the registry's own entries, which no switch removes."""
    with LOCK:
        entries = {name: _new_entry(function) for name, function in rules.items()}
        for name, entry in entries.items():
            if name in _covered:
                _covered[name] = _covered[name][0], entry
            else:
                _put(name, entry)
        for cache in _internals.forward_mode_caches():
            cache.clear()


def lookup(name: str) -> Rule | None:
    """The rule that is registered now. Raises KeyError for a name without an entry."""
    return _internals.registered_function(_internals.gradient_entries()[name])


def register_while_alive(name: str, function: Rule) -> None:
    """Register a rule without keeping it, or the graph that it refers to, alive."""
    proxy = weakref.proxy(function)

    # A SavedModel traces this function, and AutoGraph has nothing to convert in it.
    @tf.autograph.experimental.do_not_convert
    def forward(op: tf.Operation, *upstream: tf.Tensor) -> Any:
        return proxy(op, *upstream)

    _put(name, _new_entry(forward))
    weakref.finalize(function, _put, name, None).atexit = False


def _cover_one(name: str, function: Rule | None) -> None:
    current = _internals.gradient_entries().get(name)
    ours, beneath = _covered.pop(name, (None, None))
    if current is not ours:  # Someone else's rule, from before we covered it or since.
        ours, beneath = None, current
    if function is None:
        _put(name, beneath)
        return
    if ours is None or _internals.registered_function(ours) is not function:
        ours = _new_entry(function)
    _covered[name] = ours, beneath
    _put(name, ours)


def _new_entry(function: Rule) -> RegistryEntry:
    """Register under a spare name, so that other threads never see an op without its rule."""
    with LOCK:
        tf.RegisterGradient("TfgradsStaging")(function)
        return _internals.gradient_entries().pop("TfgradsStaging")


def _put(name: str, entry: RegistryEntry | None) -> None:
    if entry is None:
        _internals.gradient_entries().pop(name, None)
    else:
        _internals.gradient_entries()[name] = entry
