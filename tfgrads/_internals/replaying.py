"""Running an eager function off the tapes, and again later with the same state and noise."""

import collections
import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.forward_mode import open_accumulators
from tfgrads._internals.functions import found
from tfgrads._internals.modules import (
    EagerTensor,
    backprop_util,
    concrete_function,
    context,
    core,
    op_definition,
    ops,
    pywrap_tfe,
    record,
)
from tfgrads._internals.observers import FAST_OP, RECORDS, SLOW_OP, Hook, reading_variables_apart
from tfgrads._internals.state import ONLY_READING, drawing_aside

_OP_RECORD = Hook.on(pywrap_tfe, "TFE_Py_RecordGradient")
_OPENINGS = [
    Hook.on(pywrap_tfe, f"TFE_Py_{name}") for name in ("TapeSetNew", "ForwardAccumulatorNew")
]
_CALL = Hook.on(concrete_function.ConcreteFunction, "_call_flat")

_LIBRARIES = ("tensorflow.", "tfgrads.")
# What a Keras layer takes from the layers around it, such as `training` and its dtype.
_KERAS_STATE = found("keras.src.backend.common.global_state:GLOBAL_STATE_TRACKER")
_KERAS_CONTEXT = ("current_call_ctx", "autocast_scope")


def checkpointed_function(wrapped: Any) -> Any:
    """The user's function, if `tf.recompute_grad` made this custom gradient of it."""
    code = getattr(wrapped, "__code__", None)
    if not (code and wrapped.__qualname__ == "recompute_grad.<locals>.inner"):
        return None
    cells = dict(zip(code.co_freevars, wrapped.__closure__, strict=True))
    return cells["f"].cell_contents if wrapped.__module__.startswith("tensorflow.") else None


def is_observed() -> bool:
    """Whether a forward accumulator or an observer follows each op as it runs."""
    return bool(open_accumulators() or context.context().op_callbacks)


class Recording:
    """One run, of which only the results of the stateful ops are kept.

    Attributes:
        sources: the tensors, and handles of variables, that it read and that a tape follows.
    """

    def __init__(self, has_effects: Callable[[tf.Graph], bool]) -> None:
        self.sources: dict[int, tf.Tensor] = {}
        self._has_effects, self._has_own_tape = has_effects, False
        self._made: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()
        self._logged: set[int] = set()
        self._log: dict[Any, list[Any]] = collections.defaultdict(list)
        self._keras = {
            name: copy.copy(getattr(_KERAS_STATE, name, None)) for name in _KERAS_CONTEXT
        }

    @contextlib.contextmanager
    def first(self) -> Iterator[None]:
        """A block that tapes seem to follow, so that it does as it will under one.

        None records, until the block opens one of its own.
        """

        def keep(key: Any, compute: Callable[[], Any]) -> Any:
            self._log[key].append(results := compute())
            return results

        def slow(run: Callable[..., Any], *arguments: Any) -> Any:
            """A function that no tape follows records nothing, and yet passes a gradient on."""
            results = run(*arguments)
            if not op_definition(tf.compat.as_str(arguments[2])):
                self._note(arguments[3], results or ())
            return results

        def of_op(run: Callable[..., None], *op: Any) -> None:
            self._note(op[1], op[3], op[0])
            return run(*op) if self._has_own_tape else None

        def of_rule(run: Callable[..., None], *rule: Any) -> None:
            self._note(rule[2], rule[1])
            return run(*rule) if self._has_own_tape else None

        def opening(run: Callable[..., Any], *arguments: Any) -> Any:
            self._has_own_tape = True
            return run(*arguments)

        with (
            _OPENINGS[0].wrapped(opening),
            _OPENINGS[1].wrapped(opening),
            RECORDS[0].wrapped(of_rule),
            RECORDS[1].wrapped(of_rule),
            _OP_RECORD.wrapped(of_op),
            FAST_OP.wrapped(self._untaped),
            SLOW_OP.wrapped(slow),
            self._stateful_ops_by(keep),
        ):
            yield

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """A block in which those ops give the same results, and change nothing."""
        remaining = {key: iter(results) for key, results in self._log.items()}

        def recall(key: Any, compute: Callable[[], Any]) -> Any:
            for results in remaining.get(key, ()):
                return results
            if key[0] not in ONLY_READING:
                raise RuntimeError(
                    f"the function of tf.recompute_grad ran {key[0]} when it was recomputed, but "
                    "not the first time. It must do the same whenever it is called"
                )
            return compute()

        state = vars(_KERAS_STATE) if _KERAS_STATE else {}
        before = {name: state.get(name) for name in _KERAS_CONTEXT}
        state.update({name: copy.copy(value) for name, value in self._keras.items()})
        try:
            with self._stateful_ops_by(recall), drawing_aside():
                yield
        finally:
            state.update(before)

    def _note(self, inputs: Iterable[Any], outputs: Iterable[Any], op_type: str = "") -> None:
        """One step, through which a gradient may pass from the outputs to a source."""
        tensors = [x for x in inputs if type(x) is EagerTensor]
        outside = [x for x in tensors if x._id not in self._made]
        followed = [x for x in outside if record.should_record_backprop([x])]
        self.sources.update((x._id, x) for x in followed)
        entry = ops.gradient_registry._registry.get(op_type)
        passes = bool(followed or len(outside) < len(tensors)) and not (entry and not entry["type"])
        for y in outputs if passes else ():
            if type(y) is EagerTensor and backprop_util.IsTrainable(y):
                self._made[y._id] = y

    def survivors(self) -> list[tf.Tensor]:
        """The tensors that it made from the sources, and that something but its log holds."""
        return [y for number, y in self._made.items() if number not in self._logged]

    def _untaped(self, run: Callable[..., Any], *arguments: Any) -> Any:
        if pywrap_tfe.TFE_Py_TapeSetIsEmpty():
            return run(*arguments)
        if not self._has_own_tape:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()
        try:
            result = run(*arguments)
        finally:
            pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        self._note(_flat(arguments[3:]), _flat([result]), arguments[1])
        return result

    @contextlib.contextmanager
    def _stateful_ops_by(self, logged: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
        def fast(run: Callable[..., Any], *arguments: Any) -> Any:
            if _is_logged(arguments[1]):
                raise core._FallbackException  # The slow path tapes whichever results it gets.
            return run(*arguments)

        def slow(run: Callable[..., Any], *arguments: Any) -> Any:
            op_type, inputs = tf.compat.as_str(arguments[2]), arguments[3]
            if not _is_logged(op_type):
                return run(*arguments)
            return _copied(logged((op_type, _place(op_type, inputs)), lambda: run(*arguments)))

        def call(run: Callable[..., Any], function: Any, *given: Any, **named: Any) -> Any:
            if not (tf.executing_eagerly() and self._has_effects(function.graph)):
                return run(function, *given, **named)
            inputs = _flat([*given, *named.values()])
            once = lambda: self._taped_call(lambda: run(function, *given, **named), inputs)
            result, records = logged((function.graph.name, len(inputs)), once)
            for name, outputs, backward in records:
                record.record_operation(name, outputs, inputs, backward)
            return result

        with (
            FAST_OP.wrapped(fast),
            reading_variables_apart(),
            SLOW_OP.wrapped(slow),
            _CALL.wrapped(call),
        ):
            yield

    def _taped_call(self, run: Callable[[], Any], inputs: list[Any]) -> tuple[Any, list[Any]]:
        """A `tf.function` with effects runs once, and keeps all that its derivatives need."""
        records: list[Any] = []

        def keep(_: Any, name: str, outputs: Any, __: Any, backward: Any, *___: Any) -> None:
            records.append((name, outputs, backward))
            self._logged.update(y._id for y in outputs)

        had_own_tape = self._has_own_tape
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            self._has_own_tape = had_own_tape
            tape.watch([x for x in inputs if x._id in self._made])
            with RECORDS[0].wrapped(keep), RECORDS[1].wrapped(keep):
                return run(), records


@functools.cache
def _is_logged(op_type: str) -> bool:
    """`tf.py_function` must run again, since it tapes its own gradient as it runs."""
    definition = op_definition(op_type)
    return bool(definition) and definition.is_stateful and op_type != "EagerPyFunc"


def _place(op_type: str, inputs: Sequence[tf.Tensor]) -> Any:
    """What tells an op from its like. A first call may run more of them, to make its weights."""
    handles = tuple(x._id for x in inputs if x.dtype is tf.resource)
    frame: Any = sys._getframe(1)
    while not handles and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return handles or (frame.f_code, frame.f_lineno)


def _copied(results: Any) -> Any:
    """Tapes tell tensors apart by identity, and variables by that of their handles."""
    is_number = lambda y: y.dtype.is_floating or y.dtype.is_complex
    return results and [y._copy_nograd() if is_number(y) else y for y in results]


def _flat(items: Iterable[Any]) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, list | tuple) else [item])]
