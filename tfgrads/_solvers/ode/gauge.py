"""The tolerance for each entry of the state, which by default has no units.

An entry's error counts against its size, and against a floor that is a share of its *peak*, the
largest size that it reaches. The floor falls as the entry decays, so its logarithm stays right.
For an entry that starts at 0 the peak is guessed, and a solve that guessed far too high is redone.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import choose
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where
from tfgrads._numerics.systems.vectors import limits, max_norm, uneven, units
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.ode.accuracy import ALLOWANCE
from tfgrads._solvers.ode.adaptive import Verdict
from tfgrads._solvers.ode.dormand_prince import LINEAR_ERROR

MOST_PASSES = 8
_MOST_EXCESS = 100  # A guess that is less than this many times too high stands.
# An entry that has fallen by n of these e-folds gets 1 + n² times the relative tolerance,
# up to the second number.
_FOLDS, _LOOSEST = 8, 1e-4
_FAINT = 1e-20  # An entry that starts at this share of the largest counts as starting at 0.
_BINDING = 30  # An error that is so many times smaller allows a step that is twice as long.


class Sizes(NamedTuple):
    """What a solve has learnt of each entry."""

    peak: tf.Tensor
    guess: tf.Tensor  # Of the peak. It is 0 for an entry that shows its own scale.
    worst: tf.Tensor  # Of its errors over their tolerances.
    noise: tf.Tensor  # The part of its error estimate that is rounding.


class Retry(NamedTuple):
    """Repeating a step that was refused, to see how much of its error is noise."""

    is_due: tf.Tensor
    error: tf.Tensor  # Of the last try.
    longest: tf.Tensor  # A longer step may be unstable, and magnify its rounding errors.

    def nudged(self, t: tf.Tensor, t_next: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The state to start from and the time to end at, each a few roundings off if it is due."""
        eps, h = limits(y)[0], tf.abs(t_next - t)
        nudge = 8 * eps * tf.reshape(uneven(tf.reshape(y, [-1])) - 0.5, tf.shape(y)) * y
        sooner = tf.sign(t_next - t) * tf.clip_by_value(
            4 * eps * tf.abs(t_next), eps**0.6 * h, h / 16
        )
        y = shaped_like(y + keep_where(self.is_due, nudge), y)
        return y, t_next - keep_where(self.is_due, sooner)

    def after(self, verdict: Verdict, error: tf.Tensor, size: Any, planned: Any) -> "Retry":
        longest = tf.maximum(2 * size, tf.minimum(2 * planned, self.longest))
        return Retry(verdict.is_suspect, error, choose(verdict.accepted, longest, self.longest))


class Ratios(NamedTuple):
    """Of a step's errors to their tolerances. *Coarse* tolerances have a floor that never falls."""

    state: tf.Tensor  # Infinite for a step that broke down.
    derivatives: tf.Tensor
    is_coarsely_met: tf.Tensor
    is_binding: tf.Tensor  # Whether the state's coarse tolerance asks for about so short a step.


class Gauge:
    """For states like y, whose rows would have the sizes `scales` if the state had the size 1."""

    def __init__(self, control: Control, y: tf.Tensor, scales: tf.Tensor) -> None:
        self._control, self._scales, self._tiny = control, scales, limits(y)[1]
        rows = range(y.shape[0])
        self._if_broken = tf.constant([[0 if row else math.inf] for row in rows], y.dtype)
        self._allowances = tf.constant([[ALLOWANCE if row else 1] for row in rows], y.dtype)
        self._is_state, self._floor = tf.constant([[row == 0] for row in rows]), control.atol
        self._steps_per_fold = (LINEAR_ERROR / (control.rtol or control.atol)) ** 0.2
        if control.follows_scale and control.rtol:
            self._floor = min(control.atol, control.rtol / _MOST_EXCESS)

    def start(self, y: tf.Tensor) -> Sizes:
        size, zeros = finite_part(tf.abs(y)), tf.zeros_like(y)
        unit = units(keep_where(size[0] > _FAINT * max_norm(size[0]), size[0]))
        return Sizes(size, keep_where(size <= _FAINT * unit, self._scales * unit), zeros, zeros)

    def next_guess(self, sizes: Sizes) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether the solve must be repeated, and the peaks to expect then."""
        excused = sizes.guess * tf.minimum(sizes.worst / self._allowances, 1)
        peak = tf.maximum(sizes.peak, self._floor * excused)
        is_wrong = (excused > _MOST_EXCESS * peak) & (self._floor * peak > self._tiny)
        return tf.reduce_any(is_wrong), tf.where(
            peak > 0, tf.minimum(sizes.guess, peak), sizes.guess
        )

    def ratios(
        self, y: tf.Tensor, y_next: tf.Tensor, error: tf.Tensor, tangent: tf.Tensor, sizes: Sizes
    ) -> tuple[Ratios, Sizes]:
        """Also the sizes, should the step be accepted. `tangent` is its first slope times h."""
        control, is_finite = self._control, tf.math.is_finite(y_next + error)
        size = keep_where(is_finite, tf.maximum(tf.abs(y), tf.abs(y_next)))
        peak, guess = tf.maximum(sizes.peak, size), sizes.guess
        relative = control.rtol * size + self._tiny
        largest = tf.reduce_max(peak, 1, keepdims=True)

        def over(tolerance: tf.Tensor) -> tf.Tensor:
            return tf.where(is_finite, error / tolerance, self._if_broken)

        if control.follows_scale:
            coarse = over(relative + control.atol * tf.maximum(self._scales, largest))
            fade = replace_where(tf.equal(y[:1], 0), tf.maximum(size[:1] / peak[:1], self._tiny), 1)
            # A seed that then grows would magnify the errors that a guess excuses.
            guess = replace_where(
                tf.equal(y[:1], 0) & (1000 * tf.abs(tangent[:1]) > size[:1]) & self._is_state, guess
            )
            floor = self._floor * tf.maximum(peak, guess) * fade
            looseness = 1 + tf.square(_rough_log(fade) / _FOLDS)
            looseness = tf.minimum(looseness, max(1, _LOOSEST / (control.rtol or control.atol)))
            # An entry that passes through 0 is as large as what it sweeps in its own time.
            floor += control.rtol * tf.nn.relu(self._steps_per_fold / 2 * tf.abs(y_next - y) - size)
            entries = over((relative + floor) * looseness + sizes.noise)
        else:
            # A derivative that cancels to 0 keeps the rounding errors of the others.
            rounding = replace_where(self._is_state, limits(y)[0] * largest)
            entries = coarse = over(relative + control.atol * self._scales + rounding)
        rows, coarse = (tf.maximum(tf.reduce_max(x, 1), 0) for x in (entries, coarse))
        is_met = tf.reduce_all(coarse <= self._allowances[:, 0])
        is_binding = _BINDING * coarse[0] >= tf.reduce_max(rows)
        ratios = Ratios(rows[0], max_norm(rows[1:]), is_met, is_binding)
        return ratios, Sizes(peak, guess, tf.maximum(sizes.worst, entries), 0.9 * sizes.noise)

    def scale(self, sizes: Sizes) -> tf.Tensor:
        """Of each entry: its peak, or more if its floor would then be under its noise."""
        return sizes.peak + sizes.noise / self._floor if self._control.follows_scale else sizes.peak

    def with_noise(self, sizes: Sizes, retry: Retry, error: tf.Tensor) -> Sizes:
        """An error that comes out otherwise from a state a rounding away is noise."""
        change = finite_part(tf.abs(error - retry.error))
        is_noise = retry.is_due & (4 * change >= tf.abs(error))
        return sizes._replace(noise=tf.maximum(sizes.noise, keep_where(is_noise, 32 * change)))


def _rough_log(x: tf.Tensor) -> tf.Tensor:
    """From the bits of a normal number. A true logarithm can cost as much as a call of f."""
    info, bits = np.finfo(x.dtype.as_numpy_dtype), tf.int64 if x.dtype == tf.float64 else tf.int32
    return (tf.cast(tf.bitcast(x, bits), x.dtype) / 2**info.nmant + info.minexp - 1) * math.log(2)
