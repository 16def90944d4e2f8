"""The one calling convention: `f` takes the point as its argument, or closes over it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import has_parameters, with_autograph
from tfgrads._calls.structures import paths


class Target:
    """A user's `f` as a function of a point that is structured like `x`.

    An `f` with parameters gets copies, and its closure is constant. One with none is called as
    `f()`, and is differentiated in the very tensors and variables of `x`.

    Attributes:
        isolate: whether to hand over copies. `Trace` takes it.
    """

    def __init__(
        self, f: Callable[..., Any], x: Any, argument: str = "x", *, spread: bool = False
    ) -> None:
        self._f, self._x, self._argument, self._spread = with_autograph(f), x, argument, spread
        self.isolate = has_parameters(f)

    def __call__(self, point: Any) -> Any:
        if not self.isolate:
            return self._f()
        arguments = point if self._spread else (point,)
        return warn_of_bypass(lambda: self._f(*arguments), self._x, point, self._argument)


def warn_of_bypass(call: Callable[[], Any], x: Any, point: Any, argument: str) -> Any:
    """`call()`, with a warning if it reads a variable of `x` and ignores its copy in `point`."""
    pairs = enumerate(zip(tf.nest.flatten(x), tf.nest.flatten(point), strict=True))
    copied = [
        (i, v, copy) for i, (v, copy) in pairs if isinstance(v, tf.Variable) and copy is not v
    ]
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
    for index, variable, copy in copied:
        if id(variable) in read and id(copy) not in used and (is_eager or not copy.consumers()):
            warnings.warn(
                f"f ignores the variable {paths(x, argument)[index]} ({variable.name}) as an "
                "argument and reads it through its closure, which counts as constant, so the "
                "derivative in it is zero. To differentiate the closure, give f no parameters",
                stacklevel=2,
            )
            break
    return result
