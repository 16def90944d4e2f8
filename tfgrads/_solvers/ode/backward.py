"""The gradient of a solve: its steps and events, differentiated from last to first.

A step whose gradient misses the tolerances is split. Each part starts from the state that one
shorter step from the same start gives, which is at least as accurate as the step that was accepted.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._calls.structures import dense, filled
from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems.vectors import limits
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode import accuracy, forward, rosenbrock
from tfgrads._solvers.ode.accuracy import Judge
from tfgrads._solvers.ode.adaptive import forever
from tfgrads._solvers.ode.checkpoints import Checkpoints
from tfgrads._solvers.ode.clock import direction_of
from tfgrads._solvers.ode.dormand_prince import DEFECT
from tfgrads._solvers.ode.events import Events
from tfgrads._solvers.ode.lifts import traced_in
from tfgrads._solvers.ode.path import Entry, Path
from tfgrads._solvers.ode.system import OfState, System

_STRETCH = 1.5  # A step this much longer than planned is still tried whole.
# A stiff step's slope in a fast state is off by a multiple of h². With few dampings, steps of
# middling size fail where longer ones pass, and the sweep is caught among very short ones.
_DAMPINGS = 12


class _Position(NamedTuple):
    """Where the sweep is, and the gradients of all that comes later."""

    k: tf.Tensor  # The entry that the time lies in, or at the end of.
    t: tf.Tensor
    index: tf.Tensor  # Of the last output whose gradient is still to be collected.
    splits: tf.Tensor  # Since the last such output.
    adjoint: tf.Tensor
    totals: list[tf.Tensor]  # In the parameters.
    effect: tf.Tensor  # The most that the state has mattered: the sum of |adjoint · state|.


class _Plan(NamedTuple):
    size: tf.Tensor
    is_new: tf.Tensor  # Whether this entry has not been tried yet.
    judge: Judge


def sweep(system: System, p: Tensors, path: Path, upstream: tf.Tensor) -> tuple[Tensors, Outcome]:
    """The gradients in the parameters that the system is swept in, from that in its states."""
    return _Sweep(system, p, path, upstream).run()


class _Sweep:
    def __init__(self, system: System, p: Tensors, path: Path, upstream: tf.Tensor) -> None:
        self._system, self._p, self._path, self._upstream = system, p, path, upstream
        self._equation, self._places = system.equation, system.swept or ()
        self._times, y0, *_ = self._equation.given(p)
        self._direction, values = direction_of(self._times), self._equation.closure.values(p)
        self._values = [values[i] for i in self._places]
        self._events = Events(self._equation, p) if self._equation.has_events else None
        mode = self._events.first_mode(self._times[0], y0) if self._events else ()
        self._start = passage, t, nothing = system.start(p, mode)
        first = tf.nest.flatten([system.passing(passage, t)(nothing, p), mode])
        self._checkpoints = Checkpoints(
            path.count, self._equation.control.max_steps, first, path.kept
        )
        self._field = system.field(p)
        largest = tf.reduce_max(finite_part(tf.abs(upstream)), 0)
        scales = system.scales(p, y0.dtype)
        self._floors = functools.partial(
            accuracy.floors, self._equation.control, largest, scales, path.peak, self._values
        )

    def run(self) -> tuple[Tensors, Outcome]:
        path, (passage, t, nothing) = self._path, self._start
        most = forward.ROOM * self._equation.control.max_steps
        last, zeros = dimensions(self._times)[0] - 1, list(map(tf.zeros_like, self._values))
        effect = tf.zeros([], nothing.dtype)
        done, *_ = loop(
            lambda at, *_: (at.k >= 0) & (at.splits <= most),
            self._attempt,
            _Position(
                path.count - 1,
                path.outcome.figure,
                integer(last),
                integer(0),
                nothing,
                zeros,
                effect,
            ),
            _Plan(forever(), tf.constant(True), Judge.strict()),
            self._checkpoints.start,
        )
        done = self._through(
            self._system.passing_nearby(passage, t, nothing, self._p), nothing, done
        )
        return done.totals, Outcome(Cause.TOO_MANY_STEPS.unless(done.k < 0), done.t)

    def _attempt(self, at: _Position, plan: _Plan, kept: Any) -> Any:
        entry = self._path.entry(at.k)
        remaining, least = tf.abs(at.t - entry.t), 8 * limits(at.t)[0] * tf.abs(at.t)
        planned = tf.maximum(plan.size, least)
        is_whole = remaining <= _STRETCH * planned
        size = tf.where(is_whole, remaining, remaining / tf.math.ceil(remaining / planned))
        t = tf.where(is_whole, entry.t, at.t - self._direction * size)

        def advance(i: tf.Tensor, state: Tensors) -> Tensors:
            own, t_next = self._path.entry(i), tf.where(i < at.k, self._path.entry(i + 1).t, t)
            y, mode = _parts(state)
            field = self._field(mode)
            step = lambda: [self._system.step(field, own.t, t_next, y, self._p, mode).y, *state[1:]]
            return self._by_kind(own, lambda: self._replayed_event(own, y, mode), step, state)

        state, kept = self._checkpoints.recall(at.k, plan.is_new, ~is_whole, advance, kept)
        y, mode = _parts(state)
        exact = tf.zeros([], y.dtype)
        after, ratio = self._by_kind(
            entry,
            lambda: (self._through_event(at, entry, y, mode), exact),
            lambda: self._through_step(at, entry, t, y, mode),
            (at, exact),
        )
        splits = tf.where(after.index < at.index, 0, at.splits + tf.cast(~is_whole, tf.int32))
        after = after._replace(k=at.k - tf.cast(is_whole, tf.int32), t=t, splits=splits)
        accepted, factor, judge = plan.judge.verdict(ratio, size, self._equation)
        accepted |= planned <= least
        size = tf.where(
            accepted,
            tf.maximum(plan.size, size * factor),
            size * tf.minimum(factor, 0.9 / _STRETCH),
        )
        return choose(accepted, after, at), _Plan(size, accepted & is_whole, judge), kept

    def _by_kind(self, entry: Entry, event: Any, step: Callable[[], Any], like: Any) -> Any:
        found = tf.cond(entry.guard >= 0, event, step) if self._events else step()
        return tf.nest.map_structure(shaped_like, found, like, check_types=False)

    def _replayed_event(self, entry: Entry, y: tf.Tensor, mode: tf.Tensor) -> Tensors:
        assert self._events is not None
        passage, mode = self._events.passage(entry.t, y[0], mode, entry.guard, entry.side)
        return [self._system.passing(passage, entry.t)(y, self._p), mode]

    def _through_event(self, at: _Position, entry: Entry, y: tf.Tensor, mode: Any) -> _Position:
        assert self._events is not None
        passage, _ = self._events.passage(entry.t, y[0], mode, entry.guard, entry.side)
        return self._through(self._system.passing_nearby(passage, entry.t, y, self._p), y, at)

    def _through(self, function: OfState, y: tf.Tensor, at: _Position) -> _Position:
        in_y, *found = traced_in(function, y, self._p, self._places).pull([at.adjoint])
        return at._replace(adjoint=filled([in_y], [y])[0], totals=_added(at.totals, found))

    def _through_step(
        self, at: _Position, entry: Entry, t: tf.Tensor, y: tf.Tensor, mode: Any
    ) -> tuple[_Position, tf.Tensor]:
        """The position after going back to the state y at t, and the error ratio of doing so."""
        system = self._system
        retake = lambda y, p: system.step(system.field(p)(mode), t, at.t, y, p, mode)
        step = traced_in(retake, y, self._p, self._places)
        trial = step.output
        index, weights, gradients, defects = self._collected(at, entry, t, trial.piece, mode)
        moving, count = list(trial.piece[2:]), len(trial.piece) - 2
        found = step.pull_between([trial.y, *moving], step.inputs, [at.adjoint, *gradients[:count]])
        [earlier] = filled(found[:1], [y])
        totals = _added(_added(at.totals, found[1:]), gradients[count:])
        errors = step.pull_between([trial.error, *moving], step.inputs, [weights, *defects[:count]])
        errors = [dense(g, None) for g in errors]
        if defects[count:] and defects[0] is not None:
            errors[1:] = _added(defects[count:], errors[1:])
        if trial.damping:
            errors = self._damped(errors, step, tf.abs((t - self._times[0]) / (at.t - t)))
        sizes = tf.abs(weights) * tf.maximum(tf.abs(y), tf.abs(trial.y))
        effect = tf.maximum(at.effect, tf.reduce_sum(finite_part(sizes)))
        before, after = [weights, *at.totals], [earlier, *totals]
        ratio = accuracy.error_ratio(
            before, after, errors, self._floors(effect), self._equation.control
        )
        return at._replace(index=index, adjoint=earlier, totals=totals, effect=effect), ratio

    def _collected(self, at: _Position, entry: Entry, t: tf.Tensor, piece: Any, mode: Any) -> Any:
        """What the outputs after t bring.

        That is the next index, the weight of the step's error, the gradients in the piece and the
        parameters, and those of the defects that a forced f shows at these times.
        """
        system, p, moving = self._system, self._p, list(piece[2:])
        is_probed = self._equation.is_forced and not self._equation.is_stiff

        def pulled(function: Callable[..., tf.Tensor], g: tf.Tensor, sums: Any) -> Any:
            whole = lambda parts, p: function(type(piece)(*piece[:2], *parts), p)
            return _added(sums, traced_in(whole, moving, p, self._places).pull([g]))

        def collect(index: Any, weights: tf.Tensor, gradients: Any, defects: Any) -> Any:
            g, time = tf.gather(self._upstream, index), tf.gather(self._times, index)
            gradients = pulled(
                system.output(piece, index, p, mode, system.passing_nearby), g, gradients
            )
            if is_probed:
                inside = system.window(t, at.t, p)(time)
                defect = lambda x, p: system.field(p)(mode)(inside, x.at(time)) - x.slope_at(time)
                share = tf.cast(tf.abs(at.t - t) / DEFECT / count, g.dtype)
                defects = pulled(defect, share * (weights + g), defects)
            return index - 1, shaped_like(weights + g, weights), gradients, defects

        def is_inside(index: tf.Tensor, *_: Any) -> tf.Tensor:
            time = tf.gather(self._times, tf.maximum(index, 0))
            return (index >= entry.index) & (self._direction * (time - t) >= 0)

        count = tf.cast(tf.maximum(at.index + 1 - entry.index, 1), t.dtype)
        zeros = list(map(tf.zeros_like, [*moving, *at.totals]))
        *found, defects = loop(is_inside, collect, at.index, at.adjoint, zeros, zeros * is_probed)
        return *found, defects or [None] * len(moving)

    def _damped(self, errors: list[Any], step: Trace, elapsed: tf.Tensor) -> list[Any]:
        """The errors of a stiff step's gradient, after some implicit Euler steps further back.

        Moving a parameter or a fast state alone starts a transient. No step resolves it and none
        needs to, as the errors cancel in the steps before, of which there is room for `elapsed`.
        Euler's method also damps oscillations, so what two of its steps leave must be below √rtol.
        """
        (resolvent, change), control = step.output.damping, self._equation.control
        count = tf.cast(tf.minimum(finite_part(elapsed) / rosenbrock.GAMMA, _DAMPINGS), tf.int32)
        [left], depths = (
            filled(errors[:1], step.inputs[:1]),
            np.hstack(self._system.depths)[:, None],
        )
        damped, in_parameters = tf.zeros_like(left), errors[1:]

        def damp(i: tf.Tensor, error: tf.Tensor, total: tf.Tensor, second: tf.Tensor) -> Any:
            error = shaped_like(self._equation.matrices.after(error, resolvent), error)
            return i + 1, error, shaped_like(total + error, total), choose(i < 2, error, second)

        for depth in range(depths.max(), -1, -1):
            first = shaped_like(keep_where(depths == depth, left), left)
            start = integer(0), first, tf.zeros_like(first), first
            _, last, total, second = loop(lambda i, *_: i < count, damp, *start)
            share = math.sqrt(control.rtol or control.atol)
            damped += tf.maximum(tf.abs(last), share * tf.abs(second))
            in_y, *passed = step.pull_between([change], step.inputs, [total])
            [left] = _added([left], [in_y])
            pairs = zip(in_parameters, passed, strict=True)
            in_parameters = [x if x is None else _added([x], [more])[0] for x, more in pairs]
        return [damped, *in_parameters]


def _parts(state: Tensors) -> tuple[tf.Tensor, Any]:
    return state[0], state[1] if state[1:] else ()


def _added(totals: Tensors, terms: list[Any]) -> list[tf.Tensor]:
    pairs = zip(totals, terms, strict=True)
    return [x if term is None else shaped_like(x + dense(term, None), x) for x, term in pairs]
