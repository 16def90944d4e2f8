"""The one calling convention: `f` takes the point as its argument, or closes over it."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls import closure
from tfgrads._calls.callbacks import has_parameters, with_autograph
from tfgrads._calls.structures import (
    already_built,
    is_differentiable,
    is_module,
    packed,
    paths,
    to_tensors,
    with_variables,
)
from tfgrads._calls.trace import Trace


class Target:
    """A user's `f` as a function of a point that is structured like `x`.

    An `f` with parameters gets copies, and its closure is constant. One with none is called as
    `f()`, and is differentiated in the very tensors and variables of `x`. A module is handed over
    as it is, and reads its own variables.

    Args:
        given: the point as the user gave it, with its numbers as tensors.
        apply: calls `f` on a point.

    Attributes:
        x: the same, with each module's trainable variables in its place.
        isolate: for each leaf of `x`, whether to hand over a copy.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        given: Any,
        argument: str = "x",
        apply: Callable[[Any, Any], Any] = lambda f, x: f(x),
    ) -> None:
        self._f, self._given = with_autograph(f), given
        self._argument, self._apply = argument, apply
        self.x = self._original = with_variables(given)  # `at` moves only the first.
        self._takes_point = has_parameters(f)
        self.isolate = [
            self._takes_point and not is_module(leaf)
            for leaf in tf.nest.flatten(given)
            for _ in tf.nest.flatten(with_variables(leaf))
        ]

    def __call__(self, point: Any) -> Any:
        with already_built(self._given, self._argument):
            if not self._takes_point:
                return self._f()
            call = lambda: self._apply(self._f, self._with_modules(point))
            return _warn_of_bypass(call, self._original, point, self._argument)

    def trace(self, **options: bool) -> Trace:
        return Trace(self, self.x, isolate=self.isolate, **options)

    def concrete(self, compute: Callable[..., Any], *like: tf.Tensor, need: str) -> Any:
        """`compute(target, *tensors)` as a concrete function, for the public function `need`."""
        wrapped = lambda convert: [functools.partial(compute, self._with(_f=convert(self._f)))]
        try:
            return closure.trace_user_code(wrapped, *like, need=need)[0].functions[0]
        except closure.NotTraceableError:
            compute(self, *like)  # A fault of its own is raised as it is.
            raise

    def at(self, leaves: Sequence[tf.Tensor]) -> "Target":
        """At another point, but for the leaves that `f` reads itself, which need `stand_ins`."""
        choices = zip(leaves, tf.nest.flatten(self.x), self.isolate, strict=True)
        return self._with(
            x=packed(self.x, [new if copied else old for new, old, copied in choices])
        )

    def stand_ins(self, leaves: Sequence[tf.Tensor]) -> dict[int, tf.Tensor]:
        """The values for the leaves that `f` reads itself, by the id of what a trace captures."""
        names, found = paths(self.x, self._argument), dict[int, int]()
        for i, old in enumerate(tf.nest.flatten(self.x)):
            key = id(old.handle if isinstance(old, tf.Variable) else old)
            if not self.isolate[i] and found.setdefault(key, i) != i:
                raise ValueError(
                    f"{names[found[key]]} and {names[i]} are the same, and would count twice. "
                    "List each variable once, and give f no parameters"
                )
        return {key: leaves[i] for key, i in found.items()}

    def _with(self, **attributes: Any) -> "Target":
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed

    def _with_modules(self, point: Any) -> Any:
        parts = _internals.nest.flatten_up_to(self._given, point, check_types=False)
        pairs = zip(tf.nest.flatten(self._given), parts, strict=True)
        return packed(self._given, [leaf if is_module(leaf) else part for leaf, part in pairs])


def is_whole(f: Callable[..., Any], entries: Sequence[Any]) -> bool:
    """Whether a lone list can only be the one argument of `f`, and not all of them."""
    try:
        signature = inspect.signature(f)
        signature.bind(entries)
    except (TypeError, ValueError):  # The latter if a built-in function has no signature.
        return False
    try:
        unpacked = signature.bind(*entries).arguments
    except TypeError:
        return True
    # Most of TensorFlow's functions have one of these next, and neither takes a float.
    is_stock = str(getattr(f, "__module__", "")).startswith(("tensorflow.", "keras."))
    options = [unpacked.get("name"), unpacked.get("axis") if is_stock else None]
    return any(map(is_differentiable, to_tensors(options, keep_integers=True)))


def _warn_of_bypass(call: Callable[[], Any], x: Any, point: Any, argument: str) -> Any:
    """`call()`, with a warning if it reads a variable of `x` and ignores its copy in `point`."""
    pairs = enumerate(zip(tf.nest.flatten(x), tf.nest.flatten(point), strict=True))
    copied = [(i, v, new) for i, (v, new) in pairs if isinstance(v, tf.Variable) and new is not v]
    if not copied:
        return call()
    used: set[int] = set()
    note_uses = _internals.observing_ops(lambda _, inputs, *rest: used.update(map(id, inputs)))
    is_eager = tf.executing_eagerly()
    with (
        _internals.VariableWatcher() as watcher,
        note_uses if is_eager else contextlib.nullcontext(),
    ):
        result = call()
    used.update(map(id, tf.nest.flatten(result)))
    read = set(map(id, watcher.watched_variables()))
    for index, variable, new in copied:
        if id(variable) in read and id(new) not in used and (is_eager or not new.consumers()):
            warnings.warn(
                f"f ignores the variable {paths(x, argument)[index]} ({variable.name}) as an "
                "argument and reads it through its closure, which counts as constant, so the "
                "derivative in it is zero. To differentiate the closure, give f no parameters",
                stacklevel=2,
            )
            break
    return result
