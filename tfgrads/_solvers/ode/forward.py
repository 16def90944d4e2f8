"""The solve itself: the states at the requested times, and the steps that led there."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors import loops
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.loops import choose, integer, loop, written
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import max_norm, uneven
from tfgrads._solvers.apart import is_worth_setting_apart, set_apart
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode import accuracy, adaptive
from tfgrads._solvers.ode.adaptive import Progress, Stepper
from tfgrads._solvers.ode.dormand_prince import LINEAR_ERROR
from tfgrads._solvers.ode.method import Field, Trial
from tfgrads._solvers.ode.system import REPORTER, Inputs, System, Tensors, Window, forever

_FIRST_STEP = 0.01  # Of the whole span.
_MOST_NODES_RESERVED = 1 << 16


class Path(NamedTuple):
    """What a solve leaves for its derivatives."""

    nodes: tf.Tensor  # Step k runs from nodes[k] to nodes[k + 1]. Later entries mean nothing.
    counts: tf.Tensor  # Of the steps before each stop. All are 0 after a failure.
    peak: tf.Tensor  # The largest magnitude of each entry of the state.
    cause: tf.Tensor
    time: tf.Tensor

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.cause, self.time)

    def enforce(self, system: System, results: Tensors) -> Tensors:
        causes = Cause.UNSORTED, *adaptive.CAUSES, system.too_many_steps
        return REPORTER.enforce(self.outcome, causes, results)


def solve(
    system: System, inputs: Inputs, try_step: Callable[..., Any] | None = None
) -> tuple[Tensors, Path]:
    """The lanes of the stacked states. They mean nothing until the path has been enforced.

    `try_step(window, progress, t_next)` may take the steps in place of the system.
    """
    times, y0, stops, _ = inputs
    operands, schedule = system.operands(inputs), Schedule(times[0])
    [stop_count], start = dimensions(stops[0]), [x[0] for x in stops]
    span = tf.stop_gradient(tf.abs(stops[0][-1] - start[0]))
    try_step = try_step or _stepping(system, operands, inputs.scales())
    is_small, limit = is_worth_setting_apart(y0 + inputs.parameters), None
    if not system.is_stiff:
        [field] = system.functions(operands, system.window(stops[0], 0))
        limit = _limit_at_rest(field, start[0], y0[0], span, system.control)

    def cross(segment: Any, now: Progress, counts: Any, *records: Any) -> Any:
        """From one stop to the next."""
        window, end = system.window(stops[0], segment), [tf.gather(x, segment + 1) for x in stops]
        attempt = functools.partial(try_step, window)
        stepper = Stepper(system, attempt, start[0], end, system.max_steps + segment, limit)
        now, index, rows, nodes, peak = loop(
            lambda now, *_: now.is_under_way(),
            functools.partial(advance, stepper),
            stepper.restart(now, system.slope(now.t, now.y, operands, window)),
            *records,
        )
        rows = written(rows, segment + 1, now.y) if system.lands else rows
        counts = tf.where(tf.range(stop_count) > segment, now.count, counts)
        return segment + 1, now._replace(slope=[]), counts, index, rows, nodes, peak

    def advance(
        stepper: Stepper, now: Progress, index: Any, rows: Any, nodes: Any, peak: Any
    ) -> Any:
        def attempt() -> Any:
            after, accepted, trial = stepper.attempt(now)
            return after, accepted, trial.piece

        after, accepted, piece = set_apart(attempt, ~now.arrived) if is_small else attempt()

        def write(index: Any, rows: Any) -> Any:
            time = [tf.gather(t, index) for t in times]
            return index + 1, written(rows, index, system.interpolated(time, piece))

        if not system.lands:
            is_passed = lambda index, _: accepted & schedule.is_due(index, after.t[0])
            index, rows = loop(is_passed, write, index, rows)
        nodes = _with_node(nodes, after.count, tf.stop_gradient(after.t[0]))
        return after, index, rows, nodes, tf.maximum(peak, tf.abs(tf.stop_gradient(after.y[0])))

    is_sorted = schedule.is_sorted() & Schedule(stops[0]).is_sorted()
    state = (
        Progress.at_start(start, y0, _FIRST_STEP * span, Cause.UNSORTED.unless(is_sorted)),
        tf.zeros([stop_count], tf.int32),
        integer(1),
        [loops.stack_from(y, schedule.length) for y in y0],
        _room_for_nodes(system.max_steps, stop_count, tf.stop_gradient(start[0])),
        tf.abs(tf.stop_gradient(y0[0])),
    )
    if stops[0].shape[0] == 2:
        _, last, counts, _, rows, nodes, peak = cross(0, *state)
    else:
        is_left = lambda j, now, *_: (j < stop_count - 1) & tf.equal(now.cause, Cause.NONE.code)
        _, last, counts, _, rows, nodes, peak = loop(is_left, cross, integer(0), *state)
    counts = choose(tf.equal(last.cause, Cause.NONE.code), counts, tf.zeros_like(counts))
    path = Path(*map(tf.stop_gradient, (nodes, counts, peak, last.cause, last.t[0])))
    return [loops.stacked(r, times[0]) for r in rows], path


class Schedule:
    """The requested times, in the order in which the solve meets them."""

    def __init__(self, times: tf.Tensor) -> None:
        times = tf.stop_gradient(times)
        self.length: Any = dimensions(times)[0]
        self.direction = 1 - 2 * tf.cast(times[-1] < times[0], times.dtype)
        self._rising = self.direction * times

    def is_sorted(self) -> tf.Tensor:
        rising = self._rising
        return tf.reduce_all(rising[1:] >= rising[:-1]) & tf.math.is_finite(rising[-1] - rising[0])

    def is_due(self, index: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        """Whether there is a time with this index, and it comes no later than t."""
        time = tf.gather(self._rising, tf.minimum(index, self.length - 1))
        return (index < self.length) & (time <= self.direction * t)


def _stepping(system: System, operands: Tensors, scales: Tensors) -> Callable[..., Any]:
    def try_step(window: Window, now: Progress, t_next: Tensors) -> tuple[Trial, tf.Tensor | None]:
        trial = system.step(now.t, t_next, now.y, now.slope, operands, window)
        ratios = [
            accuracy.error_ratio([before], [after], [error], scale, system.control)
            for before, after, error, scale in list(zip(now.y, *trial[:2], scales, strict=True))[1:]
        ]
        return trial, tf.reduce_max(ratios) if ratios else None

    return try_step


def _room_for_nodes(max_steps: int, stop_count: Any, start: tf.Tensor) -> tf.Tensor:
    """A vector with a place for every step, or one that grows if max_steps is out of all scale."""
    is_bounded = isinstance(stop_count, int) and max_steps < _MOST_NODES_RESERVED
    if not tf.executing_eagerly() and (is_bounded or is_compiling()):
        return tf.fill([max_steps + stop_count], start)
    return tf.compat.v1.placeholder_with_default(tf.fill([2], start), [None])


def _with_node(nodes: tf.Tensor, index: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    if nodes.shape[0] is None or tf.executing_eagerly():
        return tf.concat([nodes[:index], [t]], 0)
    return loops.with_row(nodes, index, t)


def _limit_at_rest(
    field: Field, t: tf.Tensor, y0: tf.Tensor, span: tf.Tensor, control: Control
) -> Callable[[Progress], tf.Tensor]:
    """Keep steps short enough for the solution's neighbours, while it has barely left y0.

    Near an equilibrium no step shows an error, though a long one misjudges the growth away from it.
    """
    tolerance = control.rtol or control.atol
    t, y0 = tf.stop_gradient(t), tf.stop_gradient(y0)
    radius = 1000 * control.atol + min(1000 * control.rtol, 0.01) * tf.abs(y0)
    rate = tf.stop_gradient(_fastest_rate(field, t, y0, math.sqrt(tolerance)))
    longest = (tolerance / LINEAR_ERROR) ** 0.2 / tf.cast(rate, tf.float64)
    # The limit alone must never exhaust max_steps.
    longest = tf.maximum(longest, 4 * span / control.max_steps)
    return lambda now: choose(tf.reduce_all(tf.abs(now.y[0] - y0) <= radius), longest, forever())


def _fastest_rate(field: Field, t: tf.Tensor, y: tf.Tensor, nudge: float) -> tf.Tensor:
    """The Jacobian's spectral radius, roughly: two power iterations by finite differences."""
    slope, scale = field(t, y), min(nudge, 0.03) * (1 + tf.abs(y))
    stretched = lambda direction: finite_part((field(t, y + scale * direction) - slope) / scale)
    once = stretched(uneven(y))
    first = max_norm(once)
    second = max_norm(stretched(tf.math.divide_no_nan(tf.sign(tf.reduce_sum(once)) * once, first)))
    return tf.sqrt(first * tf.where(second > 0, second, first))
