"""The solve itself: the states at the requested times, and the steps that led there."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.xla import is_compiling
from tfgrads._ode import adaptive
from tfgrads._ode.adaptive import Control, Progress, Stepper, largest
from tfgrads._ode.dormand_prince import LINEAR_ERROR, Field
from tfgrads._ode.failures import Cause, Outcome, cause_unless, enforce
from tfgrads._ode.layout import size_of
from tfgrads._ode.loops import choose, loop, stack_from, stacked

_FIRST_STEP = 0.01  # Of the whole span.
_MOST_NODES_RESERVED = 1 << 16


class Path(NamedTuple):
    """What a solve leaves for its derivatives."""

    nodes: tf.Tensor  # Step k ends at nodes[k + 1]. Entries past `count` mean nothing.
    count: tf.Tensor
    peak: tf.Tensor  # The largest magnitude of each entry of the state.
    succeeded: tf.Tensor


def solve(
    field: Field, y0: tf.Tensor, times: tf.Tensor, control: Control
) -> tuple[tf.Tensor, Path]:
    start, end = times[0], times[-1]
    span = tf.stop_gradient(tf.abs(end - start))
    stepper = Stepper(field, end, control, _limit_at_rest(field, y0, span, control))
    first = stepper.start(start, y0, _FIRST_STEP * span)
    schedule = Schedule(times)
    first = first._replace(cause=cause_unless(schedule.is_sorted(), Cause.UNSORTED, first.cause))

    def advance(now: Progress, index: Any, states: Any, nodes: Any, peak: Any) -> Any:
        after, accepted, make_piece = stepper.attempt(now)

        def is_passed(index: Any, _: Any) -> tf.Tensor:
            return accepted & schedule.is_due(index, after.t)

        if not tf.executing_eagerly() or is_passed(index, states):
            piece = make_piece()
            write = lambda i, states: (i + 1, states.write(i, piece.at(tf.gather(times, i))))
            index, states = loop(is_passed, write, index, states)
        nodes = _with_node(nodes, after.count, tf.stop_gradient(after.t))
        return after, index, states, nodes, tf.maximum(peak, tf.abs(tf.stop_gradient(after.y)))

    last, _, states, nodes, peak = loop(
        lambda now, *_: adaptive.is_under_way(now),
        advance,
        first,
        tf.constant(1),
        stack_from(y0, schedule.length),
        _room_for_nodes(control.max_steps, times.dtype),
        tf.abs(tf.stop_gradient(y0)),
    )
    outcome, causes = Outcome(last.cause, last.t), (Cause.UNSORTED, *adaptive.CAUSES)
    [states] = enforce(outcome, causes, [stacked(states, times)])
    count = choose(outcome.succeeded, last.count, tf.constant(0))
    return states, Path(tf.stop_gradient(nodes), count, tf.stop_gradient(peak), outcome.succeeded)


class Schedule:
    """The requested times, in the order in which the solve meets them."""

    def __init__(self, times: tf.Tensor) -> None:
        times = tf.stop_gradient(times)
        self.length = size_of(times)
        self._direction = 1 - 2 * tf.cast(times[-1] < times[0], times.dtype)
        self._rising = self._direction * times

    def is_sorted(self) -> tf.Tensor:
        rising = self._rising
        return tf.reduce_all(rising[1:] >= rising[:-1]) & tf.math.is_finite(rising[-1] - rising[0])

    def is_due(self, index: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        """Whether there is a time with this index, and it comes no later than t."""
        time = tf.gather(self._rising, tf.minimum(index, self.length - 1))
        return (index < self.length) & (time <= self._direction * t)


def _room_for_nodes(max_steps: int, dtype: tf.DType) -> tf.Tensor:
    """A vector with a place for every step, or one that grows if max_steps is out of all scale."""
    if max_steps < _MOST_NODES_RESERVED or is_compiling():
        return tf.zeros([max_steps + 1], dtype)
    return tf.compat.v1.placeholder_with_default(tf.zeros([_MOST_NODES_RESERVED], dtype), [None])


def _with_node(nodes: tf.Tensor, index: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    if nodes.shape[0] is None or tf.executing_eagerly():
        return tf.concat([nodes[:index], [t]], 0)
    return tf.tensor_scatter_nd_update(nodes, [[index]], [t])


def _limit_at_rest(
    field: Field, y0: tf.Tensor, span: tf.Tensor, control: Control
) -> Callable[[Progress], tf.Tensor]:
    """Keep steps short enough for the solution's neighbours, while it has barely left y0.

    A solution at an equilibrium shows no error at any step size, but its derivatives move.
    """
    y0 = tf.stop_gradient(y0)
    radius = 1000 * control.atol + min(1000 * control.rtol, 0.01) * tf.abs(y0)
    reach = ((control.rtol or control.atol) / LINEAR_ERROR) ** 0.2
    unlimited = tf.constant(math.inf, y0.dtype)

    def limit(now: Progress) -> tf.Tensor:
        def at_rest() -> tf.Tensor:
            rate = _fastest_rate(field, now, math.sqrt(control.rtol or control.atol))
            # The limit alone must never exhaust max_steps.
            return tf.stop_gradient(tf.maximum(reach / rate, 4 * span / control.max_steps))

        return tf.cond(tf.reduce_all(tf.abs(now.y - y0) <= radius), at_rest, lambda: unlimited)

    return limit


def _fastest_rate(field: Field, now: Progress, nudge: float) -> tf.Tensor:
    """The Jacobian's spectral radius, roughly: two power iterations by finite differences."""
    t, y, slope = map(tf.stop_gradient, now[:3])
    scale = min(nudge, 0.03) * (1 + tf.abs(y))
    uneven = 1 - (0.618034 * tf.cast(tf.range(tf.size(y)), y.dtype)) % 1

    def stretched(direction: tf.Tensor) -> tf.Tensor:
        change = (field(t, y + scale * direction) - slope) / scale
        return tf.where(tf.math.is_finite(change), change, tf.zeros_like(change))

    once = stretched(uneven)
    first = largest(once)
    second = largest(stretched(tf.math.divide_no_nan(tf.sign(tf.reduce_sum(once)) * once, first)))
    return tf.sqrt(first * tf.where(second > 0, second, first))
