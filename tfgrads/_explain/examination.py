"""Running a function eagerly, and keeping every op with its values and the user's source line."""

import collections
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import unwrapped
from tfgrads._calls.subject import Subject
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.declare import FUNCTION_RULES
from tfgrads._explain.places import current_place

_LOCK = threading.RLock()


class Examination(Trace):
    """An eager trace of `run` that keeps every step, and the gradient to examine in it.

    Args:
        sources: by name, what to differentiate in; by default, each trainable variable it reads.

    Attributes:
        sources: the same, with each variable's handle in its place.
        functions: by name, a step for the first call of each Python function that has a rule.
        outputs, weights: the gradient is that of this weighted sum; a weight of None is 1.
    """

    def __init__(self, run: Callable[[], Any], sources: Mapping[str, Any] | None = None) -> None:
        self.place, self.watches_variables = current_place(_call).place, sources is None
        self._by_type: dict[str, list[Step]] = collections.defaultdict(list)
        self._gradients: list[tuple[Any, Any, Any]] = []
        self.functions: dict[str, Step] = {}

        def outputs(_: Any) -> list[Any]:
            leaves = list(map(unwrapped, tf.nest.flatten(_call(run), expand_composites=True)))
            self.returns_tensors = any(map(tf.is_tensor, leaves))
            return [y for y in leaves if y is not None]

        super().__init__(outputs, list((sources or {}).values()), isolate=False, observed=True)
        self.weights: Sequence[Any] = [None] * len(self.outputs)
        self.sources = _handles(named(self.watched_variables()) if sources is None else sources)
        counts = lambda step: any(self.maker(y) is step for y in step.outputs)
        self.steps = [s for s in self.steps if counts(s) and not s.record.reads_only_shape]

    @classmethod
    def of(cls, subject: Subject) -> "Examination":
        sources = dict(zip(subject.names, subject.sources, strict=True))
        return cls(lambda: subject(subject.sources), sources if subject.args else None)

    def inner(self) -> list["Examination"]:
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

    def _targets(self, outputs: list[Any]) -> list[Any]:
        return outputs  # `Backward` visits the steps one by one.

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        with (
            running_eagerly(),
            super()._observing(),
            _internals.observing_numpy_functions(self._note_op),
            _internals.observing_functions(self._note_function),
            _internals.reading_variables_apart(),
            _internals.observing_gradients(lambda *call: self._gradients.append(call[:3])),
        ):
            yield

    def _note_function(self, name: str) -> None:
        if name in FUNCTION_RULES and name not in self.functions:
            self.functions[name] = Step("", (), (), name=name, place=current_place(_call).place)

    def _keeps(self, step: Step) -> bool:
        step.is_recorded = _internals.could_possibly_record()
        return step.author is None or (step.is_recorded and tf.executing_eagerly())

    def _note(self, step: Step) -> None:
        """Within an op's rule or a solver, a step goes by the name and the place of that."""
        here = current_place(_call)
        step.function = here.called if step.is_ours and here.called else step.function
        step.name = here.solver or step.type or step.function
        step.place = here.place
        if here.rule is not None:
            op_type, kept = here.rule
            ids = {id(x) for x in kept if x is not None}
            for op in reversed(self._by_type[op_type]):
                if ids <= {*map(id, op.inputs), *map(id, op.outputs)}:
                    step.name, step.place = op.name, op.place
                    break
        if step.type == "EagerPyFunc":  # Its rule cannot run apart from its call.
            self.functions.setdefault(step.type, step)
        self._by_type[step.type].append(step)
        super()._note(step)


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
