"""Ways to tell which elements of an input each element of a result may read.

An op's record names its way, as `reads`. A way takes a `Site` and gives a `Wiring`, or None if it
cannot tell. It may name too many elements, and never too few. It works on arrays that hold the
number of each element, in row-major order, and −1 for padding.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfgrads._core.ops.steps import Step

Shape = tuple[int, ...]
Labels = Sequence[Hashable]
_MOST_TERMS = 2**25  # Past so many, the zeros of a factor are not worth their memory.


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """What holds of a tensor at every point.

    Attributes:
        shape: None if that depends on data.
        value: an eager tensor, if it is a constant.
        support: where it may be other than 0. None stands for everywhere.
    """

    shape: Shape | None
    value: Any = None
    support: np.ndarray | None = None


class Wiring(NamedTuple):
    """Each element in a row of `results` reads all those in the same row of `sources`."""

    results: np.ndarray
    sources: np.ndarray

    @classmethod
    def of_pairs(cls, results: np.ndarray, sources: np.ndarray) -> "Wiring":
        results, sources = np.broadcast_arrays(results, sources)
        return cls(results.reshape(-1, 1), sources.reshape(-1, 1))

    @classmethod
    def none(cls) -> "Wiring":
        return cls(numbered((0, 1)), numbered((0, 1)))


class Site(NamedTuple):
    """A step whose shapes are all known, the place of one input, and the shape of one output."""

    step: Step
    operands: Sequence[Operand]
    place: int
    shape: Shape

    @property
    def sources(self) -> np.ndarray:
        return self.numbers(self.place)

    @property
    def results(self) -> np.ndarray:
        return numbered(self.shape)

    def numbers(self, place: int) -> np.ndarray:
        return numbered(self.shape_of(place))

    def shape_of(self, place: int) -> Shape:
        return self.operands[place].shape or ()

    def known(self, place: int) -> np.ndarray | None:
        value = self.operands[place].value
        return None if value is None else np.asarray(value)


Reads = Callable[[Site], Wiring | None]


class Labelled(NamedTuple):
    """An array with a name for each axis. One of length 1 is broadcast, and so has no name."""

    array: np.ndarray
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {x: n for x, n in zip(self.labels, self.array.shape, strict=True) if n != 1}

    def led_by(self, labels: Labels) -> np.ndarray:
        """With these axes first, and the rest as one."""
        axes = [self.labels.index(x) for x in labels]
        moved = np.moveaxis(self.array, axes, range(len(axes)))
        return moved.reshape(*moved.shape[: len(axes)], math.prod(moved.shape[len(axes) :]))


def numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def by_labels(results: Labelled, sources: Labelled, factor: Labelled | None = None) -> Wiring:
    """Axes of one name and length pass index by index, and all others mix.

    In a sum of products, as `tf.einsum` writes it, `factor` is the support of the other operand.
    """
    shared = [x for x, n in results.sizes.items() if sources.sizes.get(x) == n]
    sizes, coordinates = results.sizes | sources.sizes, {}
    if factor and all(len(set(x.labels)) == len(x.labels) for x in (results, sources, factor)):
        named = [x for x in factor.sizes if x in sizes]
        terms = factor.led_by(named).any(-1)
        others = math.prod(n for x, n in sizes.items() if x not in named)
        if not terms.any():
            return Wiring.none()
        if not terms.all() and np.count_nonzero(terms) * others <= _MOST_TERMS:
            coordinates = dict(zip(named, np.nonzero(terms), strict=True))
    free = [x for x in shared if x not in coordinates]
    count = len(next(iter(coordinates.values()), [0]))

    def groups(side: Labelled) -> np.ndarray:
        fixed = [x for x in coordinates if x in side.sizes]
        picked = side.led_by(fixed + free)[tuple(coordinates[x] for x in fixed) or None]
        picked = np.broadcast_to(picked, (count, *picked.shape[1:]))
        return picked.reshape(math.prod(picked.shape[:-1]), picked.shape[-1])

    return Wiring(groups(results), groups(sources))


def from_the_right(array: np.ndarray) -> Labelled:
    """Named as broadcasting aligns it."""
    return Labelled(array, range(-array.ndim, 0))


def aligned(site: Site) -> Wiring:
    """The axes that keep their length pass, counted from the right."""
    return by_labels(from_the_right(site.results), from_the_right(site.sources))


def in_order(site: Site) -> Wiring:
    return Wiring.of_pairs(site.results.ravel(), site.sources.ravel())


def at_the_ends(site: Site, leading: int = 0, trailing: int = 0) -> Wiring:
    """So many first and last axes pass."""

    def named(array: np.ndarray, side: str) -> Labelled:
        rank = array.ndim
        name = lambda i: i if i < leading else i - rank if i >= rank - trailing else (side, i)
        return Labelled(array, list(map(name, range(rank))))

    return by_labels(named(site.results, "result"), named(site.sources, "source"))


def within_last(count: int) -> Reads:
    """For an op that mixes the last axes of its inputs, and broadcasts over the others."""

    def way(site: Site) -> Wiring:
        batch = max(len(site.shape_of(place)) for place in range(len(site.operands))) - count
        own = max(site.sources.ndim - count, 0)
        mixed = [("source", i) for i in range(site.sources.ndim - own)]
        results = Labelled(site.results, range(len(site.shape)))
        return by_labels(results, Labelled(site.sources, [*range(batch - own, batch), *mixed]))

    return way


def over_axes(site: Site) -> Wiring | None:
    """For a reduction over the axes that its second input holds."""
    if (axes := site.known(1)) is None:
        return None
    rank = site.sources.ndim
    mixed = set(np.ravel(axes % max(rank, 1)).tolist())
    kept = [i for i in range(rank) if i not in mixed or len(site.shape) == rank]
    return by_labels(Labelled(site.results, kept), Labelled(site.sources, range(rank)))


def up_to_each(site: Site) -> Wiring | None:
    """For a running total along the axis that its second input holds."""
    if (axis := site.known(1)) is None:
        return None
    lines = np.moveaxis(site.sources, int(axis), -1)
    lines = lines[..., ::-1] if site.step.attributes["reverse"] else lines
    length = lines.shape[-1]
    if lines.size * length > 2 * _MOST_TERMS:
        return Wiring(lines.reshape(-1, length), lines.reshape(-1, length))
    later, earlier = np.tril_indices(length, -bool(site.step.attributes["exclusive"]))
    return Wiring.of_pairs(lines[..., later], lines[..., earlier])


def by_slices(site: Site, into: Any, taken: Any = None, depth: int = 1) -> Wiring:
    """Slices of the input, by default each in turn, go `into` those of the result.

    The result's slices lie along its first `depth` axes. None stands for numbers that are unknown.
    """
    if into is None:
        return at_the_ends(site, trailing=len(site.shape) - depth)
    count, width = math.prod(site.shape[:depth]), math.prod(site.shape[depth:])
    into = np.ravel(into)
    taken = np.arange(len(into)) if taken is None else np.ravel(taken)
    is_kept, within = (into >= 0) & (into < count), numbered((width,))
    return Wiring.of_pairs(
        *(x[is_kept, None].astype(np.int32) * width + within for x in (into, taken))
    )


def in_segments(site: Site) -> Wiring:
    return by_slices(site, site.known(1))
