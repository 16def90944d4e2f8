"""The ops on lists, which loops and tensor arrays use, and on Optionals, which are short lists."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops.steps import Step
from tfgrads._core.ops.wiring import Wiring, numbered
from tfgrads._transforms.sparsity.facts import (
    Fact,
    Items,
    anything_of,
    constant,
    joined,
    partial,
    static_shape,
)
from tfgrads._transforms.sparsity.patterns import Pattern, Term, factors_of, identity


def through_list_op(step: Step, operands: Sequence[Any]) -> list[Any] | None:
    """Its results, or None if nothing is known of it."""
    name = step.type.removeprefix("TensorList")
    first, *others = [*operands, None]
    numbers = [_numbers(x) for x in others]
    if name == "OptionalNone":
        return [None]
    if name == "OptionalFromValue":
        return [Items(tuple(operands))]
    if name == "EmptyTensorList":
        return [Items(())]
    if name == "Reserve":
        return [Items(None if numbers[0] is None else (None,) * numbers[0])]
    if name == "FromTensor":
        return [_unstacked(first)]
    if name.startswith("Scatter"):
        start, (rows, indices, *_) = (
            (first, others) if "Existing" in name else (Items(()), operands)
        )
        least = _numbers(operands[3]) if name == "ScatterV2" else 0
        return [_written(_lengthened(start, least), _numbers(indices), _unstacked(rows))]
    if not isinstance(first, Items):
        return None
    elements = first.elements
    if name == "AddN":
        return [joined(*map(_without_values, operands))]
    if name == "ZerosLike":
        return [Items(None if elements is None else (None,) * len(elements))]
    if name == "SetItem":
        return [_written(first, None if numbers[0] is None else numbers[:1], Items((others[1],)))]
    if name == "PushBack":
        return [_written(first, None if elements is None else [len(elements)], Items((others[0],)))]
    if name == "Resize":
        is_known = elements is not None and numbers[0] is not None
        longer = _lengthened(first, numbers[0])
        return [Items(longer.elements[: numbers[0]]) if is_known else longer]  # type: ignore[index]
    if name == "Length":
        return [Fact(()) if elements is None else constant(tf.constant(len(elements)))]
    if name == "OptionalGetValue":
        is_known = elements is not None and len(elements) == len(step.outputs)
        return list(elements or ()) if is_known else None
    if name == "PopBack":
        return [Items(elements[:-1]), elements[-1]] if elements else [first, first.pooled]
    if name == "GetItem":
        return _picked(first, None if numbers[0] is None else numbers[:1]) or [first.pooled]
    if name in ("Stack", "Gather"):
        picked = elements if name == "Stack" else _picked(first, numbers[0])
        count = step.outputs[0].shape[:1].num_elements()
        return [_stacked(picked or [first.pooled] * (count or 0), step.outputs[0], first)]
    return None


def _numbers(x: Any) -> Any:
    is_known = isinstance(x, Fact) and x.value is not None and x.value.dtype.is_integer
    return np.asarray(x.value).tolist() if is_known else None


def _without_values(x: Any) -> Any:
    if isinstance(x, Items):
        return Items(
            x.elements and tuple(map(_without_values, x.elements)), _without_values(x.each)
        )
    return x and Fact(x.shape, None, x.support, x.pattern)


def _picked(items: Items, indices: Any) -> list[Any] | None:
    if indices is None or not all(0 <= i < len(items.elements or ()) for i in indices):
        return None
    return [(items.elements or ())[i] for i in indices]


def _lengthened(items: Items, length: int | None) -> Items:
    if items.elements is None or length is None:
        return Items(None, joined(items.pooled, None))
    return Items(items.elements + (None,) * (length - len(items.elements)))


def _written(items: Items, indices: Any, new: Items) -> Items:
    if indices is None or items.elements is None or new.elements is None:
        return Items(None, joined(items.pooled, new.pooled, None))
    elements = list(_lengthened(items, max(indices, default=-1) + 1).elements or ())
    for index, x in zip(indices, new.elements, strict=True):
        elements[index] = x
    return Items(tuple(elements))


def _unstacked(x: Any) -> Items:
    if isinstance(x, Items) or x.shape is None:
        return Items(None, anything_of([x]))
    shape, height = x.shape[1:], math.prod(x.shape[1:])
    rows = functools.cache(lambda: identity(x.height))

    def element(i: int) -> Fact:
        if x.value is not None:
            return constant(tf.constant(np.asarray(x.value)[i], x.value.dtype), x.origins)
        terms = lambda: [Term([rows()[i * height : (i + 1) * height]], [x.pattern])]
        support = None if x.support is None else partial(x.support[i])
        return Fact(shape, None, support, x.pattern and Pattern(height, terms))

    return Items(tuple(map(element, range(x.shape[0]))))


def _stacked(elements: Sequence[Any], y: tf.Tensor, whole: Items) -> Fact:
    shapes = {x.shape if isinstance(x, Fact) else None for x in elements if x is not None}
    if len(shapes) != 1 or None in shapes:
        return anything_of([whole], static_shape(y))
    shape = (len(elements), *shapes.pop())  # type: ignore[misc]
    if all(x is not None and x.value is not None for x in elements):
        origins = frozenset().union(*(x.origins for x in elements))
        return constant(tf.stack([x.value for x in elements]), origins)
    support = np.ones(shape, bool)
    for i, x in enumerate(elements):
        support[i] = False if x is None else True if x.support is None else x.support
    varying = [i for i, x in enumerate(elements) if x and x.pattern]

    def terms() -> list[Term]:
        results = numbered(shape)[varying].ravel()
        wiring = Wiring.of_pairs(results, numbered(results.shape))
        parts = [elements[i].pattern for i in varying]
        return [Term(factors_of(wiring, support.size, results.size), parts)]

    return Fact(shape, None, partial(support), Pattern(support.size, terms) if varying else None)
