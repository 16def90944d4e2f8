"""Fixed points by Anderson's acceleration (Walker and Ni, SIAM J. Numer. Anal. 49, 2011).

Each step mixes the latest iterates so that their residuals cancel best. That is a secant step, so
its length estimates the error. A mixture that does harm gives way to a plain iteration.
"""

from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop, with_row
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems import elimination
from tfgrads._numerics.systems.vectors import all_finite, dot, length, limits, max_norm
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.roots.residual import Residual

CAUSES = Cause.NOT_FINITE, Cause.NO_CONVERGENCE

_MEMORY = 5


class _Iterate(NamedTuple):
    x: tf.Tensor
    residual: tf.Tensor  # f(x) − x.
    step: tf.Tensor
    is_plain: tf.Tensor  # Whether the step is the residual itself.
    # Rings of the latest changes in the residual and in f, scaled to about unit length.
    in_residual: tf.Tensor
    in_value: tf.Tensor
    in_use: tf.Tensor


def solve(f: Residual, x0: tf.Tensor, control: Control) -> tuple[tf.Tensor, Outcome]:
    first, memory = f.value(x0), min(x0.shape[0] or _MEMORY, _MEMORY)
    eps, was_settled = limits(x0)[0], max_norm(first) <= control.atol + 200 * f.eps * max_norm(x0)

    def is_converged(x: tf.Tensor, residual: tf.Tensor, step: tf.Tensor, is_secant: Any) -> Any:
        # Half precision is too coarse for the full allowance below, and gets an eighth of its unit.
        rounding = max(eps, f.eps / 8) * max_norm(x)
        tolerance = control.tolerance(tf.abs(x)) + 16 * rounding
        is_short = tf.reduce_all(tf.maximum(tf.abs(residual), tf.abs(step)) <= tolerance)
        # A drift to infinity also ends in a residual that is small beside x, not beside the first.
        has_fallen = (max_norm(residual) <= 0.1 * max_norm(first)) | was_settled
        return has_fallen & ((is_secant & is_short) | (max_norm(residual) <= 4 * rounding))

    def iterate(_: Any, count: tf.Tensor, now: _Iterate, __: Any) -> Any:
        x = now.x + now.step
        residual = f.value(x)
        is_finite = all_finite(residual) & all_finite(x)
        is_kept = is_finite & (now.is_plain | (length(residual) <= 2 * length(now.residual)))
        change, slot = residual - now.residual, count % memory
        # The second term keeps a change that is only rounding from being extrapolated.
        size = length(change) + f.eps**0.5 * length(now.step)
        in_residual = with_row(now.in_residual, slot, finite_part(change / size))
        in_value = with_row(now.in_value, slot, finite_part((change + now.step) / size))
        in_use = tf.maximum(now.in_use, tf.one_hot(slot, memory, dtype=x.dtype))
        in_use *= tf.cast(is_kept, x.dtype)
        x, residual = choose(is_kept, (x, residual), (now.x, now.residual))
        weights = _mixture(in_residual, in_use, residual, eps)
        step = residual - tf.reduce_sum(weights[:, None] * in_value, 0)
        is_done = is_converged(x, residual, step, is_kept)
        is_lost = now.is_plain & ~is_finite
        after = _Iterate(x, residual, step, ~is_kept, in_residual, in_value, in_use)
        return (
            ~(is_done | is_lost) & (count + 1 < control.max_steps),
            count + 1,
            tf.nest.map_structure(shaped_like, after, now),
            Cause.NOT_FINITE.unless(~is_lost, Cause.NO_CONVERGENCE.unless(is_done)),
        )

    ring, unused = tf.zeros([memory, *dimensions(x0)], x0.dtype), tf.zeros([memory], x0.dtype)
    start = _Iterate(x0, first, first, tf.constant(True), ring, ring, unused)
    state = all_finite(first), integer(0), start, Cause.NOT_FINITE.code
    *_, last, cause = loop(lambda goes_on, *_: goes_on, iterate, *state)
    is_short = max_norm(last.step) <= control.tolerance(max_norm(last.x))
    x = last.x + choose(is_short, last.step, last.residual)
    return x, Outcome(cause, max_norm(last.residual))


def _mixture(changes: tf.Tensor, in_use: tf.Tensor, residual: tf.Tensor, eps: float) -> tf.Tensor:
    """The weights of the changes whose sum is nearest to the residual, with a slight ridge."""
    gram = tf.matmul(changes, changes, transpose_b=True) * in_use * in_use[:, None]
    ridge = max(30 * eps, 1e-12) * tf.eye(in_use.shape[0], dtype=gram.dtype)
    return finite_part(dot(elimination.inverse(gram + ridge), in_use * dot(changes, residual)))
