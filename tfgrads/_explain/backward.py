"""A backward pass over a trace, which keeps what every rule took and gave."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.flow import carried, carrying
from tfgrads._core.rules.passes import backward_pass, summed
from tfgrads._explain.examination import Examination


def carries_gradient(x: tf.Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex or x.dtype in (tf.resource, tf.variant)


def has_rule(step: Step) -> bool:
    """False where a tape would raise, which it does not for an op marked as not differentiable."""
    return step.backward is not None or step.type in _internals.gradient_entries()


def copies(tensors: Sequence[Any]) -> list[Any]:
    """The same values as new tensors, which no tape connects to the old ones or to each other."""
    with _internals.stop_recording():
        return [x if x is None else carrying(tf.identity(x), carried(x)) for x in tensors]


def recorded_again(step: Step, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The step's outputs, which the open tapes take to have just been made from `inputs`."""
    outputs = copies(step.outputs)
    if step.backward is None:
        _internals.record_op(step.type, inputs, step.flat_attributes, outputs)
    else:
        _internals.record_operation(step.function, outputs, list(inputs), step.backward)
    return outputs


class Backward:
    """The gradient of a trace's outputs, or else what `seeds`, gradients of some tensors, add.

    Attributes:
        upstream, downstream: for each step that it reached, the gradients of outputs and inputs.
        shares: by a tensor's id, the steps and input positions that add to its gradient.
        errors: what the rules that raised raised.
    """

    def __init__(
        self, trace: Examination, seeds: Iterable[tuple[tf.Tensor, tf.Tensor]] | None = None
    ) -> None:
        self.trace = trace
        self.upstream: dict[Step, list[Any]] = {}
        self.downstream: dict[Step, list[Any]] = {}
        self.shares: dict[int, list[tuple[Step, int]]] = collections.defaultdict(list)
        self.errors: dict[Step, Exception] = {}
        self._kept: list[Trace] = []
        self._totals: dict[int, tf.Tensor] = {}
        self._dependent = set(map(id, trace.sources.values()))
        steps = []
        for step in trace.steps:
            if any(map(self.depends, step.inputs)):
                self._dependent.update(id(y) for y in step.outputs if carries_gradient(y))
                steps.append(step)
        with backward_pass():
            for y, g in zip(trace.outputs, trace.weights, strict=True) if seeds is None else seeds:
                if self.depends(y):
                    self._add(y, tf.ones_like(y) if g is None else g)
            for step in reversed(steps):
                self._visit(step)

    def depends(self, x: tf.Tensor) -> bool:
        """Whether x is made from a source by way of floats, be there a gradient or not."""
        return id(x) in self._dependent

    def gradient(self, x: tf.Tensor) -> tf.Tensor | None:
        return self._totals.get(id(x))

    def pull(self, step: Step, upstream: Sequence[Any], inputs: Any = None) -> list[Any]:
        """Run a step's rule as a tape does, on other `inputs` if they are given."""
        given = copies(inputs or step.inputs)
        sources = [
            x if self.depends(old) else None for x, old in zip(given, step.inputs, strict=True)
        ]
        trace = Trace(lambda _: recorded_again(step, given), sources, isolate=False)
        if step.type == "EagerPyFunc":  # Its own tape goes with the first result that is freed.
            self._kept.append(trace)
        return [dense(g, None) for g in trace.pull(upstream)]

    def _visit(self, step: Step) -> None:
        upstream = [self.gradient(y) for y in step.outputs]
        if all(g is None for g in upstream):
            return
        self.upstream[step], self.downstream[step] = upstream, [None] * len(step.inputs)
        if step.is_recorded and has_rule(step):
            try:
                self.downstream[step] = self.pull(step, upstream)
            except Exception as error:  # A rule may raise anything, and that is a finding.
                self.errors[step] = error
        for index, g in enumerate(self.downstream[step]):
            if g is not None:
                self._add(step.inputs[index], g)
                self.shares[id(step.inputs[index])].append((step, index))

    def _add(self, x: tf.Tensor, g: tf.Tensor) -> None:
        total = self.gradient(x)
        self._totals[id(x)] = g if total is None else summed(tf.add_n, [total, g])
