"""Telling whether two derivatives differ by more than rounding, and saying by how much."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfgrads._explain.backward import Backward
from tfgrads._explain.values import epsilon, first, largest_finite, values


class Effect(NamedTuple):
    """The element of a source's derivative at which another value differs most from ours.

    Attributes:
        size: the difference, relative to the largest element of either.
    """

    source: int
    element: tuple[int, ...]
    other: complex
    ours: complex
    size: float

    def where(self, names: Sequence[str]) -> str:
        return names[self.source] + (f", element {list(self.element)}" if self.element else "")

    def share(self) -> str:
        if not math.isfinite(self.size):
            return ""
        return f" ({100 * self.size:.3g}% of the largest element)"


def differences(
    others: Sequence[Any], ours: Sequence[Any], eps: float, noise: float = 0
) -> list[Effect]:
    """The largest significant difference in each source. None is 0, and tensors may be arrays.

    Args:
        eps: the rounding error of the computation.
        noise: the size of the terms that may have cancelled in these results.
    """
    found = []
    for source, pair in enumerate(zip(others, ours, strict=True)):
        a, b = np.broadcast_arrays(*(x if isinstance(x, np.ndarray) else values(x) for x in pair))
        allowed = eps**0.44 * abs(b) + min(64 * eps, 0.03) * max(largest_finite(b), noise)
        excess = np.where(np.isfinite(a) & np.isfinite(b), abs(a - b) * (abs(a - b) > allowed), 0)
        is_lost = (~np.isfinite(a) | ~np.isfinite(b)) & (a != b) & ~np.isnan(b)
        if is_lost.any() or excess.any():
            found.append(effect_at(source, first(is_lost if is_lost.any() else excess), a, b))
    return found


def effect_at(source: int, index: tuple[int, ...], other: np.ndarray, ours: np.ndarray) -> Effect:
    gap = abs(other[index] - ours[index])
    scale = max(largest_finite(other), largest_finite(ours))
    return Effect(source, index, other[index], ours[index], gap / scale if gap < np.inf else np.inf)


def gradients(backward: Backward) -> list[np.ndarray]:
    return [values(backward.gradient(x)) for x in backward.trace.sources.values()]


def with_changes(backward: Backward, seeds: Iterable[tuple[Any, Any]]) -> list[np.ndarray]:
    """The sources' gradients, if these amounts were added to some tensors' gradients."""
    changes = gradients(Backward(backward.trace, seeds))
    return [np.asarray(g + change) for g, change in zip(gradients(backward), changes, strict=True)]


def rounding(backward: Backward) -> float:
    """The spacing at 1 of the coarsest dtype that the gradient passes through."""
    return epsilon(*(y for step in backward.upstream for y in step.outputs))


def number(x: complex) -> str:
    return f"{x + 0.0:.6g}"
