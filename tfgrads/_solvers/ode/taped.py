"""Eager steps that a tape records op by op, so that f need not be traced.

Such a step cannot be split when the gradient is taken. So its first derivatives are checked as it
is made: a fixed vector is pulled back to the state, and to all that f reads and a tape watches.
"""

from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._internals import possible_gradient_order
from tfgrads._numerics.systems.vectors import uneven
from tfgrads._solvers.ode import accuracy
from tfgrads._solvers.ode.adaptive import Progress
from tfgrads._solvers.ode.method import Trial
from tfgrads._solvers.ode.system import System, Tensors, Window


class TapedTrials:
    """Tries steps for `forward.solve`."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._read: Tensors = []
        # By source: the source, and the sum of its gradients before and after the last step tried.
        self._sums: dict[int, tuple[Any, tf.Tensor, tf.Tensor]] = {}
        self._count = 0

    def __call__(self, window: Window, now: Progress, t_next: Tensors) -> tuple[Trial, Any]:
        system, y = self._system, tf.identity(now.y[0])
        earlier, self._read = self._read, self._watched_inputs(t_next[0], y, window)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([y, *earlier, *self._read])
            trial = system.step(now.t, t_next, [y], [], [], window)
        handles = [v.handle for v in tape.watched_variables()]
        found = {id(x): x for x in (*earlier, *self._read, *handles)}
        sources = [x for x in found.values() if possible_gradient_order([x])]
        if not (sources or possible_gradient_order([y])):
            return trial, None
        with _internals.forwardprop_util.push_forwardprop_state():  # No tangents are wanted here.
            weight = uneven(y)
            pull = lambda target: tape.gradient(target, [y, *sources], weight)
            (in_y, *changes), errors = (map(_value, pull(x[0])) for x in (trial.y, trial.error))
        was_accepted, self._count = int(now.count) > self._count, int(now.count)
        before, after = [weight], [in_y]
        for source, change in zip(sources, changes, strict=True):
            _, *sums = self._sums.get(id(source), (None, None, None))
            total = sums[was_accepted]
            if change is not None:
                total = tf.zeros_like(change) if total is None else total
                self._sums[id(source)] = source, total, total + change
            before.append(total)
            after.append(None if change is None else total + change)
        scale = tf.ones([], y.dtype)
        return trial, accuracy.error_ratio(before, after, list(errors), scale, system.control)

    def _watched_inputs(self, t: tf.Tensor, y: tf.Tensor, window: Window) -> Tensors:
        """The watched tensors that a call of f reads and does not make."""
        t, y = tf.stop_gradient(t), tf.stop_gradient(y)
        made: dict[int, Any] = {}
        read: dict[int, Any] = {}

        def observe(_: str, inputs: Any, __: Any, outputs: Any) -> None:
            read.update({id(x): x for x in inputs if id(x) not in made})
            made.update({id(x): x for x in outputs or ()})

        with _internals.observing_ops(observe):
            self._system.slope([t], [y], [], window)
        tensors = [x for x in read.values() if isinstance(x, _internals.EagerTensor)]
        return [x for x in tensors if possible_gradient_order([x])]


def _value(gradient: Any) -> Any:
    return None if gradient is None else tf.stop_gradient(tf.convert_to_tensor(gradient))
