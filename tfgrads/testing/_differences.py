"""Adaptive finite differences, with an error estimate, of several functions of one variable.

Steps are powers of two. Three neighbouring ones extrapolate to a slope and to the gap between the
one-sided slopes. The smallest steps measure the rounding noise; the estimate comes from the
largest step before anything exceeds that noise, so no feature is ever stepped over.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

# The weights of steps h, 2h and 4h that cancel the first two terms of the error.
_SLOPE_WEIGHTS = np.array([64, -20, 1]) / 45
_GAP_WEIGHTS = np.array([16, -10, 1]) / 7
# How much more noise there is in the gap than in the slope.
_GAP_GAIN = 5
_SAFETY = 4
_NOISE_LEVELS = 8


@dataclasses.dataclass(frozen=True)
class Estimate:
    """For each function: its slope at 0, a bound on the error, and the exponent of the step.

    `kink` is the right slope less the left one, and 0 unless that is significant. `broken` marks
    a jump, a pole, an infinite slope or the edge of the domain.
    """

    slope: np.ndarray
    error: np.ndarray
    level: np.ndarray
    kink: np.ndarray
    broken: np.ndarray


class Differences:
    """Differences of `change(t)`, a vector of f(t) − f(0), where t = 1 about doubles the input.

    Args:
        rounding: for each function, the rounding error of its value.
        bits: the length of the mantissa.
        reach: the exponent of a step as large as the input or as 1, whichever is larger.
        floor: the exponent of the smallest step that is a normal number.
    """

    def __init__(
        self,
        change: Callable[[float], np.ndarray],
        rounding: np.ndarray,
        bits: int,
        reach: int,
        floor: int,
    ) -> None:
        self._change, self._rounding = change, rounding
        self._epsilon, self._reach = 2.0**-bits, reach
        self._lowest = min(max(floor, -bits + bits // 7), -_NOISE_LEVELS)
        self._usual = -round(bits / 5) - 1
        # Rounding can flatten a function only over distances below this.
        self._noisiest = reach - bits // 3 - 2
        self._sides: dict[int, np.ndarray] = {}

    def confirm_quickly(self, claims: np.ndarray, rtol: float) -> np.ndarray:
        """Which claimed slopes, a row per claimant, the usual step confirms."""
        levels = np.arange(self._usual, self._usual + 3)
        flat = ~self._sample([*levels, self._reach - 1]).any(axis=(0, 1))
        if (flat & (self._rounding > 64 * self._epsilon)).any():
            # The rounding of a large value can hide a slope. A vast step shows it, if there is one.
            vast = self._sample([self._reach - round(math.log2(self._epsilon))])
            flat &= ~np.nan_to_num(vast).any(axis=(0, 1)) | (self._rounding <= 64 * self._epsilon)
        return self._confirm(claims, rtol, levels) | (flat & (claims == 0))

    def is_flat_nearby(self) -> np.ndarray:
        return np.logical_not(self._sample([self._usual]).any(axis=(0, 1)))

    def confirm(self, claims: np.ndarray, rtol: float) -> np.ndarray:
        """Which claims any moderate step confirms. Such agreement does not happen by chance."""
        return self._confirm(claims, rtol, np.arange(self._lowest, self._reach - 1))

    def estimate(self) -> Estimate:
        # Large steps may leave the function's domain, so they are tried only if they can help.
        for highest in (self._usual + 3, self._reach + 2, self._reach + 6):
            estimate = self._estimate(np.arange(self._lowest, highest + 1))
            if (estimate.level < highest - 5).all():
                break
        return estimate

    def at(self, level: int) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the gap from one step."""
        [slope], [gap] = self._extrapolate(np.arange(level, level + 3))
        return slope, gap

    def _sample(self, levels: "np.ndarray | list[int]") -> np.ndarray:
        """The changes, indexed by level, side and function."""
        for level in levels:
            if level not in self._sides:
                step = math.ldexp(1, int(level))
                self._sides[level] = np.array([self._change(step), self._change(-step)])
        return np.array([self._sides[level] for level in levels])

    def _extrapolate(self, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        right, left = np.moveaxis(self._sample(levels), 1, 0) / _steps(levels)

        def combine(weights: np.ndarray, quotients: np.ndarray) -> np.ndarray:
            return np.lib.stride_tricks.sliding_window_view(quotients, 3, axis=0) @ weights

        return combine(_SLOPE_WEIGHTS, (right - left) / 2), combine(_GAP_WEIGHTS, right + left)

    def _confirm(self, claims: np.ndarray, rtol: float, levels: np.ndarray) -> np.ndarray:
        slopes, gaps = self._extrapolate(levels)
        doubts = abs(gaps) / _GAP_GAIN + self._rounding / _steps(levels[:-2])
        misses = abs(slopes[:, np.newaxis] - claims) + doubts[:, np.newaxis]
        return (misses < rtol * abs(claims)).any(axis=0)

    def _estimate(self, levels: np.ndarray) -> Estimate:
        changes = self._sample(levels)
        slopes, gaps = self._extrapolate(levels)
        drifts, gap_drifts = abs(np.diff(slopes, axis=0)), abs(np.diff(gaps, axis=0))
        levels, steps = levels[:-3], _steps(levels[:-3])
        residuals = steps * np.maximum(drifts, gap_drifts / _GAP_GAIN)
        rank, columns = np.arange(len(levels))[:, np.newaxis], np.arange(self._rounding.size)

        noise = self._noise(levels, changes, residuals, slopes[0])
        usable = np.logical_and.accumulate(residuals <= 2 * _SAFETY * noise) | (rank == 0)
        errors = np.where(usable, drifts + _SAFETY * noise / steps, np.inf)
        best = np.where(np.isnan(errors), np.inf, errors).argmin(axis=0)
        error, gap = errors[best, columns], gaps[best, columns]

        # If the noise is as large as the function's changes, the steps were all too large for it.
        extent = np.where(np.isfinite(changes), abs(changes), 0).max(axis=(0, 1))
        is_swamped = noise[0] > np.maximum(extent / 100, 16 * self._rounding)
        error = np.where(is_swamped, np.maximum(error, errors[0]), error)

        # A result such as 1 − sigmoid(x) is rounded to the spacing at 1, so it moves in stairs that
        # hide its slope. Their residuals grow far more slowly with the step than truncation's.
        beyond = np.minimum(usable.sum(axis=0) + np.arange(3)[:, np.newaxis], len(levels) - 1)
        first, _, last = residuals[beyond, columns]
        has_stairs = (last < 1000 * first) & (last < 64 * self._epsilon)
        error += np.where(has_stairs, _SAFETY * drifts[beyond, columns].max(axis=0), 0)
        is_flat = ~changes[best, :, columns].any(axis=1)
        error += np.where(is_flat, _SAFETY * self._epsilon / steps[usable.sum(axis=0) - 1, 0], 0)

        # A kink nearby shows only in the larger steps, and blurs the slope that they give.
        has_gap = abs(gap) > _SAFETY * gap_drifts[best, columns] + _GAP_GAIN * error
        margin = abs(gap) / 4 + _SAFETY * _GAP_GAIN * self._rounding / steps
        has_kink = has_gap & ((abs(gaps[:-1] - gap) <= margin) | (rank > best)).all(axis=0)
        error += np.where(has_kink, 0, abs(gap))
        kink, broken = np.where(has_kink, gap, 0), self._is_broken(changes)
        return Estimate(slopes[best, columns], error, levels[best], kink, broken)

    def _noise(
        self, levels: np.ndarray, changes: np.ndarray, residuals: np.ndarray, slope: np.ndarray
    ) -> np.ndarray:
        """The rounding noise in each function at each level."""
        # A function whose inner values round coarsely is flat up to some step: look from there.
        first_change = changes.any(axis=1).argmax(axis=0)
        count = np.maximum(first_change + _NOISE_LEVELS // 2, _NOISE_LEVELS)
        is_noise = (np.arange(len(levels))[:, np.newaxis] < count) & np.isfinite(residuals)
        is_noise &= levels[:, np.newaxis] <= self._noisiest
        measured = np.where(is_noise, residuals, 0).max(axis=0)
        least = self._rounding + self._epsilon * abs(slope)
        return np.fmax(measured, least) + self._epsilon * abs(changes[3:]).max(axis=1)

    def _is_broken(self, changes: np.ndarray) -> np.ndarray:
        """Whether one side's change is not finite, or steadily fails to halve with the step."""
        sizes = abs(changes[:_NOISE_LEVELS])
        ratios = sizes[1:] / sizes[:-1]
        is_steady = (ratios > 0).all(axis=0) & (ratios < 1.8).all(axis=0)
        is_steady &= np.ptp(ratios, axis=0) < 0.1
        is_real = sizes[0] > 64 * np.maximum(self._rounding, self._epsilon)
        return ((is_steady & is_real) | ~np.isfinite(sizes[0])).any(axis=0)


def _steps(levels: np.ndarray) -> np.ndarray:
    return np.ldexp(1.0, levels)[:, np.newaxis]
