"""Events: a switch changes its level, the time passes one of `jumps`, or an impulse acts.

Each has a *guard*, whose *margin* is positive before it. A *mode* holds the levels of the switches,
and then a 1 for each impulse and jump that has passed. Events that coincide pass one by one, so
each gets the derivative that is its own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, with_row
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._solvers.ode.clock import direction_of
from tfgrads._solvers.ode.equation import Equation
from tfgrads._solvers.ode.switches import Reading


class Side(NamedTuple):
    """The field on one side of a passage is f in this mode, this much later."""

    offset: tf.Tensor
    mode: Any


class Passage(NamedTuple):
    """An instant at which the state becomes `apply(y, p)`: an event, the start or an output.

    Attributes:
        margin: is 0 at that instant, as a function of (t, y, p). None if nothing moves the instant.
        before, after: None where the state stands still, before the start and after an output.
    """

    apply: Callable[[tf.Tensor, Tensors], tf.Tensor]
    margin: Callable[[tf.Tensor, tf.Tensor, Tensors], tf.Tensor] | None
    before: Side | None
    after: Side | None


class Guards(NamedTuple):
    """Vectors with an entry for each guard, in the order in which tied events pass."""

    margin: tf.Tensor
    rounding: tf.Tensor  # Of the margin.
    place: tf.Tensor  # In the mode, which gets the value `target` there.
    target: tf.Tensor
    is_timed: tf.Tensor
    is_scheduled: tf.Tensor


class Events:
    """Those of an equation at the parameters p."""

    def __init__(self, equation: Equation, p: Tensors) -> None:
        self.equation, self.p = equation, p
        given = equation.given(p)
        self.direction = direction_of(given.times)
        self.schedule = tf.stop_gradient(tf.concat([given.doses, given.jumps], 0))
        self.dose_count: Any = dimensions(given.doses)[0]

    def first_mode(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        _, readings = self._read(t, y, self.p, None)
        return _mode(readings, tf.cast(self.direction * (self.schedule - t) < 0, tf.float64))

    def has_passed(self, mode: tf.Tensor) -> tf.Tensor:
        """For each scheduled time."""
        return mode[self._first_scheduled(mode) :] > 0

    def guards(self, t: tf.Tensor, y: tf.Tensor, p: Tensors, mode: tf.Tensor) -> Guards:
        switches, given = self.equation.switches, self.equation.given(p)
        groups: tuple[list[Guards], list[Guards]] = [], []
        offset = 0

        def guards(margin: Any, rounding: Any, target: Any, *truths: bool) -> Guards:
            margin = tf.reshape(margin, [-1])
            [size], flat = dimensions(margin), lambda x: tf.reshape(x, [-1])
            filled = [tf.fill([size], truth) for truth in truths]
            return Guards(margin, flat(rounding), offset + tf.range(size), flat(target), *filled)

        for switch, (x, rounding, level, b) in zip(
            switches.located, self._read(t, y, p, mode)[1], strict=True
        ):
            low, high = switch.kind.edges(level, b)
            sides = zip((x - low, high - x), switch.kind.neighbours(level), strict=True)
            # A switch may come to rest when one that it reads passes, and so goes before that.
            own = [guards(margin, rounding, to, switch.is_timed, False) for margin, to in sides]
            groups[switch.is_timed][:0] = own
            offset += dimensions(own[0].margin)[0]
        scheduled = []
        for times in (given.doses, given.jumps):
            [size] = dimensions(times)
            margin = replace_where(mode[offset:][:size] > 0, self.direction * (times - t), math.inf)
            scheduled.append(guards(margin, tf.zeros_like(times), tf.ones_like(times), True, True))
            offset += size
        # What f hides changes at the first event of an instant, and must count for the jump.
        doses, jumps = scheduled
        rest = [*groups[0], *groups[1], doses]
        ordered = [jumps, *rest] if switches.hides_time else [*rest, jumps]
        return Guards._make(tf.concat(list(x), 0) for x in zip(*ordered, strict=True))

    def rates(self, t: tf.Tensor, y: tf.Tensor, mode: tf.Tensor, *moves: Tensors) -> Any:
        """The guards, and for each move of (t, y) the change in their margins."""
        found: list[Guards] = []

        def margins(point: Tensors) -> tf.Tensor:
            found.append(self.guards(point[0], point[1], self.p, mode))
            return found[0].margin

        trace = Trace(margins, [t, y], taped=False)
        return found[0], *(trace.pushforward(move)[0] for move in moves)

    def passage(
        self, t: tf.Tensor, y: tf.Tensor, mode: tf.Tensor, guard: tf.Tensor, side: tf.Tensor
    ) -> tuple[Passage, tf.Tensor]:
        """The event of one guard, and the mode after it.

        `side` is −1 for the first event of an instant, 1 for a later one, and 0 at the start.
        """
        equation, guards = self.equation, self.guards(t, y, self.p, mode)
        place = tf.gather(guards.place, guard)

        def apply(y: tf.Tensor, p: Tensors) -> tf.Tensor:
            if not equation.has_impulses:
                return y
            dose = tf.clip_by_value(place - self._first_scheduled(mode), 0, self.dose_count - 1)
            after = shaped_like(equation.call("apply", tf.cast(dose, tf.float64), y, p), y)
            is_alone = not (equation.has_jumps or equation.switches.located)
            return after if is_alone else choose(self.is_dose(place, mode), after, y)

        flipped = with_row(mode, place, tf.gather(guards.target, guard))
        _, before = self._read(t, y, self.p, mode)
        _, after = self._read(t, apply(y, self.p), self.p, flipped, before)
        settled = shaped_like(_mode(after, flipped[self._first_scheduled(mode) :]), mode)
        # Stock's gradient of a gather is sparse, and has shapes that XLA cannot follow.
        is_own = tf.equal(tf.range(dimensions(guards.place)[0]), guard)
        margin = lambda t, y, p: tf.reduce_sum(
            keep_where(is_own, self.guards(t, y, p, mode).margin)
        )
        offset = self.direction * equation.clearance(t)
        return Passage(apply, margin, Side(side * offset, mode), Side(offset, settled)), settled

    def is_dose(self, place: tf.Tensor, mode: tf.Tensor) -> tf.Tensor:
        index = place - self._first_scheduled(mode)
        return (index >= 0) & (index < self.dose_count)

    def _first_scheduled(self, mode: tf.Tensor) -> Any:
        return dimensions(mode)[0] - dimensions(self.schedule)[0]

    def _read(self, t: tf.Tensor, y: tf.Tensor, p: Tensors, *levels: Any) -> Any:
        return self.equation.switches.read(self.equation.arguments(t, y, p), *levels)


def _mode(readings: list[Reading], passed: tf.Tensor) -> tf.Tensor:
    return tf.concat([*(tf.reshape(x.level, [-1]) for x in readings), passed], 0)
