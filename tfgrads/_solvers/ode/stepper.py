"""Trying one step of a solve, and judging it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._core.tensors.selection import finite_part, replace_where
from tfgrads._numerics.systems.vectors import all_finite, limits
from tfgrads._solvers.apart import is_worth_setting_apart, set_apart
from tfgrads._solvers.failures import Cause
from tfgrads._solvers.ode import adaptive, hidden
from tfgrads._solvers.ode.accuracy import Judge, growth
from tfgrads._solvers.ode.adaptive import Verdict, forever
from tfgrads._solvers.ode.clock import direction_of
from tfgrads._solvers.ode.dormand_prince import DEFECT
from tfgrads._solvers.ode.gauge import Gauge, Ratios, Retry, Sizes
from tfgrads._solvers.ode.method import Trial
from tfgrads._solvers.ode.system import System
from tfgrads._solvers.ode.watch import Lengths, Lookout

_FIRST_STEP = 0.01  # Of the whole span.
_LOOKS = 512  # At so many even times, an f that may hide a pulse is looked at.


class Progress(NamedTuple):
    """Its fields up to `watch` change only with a step that is accepted."""

    t: tf.Tensor
    y: tf.Tensor
    slope: tf.Tensor
    count: tf.Tensor  # Of the steps that count towards `max_steps`.
    side: tf.Tensor  # As in `Events.passage`.
    sizes: Sizes
    watch: Any
    size: tf.Tensor  # Of the step that accuracy allows.
    cause: tf.Tensor
    index: tf.Tensor  # Of the next output.
    retry: Any
    judge: Any
    bound: Any  # On the next step, after one that passed over an event.

    @property
    def mode(self) -> Any:
        return self.watch.mode if self.watch else ()


class Stepper:
    """For a solve from y at t. The parts of a `Progress` that its system does not need are ()."""

    def __init__(
        self, system: System, p: Tensors, lookout: Lookout | None, t: tf.Tensor, y: tf.Tensor
    ) -> None:
        self._system, self._p, self._lookout = system, p, lookout
        self._equation, self._control = system.equation, system.equation.control
        given, self._field = system.equation.given(p), system.field(p)
        self._times, self._origin, self._direction = given.times, t, direction_of(given.times)
        self._rising = rising = self._direction * given.times
        self._span = rising[-1] - rising[0]
        is_sorted = tf.reduce_all(rising[1:] >= rising[:-1]) & tf.math.is_finite(self._span)
        if lookout:
            is_sorted &= ~tf.reduce_any(tf.math.is_nan(lookout.events.schedule))
        mode = lookout.first_mode if lookout else ()
        slope = self.slope_after(t, y, mode)
        self.gauge = Gauge(self._control, y, system.scales(p, y.dtype))
        self._limit: Callable[[tf.Tensor], tf.Tensor] | None = None
        if not self._equation.is_stiff:
            field = lambda y: self._field(mode)(self._after(t), y)
            self._rate = adaptive.fastest_rate(field, y, slope, self._control)
            self._limit = adaptive.limit_at_rest(y, self._rate, self._span, self._control)
        stable = 1 / self._rate if self._limit else _FIRST_STEP * self._span
        retry = Retry(tf.constant(False), tf.zeros_like(y), stable)
        is_finite = all_finite(y[0]) & (all_finite(slope[0]) | (lookout is not None))
        self.start = Progress(
            t=t,
            y=y,
            slope=slope,
            count=integer(0),
            side=tf.zeros_like(t),
            sizes=self.gauge.start(y),
            watch=lookout.watch(t, y[0], slope[0], mode) if lookout else (),
            size=_FIRST_STEP * self._span,
            cause=Cause.UNSORTED.unless(is_sorted, Cause.NOT_FINITE.unless(is_finite)),
            index=integer(0),
            retry=retry if self._control.follows_scale else (),
            judge=Judge.strict() if system.lifts else (),
            bound=forever() if lookout else (),
        )

    def slope_after(self, t: tf.Tensor, y: tf.Tensor, mode: Any) -> tf.Tensor:
        return self._field(mode)(self._after(t), y)

    def due(self, now: Progress) -> tf.Tensor:
        """For each guard. A switch at the very end changes nothing, and may leave f's domain."""
        assert self._lookout is not None
        is_inside = tf.not_equal(now.t, self._times[-1])
        return now.watch.is_due & (is_inside | self._lookout.is_scheduled)

    def reach(self, now: Progress) -> Callable[[tf.Tensor], tf.Tensor]:
        """Whether the output with an index is behind. One at an impulse waits for that."""
        [length], t = dimensions(self._times), self._direction * now.t
        waits = False
        if self._lookout:
            waits = tf.reduce_any(now.watch.is_due & self._lookout.is_scheduled)

        def is_behind(index: tf.Tensor) -> tf.Tensor:
            time = tf.gather(self._rising, tf.minimum(index, length - 1))
            return (index < length) & tf.where(waits, time < t, time <= t)

        return is_behind

    def attempt(self, now: Progress) -> tuple[Progress, tf.Tensor, Any, Any]:
        """The progress, whether the step was accepted, its piece, and whether it hides a jump."""
        attempt = functools.partial(self._attempt, now)
        is_small = is_worth_setting_apart(
            [*tf.nest.flatten(now), *self._p[self._equation.places.y0 :]]
        )
        after, accepted, piece = set_apart(attempt, now.count >= 0) if is_small else attempt()
        if not (self._equation.switches.is_blind and self._system.order):
            return after, accepted, piece, None
        is_rough = tf.cond(
            accepted, lambda: self._hides_jump(now, after), lambda: tf.constant(False)
        )
        return after, accepted, piece, is_rough

    def _attempt(self, now: Progress) -> tuple[Progress, tf.Tensor, Any]:
        lookout, control = self._lookout, self._control
        least = adaptive.least_size(now.t, self._origin, now.y, self._equation.is_stiff)
        planned = now.size if self._limit is None else tf.minimum(now.size, self._limit(now.y))
        planned = adaptive.bounded(planned, least, control)
        hair = max(control.rtol / 100, limits(now.y)[0]) * planned + adaptive.resolution(now.t)
        t_next, size, is_cut = adaptive.plan(now.t, self._stop(now), planned, self._aim(now, hair))
        trial = self._trial(now, t_next)
        then: Any = ()
        if lookout:
            then = lookout.watch(t_next, trial.y[0], self._last_slope(trial, now)[0], now.mode)
        if now.retry:
            sizes = self.gauge.with_noise(now.sizes, now.retry, trial.error)
            now = now._replace(sizes=sizes)
        error, is_missed = self._probed(now, trial, then)
        tangent = tf.cast(size, error.dtype) * now.slope
        ratios, sizes = self.gauge.ratios(now.y, trial.y, error, tangent, now.sizes)
        verdict, judge = self._by_accuracy(now, ratios, size, least)
        bound = now.bound
        if lookout:
            is_lost = ~tf.math.is_finite(ratios.state)
            watch, then, passed = lookout.verdict(
                now.watch, then, size, Lengths(planned, least, hair), is_lost, is_missed
            )
            verdict, now = verdict.beside(passed), now._replace(watch=watch)
            bound = tf.where(verdict.accepted, forever(), tf.minimum(bound, passed.bound))
        accepted, grown = verdict.accepted, size * verdict.factor
        # A step that was cut short, or that ran past an event, says little of the next.
        size_next = tf.where(accepted & is_cut, tf.maximum(planned, grown), grown)
        size_next = tf.where(verdict.is_void, planned, size_next)
        cause = tf.where(verdict.is_stuck, adaptive.why_stuck(now.y[0], ratios.state), now.cause)
        # Steps that stability bounds count too, whichever row shows it.
        counts = ratios.is_binding | (size * self._rate > 1) if self._limit else ratios.is_binding
        count = now.count + tf.cast(counts & ~is_cut, tf.int32)
        slope = now.slope if self._equation.is_stiff else trial.slope
        reached = t_next, trial.y, slope, count, -tf.ones_like(now.side), sizes, then
        retry = now.retry and now.retry.after(verdict, trial.error, size, planned)
        after = *choose(accepted, reached, now[: len(reached)]), size_next, cause, now.index
        return Progress._make([*after, retry, judge, bound]), accepted, trial.piece

    def _by_accuracy(
        self, now: Progress, ratios: Ratios, size: tf.Tensor, least: tf.Tensor
    ) -> tuple[Verdict, Any]:
        """And the next judge."""
        accepted, factor, judge = ratios.state <= 1, growth(ratios.state), now.judge
        is_least, is_suspect = size <= least, tf.constant(False)
        if judge:
            is_close, bound, judge = judge.verdict(ratios.derivatives, size, self._equation, aim=3)
            accepted, factor = accepted & (is_close | is_least), tf.minimum(factor, bound)
        if now.retry:
            is_probe = now.retry.is_due
            accepted = (accepted | is_least & ratios.is_coarsely_met) & ~is_probe
            is_suspect = (
                ratios.is_coarsely_met & ~(accepted | is_probe) & (size <= now.retry.longest)
            )
            factor = tf.where(is_probe, tf.minimum(factor, 0.9), factor)
            is_least &= ~is_probe
        return Verdict(accepted, factor, is_least & ~accepted, is_suspect, is_suspect), judge

    def _after(self, t: tf.Tensor) -> tf.Tensor:
        return t + self._direction * self._equation.clearance(t) if self._lookout else t

    def _stop(self, now: Progress) -> tf.Tensor:
        """The next time to land on exactly."""
        stop = tf.gather(self._rising, now.index) if self._equation.is_stiff else self._rising[-1]
        if self._lookout:
            events = self._lookout.events
            ahead = replace_where(
                events.has_passed(now.mode), self._direction * events.schedule, math.inf
            )
            stop = tf.minimum(stop, tf.reduce_min(ahead))
        return self._direction * stop

    def _aim(self, now: Progress, hair: tf.Tensor) -> Any:
        aims = [now.bound, self._lookout.aim(now.watch, hair)] if self._lookout else []
        if self._equation.is_stiff and self._equation.switches.hides_time:
            aims.append(4 * self._span / _LOOKS)
        return functools.reduce(tf.minimum, aims) if aims else None

    def _trial(self, now: Progress, t_next: tf.Tensor) -> Trial:
        y, t_next = now.retry.nudged(now.t, t_next, now.y) if now.retry else (now.y, t_next)
        field = self._field(now.mode)
        return self._system.step(field, now.t, t_next, y, self._p, now.mode, now.slope)

    def _last_slope(self, trial: Trial, now: Progress) -> tf.Tensor:
        if not self._equation.is_stiff:
            return trial.slope
        t = self._system.window(now.t, trial.piece.t_next, self._p)(trial.piece.t_next)
        return self._equation.slope(t, trial.y[0], self._p, now.mode)[None]

    def _probed(self, now: Progress, trial: Trial, then: Any) -> Any:
        """The error with what f shows at times inside the step, and if a switch was missed."""
        piece, [length], error = trial.piece, dimensions(self._times), tf.abs(trial.error)
        if self._equation.is_stiff or not self._equation.is_forced:
            return error, tf.constant(False)
        window = self._system.window(now.t, piece.t_next, self._p)
        end = self._direction * piece.t_next
        weight = tf.cast(tf.abs(piece.t_next - now.t) / DEFECT, error.dtype)
        gap = self._span / _LOOKS + adaptive.resolution(end)

        def following(index: tf.Tensor, last: tf.Tensor) -> Any:
            time = tf.gather(self._rising, tf.minimum(index, length - 1))
            if not self._equation.switches.hides_time:
                return index + 1, time
            return index + tf.cast(time <= last + gap, tf.int32), tf.minimum(time, last + gap)

        def probe(index: Any, time: Any, error: tf.Tensor, is_missed: tf.Tensor) -> Any:
            t = self._direction * time
            y = piece.at(t)
            defect = finite_part(tf.abs(self._field(now.mode)(window(t), y) - piece.slope_at(t)))
            if self._lookout and self._equation.switches.located:
                is_missed |= self._lookout.is_missed(t, y[0], now.watch, then)
            # A NaN in the error must stay.
            worse = tf.where(weight * defect > error, weight * defect, error)
            return *following(index, time), shaped_like(worse, error), is_missed

        first = following(now.index, self._direction * now.t)
        return loop(lambda _, time, *__: time < end, probe, *first, error, tf.constant(False))[2:]

    def _hides_jump(self, now: Progress, after: Progress) -> tf.Tensor:
        """The highest derivative may have a slope that jumps, unless a sweep differentiates it."""
        system, control = self._system, self._control
        window, field = system.window(now.t, after.t, self._p), self._field(now.mode)
        depths = np.hstack(system.depths)[:, None]
        size = control.rtol * tf.maximum(tf.abs(now.y), tf.abs(after.y))
        negligible = size / tf.cast(tf.abs(after.t - now.t), size.dtype)
        negligible = replace_where(depths == system.order, negligible, math.inf)
        confined = lambda t, y: field(window(t), y)
        return hidden.has_jump(confined, [now.t, after.t], [now.y, after.y], negligible)
