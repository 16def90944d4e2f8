"""What the search knows of a tensor or a list, and how two such things are joined."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._calls.structures import is_differentiable
from tfgrads._core.ops.wiring import Operand, Shape, Wiring, numbered
from tfgrads._transforms.sparsity.patterns import Pattern, Term, factors_of


@dataclasses.dataclass(frozen=True, eq=False)
class Fact(Operand):
    """An operand, and what it depends on.

    Attributes:
        pattern: None if it depends on no input. Without a shape, one row stands for all elements.
        origins: the captured floats from which its value was computed.
    """

    pattern: Pattern | None = None
    origins: frozenset[int] = frozenset()

    @property
    def height(self) -> int:
        return height_of(self.shape)


class Items(NamedTuple):
    """A list. If its `elements` cannot be told apart, `each` holds of them all.

    None stands for an element that was never written, which reads as zeros.
    """

    elements: tuple[Any, ...] | None
    each: Any = None

    @property
    def pooled(self) -> Any:
        return self.each if self.elements is None else joined(*self.elements)


def height_of(shape: Shape | None) -> int:
    return math.prod(shape or ())


def static_shape(x: Any) -> Shape | None:
    return tuple(x.shape) if x.shape.is_fully_defined() else None


def constant(value: tf.Tensor, origins: frozenset[int] = frozenset()) -> Fact:
    if not is_differentiable(value):
        return Fact(tuple(value.shape), value)
    return Fact(tuple(value.shape), value, partial(np.asarray(value) != 0), origins=origins)


def zeros(shape: Shape | None) -> Fact:
    return Fact(shape, support=None if shape is None else np.zeros(shape, bool))


def partial(support: Any) -> np.ndarray | None:
    return None if np.all(support) else np.asarray(support)


def patterns_in(things: Iterable[Any]) -> list[Pattern]:
    found: list[Any] = []
    for x in filter(None, things):
        found += patterns_in(x.elements or [x.each]) if isinstance(x, Items) else [x.pattern]
    return list(filter(None, found))


def dense_terms(height: int, parts: Sequence[Pattern]) -> list[Term]:
    """Each of so many elements reads all of these."""
    width = sum(part.height for part in parts)
    wiring = Wiring(numbered((1, height)), numbered((1, width)))
    return [Term(factors_of(wiring, height, width), parts)] if parts else []


def anything_of(things: Iterable[Any], shape: Shape | None = None) -> Fact:
    """A tensor of which each element may depend on all that these do."""
    height, parts = height_of(shape), patterns_in(things)
    terms = lambda: dense_terms(height, parts)
    return Fact(shape, pattern=Pattern(height, terms) if parts else None)


def as_output(thing: Any, y: Any) -> Any:
    """A fact, or a list, that suits the dtype and the static shape of y."""
    if y.dtype == tf.variant:
        return Items(None, anything_of([thing])) if isinstance(thing, Fact) else thing
    if thing is None:
        return zeros(static_shape(y))
    is_vague = isinstance(thing, Items) or (thing.shape is None and y.shape.is_fully_defined())
    return anything_of([thing], static_shape(y)) if is_vague else thing


def joined(*things: Any) -> Any:
    """What holds whichever of these a tensor or a list is."""
    written = list({id(x): x for x in things if x is not None}.values())
    has_zeros = any(x is None for x in things)
    if not written or (len(written) == 1 and not has_zeros):
        return written[0] if written else None
    if all(isinstance(x, Items) for x in written):
        lengths = {None if x.elements is None else len(x.elements) for x in written}
        if len(lengths) == 1 and None not in lengths and not has_zeros:
            return Items(tuple(map(joined, *(x.elements for x in written))))
        return Items(None, joined(*(x.pooled for x in written), *[None] * has_zeros))
    first = written[0]
    if any(isinstance(x, Items) or x.shape != first.shape for x in written):
        return anything_of(written)
    is_same = lambda x: x.value is not None and np.array_equal(x.value, first.value)
    value = first.value if not has_zeros and all(map(is_same, written)) else None
    supports = [x.support for x in written]
    is_full = any(x is None for x in supports)
    support = None if is_full else partial(functools.reduce(np.logical_or, supports))
    parts, origins = patterns_in(written), frozenset().union(*(x.origins for x in written))
    pattern = Pattern(first.height, lambda: [Term((), [x]) for x in parts]) if parts else None
    return Fact(first.shape, value, support, pattern, origins)
