"""The gradient from the adjoint equation, solved backwards in time beside the state."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import filled
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import all_finite, dot, limits, max_norm
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome, first_of, nan_unless
from tfgrads._solvers.ode import accuracy, adaptive, dormand_prince
from tfgrads._solvers.ode.lifts import traced_in
from tfgrads._solvers.ode.method import Field
from tfgrads._solvers.ode.path import Path
from tfgrads._solvers.ode.system import System

REPORTER = adaptive.REPORTER._replace(
    stage="The backward solve of odeint (which the direct adjoint does without)"
)


class _Progress(NamedTuple):
    t: tf.Tensor
    state: tf.Tensor
    slope: tf.Tensor
    size: tf.Tensor
    count: tf.Tensor
    cause: tf.Tensor


def backsolve(
    system: System, p: Tensors, path: Path, states: tf.Tensor, g: tf.Tensor, *, control: Control
) -> tuple[Tensors, Outcome]:
    """`sweep`, for a plain equation without events.

    With the adjoint a, it solves y′ = f, a′ = −a ∂f/∂y and b′ = −a ∂f/∂θ from each time to the
    one before, where y restarts from the forward solution.
    """
    equation, states, g, peak = system.equation, states[:, 0], g[:, 0], path.peak[0]
    (times, y0, *_), values = equation.given(p), equation.closure.values(p)
    places = [i for i in system.swept or () if i < equation.places.times]
    parameters = [values[i] for i in places]
    layout = Layout([y0, y0, *parameters], y0.dtype)
    [width], [length] = dimensions(y0), dimensions(times)
    # The equation is linear in g, and tolerances should not depend on how the loss is scaled.
    is_finite = all_finite(g)
    [scale] = nan_unless(is_finite, [max_norm(g)])
    g = choose(is_finite, tf.math.divide_no_nan(g, scale), tf.zeros_like(g))
    one = tf.ones([], y0.dtype)
    effect = max_norm(tf.reduce_sum(tf.abs(g * states), 1))
    unit = peak if control.follows_scale else one
    floors = [control.atol * unit, *accuracy.floors(control, one, one, peak, parameters, effect)]
    floor = tf.concat(list(map(_for_each_number, floors, [y0, y0, *parameters])), 0) + limits(y0)[1]
    # Where the flow contracts, the way back is unstable and can end on another trajectory.
    rtol = max(equation.control.rtol, control.rtol)
    allowed = max(0.02, 100 * rtol) * peak + 1000 * max(equation.control.atol, control.atol) * unit

    @tf.function(autograph=False)
    def augmented(t: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        y, adjoint, *_ = layout.split(state)
        trace = traced_in(lambda y, p: equation.slope(t, y, p, ()), y, p, places)
        slopes = filled(trace.pull([-adjoint]), [y, *parameters])
        return shaped_like(layout.join([trace.output, *slopes]), state)

    def retreat(index: Any, state: tf.Tensor, size: Any, _: Any, in_times: Any) -> Any:
        _, adjoint, *totals = layout.split(state)
        t, t_before = times[index], times[index - 1]
        state = shaped_like(layout.join([states[index], adjoint + g[index], *totals]), state)
        begun = _Progress(t, state, augmented(t, state), size, integer(0), Cause.NONE.code)
        done = _integrated(augmented, begun, t_before, floor, width, control)
        y, earlier, *_ = layout.split(done.state)
        weight = tf.abs(earlier) * tf.abs(y - states[index - 1])
        is_close = tf.reduce_sum(weight) <= dot(
            tf.abs(earlier) + tf.abs(adjoint + g[index]), allowed
        )
        cause = first_of(done.cause, Cause.DRIFT.unless(is_close))
        in_time = tf.cast(dot(g[index], layout.split(begun.slope)[0]), times.dtype)
        in_times = tf.tensor_scatter_nd_add(in_times, [[index]], [in_time])
        return index - 1, done.state, done.size, Outcome(cause, done.t), in_times

    _, state, _, outcome, in_times = loop(
        lambda index, _, __, outcome, ___: (index > 0) & outcome.succeeded & path.outcome.succeeded,
        retreat,
        integer(length - 1),
        layout.join([y0, *map(tf.zeros_like, [y0, *parameters])]),
        tf.abs(times[-1] - times[0]) / tf.cast(tf.maximum(path.count, 1), times.dtype),
        Outcome(Cause.NONE.code, times[-1]),
        tf.zeros_like(times),
    )
    _, adjoint, *totals = layout.split(state * scale)
    in_start = tf.cast(-dot(adjoint, equation.slope(times[0], y0, p, ())), times.dtype)
    in_times = tf.tensor_scatter_nd_add(in_times * tf.cast(scale, times.dtype), [[0]], [in_start])
    found = dict(zip(places, totals, strict=True))
    found |= {equation.places.times: in_times, equation.places.y0: adjoint + scale * g[0]}
    return [found[i] if i in found else tf.zeros_like(p[i]) for i in system.swept or ()], outcome


def _integrated(
    field: Field, start: _Progress, end: tf.Tensor, floor: tf.Tensor, width: Any, control: Control
) -> _Progress:
    """Only the state and the adjoint, which have `width` entries each, need to stay finite."""

    def attempt(now: _Progress) -> list[_Progress]:
        least = adaptive.least_size(now.t, start.t, now.state, is_stiff=False)
        planned = adaptive.bounded(now.size, least, control)
        t_next, size, is_cut = adaptive.plan(now.t, end, planned)
        trial = dormand_prince.step(field, now.t, t_next, now.state, now.slope)
        tolerance = floor + control.rtol * tf.maximum(tf.abs(now.state), tf.abs(trial.y))
        ratios = tf.abs(trial.error) / tolerance
        # Where f has kinks the adjoint's slope jumps, and the worst entry would set every step.
        of_state, *others = tf.split(
            finite_part(ratios), [width, width, dimensions(ratios)[0] - 2 * width]
        )
        ratio = tf.reduce_max([max_norm(of_state), *map(_root_mean_square, others)])
        is_sound = all_finite((trial.y + ratios)[: 2 * width])
        ratio = choose(is_sound, ratio, tf.constant(math.inf, ratio.dtype))
        accepted, size_next = ratio <= 1, size * accuracy.growth(ratio)
        count = now.count + tf.cast(accepted, tf.int32)
        cause = choose(
            accepted | (size > least),
            Cause.MAYBE_STIFF.unless(count <= control.max_steps),
            adaptive.why_stuck(now.state[: 2 * width], ratio),
        )
        size_next = choose(accepted & is_cut, tf.maximum(planned, size_next), size_next)
        reached = choose(accepted, (t_next, trial.y, trial.slope), tuple(now[:3]))
        after = _Progress._make([*reached, size_next, count, cause])
        return [tf.nest.map_structure(shaped_like, after, now)]

    return loop(lambda now: tf.not_equal(now.t, end) & tf.equal(now.cause, 0), attempt, start)[0]


def _for_each_number(floor: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """As `Layout` has them: both parts of a complex number are side by side."""
    return tf.repeat(tf.broadcast_to(floor, tf.shape(like)), 1 + like.dtype.is_complex)


def _root_mean_square(ratios: tf.Tensor) -> tf.Tensor:
    """Over the entries that have any error, so that idle ones excuse nothing."""
    busy = tf.reduce_sum(tf.sign(ratios))
    return tf.sqrt(tf.reduce_sum(tf.square(tf.minimum(ratios, 1e10))) / tf.maximum(busy, 1.0))
