"""Watching an eager program run: its ops, the rules that it tapes, and its gradients."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.modules import context, core, op_callbacks, pywrap_tfe, script_ops
from tfgrads._internals.patches import Patch

_DEBUGGERS = "tensorflow.python.debug."


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Hide this thread's ops from `tf.debugging.enable_check_numerics` and the other debuggers.

    It is for code whose infinities and NaNs are deliberate, and for what XLA must compile.
    """
    callbacks = context.context().op_callbacks
    before = callbacks[:]
    is_debugger = lambda f: (getattr(f, "__module__", None) or "").startswith(_DEBUGGERS)
    callbacks[:] = [f for f in before if not is_debugger(f)]
    try:
        yield
    finally:
        callbacks[:] = before


@contextlib.contextmanager
def noting(op_type: str) -> Iterator[list[tuple[Any, Any]]]:
    """The inputs and outputs of each op of one type that a block runs, or adds to its graph."""
    found: list[tuple[Any, Any]] = []
    note = lambda name, inputs, _, outputs: found.extend([(inputs, outputs)] * (name == op_type))
    with observing_ops(note, None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()):
        yield found


@contextlib.contextmanager
def observing_ops(
    observe: Callable[[str, Any, Any, Any], None], within: tf.Graph | None = None
) -> Iterator[None]:
    """Call `observe(op type, inputs, attributes, outputs)` after each eager op of this thread.

    `within` a graph, it is called for the ops that are added to that graph instead.
    """

    def callback(*op: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is within:
            observe(tf.compat.as_str(op[0]), *op[1:4])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


# It takes the function that it stands in for, and then that function's arguments.
Wrapper = Callable[..., Any]


class Hook(threading.local):
    """One of TensorFlow's functions, whose calls each thread can send through its own wrappers."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        self._wrappers: list[Wrapper] = []

    @classmethod
    def on(cls, module: Any, name: str) -> "Hook":
        wrap = lambda original: lambda *given, **named: hook._call(original, *given, **named)
        hook: Hook = cls(Patch(module, name, wrap, with_rules=False))
        return hook

    @contextlib.contextmanager
    def wrapped(self, wrapper: Wrapper) -> Iterator[None]:
        self._patch.hold(holder := object(), True)
        self._wrappers.append(wrapper)
        try:
            yield
        finally:
            self._wrappers.remove(wrapper)
            self._patch.hold(holder, False)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        for wrapper in self._wrappers:
            function = functools.partial(wrapper, function)
        return function(*arguments, **options)


FAST_OP = Hook.on(pywrap_tfe, "TFE_Py_FastPathExecute")
SLOW_OP = Hook.on(pywrap_tfe, "TFE_Py_Execute")
_GRADIENT = Hook.on(pywrap_tfe, "TFE_Py_TapeGradient")
RECORDS = [Hook.on(pywrap_tfe, f"TFE_Py_TapeSetRecordOperation{end}") for end in ("", "Backprop")]
_NUMPY_FUNCTION = Hook.on(script_ops, "py_func_common")


def observing_numpy_functions(
    observe: Callable[[str, Any, Any, Any], None],
) -> contextlib.AbstractContextManager[None]:
    """`observing_ops` for `tf.numpy_function`, which eagerly runs no op."""

    def call(
        run: Callable[..., Any], function: Any, given: Any, *others: Any, **options: Any
    ) -> Any:
        inputs = [tf.convert_to_tensor(x) for x in given if tf.is_tensor(x)]
        result = run(function, given, *others, **options)
        if tf.executing_eagerly():
            outputs = [y for y in tf.nest.flatten(result) if y is not None]
            observe("PyFunc", inputs, ("Tin", [x.dtype.as_datatype_enum for x in inputs]), outputs)
        return result

    return _NUMPY_FUNCTION.wrapped(call)


def observing_refusals(
    observe: Callable[[str, Sequence[Any], Callable[..., Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Call `observe(op type, arguments, run)` as an eager op raises. `run` tries it again."""

    def execute(run: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return run(*arguments)
        except core._NotOkStatusException:

            def again(*others: Any) -> Any:
                try:
                    return run(*arguments[:3], *others)
                except core._NotOkStatusException as error:
                    raise core._status_to_exception(error) from None

            observe(arguments[1], arguments[3:], again)
            raise

    return FAST_OP.wrapped(execute)


@contextlib.contextmanager
def observing_records(observe: Callable[..., None]) -> Iterator[None]:
    """Call `observe(name, outputs, inputs, backward[, forward])` as this thread tapes a rule."""

    def recording(run: Callable[..., None], *arguments: Any) -> None:
        observe(*arguments)
        run(*arguments)

    with RECORDS[0].wrapped(recording), RECORDS[1].wrapped(recording):
        yield


def observing_gradients(
    observe: Callable[[list[Any], list[Any], list[Any], list[Any]], None], *, in_rules: bool = True
) -> contextlib.AbstractContextManager[None]:
    """Call `observe(targets, upstream, sources, gradients)` after each `tape.gradient`.

    Without `in_rules`, those that run within another's backward pass are left out.
    """
    depth = 0

    def gradient(run: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            gradients = run(*arguments)
        finally:
            depth -= 1
        _, targets, _, upstream, sources, _ = arguments
        if in_rules or not depth:
            observe(targets, upstream or [None] * len(targets), sources, gradients)
        return gradients

    return _GRADIENT.wrapped(gradient)


def reading_variables_apart() -> contextlib.AbstractContextManager[None]:
    """An op that is handed a variable reads it unseen by observers. Here the read is an op."""

    def read(x: Any) -> Any:
        if type(x) in (list, tuple) and any(isinstance(item, tf.Variable) for item in x):
            return list(map(read, x))
        return tf.convert_to_tensor(x) if isinstance(x, tf.Variable) else x

    return FAST_OP.wrapped(lambda run, *arguments: run(*map(read, arguments)))
