"""The gradient from the adjoint equation, solved backwards in time beside the state."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.structures import dense
from tfgrads._ode import adaptive
from tfgrads._ode.adaptive import Control, Stepper, largest
from tfgrads._ode.closure import pulled_back
from tfgrads._ode.failures import Cause, Outcome, cause_unless, enforce
from tfgrads._ode.layout import Layout, size_of
from tfgrads._ode.loops import loop, stack_from, stacked
from tfgrads._ode.replay import Replay

_STAGE = "The backward solve of odeint (which the direct adjoint does without)"


def backsolve(
    states: tf.Tensor,
    controls: Sequence[Control],
    replay: Replay,
    inputs: Sequence[tf.Tensor],
    upstream: Sequence[tf.Tensor],
) -> list[tf.Tensor]:
    """A gradient for each of `[times, y0, start, end, *parameters]`.

    With the adjoint a, it solves y′ = f, a′ = −a ∂f/∂y and b′ = −a ∂f/∂θ from each time to the
    one before, where y restarts from the forward solution. `controls` are forward, then backward.
    """
    (times, y0, start, end, *parameters), [g] = inputs, upstream
    closure, path = replay.closure, replay.path
    operands, zeros = closure.operands(parameters), list(map(tf.zeros_like, parameters))
    layout, width = Layout([y0, y0, *parameters], y0.dtype), size_of(y0)
    # The equation is linear in g, and tolerances should not depend on how the loss is scaled.
    is_finite = tf.reduce_all(tf.math.is_finite(g))
    scale = tf.where(is_finite, largest(g), float("nan"))
    g = tf.where(is_finite, tf.math.divide_no_nan(g, scale), tf.zeros_like(g))

    def augmented(t: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        y, adjoint, *_ = layout.split(state)
        sources = [tf.identity(x) for x in (y, *operands)]
        slope = closure.bind(sources[1:])(t, sources[0])
        pulled = pulled_back([slope], sources, [-adjoint])
        return layout.join([slope, *map(dense, pulled, [y, *parameters])])

    def norm(ratios: tf.Tensor) -> tf.Tensor:
        # Where f has kinks the adjoint's slope jumps, and the worst entry would set every step.
        of_state, *others = tf.split(ratios, [width, width, size_of(ratios) - 2 * width])
        return tf.reduce_max([largest(of_state), *map(_root_mean_square, others)])

    first = layout.join([y0, tf.zeros_like(y0), *zeros])
    specs = tf.TensorSpec([], y0.dtype), tf.TensorSpec(first.shape, y0.dtype)
    field = tf.function(augmented, autograph=False).get_concrete_function(*specs)

    def retreat(index: Any, state: tf.Tensor, size: Any, _: Any, rows: Any) -> Any:
        _, adjoint, *totals = layout.split(state)
        adjoint += g[index]
        stepper = Stepper(field, times[index - 1], controls[1], norm=norm, essential=2 * width)
        begun = stepper.start(times[index], layout.join([states[index], adjoint, *totals]), size)
        [done] = loop(adaptive.is_under_way, lambda now: stepper.attempt(now)[:1], begun)
        y, earlier, *_ = layout.split(done.y)
        weight = tf.abs(earlier) * tf.abs(y - states[index - 1])
        allowed = (tf.abs(earlier) + tf.abs(adjoint)) * _allowed_drift(path.peak, controls)
        is_close = tf.reduce_sum(weight) <= tf.reduce_sum(allowed)
        cause = tf.where(done.arrived, cause_unless(is_close, Cause.DRIFT), done.cause)
        in_time = tf.reduce_sum(g[index] * layout.split(begun.slope)[0])
        return index - 1, done.y, done.size, Outcome(cause, done.t), rows.write(index, in_time)

    _, state, _, outcome, rows = loop(
        lambda index, _, __, outcome, ___: (index > 0) & outcome.succeeded & path.succeeded,
        retreat,
        tf.size(times) - 1,
        first,
        tf.abs(end - start) / tf.cast(tf.maximum(path.count, 1), y0.dtype),
        Outcome(tf.constant(Cause.NONE.value), end),
        stack_from(tf.zeros_like(start), size_of(times)),
    )
    adjoint = layout.split(state)[1]
    in_start = -tf.reduce_sum(adjoint * closure.bind(operands)(start, y0))
    gradients = [stacked(rows, times) * scale, (adjoint + g[0]) * scale, in_start * scale]
    gradients += [tf.zeros_like(end), *layout.split(state * scale)[2:]]
    return enforce(outcome, (*adaptive.CAUSES, Cause.DRIFT), gradients, _STAGE)


def _root_mean_square(ratios: tf.Tensor) -> tf.Tensor:
    """Over the entries that have any error, so that idle ones excuse nothing."""
    busy = tf.reduce_sum(tf.sign(ratios))
    return tf.sqrt(tf.reduce_sum(tf.square(tf.minimum(ratios, 1e10))) / tf.maximum(busy, 1))


def _allowed_drift(peak: tf.Tensor, controls: Sequence[Control]) -> tf.Tensor:
    """How far from the forward solution the state may arrive, when solved backwards.

    Where the flow contracts, the way back is unstable and can end on another trajectory.
    """
    rtol, atol = max(c.rtol for c in controls), max(c.atol for c in controls)
    return max(0.02, 100 * rtol) * peak + 1000 * atol
