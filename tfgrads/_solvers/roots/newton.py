"""Newton's method, with each step shortened until it lowers the residual.

With a dense Jacobian the residual is weighed by its inverse, so the scale of an equation does not
matter (Deuflhard, Newton Methods for Nonlinear Problems, section 3.3). The last step bounds the
error before it, and near a simple root the error after it is of the order of its square.
"""

import math
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where
from tfgrads._numerics.systems.vectors import all_finite, length, limits, max_norm, uneven, units
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.roots.jacobian import Jacobian
from tfgrads._solvers.roots.residual import Residual

_MOST_NUDGES, _NUDGE = 3, 1e-3  # Away from a point where the Jacobian is singular.
# Where rounding in f keeps the residual from falling, the tolerances are relaxed by this much.
_ROUNDING_ALLOWANCE = 100


def solve(
    f: Residual, x0: tf.Tensor, control: Control, kind: type[Jacobian]
) -> tuple[tf.Tensor, Outcome]:
    first = f.value(x0)

    def iterate(
        _: Any, count: Any, nudges: Any, x: tf.Tensor, residual: Any, seen: Any, __: Any
    ) -> Any:
        jacobian = kind(f, x, seen)
        step, exists = jacobian.newton_step(residual)
        exists &= all_finite(step)
        size = tf.maximum(tf.abs(x), tf.abs(x + finite_part(step)))
        tolerance = control.tolerance(size, 0) + limits(x)[0] ** 2 * seen + limits(x)[1]
        if control.follows_scale:
            tolerance += 4 * limits(x)[0] * jacobian.reach(size)
        # An entry whose root is 0 has no scale but the largest that it has had.
        allowed = _ROUNDING_ALLOWANCE * (tolerance + control.tolerance(0, seen))
        allowed = allowed if control.follows_scale else max_norm(allowed)
        # A steep f has short steps far from its root too. So if the step is short only by atol, the
        # residual must also have fallen.
        is_credible = (max_norm(step) <= _ROUNDING_ALLOWANCE * control.rtol * max_norm(x)) | (
            max_norm(residual) <= 1e-3 * max_norm(first)
        )
        is_near = exists & is_credible & tf.reduce_all(tf.abs(step) <= allowed)
        step = choose(exists, step, _NUDGE * units(x) * uneven(x))
        after, left, rest, is_lower = _search(
            jacobian, residual, step, tolerance, is_near | ~exists
        )
        moves = tf.where(
            exists,
            is_lower | is_near & all_finite(left),
            all_finite(left) & (nudges < _MOST_NUDGES),
        )
        is_short = exists & is_credible & tf.reduce_all(tf.abs(step) <= tolerance)
        is_last = count + 1 >= control.max_steps
        # One that starts at 0 and stays in the rounding errors of the others has none at all.
        allowed += keep_where(tf.equal(x0, 0), _ROUNDING_ALLOWANCE * limits(x)[0] * max_norm(x))
        is_noise = exists & is_credible & tf.reduce_all(tf.abs(step) <= allowed)
        is_done = is_short | (is_noise & (is_last | ~is_lower))
        if jacobian.is_exact:  # What is left then bounds the error, and saves the next Jacobian.
            is_settled = exists & is_lower & tf.reduce_all(tf.abs(rest) <= tolerance)
            is_settled &= max_norm(rest / tolerance) <= 0.01 * max_norm(step / tolerance)
            after, is_done = choose(is_settled, after - rest, after), is_done | is_settled
        stuck = tf.where(exists, Cause.STALLED.code, Cause.SINGULAR.code)
        cause = tf.where(moves, Cause.NO_CONVERGENCE.code, stuck)
        x, residual = choose(moves, (shaped_like(after, x), left), (x, residual))
        return (
            moves & ~(is_done | is_last),
            count + 1,
            nudges + tf.cast(~exists, tf.int32),
            x,
            residual,
            tf.maximum(seen, tf.abs(x)),
            tf.where(is_done, Cause.NONE.code, cause),
        )

    is_finite = all_finite(first) & all_finite(x0)
    start = is_finite, integer(0), integer(0), x0, first, tf.abs(x0), Cause.NOT_FINITE.code
    *_, x, residual, _, cause = loop(lambda goes_on, *_: goes_on, iterate, *start)
    return x, Outcome(cause, max_norm(residual))


def checked(
    f: Residual, x: tf.Tensor, control: Control, kind: type[Jacobian]
) -> tuple[tf.Tensor, Outcome]:
    """For a root that was found elsewhere: the point at which to differentiate it.

    An entry that is small beside the others may be far off for its own size. A Newton step mends
    that, if the Jacobian barely changes on the way.
    """
    left, jacobian = f.value(x), kind(f, x)
    step, cause = jacobian.checked_solve(left, False)
    mended = x - keep_where(tf.abs(step) > control.tolerance(tf.abs(x), 0), step)
    is_far = max_norm(step) > control.atol + control.rtol * max_norm(x)
    is_far |= tf.equal(cause, Cause.NONE.code) & (
        jacobian.change(mended) > math.sqrt(control.rtol or control.atol)
    )
    cause = Cause.NOT_A_ROOT.unless(~(is_far & all_finite(step)), cause)
    cause = Cause.NOT_FINITE.unless(all_finite(left) & all_finite(x), cause)
    return mended, Outcome(cause, max_norm(left))


def _search(
    jacobian: Jacobian,
    residual: tf.Tensor,
    step: tf.Tensor,
    tolerance: tf.Tensor,
    only_whole: tf.Tensor,
) -> Any:
    """A point along the step, its residual as it is and weighed, and if that is low enough."""
    x, unit, weighed = jacobian.x, jacobian.weights(tolerance), jacobian.weighed(residual)

    def share_left(rest: tf.Tensor, unit: Any) -> tf.Tensor:
        scale = max_norm(weighed / unit)  # Squares must not overflow.
        return length(rest / unit / scale) / length(weighed / unit / scale)

    def attempt(_: Any, share: tf.Tensor, *__: Any) -> Any:
        point = shaped_like(x + share * step, x)
        left = jacobian.f.value(point)
        rest = shaped_like(jacobian.weighed(left), x)
        # Small entries need their units, but there one that is only noise would hide all others.
        enough = replace_where(only_whole, 1 - share / 4, 0.9)
        is_lower = (share_left(rest, unit) < enough) | (share_left(rest, 1) < enough)
        is_lower &= all_finite(point) & all_finite(left)
        goes_on = ~(is_lower | only_whole) & tf.reduce_any(tf.not_equal(point, x)) & (share > 1e-30)
        return goes_on, share / 2, point, left, rest, is_lower

    start = tf.constant(True), tf.ones([], x.dtype), x, residual, x, tf.constant(False)
    return loop(lambda goes_on, *_: goes_on, attempt, *start)[2:]
