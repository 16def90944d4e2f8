"""Newton's method, with each step shortened until it lowers the residual.

With a dense Jacobian the residual is weighed by its inverse, so the scale of an equation does not
matter (Deuflhard, Newton Methods for Nonlinear Problems, section 3.3). The last step bounds the
error before it, and near a simple root the error after it is of the order of its square.
"""

from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._numerics.systems.vectors import all_finite, length, max_norm, uneven
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.roots.jacobian import Jacobian
from tfgrads._solvers.roots.residual import Residual

CAUSES = Cause.NOT_FINITE, Cause.SINGULAR, Cause.STALLED, Cause.NO_CONVERGENCE

_MOST_NUDGES, _NUDGE = 3, 1e-3  # Away from a point where the Jacobian is singular.
# Where rounding in f keeps the residual from falling, the tolerances are relaxed by this much.
_ROUNDING_ALLOWANCE = 100


def solve(
    f: Residual, x0: tf.Tensor, control: Control, kind: type[Jacobian]
) -> tuple[tf.Tensor, Outcome]:
    first = f.value(x0)

    def iterate(_: Any, count: Any, nudges: Any, x: tf.Tensor, residual: Any, __: Any) -> Any:
        jacobian = kind(f, x)
        step, exists = jacobian.newton_step(residual)
        exists &= all_finite(step)
        is_short = exists & tf.reduce_all(tf.abs(step) <= control.tolerance(tf.abs(x)))
        is_near = max_norm(step) <= _ROUNDING_ALLOWANCE * control.tolerance(max_norm(x))
        # A steep f has short steps far from its root too. So if the step is short only by atol, the
        # residual must also have fallen.
        is_credible = (max_norm(step) <= _ROUNDING_ALLOWANCE * control.rtol * max_norm(x)) | (
            max_norm(residual) <= 1e-3 * max_norm(first)
        )
        is_near &= exists & is_credible
        step = choose(exists, step, _NUDGE * (1 + tf.abs(x)) * uneven(x))
        after, left, is_lower = _search(jacobian, residual, step, is_near | ~exists)
        moves = tf.where(exists, is_lower, all_finite(left) & (nudges < _MOST_NUDGES))
        is_done = (is_short & is_credible) | (is_near & ~is_lower)
        stuck = tf.where(exists, Cause.STALLED.code, Cause.SINGULAR.code)
        cause = tf.where(moves, Cause.NO_CONVERGENCE.code, stuck)
        return (
            moves & ~is_done & (count + 1 < control.max_steps),
            count + 1,
            nudges + tf.cast(~exists, tf.int32),
            *choose(moves, (after, left), (x, residual)),
            tf.where(is_done, Cause.NONE.code, cause),
        )

    is_finite = all_finite(first) & all_finite(x0)
    start = is_finite, integer(0), integer(0), x0, first, Cause.NOT_FINITE.code
    *_, x, residual, cause = loop(lambda goes_on, *_: goes_on, iterate, *start)
    return x, Outcome(cause, max_norm(residual))


def _search(
    jacobian: Jacobian, residual: tf.Tensor, step: tf.Tensor, only_whole: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A point along the step, its residual, and whether that is lower by enough."""
    x, weighed = jacobian.x, jacobian.weighed(residual)
    scale = max_norm(weighed)  # Squares must not overflow.
    level = length(weighed / scale)

    def attempt(_: Any, share: tf.Tensor, *__: Any) -> Any:
        point = shaped_like(x + share * step, x)
        left = jacobian.f.value(point)
        ratio = length(jacobian.weighed(left) / scale) / level
        is_lower = ratio < tf.where(only_whole, tf.constant(0.9, x.dtype), 1 - share / 4)
        is_lower &= all_finite(point) & all_finite(left)
        goes_on = ~(is_lower | only_whole) & tf.reduce_any(tf.not_equal(point, x)) & (share > 1e-30)
        return goes_on, share / 2, point, left, is_lower

    start = tf.constant(True), tf.ones([], x.dtype), x, residual, tf.constant(False)
    return loop(lambda goes_on, *_: goes_on, attempt, *start)[2:]
