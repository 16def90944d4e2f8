"""An equation together with its derivatives, as one wider equation of the same kind.

So one solve and one backward sweep serve every order, and TensorFlow never differentiates a loop.
Outside this module the state is a matrix, with a row for each lane or for each row of one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._numerics.systems.vectors import max_norm
from tfgrads._solvers.ode import dormand_prince, rosenbrock
from tfgrads._solvers.ode.clock import direction_of
from tfgrads._solvers.ode.equation import Equation
from tfgrads._solvers.ode.events import Passage, Side
from tfgrads._solvers.ode.lifts import Lanes, OfLanes, Rows, Tangent
from tfgrads._solvers.ode.method import Field, Trial

OfState = Callable[[tf.Tensor, Tensors], tf.Tensor]
Passing = Callable[[Passage, tf.Tensor, tf.Tensor, Tensors], OfState]


class Ends(NamedTuple):
    """Of a stiff step."""

    t: tf.Tensor
    t_next: tf.Tensor
    y: tf.Tensor
    y_next: tf.Tensor

    def at(self, _: tf.Tensor) -> tf.Tensor:
        """Stiff steps land on the times that are asked for."""
        return self.y_next


@dataclasses.dataclass(frozen=True)
class System:
    """An equation with these lifts, innermost first. `swept` holds the places of the parameters
    in which a backward sweep may differentiate it, or None."""

    equation: Equation
    lifts: tuple[Tangent | Rows, ...] = ()
    swept: tuple[int, ...] | None = None

    def changed(self, **changes: Any) -> "System":
        """With the switches that its order then calls for."""
        system = dataclasses.replace(self, **changes)
        equation = dataclasses.replace(system.equation, kinks=system.order > 1)
        return dataclasses.replace(system, equation=equation)

    @property
    def order(self) -> int:
        return sum(isinstance(x, Tangent) for x in self.lifts) + (self.swept is not None)

    @functools.cached_property
    def depths(self) -> list[Any]:
        """For each lane, the order of its derivative, or an array of that for its rows."""
        depths: list[Any] = [0]
        for lift in self.lifts:
            if isinstance(lift, Tangent):
                depths += [depth + 1 for depth in depths]
            else:
                depths[1:] = [np.full(len(lift.table), depth) for depth in depths[1:]]
        return depths

    @property
    def height(self) -> int:
        """The number of rows in its state."""
        return sum(map(np.size, self.depths))

    @property
    def rows(self) -> Rows:
        """A plain equation has one row, of order 0."""
        return next((x for x in self.lifts if isinstance(x, Rows)), Rows())

    def rows_in(self, wider: "System") -> list[int]:
        """Where its rows are in the state of a system whose `Rows` widen its own."""
        places = [wider.rows.table.index(row + row[-1:]) for row in self.rows.table if row]
        lanes = range(len(self.depths) - 1)
        return [0, *(1 + lane * len(wider.rows.table) + i for lane in lanes for i in places)]

    def moves(self, place: int) -> bool:
        """Whether any of its derivatives is in this parameter."""
        moving = [x.moving for x in self.lifts if isinstance(x, Tangent)]
        return any(place in places for places in (*moving, self.swept or ()))

    def shared(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(self, p, *tensors)` for the values p. Solves of one equation trace it once."""
        closure = self.equation.closure
        unbound = dataclasses.replace(self.equation, closure=None, programs=None)  # type: ignore[arg-type]
        run = lambda p, *tensors: function(self, closure.operands(p), *tensors)
        return closure.in_graph((function, unbound, self.lifts, self.swept), run, everywhere=True)

    def scales(self, p: Tensors, dtype: tf.DType) -> tf.Tensor:
        """A column of how large each row would be for an indifferent equation."""
        values = self.equation.closure.values(p)

        def lanes(system: System, p: Tensors) -> Lanes:
            if not system.lifts:
                return [tf.ones([1], dtype)]
            lift, inner = system.lifts[-1], functools.partial(lanes, system._inner)
            if isinstance(lift, Rows):
                return lift.lifted(lambda _, p: [inner(p)], [p[0]], p, True)[0]
            count = len(p) - len(lift.moving)
            pairs = zip(lift.moving, p[count:], strict=True)
            sizes = [tf.cast(max_norm(tf.abs(d) / (1 + tf.abs(p[i]))), dtype) for i, d in pairs]
            size, found = tf.reduce_max([tf.zeros([], dtype), *sizes]), inner(p[:count])
            return [*found, *(size * x for x in found)]

        return _joined(lanes(self, values))

    def field(self, p: Tensors) -> Callable[[Any], Field]:
        """The field in each mode, as a function that is traced once for all its calls."""

        @functools.partial(tf.function, autograph=False)
        def slope(t: tf.Tensor, y: tf.Tensor, mode: Any) -> tf.Tensor:
            return shaped_like(_joined(self._slope(t, self._split(y), p, mode)), y)

        return lambda mode: lambda t, y: slope(t, y, mode)

    def step(
        self,
        field: Field,
        t: tf.Tensor,
        t_next: tf.Tensor,
        y: tf.Tensor,
        p: Tensors,
        mode: Any,
        slope: Any = (),
    ) -> Trial:
        """`slope` may hold the field at the start."""
        window = self.window(t, t_next, p)
        if not self.equation.is_stiff:
            return dormand_prince.step(lambda t, y: field(window(t), y), t, t_next, y, slope)
        *groups, resolvent = self._stiff_step(t, lambda _: t_next, window, y, p, mode)
        y_next, error, change = (shaped_like(_joined(lanes), y) for lanes in groups)
        return Trial(y_next, error, (), Ends(t, t_next, y, y_next), (resolvent[0], change))

    def window(
        self, t: tf.Tensor, t_next: tf.Tensor, p: Tensors
    ) -> Callable[[tf.Tensor], tf.Tensor]:
        """Maps the times of a step to those at which f shows its side of any event at an end."""
        if not self.equation.has_events:
            return lambda time: time
        direction = direction_of(self.equation.given(p).times)
        first, last = (direction * x for x in (t, t_next))
        first, last = first + self.equation.clearance(t), last - self.equation.clearance(t_next)

        def confined(time: tf.Tensor) -> tf.Tensor:
            fixed = tf.stop_gradient(time)
            return direction * tf.maximum(tf.minimum(direction * fixed, last), first) + (
                time - fixed
            )

        return confined

    def start(self, p: Tensors, mode: Any) -> tuple[Passage, tf.Tensor, tf.Tensor]:
        """The passage from nothing to y0, its time, and the state before it."""
        given = self.equation.given
        t, y0 = tf.stop_gradient(given(p).times[0]), given(p).y0
        offset = direction_of(given(p).times) * self.equation.clearance(t)
        after = Side(offset * float(self.equation.has_events), mode)
        passage = Passage(lambda _, p: given(p).y0, self._margin_of_output(0), None, after)
        return passage, t, tf.zeros([self.height, *dimensions(y0)], y0.dtype)

    def output(self, piece: Any, index: Any, p: Tensors, mode: Any, passing: Passing) -> Any:
        """The state at one of the times, as a function of a step's piece and of p."""
        times = lambda p: tf.gather(self.equation.given(p).times, index)
        time, margin = times(p), self._margin_of_output(index)
        if not margin:
            return lambda piece, _: piece.at(time)
        window = self.window(piece.t, piece.t_next, p)
        if self.equation.is_stiff:
            # A stiff f magnifies the error of the state, so it cannot give the slope in the time.
            return lambda x, p: _joined(self._stiff_step(piece.t, times, window, x.y, p, mode)[0])
        passage = Passage(lambda y, _: y, margin, Side(window(time) - time, mode), None)
        passed = passing(passage, time, piece.at(time), p)
        return lambda piece, p: passed(piece.at(time), p)

    def passing(self, passage: Passage, t: tf.Tensor, *_: Any) -> OfState:
        """The state after a passage at the time t."""
        return lambda y, p: shaped_like(_joined(self._passed(passage, t, self._split(y), p)), y)

    def passing_nearby(self, passage: Passage, t: tf.Tensor, y: tf.Tensor, p: Tensors) -> OfState:
        """`passing`, with the first derivative at (y, p) that a change of its time brings."""
        near, slopes = self._near(passage, t, self._split(y), p), None
        if passage.margin and passage.after:
            after = self._passed(passage, t, self._split(y), p)
            slopes = _joined(self._on_side(passage.after, t, after, p))

        def passed(y: tf.Tensor, p: Tensors) -> tf.Tensor:
            after, [delay] = near(self._split(y), p)
            return shaped_like(
                _joined(after) if slopes is None else _joined(after) - delay * slopes, y
            )

        return passed

    @property
    def _inner(self) -> "System":
        return dataclasses.replace(self, lifts=self.lifts[:-1], swept=())

    def _lifted(self, function: OfLanes, y: Lanes, p: Tensors) -> list[Lanes]:
        """From a function of the inner system."""
        lift = self.lifts[-1]
        if isinstance(lift, Rows):
            return lift.lifted(function, y, p, is_final=self.swept is None)
        return lift.lifted(function, y, p)

    def _everywhere(self, function: OfLanes, y: Lanes, p: Tensors) -> list[Lanes]:
        """From a function of the plain equation."""
        if not self.lifts:
            return function(y, p)
        return self._lifted(functools.partial(self._inner._everywhere, function), y, p)

    def _slope(self, t: tf.Tensor, y: Lanes, p: Tensors, mode: Any) -> Lanes:
        return self._everywhere(lambda y, p: [[self.equation.slope(t, y[0], p, mode)]], y, p)[0]

    def _stiff_step(
        self, t: tf.Tensor, end: Any, window: Any, y: tf.Tensor, p: Tensors, mode: Any
    ) -> list[Lanes]:
        """The step is differentiated, and not f, so that only the plain Jacobian is inverted."""

        def step(y: Lanes, p: Tensors) -> list[Lanes]:
            field = lambda t, y: self.equation.slope(window(t), y, p, mode)
            linearized = self.equation.linearized(window(t), y[0], p, mode)
            resolve = lambda matrix: self.equation.matrices.resolve(matrix, self.order)
            return [[x] for x in rosenbrock.step(field, linearized, t, end(p), y[0], resolve)]

        return self._everywhere(step, self._split(y), p)

    def _passed(self, passage: Passage, t: tf.Tensor, y: Lanes, p: Tensors) -> Lanes:
        if not self.lifts:
            return [passage.apply(y[0], p)]
        lift, inner = self.lifts[-1], self._inner
        if isinstance(lift, Rows):
            return self._lifted(lambda y, p: [inner._passed(passage, t, y, p)], y, p)[0]
        point, fixed = lift.point(y, p)
        after, (_, delay) = lift.lifted(inner._near(passage, t, point, fixed), y, p)
        values, tangents = after[: len(point)], after[len(point) :]
        if passage.margin and passage.after:
            slopes = inner._on_side(passage.after, t, values, fixed)
            tangents = [x - delay * slope for x, slope in zip(tangents, slopes, strict=True)]
        return values + tangents

    def _near(self, passage: Passage, t: tf.Tensor, y: Lanes, p: Tensors) -> OfLanes:
        """For a neighbouring solution: its state after the passage, and how much later that comes.

        Both are right to first order, as each lift needs them (Hiskens and Pai, "Trajectory
        sensitivity analysis of hybrid systems", 2000).
        """
        dtype, margin = y[0].dtype, passage.margin
        if margin is None:
            return lambda y, p: [self._passed(passage, t, y, p), [tf.zeros([], dtype)]]
        slopes = self._on_side(passage.before, t, y, p)
        trace = Trace(lambda point: margin(point[0], point[1], p), [t, y[0]], taped=False)
        [rate] = trace.pushforward([tf.ones_like(t), slopes[0]])

        def nearby(y: Lanes, p: Tensors) -> list[Lanes]:
            delay = tf.math.divide_no_nan(trace.output - margin(t, y[0], p), rate)
            short = tf.cast(delay, dtype)
            y = [x + short * slope for x, slope in zip(y, slopes, strict=True)]
            return [self._passed(passage, t + delay, y, p), [short]]

        return nearby

    def _on_side(self, side: Side | None, t: tf.Tensor, y: Lanes, p: Tensors) -> Lanes:
        return (
            self._slope(t + side.offset, y, p, side.mode) if side else list(map(tf.zeros_like, y))
        )

    def _margin_of_output(self, index: Any) -> Any:
        if not self.moves(self.equation.places.times):
            return None
        return lambda t, _, p: tf.gather(self.equation.given(p).times, index) - t

    def _split(self, y: tf.Tensor) -> Lanes:
        sizes = [np.size(depth) for depth in self.depths]
        parts = tf.split(y, sizes) if sizes[1:] else [y]
        return [
            x if np.ndim(d) else tf.squeeze(x, 0) for x, d in zip(parts, self.depths, strict=True)
        ]


def _joined(lanes: Lanes) -> tf.Tensor:
    parts = [x if x.shape.rank == 2 else tf.expand_dims(x, 0) for x in lanes]
    return tf.concat(parts, 0) if parts[1:] else parts[0]
