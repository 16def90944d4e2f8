"""The gradient of a solve: its steps, differentiated from last to first.

A step whose gradient misses the tolerances is split. Each part starts from the state that one
shorter step from the same start gives, which is at least as accurate as the step that was accepted.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.structures import dense, filled
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop, stack_from, stacked, written
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import dot, limits, max_norm
from tfgrads._solvers.apart import is_worth_setting_apart, set_apart
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode import accuracy, rosenbrock
from tfgrads._solvers.ode.accuracy import Judge
from tfgrads._solvers.ode.checkpoints import Checkpoints
from tfgrads._solvers.ode.dormand_prince import Piece
from tfgrads._solvers.ode.forward import Path, Schedule
from tfgrads._solvers.ode.method import Trial
from tfgrads._solvers.ode.system import Inputs, System, Tensors, forever, still

_STRETCH = 1.5  # A step this much longer than planned is still tried whole.
# A stiff step's slope in a fast state is off by a multiple of h². With few dampings, steps of
# middling size fail where longer ones pass, and the sweep is caught among very short ones.
_DAMPINGS = 12


class _Position(NamedTuple):
    """Where the sweep is, and the gradients of all that comes later."""

    k: tf.Tensor  # The step that the time lies in, or at the end of.
    t: tf.Tensor
    index: tf.Tensor  # Of the last time whose gradient is still to be collected.
    splits: tf.Tensor  # Since the last such time.
    adjoint: Tensors
    in_parameters: Tensors
    in_stops: Tensors


class _Plan(NamedTuple):
    size: tf.Tensor
    is_new: tf.Tensor  # Whether this step has not been tried yet.
    judge: Judge


class BackwardSweep:
    """The sweep over `path`, for the gradients `upstream` of the lanes of the states."""

    def __init__(self, system: System, path: Path, inputs: Inputs, upstream: Tensors) -> None:
        self._system, self._path, self._inputs, self._upstream = system, path, inputs, upstream
        self._operands, self._schedule = system.operands(inputs), Schedule(inputs.times[0])
        self._stop_count: Any = dimensions(inputs.stops[0])[0]
        self._checkpoints = Checkpoints(
            path.counts[-1], system.max_steps, self._stop_count, inputs.y0[0]
        )
        self._is_small = is_worth_setting_apart(inputs.y0 + inputs.parameters)
        scales, sizes = inputs.scales(), [max_norm(finite_part(g)) for g in upstream]
        # Lane i of the state feeds each lane j that differentiates it further.
        self._scales = [
            tf.reduce_max([size * scales[j - i] for j, size in enumerate(sizes) if j & i == i])
            for i in range(len(sizes))
        ]

    def run(self) -> tuple[Tensors, Outcome]:
        """A gradient for each of the flat inputs."""
        times, y0, stops, parameters = self._inputs
        count, most = self._path.counts[-1], self._system.max_steps
        zeros = [list(map(tf.zeros_like, group)) for group in (y0, parameters, stops)]
        end, last = tf.gather(self._path.nodes, count), integer(self._schedule.length - 1)
        done, _, _, rows = loop(
            lambda at, *_: (at.k >= 0) & (at.splits <= most),
            self._attempt,
            _Position(count - 1, end, last, integer(0), *zeros),
            _Plan(forever(), tf.constant(True), Judge.strict()),
            self._checkpoints.start(y0),
            [stack_from(tf.zeros([], t.dtype), self._schedule.length) for t in times],
        )
        in_y0 = [a + g[0] for a, g in zip(done.adjoint, self._upstream, strict=True)]
        in_times = [stacked(r, times[0]) for r in rows]
        gradients = Inputs(in_times, in_y0, done.in_stops, done.in_parameters)
        return gradients.flat(), Outcome(Cause.TOO_MANY_STEPS.unless(done.k < 0), done.t)

    def _attempt(self, at: _Position, plan: _Plan, kept: Any, rows: Any) -> Any:
        node = tf.gather(self._path.nodes, at.k)
        remaining, least = tf.abs(at.t - node), 8 * limits(node)[0] * tf.abs(at.t)
        planned = tf.maximum(plan.size, least)
        is_whole = remaining <= _STRETCH * planned
        size = tf.where(is_whole, remaining, remaining / tf.math.ceil(remaining / planned))
        t = tf.where(is_whole, node, at.t - self._schedule.direction * size)

        def advance(i: tf.Tensor, y: Tensors) -> Tensors:
            t_next = tf.where(i < at.k, tf.gather(self._path.nodes, i + 1), t)
            bounds = self._bounds(i, tf.gather(self._path.nodes, i), t_next)
            start, end = bounds.ends
            return self._system.step(start, end, y, [], self._operands, bounds.window).y

        y, kept = self._checkpoints.recall(at.k, plan.is_new, ~is_whole, advance, kept)
        after, ratio, rows = self._pulled(at, t, is_whole, y, rows)
        accepted, factor, judge = plan.judge.verdict(ratio, size, self._system.control)
        accepted |= planned <= least
        size = tf.where(accepted, tf.maximum(plan.size, size * factor), size * factor)
        return choose(accepted, after, at), _Plan(size, accepted & is_whole, judge), kept, rows

    def _pulled(
        self, at: _Position, t: tf.Tensor, is_whole: tf.Tensor, y: Tensors, rows: Any
    ) -> tuple[_Position, tf.Tensor, Any]:
        """The position after going back to the state y at t, and the error ratio of doing so."""
        bounds = self._bounds(at.k, t, at.t)
        retaken: Callable[[], Trace] = functools.partial(self._retaken, bounds, y)
        # Gradients can be taken only of ops in the same computation.
        retaken = retaken if self._is_small else functools.cache(retaken)
        if self._system.lands:
            # Of several equal stops, each ends a step of its own.
            index = at.index - tf.cast(bounds.at_stop[1], tf.int32)
            landed = [a + g[at.index] for a, g in zip(at.adjoint, self._upstream, strict=True)]
            adjoint = choose(bounds.at_stop[1], landed, at.adjoint)
            in_piece: Tensors = []
        else:
            is_first, adjoint = tf.equal(at.k, 0) & is_whole, at.adjoint
            piece = retaken().output.piece
            index, in_piece, rows = self._collected(at.index, t, is_first, piece, rows)
        start = tf.stop_gradient(self._inputs.stops[0][0])
        pull = lambda: self._through(retaken(), adjoint, in_piece, at.in_parameters, start)
        earlier, totals, in_ends, ratio = set_apart(pull, at.k >= 0) if self._is_small else pull()
        in_stops, places = at.in_stops, tf.range(self._stop_count) - bounds.index
        for side, in_end in enumerate(in_ends):
            is_here = bounds.at_stop[side] & tf.equal(places, side)
            in_stops = _added(in_stops, [tf.where(is_here, g, tf.zeros_like(g)) for g in in_end])
        splits = tf.where(index < at.index, integer(0), at.splits + tf.cast(~is_whole, tf.int32))
        k = at.k - tf.cast(is_whole, tf.int32)
        return _Position(k, t, index, splits, earlier, totals, in_stops), ratio, rows

    def _retaken(self, bounds: "_Bounds", y: Tensors) -> Trace:
        """A trial of the step, from the lanes of the state, the operands and its two ends."""

        def step(point: list[Tensors]) -> Trial:
            y, operands, t, t_next = point
            return self._system.step(
                t, t_next, y, [], operands, bounds.window, is_differentiated=True
            )

        return Trace(step, [y, self._operands, *bounds.ends], taped=False)

    def _through(
        self, step: Trace, adjoint: Tensors, in_piece: Tensors, totals: Tensors, start: tf.Tensor
    ) -> Any:
        """The gradients in the step's state, parameters and two ends, and their error ratio."""
        trial, lanes, control = step.output, len(adjoint), self._system.control
        sources, ends = step.inputs[: -2 * lanes], step.inputs[-2 * lanes :]
        found = step.pull_between(trial.y + trial.piece, step.inputs, adjoint + in_piece)
        earlier = filled(found[:lanes], adjoint)
        summed = _added(totals, found[lanes : len(sources)])
        in_ends = filled(found[len(sources) :], ends)
        h = ends[lanes] - ends[0]
        weights = _with_interpolated(adjoint, in_piece, h) if in_piece else adjoint
        errors = [dense(g, None) for g in step.pull_between(trial.error, sources, weights)]
        if trial.damping:
            errors = _damped(errors, step, tf.abs((ends[0] - start) / h), control)
        groups, ratios = (weights + totals, earlier + summed, errors), []
        for i, scale in enumerate(self._scales):
            before, after, error = (_lane(x, i, lanes) for x in groups)
            ratios.append(accuracy.error_ratio(before, after, error, scale, control))
        return earlier, summed, (in_ends[:lanes], in_ends[lanes:]), tf.reduce_max(ratios)

    def _collected(
        self, index: tf.Tensor, t: tf.Tensor, is_first: tf.Tensor, piece: Tensors, rows: Any
    ) -> Any:
        """The gradient in the interpolant from the times after t, and theirs written to `rows`."""

        def collect(index: Any, sums: Tensors, rows: Any) -> Any:
            time = [tf.gather(x, index) for x in self._inputs.times]
            trace = Trace(lambda x: self._system.interpolated(*x), [time, piece], taped=False)
            found = trace.pull([tf.gather(g, index) for g in self._upstream])
            rows = written(rows, index, filled(found[: len(time)], time))
            return index - 1, _added(sums, found[len(time) :]), rows

        is_inside = lambda i, *_: (i > 0) & (is_first | ~self._schedule.is_due(i, t))
        return loop(is_inside, collect, index, list(map(tf.zeros_like, piece)), rows)

    def _bounds(self, k: tf.Tensor, t: tf.Tensor, t_next: tf.Tensor) -> "_Bounds":
        """For a part of step k. Only an end that is a stop moves with the inputs."""
        nodes, counts, stops = self._path.nodes, self._path.counts, self._inputs.stops
        index = 0 if counts.shape[0] == 2 else tf.reduce_sum(tf.cast(counts[1:] <= k, tf.int32))
        at_stop, ends = [], []
        for side, time in enumerate((t, t_next)):
            is_outer = tf.equal(k + side, tf.gather(counts, index + side))
            at_stop.append(is_outer & tf.equal(time, tf.gather(nodes, k + side)))
            moving = [time, *(tf.gather(x, index + side) for x in stops[1:])]
            ends.append(choose(at_stop[-1], moving, still(time, stops)) if stops[1:] else moving)
        return _Bounds(index, at_stop, ends, self._system.window(stops[0], index))


class _Bounds(NamedTuple):
    index: Any  # Of the stop before.
    at_stop: Tensors
    ends: list[Tensors]
    window: Any


def _with_interpolated(adjoint: Tensors, in_piece: Tensors, h: tf.Tensor) -> Tensors:
    """The weight of a step's error. An interpolated state's grows as the mean slope's does."""
    in_mean = in_piece[Piece._fields.index("mean_slope") :: len(Piece._fields)]
    h = tf.cast(h, adjoint[0].dtype)
    return [a + tf.math.divide_no_nan(g, h) for a, g in zip(adjoint, in_mean, strict=True)]


def _damped(errors: list[Any], step: Trace, elapsed: tf.Tensor, control: Control) -> list[Any]:
    """The errors of a stiff step's gradient, after some implicit Euler steps further back.

    Moving a parameter or a fast state alone starts a transient. No step resolves it and none needs
    to, as the errors cancel in the steps before, of which there is room for `elapsed`. Euler's
    method also damps oscillations, so what two of its steps leave must at least be below √rtol.
    """
    sources, damping = step.inputs, step.output.damping
    errors, transposed = list(errors), tf.transpose(damping[0])
    count = tf.cast(tf.minimum(finite_part(elapsed) / rosenbrock.GAMMA, _DAMPINGS), tf.int32)

    def damp(i: tf.Tensor, error: tf.Tensor, total: tf.Tensor, second: tf.Tensor) -> Any:
        error = shaped_like(dot(transposed, error), error)
        return i + 1, error, shaped_like(total + error, total), choose(i < 2, error, second)

    for lane, change in reversed(list(enumerate(damping[1::2]))):
        [first] = filled([errors[lane]], [sources[lane]])
        start = integer(0), first, tf.zeros_like(first), first
        _, last, total, second = loop(lambda i, *_: i < count, damp, *start)
        share = math.sqrt(control.rtol or control.atol)
        errors[lane] = tf.maximum(tf.abs(last), share * tf.abs(second))
        others = [i for i, e in enumerate(errors) if i != lane and e is not None]
        passed = step.pull_between([change], [sources[i] for i in others], [total])
        for i, error in zip(others, _added([errors[i] for i in others], passed), strict=True):
            errors[i] = error
    return errors


def _lane(tensors: list[Any], index: int, lanes: int) -> list[Any]:
    """Of the lanes of a state followed by those of the parameters."""
    each = len(tensors) // lanes - 1
    return [tensors[index], *tensors[lanes + index * each :][:each]]


def _added(totals: Tensors, terms: list[Any]) -> Tensors:
    pairs = zip(totals, terms, strict=True)
    return [x if term is None else shaped_like(x + dense(term, None), x) for x, term in pairs]
