"""Fixed points, from a linear model of f that the latest iterates give.

Each step goes as far as many plain iterations of the model would, within a radius that grows while
the model predicts well. So it ends where plain iteration does, and not at a point that repels that.
If that leads nowhere, Anderson's acceleration (Walker and Ni, SIAM J. Numer. Anal. 49, 2011) starts
over: it mixes the iterates so that their residuals cancel best, and finds such points too.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop, written
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems import elimination
from tfgrads._numerics.systems.vectors import (
    all_finite,
    dot,
    length,
    limits,
    max_norm,
    uneven,
    units,
)
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.roots.residual import Residual

_MEMORY, _RIDGE = 5, 1e-11
_MOST_DOUBLINGS = 40
# Of the residual: a prediction that misses by less widens the radius, or keeps the step.
_GOOD_MISS, _MOST_MISS = 0.05, 0.2
_PATIENCE = 8  # After so many steps that gain little, the rest is taken for rounding.


class _Iterate(NamedTuple):
    x: tf.Tensor
    residual: tf.Tensor  # f(x) − x.
    step: tf.Tensor
    predicted: tf.Tensor  # The residual after the step.
    is_plain: tf.Tensor  # Whether the step is the residual itself.
    unit: tf.Tensor  # The largest that each entry, or what feeds it, has been.
    best: tf.Tensor  # The length of the residual when it last halved,
    waited: tf.Tensor  # and the steps since.
    # Rings of the latest changes in x and in f.
    in_x: tf.Tensor
    in_value: tf.Tensor
    in_use: tf.Tensor


def solve(f: Residual, x0: tf.Tensor, control: Control) -> tuple[tf.Tensor, Outcome]:
    def search(_: Any, is_mixing: tf.Tensor, *__: Any) -> Any:
        x, outcome = _search(f, x0, control, is_mixing)
        return ~(is_mixing | outcome.succeeded), tf.constant(True), shaped_like(x, x0), outcome

    start = tf.constant(True), tf.constant(False), x0, Outcome(integer(0), tf.zeros([], x0.dtype))
    return loop(lambda goes_on, *_: goes_on, search, *start)[2:]


def _search(
    f: Residual, x0: tf.Tensor, control: Control, is_mixing: Any
) -> tuple[tf.Tensor, Outcome]:
    first, memory = f.value(x0), min(x0.shape[0] or _MEMORY, _MEMORY)
    # Half precision is too coarse for the full allowance below, and gets an eighth of its unit.
    eps, tiny = max(limits(x0)[0], f.eps / 8), limits(x0)[1]
    was_settled = max_norm(first) <= control.tolerance(0, 0) + 200 * f.eps * max_norm(x0)

    def fed(x: tf.Tensor, residual: tf.Tensor, unit: tf.Tensor) -> tf.Tensor:
        """An entry that cancels to 0 keeps the rounding errors of those that it comes from."""
        move = f.eps**0.5 * tf.abs(x) * (uneven(x) - 0.5)
        return tf.maximum(
            unit, finite_part(tf.abs(f.value(x + move) - residual + move)) / f.eps**0.5
        )

    def iterate(_: Any, count: tf.Tensor, now: _Iterate, __: Any) -> Any:
        x = now.x + now.step
        residual, step, weight = f.value(x), x - now.x, 1 / units(now.unit)
        size, is_finite = lambda v: length(weight * v), all_finite(residual + x)
        before, moved = size(now.residual), size(step)
        missed = size(residual - now.predicted) / tf.maximum(before, size(now.predicted))
        is_modest = (moved <= 3 * before) & (size(residual) < before)
        is_fair = tf.where(is_mixing, missed <= 2, is_modest | (missed <= _MOST_MISS))
        is_kept, is_good = is_finite & (now.is_plain | is_fair), missed < _GOOD_MISS
        radius = moved * tf.cast(tf.where(is_fair, tf.where(is_good, 4.0, 1.0), 0.25), x.dtype)
        latest = [keep_where(is_finite, v) for v in (step, step + residual - now.residual)]
        changes = written((now.in_x, now.in_value), count % memory, latest)
        in_use = now.in_use | tf.equal(tf.range(memory), count % memory)
        in_use &= is_kept | ~is_mixing
        x, residual = choose(is_kept, (x, residual), (now.x, now.residual))
        unit = tf.maximum(now.unit, tf.maximum(tf.abs(x), tf.abs(x + residual)))
        unit = tf.cond(tf.equal(count % _PATIENCE, 0), lambda: fed(x, residual, unit), lambda: unit)
        tolerance = control.tolerance(tf.abs(x), control.rtol * unit) + 16 * eps * tf.abs(x) + tiny
        rounding = 16 * eps * (unit if control.follows_scale else max_norm(x))
        weight = 1 / units(unit)
        radius = tf.maximum(finite_part(radius), 10 * size(tolerance + rounding))
        model = _Model(
            changes[0], changes[1], in_use, residual, weight, 10 * eps * size(x), is_mixing
        )
        step, predicted, is_plain, is_limit = model.step(radius)

        error = tf.maximum(tf.abs(residual), tf.abs(step))
        is_rounding = tf.reduce_all(tf.abs(residual) <= (rounding + tiny) / 4)
        is_near = is_limit & tf.reduce_all(error <= tolerance + rounding) | is_rounding
        has_gained = size(residual) < now.best / 2
        best = tf.where(has_gained, size(residual), now.best)
        waited = keep_where(~has_gained, now.waited + 1)
        is_exact = tf.reduce_all(tf.abs(residual) <= 4 * eps * tf.abs(x))
        is_close = is_limit & tf.reduce_all(error <= tolerance) | is_exact
        # A drift to infinity also ends in a residual that is small beside x, not beside the first.
        has_fallen = (max_norm(residual) <= 0.1 * max_norm(first)) | was_settled
        is_done = has_fallen & (is_close | is_near & (waited > _PATIENCE))
        is_lost = now.is_plain & ~is_finite
        after = _Iterate._make(
            [x, residual, step, predicted, is_plain, unit, best, waited, *changes, in_use]
        )
        return (
            ~(is_done | is_lost) & (count + 1 < control.max_steps),
            count + 1,
            tf.nest.map_structure(shaped_like, after, now),
            Cause.NOT_FINITE.unless(~is_lost, Cause.NO_CONVERGENCE.unless(is_done)),
        )

    ring = tf.zeros([memory, *dimensions(x0)], x0.dtype)
    unit, unused = tf.maximum(tf.abs(x0), tf.abs(x0 + first)), tf.zeros([memory], tf.bool)
    start = _Iterate(
        x0,
        first,
        first,
        first,
        tf.constant(True),
        unit,
        tf.constant(np.inf, x0.dtype),
        integer(0),
        ring,
        ring,
        unused,
    )
    state = all_finite(first), integer(0), start, Cause.NOT_FINITE.code
    *_, last, cause = loop(lambda goes_on, *_: goes_on, iterate, *state)
    is_short = tf.reduce_all(tf.abs(last.step) <= control.tolerance(tf.abs(last.x), last.unit))
    x = last.x + choose(is_short, last.step, last.residual)
    return x, Outcome(cause, max_norm(last.residual))


class _Model:
    """f near the latest iterates, from their changes `in_x` and `in_value`.

    Lengths are taken with a `weight` on each entry. A change as short as `noise` says little.
    """

    def __init__(
        self,
        in_x: tf.Tensor,
        in_value: tf.Tensor,
        in_use: tf.Tensor,
        residual: tf.Tensor,
        weight: tf.Tensor,
        noise: tf.Tensor,
        is_mixing: tf.Tensor,
    ) -> None:
        self._residual, self._is_mixing, count = residual, is_mixing, in_x.shape[0]
        rows = tf.cast(weight * tf.concat([in_x, in_value, [residual]], 0), tf.float64)
        gram, identity = tf.matmul(rows, rows, transpose_b=True), np.eye(2 * count + 1)
        # The basis is the changes in x, or for mixing those in the residual.
        basis = choose(is_mixing, identity[count:-1] - identity[:count], identity[:count])
        lengths = tf.sqrt(tf.abs(dot(basis @ gram, basis))) + tf.cast(noise, gram.dtype)
        self._scales, self._in_value = keep_where(in_use, finite_part(1 / lengths)), in_value
        scaled = [self._scales[:, None] * x for x in (basis, identity[count:-1])]
        vectors = tf.concat([*scaled, identity[-1:]], 0)
        gram = tf.matmul(vectors @ gram, vectors, transpose_b=True)
        inverse = elimination.inverse(
            gram[:count, :count] + _RIDGE * tf.eye(count, dtype=gram.dtype)
        )
        # In that basis: the Jacobian of f, and the residual.
        found = finite_part(inverse @ gram[:count, count:])
        self._jacobian, self._own = found[:, :-1], found[:, -1]
        self._metric, self._square = gram[count:-1, count:-1], gram[-1, -1]

    def step(self, radius: tf.Tensor) -> Tensors:
        """The step, the residual to expect, whether it is plain, and if it goes to the limit."""
        most, own = tf.square(tf.cast(radius, tf.float64)), self._own
        square = lambda v: dot(v, dot(self._metric, v))

        def doubled(_: Any, count: Any, power: Any, total: tf.Tensor, last: tf.Tensor) -> Any:
            """For N iterations, `total` sums J^k own for k below N − 1, and `last` is the next."""
            further = total + last + dot(power, total), dot(power, last)
            is_inside = square(further[0]) <= most
            total, last = choose(is_inside, further, (total, last))
            goes_on = is_inside & ~is_limit(last) & (count < _MOST_DOUBLINGS)
            power = tf.reduce_sum(power[:, :, None] * power, 1)
            return goes_on, count + tf.cast(is_inside, tf.int32), power, total, last

        is_limit = lambda last: square(last) <= 1e-6 * self._square
        start = ~self._is_mixing, integer(0), self._jacobian, tf.zeros_like(own), own
        _, count, _, total, last = loop(lambda goes_on, *_: goes_on, doubled, *start)
        total, last = choose(self._is_mixing, (-own, 0 * own), (total, last))
        is_plain = tf.where(self._is_mixing, tf.equal(max_norm(own), 0), tf.equal(count, 0))
        weights = tf.cast(tf.stack([total, last]) * self._scales, self._in_value.dtype)
        change, predicted = tf.unstack(weights @ self._in_value)
        return self._residual + change, predicted, is_plain, is_limit(last) & ~is_plain
