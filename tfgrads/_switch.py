"""Switching the rules on and off, and overriding single ops."""

import contextlib
import contextvars
import dataclasses
import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control import adoption  # noqa: F401 (it declares the patches)
from tfgrads._core.primitives import compiled
from tfgrads._core.rules import registry
from tfgrads._core.rules.dropped import GuardedOp
from tfgrads._core.rules.passage import Rule
from tfgrads._core.rules.setting import set_absorbing
from tfgrads._rules import FUNCTION_RULES, RULES

__all__ = ["disable", "enable", "enabled", "is_enabled", "override", "registered_ops"]


@dataclasses.dataclass(frozen=True)
class _Options:
    on: bool = False
    exclude: frozenset[str] = frozenset()
    absorb_zeros: bool = True
    jit_compile: bool = True


# Every open block owns an entry, and the newest entry rules. A block that ends takes only its
# own entry away, so the blocks of threads, tasks and generators may end in any order.
_OUTSIDE_BLOCKS = object()
_options: dict[object, _Options] = {_OUTSIDE_BLOCKS: _Options()}
_overrides: dict[object, dict[str, Rule]] = {}
# The keys of the blocks that this thread or task has entered, some of which may have ended.
_entered: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("blocks", default=())


def enable(
    *, exclude: Iterable[str] = (), absorb_zeros: bool = True, jit_compile: bool = True
) -> None:
    """Switch the rules on for every backward pass in the process.

    A `tf.function` that was already differentiated keeps the rules it was traced with.

    Args:
        exclude: ops from `registered_ops()`, and functions such as "tf.nn.moments", that keep
            the rule they have.
        absorb_zeros: False leaves zero times infinity NaN, and keeps every other fix.
        jit_compile: False runs the special functions' kernels as plain ops, which need no XLA.
    """
    _set(_options, _innermost_block(), _checked_options(True, exclude, absorb_zeros, jit_compile))


def disable() -> None:
    """Switch the rules off, and put back whatever rules they replaced."""
    _set(_options, _innermost_block(), _Options())


def is_enabled() -> bool:
    """Whether the rules are on."""
    return _current_options().on


def registered_ops() -> tuple[str, ...]:
    """The sorted names of the ops that tfgrads has rules for, switched on or not."""
    return tuple(sorted(RULES))


def enabled(
    on: bool = True,
    *,
    exclude: Iterable[str] = (),
    absorb_zeros: bool = True,
    jit_compile: bool = True,
) -> contextlib.AbstractContextManager[None]:
    """A block with the rules on (or off), after which they are as before. Options as `enable`.

    It acts on the whole process. It must enclose `tape.gradient`, and for the functions that are
    written in Python their calls too.
    """
    return _Enabled(_checked_options(on, exclude, absorb_zeros, jit_compile))


def override(rules: Mapping[str, Rule]) -> contextlib.AbstractContextManager[None]:
    """A block in which each named op has your own `rule(op, grad)`, with our rules on or off.

    It acts on the whole process and on backward passes, so it must enclose `tape.gradient`.
    A rule that reads a tensor which the tape dropped gets a ValueError.
    """
    if not isinstance(rules, Mapping):
        raise TypeError(f"rules must map op names to rules, got {type(rules).__name__}")
    known = {*_internals.gradient_entries(), *vars(tf.raw_ops)}
    for name, function in rules.items():
        if not (isinstance(name, str) and _internals.op_definition(name)):
            _check_name("rules", name, known, "is not a TensorFlow op")
        if not callable(function):
            raise TypeError(f"rules[{name!r}] must be a function (op, grad), got {function!r}")
    return _overriding({name: _guarded(function) for name, function in rules.items()})


class _Enabled(contextlib.AbstractContextManager[None]):
    def __init__(self, options: _Options) -> None:
        self._options = options
        self._keys: list[object] = []

    def __enter__(self) -> None:
        key = object()
        _set(_options, key, self._options)
        self._keys.append(key)
        _entered.set((*_open_blocks(), key))

    def __exit__(self, *exception: object) -> None:
        with registry.LOCK:  # One object may be open in several threads.
            own = [key for key in _open_blocks() if key in self._keys] or self._keys
            self._keys.remove(key := own[-1])
            _set(_options, key, None)

    def __bool__(self) -> bool:
        raise TypeError(
            "tfgrads.enabled() makes a block for `with`; "
            "to ask whether the rules are on, call tfgrads.is_enabled()"
        )


@contextlib.contextmanager
def _overriding(rules: dict[str, Rule]) -> Iterator[None]:
    key = object()
    _set(_overrides, key, rules)
    try:
        yield
    finally:
        _set(_overrides, key, None)


def _guarded(function: Rule) -> Callable[..., Any]:
    def guarded(op: Any, *upstream: tf.Tensor) -> Any:
        return function(op if isinstance(op, tf.Operation) else GuardedOp(op), *upstream)

    return guarded


def _set(table: dict[object, Any], key: object, value: Any) -> None:
    """Make `value` the table's newest entry (None removes the key) and apply the result."""
    with registry.LOCK:
        before, options = dict(table), _current_options()
        table.pop(key, None)
        if value is not None:
            table[key] = value
        try:
            _apply()
        except BaseException:
            table.clear()
            table.update(before)
            raise
        if _current_options() != options:
            registry.forget_traced_rules()


def _apply() -> None:
    options = _current_options()
    if options.on:
        _internals.require_patches()
    rules = {name: f for name, f in RULES.items() if options.on and name not in options.exclude}
    registry.cover(rules, {name: f for block in _overrides.values() for name, f in block.items()})
    _internals.switch_patches(options.on, options.exclude)
    compiled.set_compiling(options.jit_compile)
    set_absorbing(options.absorb_zeros or not options.on)


def _current_options() -> _Options:
    with registry.LOCK:
        return next(reversed(_options.values()))


def _open_blocks() -> list[object]:
    return [key for key in _entered.get() if key in _options]


def _innermost_block() -> object:
    return [_OUTSIDE_BLOCKS, *_open_blocks()][-1]


def _checked_options(
    on: bool, exclude: Iterable[str], absorb_zeros: bool, jit_compile: bool
) -> _Options:
    for argument, value in (
        ("on", on),
        ("absorb_zeros", absorb_zeros),
        ("jit_compile", jit_compile),
    ):
        if value not in (True, False):
            raise TypeError(f"{argument} must be True or False, got {value!r}")
    if not isinstance(exclude, Iterable):
        raise TypeError(f"exclude must be a collection of op names, got {exclude!r}")
    names = [exclude] if isinstance(exclude, str) else list(exclude)
    known = {*RULES, *FUNCTION_RULES}
    for name in names:
        _check_name("exclude", name, known, "is not an op that tfgrads has a rule for")
    return _Options(bool(on), frozenset(names), bool(absorb_zeros), bool(jit_compile))


def _check_name(argument: str, name: object, known: Collection[str], complaint: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{argument}: an op name is a string such as 'Sqrt', got {name!r}")
    if name not in known:
        spellings = {candidate.lower(): candidate for candidate in known}
        [nearest] = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
        raise ValueError(f"{argument}: {name!r} {complaint}; the nearest is {spellings[nearest]!r}")
