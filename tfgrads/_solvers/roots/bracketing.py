"""Elementwise roots between two bounds, by Chandrupatla's method (Adv. Eng. Softw. 28, 1997).

It interpolates where that is safe, and otherwise halves the bracket, whose width bounds the error.
Later steps take turns with halving the number of floats in the bracket, so none needs over 150.
"""

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._calls.closure import Function
from tfgrads._calls.structures import entries_for, packed
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import integer, loop
from tfgrads._core.tensors.selection import finite_part
from tfgrads._internals import unchecked
from tfgrads._numerics.systems.vectors import limits
from tfgrads._solvers.arguments import Control, State
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.roots.residual import Residual

_FREE_STEPS = 16
# At a root, f's change across the bracket falls below this share of that across a wide one.
_FALL = 0.1


class _Bracket(NamedTuple):
    """The newest point, the other end, the point to try next, and f's recent size."""

    a: tf.Tensor
    fa: tf.Tensor
    b: tf.Tensor
    fb: tf.Tensor
    trial: tf.Tensor
    scale: tf.Tensor
    is_open: tf.Tensor

    @property
    def gap(self) -> tf.Tensor:
        return tf.maximum(tf.abs(self.fa), tf.abs(self.fb))

    @property
    def has_root(self) -> tf.Tensor:
        return tf.equal(self.fa, 0) | tf.equal(self.fb, 0)


def bracketed(state: State, bracket: Any, f: Function) -> tuple[State, tf.Tensor, tf.Tensor]:
    """The start and the two bounds, with the shapes that they and f's result broadcast to."""
    if not (isinstance(bracket, tuple | list) and len(bracket) == 2):
        raise TypeError(f"bracket must be a pair (low, high), got {bracket!r:.60}")
    if any(x.dtype.is_complex for x in state.leaves):
        raise TypeError("bracket needs a real x0, as complex numbers have no sign")
    groups = [state.leaves, *(_bound(state, f"bracket[{i}]", x) for i, x in enumerate(bracket))]
    starts = [_broadcast(*same) for same in zip(*groups, strict=True)]
    values = tf.nest.flatten(f(packed(state.structure, starts), *state.args))
    if len(values) == len(starts) and all(map(tf.is_tensor, values)):
        starts = list(map(_broadcast, starts, values))
    state = State(packed(state.structure, starts), state.name, state.args)
    low, high = (state.layout.join(list(map(_broadcast, x, starts))) for x in groups[1:])
    return state, tf.stop_gradient(low), tf.stop_gradient(high)


@unchecked()  # Interpolation divides by zero where it is not used.
def solve(
    f: Residual, x0: tf.Tensor, low: tf.Tensor, high: tf.Tensor, control: Control
) -> tuple[tf.Tensor, Outcome]:
    _, tiny, huge = limits(x0)
    low, high = (tf.where(tf.math.is_inf(x), tf.sign(x) * huge, x) for x in (low, high))
    f_low, f_high = f.value(low), f.value(high)
    unit = tf.minimum(tf.abs(high - low), 1)

    def narrow(count: tf.Tensor, now: _Bracket) -> Any:
        a, fa = now.trial, f.value(now.trial)
        keeps_b = tf.equal(fa < 0, now.fa < 0)
        b, fb = tf.where(keeps_b, now.b, now.a), tf.where(keeps_b, now.fb, now.fa)
        c, fc = tf.where(keeps_b, now.a, now.b), tf.where(keeps_b, now.fa, now.fb)
        width, size = tf.abs(b - a), tf.minimum(tf.abs(a), tf.abs(b))
        tolerance = control.tolerance(size, 0)
        trial = a + _share((a, b, c), (fa, fb, fc), 0.5 * tolerance / width) * (b - a)
        may_interpolate = (count < _FREE_STEPS) | tf.equal(count % 2, 1)
        trial = tf.where(may_interpolate & _is_between(trial, a, b), trial, _middle_float(a, b))
        after = _Bracket(a, fa, b, fb, trial, now.scale, now.is_open)
        is_wide = width > 1e-2 * size + 1e5 * control.tolerance(0, unit)
        scale = tf.where(is_wide, tf.maximum(finite_part(after.gap), now.scale / 2), now.scale)
        is_close = (width <= tolerance) & (after.gap <= _FALL * scale)
        can_split = _is_between(trial, a, b) & (width > 4 * tiny) & ~tf.math.is_nan(fa)
        after = after._replace(scale=scale, is_open=can_split & ~(is_close | after.has_root))
        # A finished entry keeps trying a point where f is known to work.
        after = after._replace(trial=tf.where(after.is_open, trial, a))
        keep = lambda new, old: shaped_like(tf.where(now.is_open, new, old), old)
        return count + 1, tf.nest.map_structure(keep, after, now)

    trial = tf.where(_is_between(x0, low, high), x0, low / 2 + high / 2)
    changes_sign = ((f_low < 0) & (f_high > 0)) | ((f_low > 0) & (f_high < 0))
    scale = tf.maximum(finite_part(tf.abs(f_low)), finite_part(tf.abs(f_high)))
    _, last = loop(
        lambda count, now: (count < control.max_steps) & tf.reduce_any(now.is_open),
        narrow,
        integer(0),
        _Bracket(low, f_low, high, f_high, trial, scale, changes_sign),
    )
    a, fa, b, fb = last[:4]
    cause = Cause.DISCONTINUOUS.unless(last.gap <= _FALL * last.scale)
    cause = Cause.NO_CONVERGENCE.unless(~last.is_open, cause)
    cause = Cause.NO_SIGN_CHANGE.unless(changes_sign, cause)
    cause = Cause.NOT_FINITE.unless(~(tf.math.is_nan(fa) | tf.math.is_nan(fb)), cause)
    secant = a + fa / (fa - fb) * (b - a)
    nearer = tf.where(tf.equal(fb, 0) | (tf.abs(fb) < tf.abs(fa)), b, a)
    x = tf.where(_is_between(secant, a, b) & ~last.has_root, secant, nearer)
    figure = tf.minimum(tf.abs(fa), tf.abs(fb))
    return x, Outcome(tf.where(last.has_root, Cause.NONE.code, cause), figure)


def _share(points: Tensors, values: Tensors, least: tf.Tensor) -> tf.Tensor:
    """How far from a to b to go: to the root of the inverse parabola, if that is monotonic."""
    (a, b, c), (fa, fb, fc) = points, values
    place, rise = (a - b) / (c - b), (fa - fb) / (fc - fb)
    is_safe = (rise * rise < place) & ((1 - rise) * (1 - rise) < 1 - place) & (least < 0.5)
    share = (fa / (fc - fb)) * ((c - a) / (b - a) * (fb / (fc - fa)) - fc / (fb - fa))
    share = tf.minimum(tf.maximum(share, least), 1 - least)
    return tf.where(is_safe, share, tf.constant(0.5, a.dtype))


def _is_between(x: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return ((a < x) & (x < b)) | ((b < x) & (x < a))


def _middle_float(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """0 if the signs differ. Otherwise as many floats lie on either side of it."""
    bits = tf.int64 if a.dtype == tf.float64 else tf.int32
    i, j = (tf.bitcast(tf.maximum(tf.abs(x), limits(x)[1]), bits) for x in (a, b))
    middle = tf.bitcast(i + tf.bitwise.right_shift(j - i, tf.ones([], bits)), a.dtype)
    zero = tf.zeros([], a.dtype)
    return tf.where(_is_between(zero, a, b), zero, tf.where(a + b < 0, -middle, middle))


def _bound(state: State, name: str, bound: Any) -> list[tf.Tensor]:
    """One bound for all the state's tensors, or a structure with one for each."""
    bounds = [bound] * len(state.leaves)
    if tf.nest.is_nested(state.structure) and tf.nest.is_nested(bound):
        bounds = entries_for(state.structure, bound, name, state.name)
    pairs = zip(state.leaves, bounds, strict=True)
    return [float_tensors(**{state.name: x, name: y})[1] for x, y in pairs]


def _broadcast(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    shapes = [y.shape for y in (x, *others)]
    try:
        known = functools.reduce(tf.broadcast_static_shape, shapes)
    except ValueError:
        found = ", ".join(map(str, shapes))
        raise ValueError(f"x0, bracket and f(x) must broadcast, but have shapes {found}") from None
    if known.is_fully_defined():
        return tf.broadcast_to(x, known)
    shape = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, (x, *others)))
    x = tf.broadcast_to(x, shape)
    x.set_shape(known)
    return x
