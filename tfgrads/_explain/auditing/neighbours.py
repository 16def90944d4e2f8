"""A derivative at points right beside the audited one, and the jumps that it makes there."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._explain.auditing.effects import Effect, effect_at
from tfgrads._explain.auditing.program import Program
from tfgrads._explain.auditing.towers import Tower
from tfgrads._explain.values import bad, epsilon, first, largest_finite, values

# One side of the point: for each step, from large to small, how each source's derivative changed.
Side = list[list[np.ndarray]]

# A jump that is not steady is reported only above this share of its source's largest derivative.
_SIGNIFICANT = 0.01
# A second try, which raises zeros only a little. If mixture weights must sum to at most 1, raising
# the zeros by more than the other weights shrink would leave the domain.
_SLIGHT_LIFT = 0.02


class Neighbours:
    """One order's derivatives a small step away, in the sources that are `moved`.

    Args:
        eps: the rounding error of the computation.
        zoom: a factor on the usual step.

    Attributes:
        sides: those of two opposite sides that lie inside the domain.
    """

    def __init__(
        self,
        program: Program,
        ours: Tower,
        order: int,
        moved: Sequence[int],
        eps: float,
        zoom: float,
    ) -> None:
        self._program, self._ours, self._order, self._moved = program, ours, order, moved
        self._here = list(map(values, ours.levels[order - 1]))
        self._noise = eps**0.5 * max(map(largest_finite, self._here))
        # Near a removable singularity rounding costs eps / step**order, and the step itself costs
        # about step. The usual step balances the two.
        usual = min(eps ** (1 / (order + 1)), 0.05)
        self._tolerance = float(np.clip(40 * usual, 0.03, 0.25))
        step = min(zoom * usual, 0.1)
        # A far smaller one tells a jump from a steep slope, where rounding allows it.
        finest = [max(step / 64, 16 * eps)] if order == 1 and eps < 1e-6 else []
        self._steps = [4 * step, step, *finest]
        self.sides = self._opposite(_inward) or self._opposite(
            functools.partial(_inward, lift=_SLIGHT_LIFT)
        )

    def jumps(self) -> Iterator[Effect]:
        """The largest jump in each source that lasts, on any side, as the step shrinks."""
        for source in self._moved:
            sides, least = self._of(source)
            for side in sides:
                if (mask := _lasts(side, least)).any():
                    yield self._effect(source, [side], mask)
                    break

    def limits(self, converging: Sequence[int]) -> Iterator[Effect]:
        """The largest jump in each source on which all sides agree.

        In the sources that are `converging`, it must also hardly change with the step.
        """
        for source in self._moved:
            sides, least = self._of(source)
            mask = np.all([self._is_limit(s, least, source in converging) for s in sides], axis=0)
            mask &= self._is_near(sides[0][1], sides[-1][1])
            if len(self._steps) < 3:
                # A derivative of 0 beside the point proves no limit: the step may have passed over
                # the whole feature, or its terms cancelled in rounding.
                mask &= ~self._is_near(sides[0][1], -self._here[source])
                # The steps cross nearby kinks too, whose jumps agree on a small part by chance.
                squares = abs(sides[0][1]) ** 2
                mask &= squares[mask].sum() > squares[_lasts(sides[0], least)].sum() / 2
            # Among many kinks, two sides agree on some elements by chance.
            for side in self._crosswise if len(sides) > 1 and mask.any() else ():
                mask &= self._is_near(sides[0][1], side[1][source])
            if mask.any():
                yield self._effect(source, sides, mask)

    def is_unsettled(self) -> bool:
        """Whether some derivative fails, on every side, to come back to its value at the point."""
        return any(
            np.all([abs(s[-1]) > np.maximum(least, 0.6 * abs(s[-2])) for s in sides], axis=0).any()
            for sides, least in map(self._of, self._moved)
        )

    @functools.cached_property
    def _crosswise(self) -> list[Side]:
        return self._opposite(_scattered)

    def _of(self, source: int) -> tuple[list[list[np.ndarray]], float]:
        """One source's share of each side, and the least jump that counts in it."""
        sides = [[level[source] for level in side] for side in self.sides]
        beside = min(largest_finite(side[1]) for side in sides)
        scale = max(largest_finite(self._here[source]), beside)
        return sides, max(_SIGNIFICANT * scale, self._noise)

    def _is_limit(self, side: Sequence[np.ndarray], least: float, must_converge: bool) -> Any:
        far, near = side[:2]
        # With a third step to confirm it, a steady jump counts however small it is.
        is_steady = self._is_near(far, near) & _lasts(side, self._noise if side[2:] else least)
        keeps_sign = (near * far.conj()).real > 0
        return is_steady if must_converge else is_steady | (_lasts(side, least) & keeps_sign)

    def _is_near(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return abs(a - b) <= self._tolerance * np.maximum(abs(a), abs(b))

    def _effect(self, source: int, sides: Sequence[Any], mask: np.ndarray) -> Effect:
        far, near = np.mean([side[:2] for side in sides], 0)
        # Beyond first order the smaller step is noisy, so the larger is better where they agree.
        jump = np.where(self._is_near(far, near) & (self._order > 1), far, near)
        here = np.broadcast_to(self._here[source], jump.shape)
        return effect_at(source, first(np.where(mask, abs(jump), 0)), np.asarray(here + jump), here)

    def _opposite(self, direction: Callable[[Any, int], np.ndarray]) -> list[Side]:
        directions = {i: direction(self._program.sources[i], i) for i in self._moved}
        sides = []
        for sign in (1, -1):
            side: Side = []
            for step in self._steps:
                if (jumps := self._jumps(directions, sign * step)) is None:
                    break
                side.append(jumps)
            else:
                sides.append(side)
        return sides

    def _jumps(self, directions: dict[int, np.ndarray], step: float) -> list[np.ndarray] | None:
        """None outside the domain."""
        point: list[Any] = [None] * len(self._here)
        for source, direction in directions.items():
            x = self._program.sources[source]
            moved = np.asarray(values(x) + step * direction)
            point[source] = tf.constant(moved.astype(x.dtype.as_numpy_dtype))
        tower = self._program.tower(self._order, point)
        count = lambda tower: sum(bad(y).sum() for y in tower.outputs)
        if tower.error or count(tower) > count(self._ours):
            return None
        there = map(values, tower.levels[-1])
        return [np.asarray(a - b) for a, b in zip(there, self._here, strict=True)]


def _inward(source: Any, seed: int, lift: float = 1) -> np.ndarray:
    """A random direction that raises zeros and shrinks all else, as stays inside most domains."""
    x = values(source)
    scale = largest_finite(x) or 1.0
    is_zero = abs(x) <= epsilon(source) ** 2 * scale
    lengths = np.where(is_zero, lift * scale, -np.where(np.isfinite(x), x, 0))
    return lengths * np.random.default_rng(seed).uniform(0.25, 1, x.shape)


def _scattered(source: Any, seed: int) -> np.ndarray:
    return _inward(source, seed) * np.random.default_rng([seed, 1]).choice([-1, 1], source.shape)


def _lasts(jumps: Sequence[np.ndarray], least: float) -> np.ndarray:
    """A smooth function's change falls fourfold from the first step to the second."""
    far, near = jumps[:2]
    return (abs(near) > least) & (abs(near) > 0.6 * abs(far)) & (abs(jumps[-1]) > 0.3 * abs(near))
