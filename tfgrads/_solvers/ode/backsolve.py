"""The gradient from the adjoint equation, solved backwards in time beside the state."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfgrads._calls.closure import trace
from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import filled
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._numerics.systems.vectors import all_finite, dot, max_norm
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome, nan_unless
from tfgrads._solvers.ode import adaptive
from tfgrads._solvers.ode.adaptive import Progress, Stepper
from tfgrads._solvers.ode.forward import Path
from tfgrads._solvers.ode.system import REPORTER, Inputs, System

_REPORTER = REPORTER._replace(
    stage="The backward solve of odeint (which the direct adjoint does without)"
)


def backsolve(
    states: tf.Tensor, control: Control, system: System, path: Path, inputs: Inputs, g: tf.Tensor
) -> list[tf.Tensor]:
    """A gradient for each of the flat inputs. Any stop must be among the times.

    With the adjoint a, it solves y′ = f, a′ = −a ∂f/∂y and b′ = −a ∂f/∂θ from each time to the
    one before, where y restarts from the forward solution.
    """
    [times], [y0], [stops], parameters = inputs
    operands, zeros = system.operands(inputs), list(map(tf.zeros_like, parameters))
    layout = Layout([y0, y0, *parameters], y0.dtype)
    [width], [length] = dimensions(y0), dimensions(times)
    # The equation is linear in g, and tolerances should not depend on how the loss is scaled.
    is_finite = all_finite(g)
    [scale] = nan_unless(is_finite, [max_norm(g)])
    g = choose(is_finite, tf.math.divide_no_nan(g, scale), tf.zeros_like(g))

    def augmented(t: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        y, adjoint, *_ = layout.split(state)
        field = lambda sources: system.functions(sources[1:], None)[0](t, sources[0])
        trace = Trace(field, [y, *operands], taped=False)
        return layout.join([trace.output, *filled(trace.pull([-adjoint]), [y, *parameters])])

    def norm(ratios: tf.Tensor) -> tf.Tensor:
        # Where f has kinks the adjoint's slope jumps, and the worst entry would set every step.
        of_state, *others = tf.split(ratios, [width, width, dimensions(ratios)[0] - 2 * width])
        return tf.reduce_max([max_norm(of_state), *map(_root_mean_square, others)])

    first = layout.join([y0, tf.zeros_like(y0), *zeros])
    [field] = trace([augmented], times[0], first)[0].functions
    back = dataclasses.replace(system, equation=field, control=control)

    def retreat(index: Any, state: tf.Tensor, size: Any, _: Any, in_times: Any) -> Any:
        _, adjoint, *totals = layout.split(state)
        adjoint += g[index]
        t, t_before, window = times[index], times[index - 1], back.window(times, index - 1)
        state = layout.join([states[index], adjoint, *totals])
        attempt = lambda now, t_next: (back.step(now.t, t_next, now.y, now.slope, [], window), None)
        stepper = Stepper(back, attempt, t, [t_before], back.max_steps, None, norm, 2 * width)
        begun = Progress.at_start([t], [state], size, Cause.NONE.code)
        begun = stepper.restart(begun, back.slope([t], [state], [], window))
        [done] = loop(Progress.is_under_way, lambda now: stepper.attempt(now)[:1], begun)
        y, earlier, *_ = layout.split(done.y[0])
        weight = tf.abs(earlier) * tf.abs(y - states[index - 1])
        # Where the flow contracts, the way back is unstable and can end on another trajectory.
        rtol, atol = max(system.control.rtol, control.rtol), max(system.control.atol, control.atol)
        allowed = max(0.02, 100 * rtol) * path.peak + 1000 * atol
        is_close = tf.reduce_sum(weight) <= dot(tf.abs(earlier) + tf.abs(adjoint), allowed)
        outcome = Outcome(tf.where(done.arrived, Cause.DRIFT.unless(is_close), done.cause), *done.t)
        # The gradient in each end of this interval is the adjoint times f on the inside of that
        # end.
        at_start = system.slope([t_before], [states[index - 1]], operands, window)[0]
        changes = [-dot(earlier, at_start), dot(adjoint, layout.split(begun.slope[0])[0])]
        in_times = tf.tensor_scatter_nd_add(
            in_times, [[index - 1], [index]], tf.cast(tf.stack(changes), times.dtype)
        )
        return index - 1, done.y[0], done.size, outcome, in_times

    _, state, _, outcome, in_times = loop(
        lambda index, _, __, outcome, ___: (index > 0) & outcome.succeeded & path.outcome.succeeded,
        retreat,
        integer(length - 1),
        first,
        tf.abs(times[-1] - times[0]) / tf.cast(tf.maximum(path.counts[-1], 1), times.dtype),
        Outcome(Cause.NONE.code, times[-1]),
        tf.zeros_like(times),
    )
    in_y0 = (layout.split(state)[1] + g[0]) * scale
    gradients = [in_times * tf.cast(scale, times.dtype), in_y0, tf.zeros_like(stops)]
    gradients += layout.split(state * scale)[2:]
    causes = *adaptive.CAUSES, back.too_many_steps, Cause.DRIFT
    return _REPORTER.enforce(outcome, causes, gradients)


def _root_mean_square(ratios: tf.Tensor) -> tf.Tensor:
    """Over the entries that have any error, so that idle ones excuse nothing."""
    busy = tf.reduce_sum(tf.sign(ratios))
    return tf.sqrt(tf.reduce_sum(tf.square(tf.minimum(ratios, 1e10))) / tf.maximum(busy, 1.0))
