"""Running a function eagerly, and keeping every op with its values and the user's source line."""

import collections
import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import unwrapped
from tfgrads._calls.subject import Subject
from tfgrads._explain.places import BISECTION, Place, current_place

_OUR_PRIMITIVE = "Tfgrads"
# These read only the shape of their input.
_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An op, or a function that carries its own rule (`backward`).

    Attributes:
        name: what the user knows it by. An op that a rule ran goes by that rule's op.
    """

    op: str
    name: str
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    place: Place
    attributes: Any = ()
    backward: Callable[..., Any] | None = None
    is_recorded: bool = True
    is_ours: bool = False


class Trace:
    """One call of `run`, and the gradient to examine in it.

    Args:
        sources: by name, what to differentiate in; by default, each trainable variable it reads.

    Attributes:
        sources: the same, with each variable's handle in its place.
        outputs, weights: the gradient is that of this weighted sum; a weight of None is 1.
        steps: in the order in which they ran.
        producers: the step whose rule counts for a tensor, by the tensor's id.
    """

    def __init__(self, run: Callable[[], Any], sources: Mapping[str, Any] | None = None) -> None:
        self.place = current_place(_call).place
        self._ran: list[Step] = []
        self._by_op: dict[str, list[Step]] = collections.defaultdict(list)
        self._gradients: list[tuple[Any, Any, Any]] = []
        with tf.GradientTape(watch_accessed_variables=sources is None) as tape:
            tape.watch(list((sources or {}).values()))
            with self._observing():
                result = tf.nest.flatten(_call(run), expand_composites=True)
                self.returns_tensors = any(tf.is_tensor(unwrapped(y)) for y in result)
                self.outputs = [tf.convert_to_tensor(unwrapped(y)) for y in result if y is not None]
        self.weights: Sequence[Any] = [None] * len(self.outputs)
        self.sources = _handles(named(tape.watched_variables()) if sources is None else sources)
        self.producers = {id(y): step for step in self._ran for y in step.outputs}
        self.steps = [
            step
            for step in self._ran
            if step.op not in _SHAPE_OPS
            and any(self.producers[id(y)] is step for y in step.outputs)
        ]

    @classmethod
    def of(cls, subject: Subject) -> "Trace":
        sources = dict(zip(subject.names, subject.sources, strict=True))
        return cls(lambda: subject(subject.sources), sources if subject.args else None)

    def inner(self) -> list["Trace"]:
        """The same steps, as each gradient that the function took for itself sees them."""
        views = [copy.copy(self) for _ in self._gradients]
        for view, (targets, weights, sources) in zip(views, self._gradients, strict=True):
            view.outputs, view.weights, view.sources = targets, weights, _handles(named(sources))
        return views

    def descendants(self, tensors: Sequence[tf.Tensor]) -> set[int]:
        """The ids of these tensors and of all whose values depend on them."""
        found = set(map(id, tensors))
        for step in self.steps:
            if not found.isdisjoint(map(id, step.inputs)):
                found.update(map(id, step.outputs))
        return found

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
        with (
            running_eagerly(),
            _internals.observing_ops(self._op),
            _internals.observing_numpy_functions(self._op),
            _internals.observing_records(self._rule),
            _internals.reading_variables_apart(),
            _internals.observing_gradients(lambda *call: self._gradients.append(call[:3])),
        ):
            yield

    def _op(self, op: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        inputs, outputs = tf.nest.flatten(inputs), tf.nest.flatten(outputs)
        name, place = self._named(op)
        is_recorded = _internals.could_possibly_record()
        self._ran.append(Step(op, name, inputs, outputs, place, attributes, None, is_recorded))
        self._by_op[op].append(self._ran[-1])

    def _rule(self, name: str, outputs: Any, inputs: Any, backward: Any, *_: Any) -> None:
        if tf.executing_eagerly() and _internals.could_possibly_record():
            is_ours = name == _OUR_PRIMITIVE
            op = (current_place(_call).called or name) if is_ours else name
            name, place = self._named(op)
            self._ran.append(
                Step(op, name, list(inputs), list(outputs), place, (), backward, True, is_ours)
            )

    def _named(self, op: str) -> tuple[str, Place]:
        """The name and place of what runs now, which within a rule are those of the rule's op."""
        here = current_place(_call)
        if here.rule is not None:
            forward, kept = here.rule
            ids = {id(x) for x in kept if x is not None}
            for step in reversed(self._by_op[forward]):
                if ids <= {*map(id, step.inputs), *map(id, step.outputs)}:
                    return step.name, step.place
        return BISECTION if here.is_bisecting else op, here.place


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """A block in which every `tf.function` runs as plain Python."""
    with _LOCK:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)


def named(sources: Sequence[Any]) -> dict[str, Any]:
    """A name for each of the variables or tensors that the user did not pass."""
    return {
        f"variable {i} ({x.name})" if isinstance(x, tf.Variable) else f"watched tensor {i}": x
        for i, x in enumerate(map(unwrapped, sources))
    }


def _handles(sources: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    return {name: x.handle if isinstance(x, tf.Variable) else x for name, x in sources.items()}


def _call(run: Callable[[], Any]) -> Any:
    """The frame that parts the examined function from the tool that examines it."""
    return run()
