"""Running a function eagerly, and keeping every op with its values and the user's source line."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.structures import unwrapped
from tfgrads._core.subject import Subject

_LIBRARIES = ("tfgrads", "tensorflow", "keras", "tf_keras", "tensorflow_probability")
_OUR_PRIMITIVE = "Tfgrads"
# These read only the shape of their input.
_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An op, or a function that carries its own rule (`backward`)."""

    op: str
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    filename: str
    lineno: int
    attributes: Any = ()
    backward: Callable[..., Any] | None = None
    is_recorded: bool = True
    is_ours: bool = False


class Trace:
    """One call of a subject.

    Attributes:
        sources: by name, the tensors to differentiate in. A variable's is its handle.
        steps: in the order in which they ran.
        producers: the step whose rule counts for a tensor, by the tensor's id.
    """

    def __init__(self, subject: Subject) -> None:
        self.filename, self.lineno, _ = _user_line()
        self._thread = threading.get_ident()
        self._ran: list[Step] = []
        self._taped: dict[int, tf.Tensor] = {}
        with tf.GradientTape(persistent=True, watch_accessed_variables=not subject.args) as tape:
            tape.watch(subject.sources)
            with self._observing():
                result = tf.nest.flatten(subject(subject.sources), expand_composites=True)
                self.outputs = [tf.convert_to_tensor(unwrapped(y)) for y in result if y is not None]
        watched = subject.sources or list(tape.watched_variables())
        names = subject.names or [f"variable {i} ({v.name})" for i, v in enumerate(watched)]
        self.sources = {
            name: x.handle if isinstance(x, tf.Variable) else x
            for name, x in zip(names, watched, strict=True)
        }
        self.producers = {id(y): step for step in self._ran for y in step.outputs}
        reads = list(self._unseen_reads(tape, [v for v in watched if isinstance(v, tf.Variable)]))
        self.producers.update({id(step.outputs[0]): step for step in reads})
        self.steps = [
            step
            for step in (*reads, *self._ran)
            if step.op not in _SHAPE_OPS
            and any(self.producers[id(y)] is step for y in step.outputs)
        ]

    def descendants(self, tensors: Sequence[tf.Tensor]) -> set[int]:
        """The ids of these tensors and of all whose values depend on them."""
        found = set(map(id, tensors))
        for step in self.steps:
            if not found.isdisjoint(map(id, step.inputs)):
                found.update(map(id, step.outputs))
        return found

    @functools.cached_property
    def leading_to_output(self) -> list[Step]:
        """The steps on which the output's value depends."""
        needed, steps = set(map(id, self.outputs)), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(map(id, step.outputs)):
                needed.update(map(id, step.inputs))
                steps.append(step)
        return steps[::-1]

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        with _LOCK, _internals.observing_ops(self._op), _internals.observing_records(self._rule):
            before = tf.config.functions_run_eagerly()
            tf.config.run_functions_eagerly(True)
            try:
                yield
            finally:
                tf.config.run_functions_eagerly(before)

    def _op(self, op: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        inputs, outputs = tf.nest.flatten(inputs), tf.nest.flatten(outputs)
        filename, lineno, _ = _user_line()
        is_recorded = _internals.could_possibly_record()
        self._ran.append(Step(op, inputs, outputs, filename, lineno, attributes, None, is_recorded))
        self._taped.update({id(x): x for x in inputs if _internals.is_taped(x)})

    def _rule(self, name: str, outputs: Any, inputs: Any, backward: Any) -> None:
        is_here = threading.get_ident() == self._thread and tf.executing_eagerly()
        if is_here and _internals.could_possibly_record():
            filename, lineno, called = _user_line()
            is_ours = name == _OUR_PRIMITIVE
            op = called if is_ours else name
            step = Step(
                op, list(inputs), list(outputs), filename, lineno, (), backward, True, is_ours
            )
            self._ran.append(step)

    def _unseen_reads(self, tape: tf.GradientTape, variables: list[tf.Variable]) -> Iterator[Step]:
        """An op that is handed a variable reads it without telling observers, but tells tapes."""
        known = {*self.producers, *map(id, self.sources.values())}
        for key, value in self._taped.items():
            if (
                variables
                and key not in known
                and (value.dtype.is_floating or value.dtype.is_complex)
            ):
                for variable, g in zip(variables, tape.gradient(value, variables), strict=True):
                    if g is not None:
                        line = self.filename, self.lineno
                        yield Step("ReadVariableOp", [variable.handle], [value], *line)


def _user_line() -> tuple[str, int, str]:
    """The innermost line outside libraries, and the name of the last of our functions it called."""
    frame, called = inspect.currentframe(), ""
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and not _is_standard_library(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno, called
        if package == "tfgrads" and "._explain" not in frame.f_globals["__name__"]:
            called = called if frame.f_code.co_name == "__call__" else frame.f_code.co_name
        frame = frame.f_back
    return "<unknown>", 0, called


@functools.lru_cache(maxsize=256)
def _is_standard_library(filename: str) -> bool:
    top = os.path.relpath(filename, sysconfig.get_path("stdlib")).split(os.sep)[0]
    return top.removesuffix(".py") in sys.stdlib_module_names
