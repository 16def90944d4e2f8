"""A backward pass over a trace, which keeps what every rule took and gave."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.sparse import densify
from tfgrads._explain.trace import Step, Trace


def carries_gradient(x: tf.Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex or x.dtype in (tf.resource, tf.variant)


def has_rule(step: Step) -> bool:
    """False where a tape would raise, which it does not for an op marked as not differentiable."""
    return step.backward is not None or step.op in _internals.gradient_entries()


class Backward:
    """The gradient of the sum of a trace's outputs.

    Attributes:
        upstream, downstream: for each step that it reached, the gradients of outputs and inputs.
        shares: by a tensor's id, the steps and input positions that add to its gradient.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.upstream: dict[Step, list[Any]] = {}
        self.downstream: dict[Step, list[Any]] = {}
        self.shares: dict[int, list[tuple[Step, int]]] = collections.defaultdict(list)
        self._totals: dict[int, tf.Tensor] = {}
        self._taped = set(map(id, trace.sources.values()))
        steps = []
        for step in trace.steps:
            if step.is_recorded and not self._taped.isdisjoint(map(id, step.inputs)):
                self._taped.update(id(y) for y in step.outputs if carries_gradient(y))
                steps.append(step)
        for y in trace.outputs:
            if id(y) in self._taped:
                self._add(y, tf.ones_like(y))
        for step in reversed(steps):
            self._visit(step)

    def gradient(self, x: tf.Tensor) -> tf.Tensor | None:
        return self._totals.get(id(x))

    def pull(self, step: Step, upstream: Sequence[Any], inputs: Any = None) -> list[Any]:
        """Run a step's rule, on other `inputs` if it is an op and they are given."""
        skipped = [i for i, x in enumerate(step.inputs) if id(x) not in self._taped]
        if step.backward is None:
            op = step.op, inputs or step.inputs, step.attributes, step.outputs
            returned = _internals.apply_rule(op, skipped, upstream)
        else:
            returned = step.backward(*upstream)
        gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
        gradients += [None] * (len(step.inputs) - len(gradients))
        return [
            None if g is None or i in skipped else tf.convert_to_tensor(densify(g))
            for i, g in enumerate(gradients[: len(step.inputs)])
        ]

    def _visit(self, step: Step) -> None:
        given = [self.gradient(y) for y in step.outputs]
        if all(g is None for g in given) or not has_rule(step):
            return
        self.upstream[step] = [
            tf.zeros_like(y) if g is None and carries_gradient(y) and y.dtype != tf.resource else g
            for y, g in zip(step.outputs, given, strict=True)
        ]
        self.downstream[step] = self.pull(step, self.upstream[step])
        for index, g in enumerate(self.downstream[step]):
            if g is not None:
                self._add(step.inputs[index], g)
                self.shares[id(step.inputs[index])].append((step, index))

    def _add(self, x: tf.Tensor, g: tf.Tensor) -> None:
        total = self.gradient(x)
        self._totals[id(x)] = g if total is None else tf.add_n([total, g])
