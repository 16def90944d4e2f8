"""The only code that writes to TensorFlow's gradient registry."""

import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.declare import RULES
from tfgrads._core.rules.passage import Rule
from tfgrads._internals import RegistryEntry, registration_patch, stock_entry_names

LOCK = threading.RLock()

# For each op that we cover: our entry, and the entry beneath it, if there was one.
_covered: dict[str, tuple[RegistryEntry, RegistryEntry | None]] = {}
_overridden: set[str] = set()
_STOCK = stock_entry_names()
_generation = 0


def cover(rules: Mapping[str, Rule], overrides: Mapping[str, Rule]) -> None:
    """Make exactly these rules cover the registry's own entries. All or nothing.

    Under a name that stock leaves free, a user's rule wins over `rules`, but not over `overrides`.
    """
    with LOCK:
        # If TensorFlow lacks either, fail before anything changes.
        _internals.forward_mode_caches()
        _REGISTRATION.current()
        entries = _internals.gradient_entries()
        names = {*rules, *overrides, *_covered}
        entries_before = {name: entries.get(name) for name in names}
        covered_before = dict(_covered)
        try:
            for name in names:
                _cover_one(name, overrides.get(name) or rules.get(name), name in overrides)
            _overridden.clear()
            _overridden.update(overrides)
        except BaseException:
            for name, entry in entries_before.items():
                _put(name, entry)
            _covered.clear()
            _covered.update(covered_before)
            raise
        finally:
            _REGISTRATION.hold(cover, bool(_covered))
        if any(entries.get(name) is not entry for name, entry in entries_before.items()):
            forget_traced_rules()


def forget_traced_rules() -> None:
    """Forward mode traces each rule once, and would go on using what it traced."""
    global _generation
    _generation += 1
    for cache in _internals.forward_mode_caches():
        cache.clear()


def generation() -> int:
    """A number that changes whenever the rules do."""
    return _generation


def register_beneath(rules: Mapping[str, Rule]) -> None:
    """Make these rules the registry's own entries, which no switch removes."""
    with LOCK:
        entries = {name: _internals.new_entry(function) for name, function in rules.items()}
        for name, entry in entries.items():
            if name in _covered:
                _covered[name] = _covered[name][0], entry
            else:
                _put(name, entry)
        forget_traced_rules()


def lookup(name: str) -> Rule | None:
    """The rule that is registered now. Raises KeyError for a name without an entry."""
    return _internals.registered_function(_internals.gradient_entries()[name])


def is_overridden(name: str) -> bool:
    """Whether the op has a rule that is neither TensorFlow's nor ours."""
    rule = lookup(name) if name in _internals.gradient_entries() else None
    return not (rule is RULES.get(name) or _internals.is_stock_rule(rule))


def register_while_alive(name: str, function: Rule) -> None:
    """Register a rule without keeping it, or the graph that it refers to, alive."""
    proxy = weakref.proxy(function)

    # A SavedModel traces this function, and AutoGraph has nothing to convert in it.
    @tf.autograph.experimental.do_not_convert
    def forward(op: tf.Operation, *upstream: tf.Tensor) -> Any:
        return proxy(op, *upstream)

    _put(name, _internals.new_entry(forward))
    weakref.finalize(function, _put, name, None).atexit = False


def _admit(name: str, register: Callable[[], None]) -> None:
    """Let `tf.RegisterGradient` see a name as free if only our rule fills it."""
    with LOCK:
        ours, beneath = _covered.get(name, (None, None))
        if ours is None or beneath is not None or _internals.gradient_entries().get(name) != ours:
            return register()
        _put(name, None)
        try:
            register()
        finally:
            _cover_one(name, _internals.registered_function(ours), name in _overridden)
            forget_traced_rules()


_REGISTRATION = registration_patch(_admit)


def _cover_one(name: str, function: Rule | None, overrides: bool) -> None:
    current = _internals.gradient_entries().get(name)
    ours, beneath = _covered.pop(name, (None, None))
    if current is not ours:  # Someone else's rule, from before we covered it or since.
        ours, beneath = None, current
    if function is None or (beneath is not None and name not in _STOCK and not overrides):
        _put(name, beneath)
        return
    if ours is None or _internals.registered_function(ours) is not function:
        ours = _internals.new_entry(function)
    _covered[name] = ours, beneath
    _put(name, ours)


def _put(name: str, entry: RegistryEntry | None) -> None:
    if entry is None:
        _internals.gradient_entries().pop(name, None)
    else:
        _internals.gradient_entries()[name] = entry
