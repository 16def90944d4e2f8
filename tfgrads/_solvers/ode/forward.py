"""The solve itself: the states at the requested times, and the path that led there."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop, with_row
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.systems.vectors import all_finite
from tfgrads._solvers.failures import Cause, Outcome, first_of
from tfgrads._solvers.ode import adaptive, checkpoints, gauge
from tfgrads._solvers.ode.events import Events
from tfgrads._solvers.ode.path import Entry, Path, room_for_entries, with_entry
from tfgrads._solvers.ode.stepper import Progress, Stepper
from tfgrads._solvers.ode.system import System
from tfgrads._solvers.ode.watch import Lookout

# Steps that a solve's derivatives, events or small entries ask for may fill this many `max_steps`.
ROOM = 4
_STEPS_PER_IMPULSE = 500


class _Log(NamedTuple):
    states: tf.Tensor
    entries: Any
    kept: Any
    count: tf.Tensor  # Of the entries.
    doubt: Outcome


def solve(system: System, p: Tensors) -> tuple[tf.Tensor, Path]:
    """The state at each of the times. They mean nothing after a failure."""
    return _Solve(system, p).run()


def _most_entries(system: System, p: Tensors, mode: Any) -> Any:
    """A bound on the steps and events of a solve that is known when it is compiled."""
    times, _, _, doses = system.equation.given(p)
    steps = system.equation.control.max_steps
    events = dimensions(mode)[0] if system.equation.has_events else 0
    extra = dimensions(doses)[0] * min(steps, _STEPS_PER_IMPULSE)
    return ROOM * (steps + dimensions(times)[0] + 8 * events) + extra


class _Solve:
    def __init__(self, system: System, p: Tensors) -> None:
        self._system, self._p, self._equation = system, p, system.equation
        given = self._equation.given(p)
        t = given.times[0]
        self._length: Any = dimensions(given.times)[0]
        self._lookout = None
        if self._equation.has_events:
            self._lookout = Lookout(Events(self._equation, p), t, given.y0)
        mode = self._lookout.first_mode if self._lookout else ()
        passage, t, nothing = system.start(p, mode)
        y = system.passing(passage, t)(nothing, p)
        self._stepper = Stepper(system, p, self._lookout, t, y)
        self._most = _most_entries(system, p, mode)

    def run(self) -> tuple[tf.Tensor, Path]:
        stepper, start = self._stepper, self._stepper.start
        states = tf.zeros([self._length, *dimensions(start.y)], start.y.dtype)
        entries, kept = (), list[tf.Tensor]()
        if self._system.swept is not None:
            first, most = tf.nest.flatten([start.y, start.mode]), self._equation.control.max_steps
            entries, kept = room_for_entries(self._most), list(checkpoints.room(first, most))
        blank = _Log(states, entries, kept, integer(0), Outcome(Cause.NONE.code, start.t))

        def once(_: Any, passes: Any, guess: tf.Tensor, __: Any, log: _Log) -> Any:
            first = start._replace(sizes=start.sizes._replace(guess=guess))
            log = blank._replace(states=log.states, entries=log.entries, kept=log.kept)
            last, log = loop(self._is_under_way, self._advance, first, log)
            is_wrong, better = stepper.gauge.next_guess(last.sizes)
            again = is_wrong & (passes + 1 < gauge.MOST_PASSES)
            ending = last.t, last.cause, stepper.gauge.scale(last.sizes)
            return again, passes + 1, shaped_like(better, guess), ending, log

        ending = start.t, start.cause, start.sizes.peak
        state = tf.constant(True), integer(0), start.sizes.guess, ending, blank
        if self._equation.control.follows_scale:
            *_, (t, cause, peak), log = loop(lambda again, *_: again, once, *state)
        else:
            *_, (t, cause, peak), log = once(*state)
        entries = with_entry(log.entries, log.count, Entry(t, -1, 0, self._length))
        count = keep_where(tf.equal(cause, Cause.NONE.code), log.count)
        return log.states, Path(entries, log.kept, count, peak, Outcome(cause, t), log.doubt)

    def _is_under_way(self, now: Progress, _: Any = None) -> tf.Tensor:
        return (now.index < self._length) & tf.equal(now.cause, Cause.NONE.code)

    def _advance(self, now: Progress, log: _Log) -> tuple[Progress, _Log]:
        """Pass the events that are due, and try a step."""
        stepper, system, p = self._stepper, self._system, self._p
        if self._lookout:
            is_due = lambda now, _: tf.reduce_any(stepper.due(now)) & self._is_under_way(now)
            now, log = loop(is_due, self._pass_event, now, log)
        after, accepted, piece, is_rough = stepper.attempt(now)

        def write(index: tf.Tensor, states: tf.Tensor) -> Any:
            y = system.output(piece, index, p, now.mode, system.passing)(piece, p)
            return index + 1, with_row(states, index, y)

        has_reached = stepper.reach(after)
        is_passed = lambda index, _: accepted & has_reached(index)
        index, states = loop(is_passed, write, now.index, log.states)
        log = log._replace(states=states)
        if is_rough is not None:
            log = _doubting(log, Cause.HIDDEN_JUMP.unless(~is_rough), now.t)
        return self._logged(now, after._replace(index=index), log, -1, accepted)

    def _pass_event(self, now: Progress, log: _Log) -> tuple[Progress, _Log]:
        lookout, p = self._lookout, self._p
        assert lookout is not None
        guard = tf.argmax(tf.cast(self._stepper.due(now), tf.int32), output_type=tf.int32)
        passage, mode = lookout.events.passage(now.t, now.y[0], now.mode, guard, now.side)
        y = self._system.passing(passage, now.t)(now.y, p)
        slope = self._stepper.slope_after(now.t, y, mode)
        watch, cause, doubt = lookout.passed(
            now.watch, lookout.watch(now.t, y[0], slope[0], mode), guard
        )
        is_dose = lookout.events.is_dose(tf.gather(lookout.place, guard), mode)
        after = now._replace(
            y=y,
            slope=slope,
            count=keep_where(~is_dose, now.count),
            cause=Cause.NOT_FINITE.unless(all_finite(y[0]), cause),
            side=tf.ones_like(now.side),
            watch=watch,
        )
        return self._logged(now, after, _doubting(log, doubt, now.t), guard, tf.constant(True))

    def _logged(
        self, now: Progress, after: Progress, log: _Log, guard: Any, accepted: tf.Tensor
    ) -> tuple[Progress, _Log]:
        entries = with_entry(log.entries, log.count, Entry(now.t, guard, now.side, now.index))
        count = log.count + tf.cast(accepted, tf.int32)
        most = self._equation.control.max_steps
        has_room = (after.count < most) & (count < self._most) | (after.index >= self._length)
        cause = first_of(after.cause, adaptive.too_many_steps(self._equation).unless(has_room))
        after = after._replace(cause=first_of(now.cause, cause))
        kept = checkpoints.with_state(log.kept, log.count, tf.nest.flatten([now.y, now.mode]))
        log = log._replace(entries=entries, kept=kept, count=count)
        return tf.nest.map_structure(shaped_like, after, now), log


def _doubting(log: _Log, cause: tf.Tensor, t: tf.Tensor) -> _Log:
    return log._replace(doubt=choose(log.doubt.succeeded, Outcome(cause, t), log.doubt))
