"""An equation together with its tangents, which are solved as one wider system.

So one solve and one backward sweep serve every order, and TensorFlow never differentiates a loop.
Every quantity is a list of *lanes*: its value, then its tangent, then the tangents of both, and so
on. A list of several tensors holds all of them for lane 0, then all for lane 1.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._calls.trace import Trace
from tfgrads._numerics.systems.vectors import max_norm
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Reporter
from tfgrads._solvers.ode import dormand_prince, rosenbrock
from tfgrads._solvers.ode.method import Field, Trial

Tensors = list[tf.Tensor]
Window = tuple[tf.Tensor, tf.Tensor] | None

REPORTER = Reporter("odeint", "The time reached is t =")
# A solve whose steps must also suit derivatives may take this many times `max_steps`.
ROOM_FOR_DERIVATIVES = 4


class Inputs(NamedTuple):
    """The lanes of what a solve depends on."""

    times: Tensors
    y0: Tensors
    stops: Tensors  # The start, the times that steps must land on, and the end.
    parameters: Tensors

    @classmethod
    def from_flat(cls, tensors: Sequence[tf.Tensor], order: int) -> "Inputs":
        each = len(tensors) >> order
        parameters = [x for i, x in enumerate(tensors) if i % each >= 3]
        return cls(*(list(tensors[i::each]) for i in range(3)), parameters)  # type: ignore[call-arg]

    def flat(self) -> Tensors:
        return [x for lane in range(len(self.y0)) for x in self.lane(lane)]

    def lane(self, index: int) -> Tensors:
        each = len(self.parameters) // len(self.y0)
        leading = self.times[index], self.y0[index], self.stops[index]
        return [*leading, *self.parameters[index * each : (index + 1) * each]]

    def scales(self) -> Tensors:
        """How large each lane would be for an indifferent equation. Tangents have no set size."""
        dtype = self.y0[0].dtype
        scales = [tf.ones([], dtype)]
        for lane in range(1, len(self.y0)):
            pairs = zip(self.lane(0), self.lane(lane), strict=True)
            sizes = [tf.cast(max_norm(tf.abs(d) / (1 + tf.abs(x))), dtype) for x, d in pairs]
            if rest := lane & (lane - 1):
                sizes.append(scales[rest] * scales[lane - rest])
            scales.append(tf.reduce_max(sizes))
        return scales


@dataclasses.dataclass(frozen=True)
class System:
    """An equation with `order` nested tangents.

    Args:
        equation: a closure of the field, and if stiff its linearization; or an eager field.
        lands: whether the times are the stops. Otherwise their states are interpolated.
        margin: if f may jump at the stops, the share of a stop's time by which f keeps clear of it.
    """

    equation: Closure | Field
    control: Control
    is_stiff: bool = False
    lands: bool = False
    margin: float = 0
    order: int = 0

    @property
    def max_steps(self) -> int:
        return self.control.max_steps * (ROOM_FOR_DERIVATIVES if self.order else 1)

    @property
    def too_many_steps(self) -> Cause:
        return Cause.TOO_MANY_STEPS if self.is_stiff else Cause.MAYBE_STIFF

    def in_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(self, *tensors)`, which eager solves of one traced equation trace once."""
        assert isinstance(self.equation, Closure)
        job = function, dataclasses.replace(self, equation=None)  # type: ignore[arg-type]
        return self.equation.in_graph(job, functools.partial(function, self))

    def operands(self, inputs: Inputs) -> Tensors:
        is_traced = isinstance(self.equation, Closure)
        return self.equation.operands(inputs.parameters) if is_traced else []  # type: ignore[union-attr]

    def window(self, stops: tf.Tensor, segment: Any) -> Window:
        """The times at which f shows what it is between this stop and the next."""
        if not self.margin:
            return None
        stops = tf.stop_gradient(stops)
        one, other = tf.gather(stops, segment), tf.gather(stops, segment + 1)
        low, high = tf.minimum(one, other), tf.maximum(one, other)
        clearance = lambda t: self.margin * tf.abs(t) + 1e-30
        high = tf.maximum(high - clearance(high), tf.minimum(stops[0], stops[-1]))
        return tf.minimum(low + clearance(low), high), high

    def functions(self, operands: Tensors, window: Window) -> list[Field]:
        """Of lane 0."""
        equation = self.equation
        if isinstance(equation, Closure):
            functions = equation.bind(operands[: len(equation.parameter_places)])
        else:
            functions = [equation]
        return [functools.partial(_confined, f, window) if window else f for f in functions]

    def slope(self, t: Tensors, y: Tensors, operands: Tensors, window: Window) -> Tensors:
        def slope(t: Tensors, y: Tensors, operands: Tensors) -> list[Tensors]:
            return [[self.functions(operands, window)[0](*t, *y)]]

        return self._lifted(slope)(t, y, operands)[0]

    def step(
        self,
        t: Tensors,
        t_next: Tensors,
        y: Tensors,
        slope: Tensors,
        operands: Tensors,
        window: Window,
        is_differentiated: bool = False,
    ) -> Trial:
        def step(t: Tensors, t_next: Tensors, y: Tensors, slope: Tensors, operands: Tensors) -> Any:
            field, *linearized = self.functions(operands, window)
            if self.is_stiff:
                order = self.order + is_differentiated
                trial = rosenbrock.step(field, linearized[0], t[0], t_next[0], y[0], order)
            else:
                trial = dormand_prince.step(field, t[0], t_next[0], y[0], slope)
            trial.y[0].set_shape(y[0].shape)
            return trial

        return Trial(*self._lifted(step)(t, t_next, y, slope, operands))

    def interpolated(self, time: Tensors, piece: Tensors) -> Tensors:
        read = lambda time, piece: [[dormand_prince.Piece(*piece).at(*time)]]
        return self._lifted(read)(time, piece)[0]

    def _lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A map of lists of tensors, as the map of their lanes."""
        for _ in range(self.order):
            function = functools.partial(_with_tangents, function)
        return function


def still(t: tf.Tensor, like: Tensors) -> Tensors:
    """The lanes of a time that no input moves."""
    return [t, *[tf.zeros([], t.dtype)] * (len(like) - 1)]


def forever() -> tf.Tensor:
    return tf.constant(math.inf, tf.float64)


def _confined(f: Field, window: tuple[tf.Tensor, tf.Tensor], t: tf.Tensor, y: tf.Tensor) -> Any:
    fixed = tf.stop_gradient(t)
    return f(tf.minimum(tf.maximum(fixed, window[0]), window[1]) + (t - fixed), y)


def _with_tangents(function: Callable[..., Any], *groups: Tensors) -> list[Tensors]:
    points = [list(group[: len(group) // 2]) for group in groups]
    trace = Trace(lambda points: list(function(*points)), points, taped=False)
    pushed = iter(trace.pushforward([x for group in groups for x in group[len(group) // 2 :]]))
    return [group + [next(pushed) for _ in group] for group in trace.output]
