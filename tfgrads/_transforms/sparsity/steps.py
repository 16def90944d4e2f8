"""What follows for an op's results from its record, and from what is known of its operands."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._core.ops.steps import Step, runs_functions
from tfgrads._core.ops.wiring import Shape, Site, Wiring, aligned, numbered
from tfgrads._transforms.sparsity.facts import (
    Fact,
    constant,
    height_of,
    partial,
    static_shape,
)
from tfgrads._transforms.sparsity.patterns import Term, factors_of


def is_repeatable(op: tf.Operation) -> bool:
    """Whether running it now gives what it gives in any mode. XLA has other random numbers."""
    is_opaque = op.type.startswith(("Placeholder", "PyFunc")) or runs_functions(op.type)
    return not (is_opaque or _internals.is_stateful(op) or _internals.is_seeded(op.type))


def folded(step: Step, operands: Sequence[Fact]) -> list[tf.Tensor] | None:
    """The values of its results, if they are the same at every point."""
    if step.record.reads_only_shape and all(x.shape is not None for x in operands):
        return _ran(step, _stand_ins(step, operands))
    values = [x.value for x in operands]
    is_known = all(x is not None for x in values) and is_repeatable(step.op)
    return _ran(step, values) if is_known else None


class Application:
    """An op on operands of which some are not constants.

    Attributes:
        results: what is known of each output, but for its pattern.
    """

    def __init__(self, step: Step, operands: Sequence[Fact]) -> None:
        self._step, self._operands = step, operands
        self._is_shaped = all(x.shape is not None for x in operands)
        self._wirings: dict[tuple[int, Shape | None], Wiring | None] = {}
        floats = [i for i, x in enumerate(step.inputs) if is_differentiable(x)]
        self._moved = [i for i in range(len(operands))[step.record.moves] if i in floats]
        self._copies = self._probed() if self._moved else None
        self.results = list(map(self._result, itertools.count(), self._shapes()))

    def terms(self, index: int, places: Sequence[int]) -> list[Term] | None:
        """Of an output, from the inputs at these places. None if the record does not tell."""
        operands, height = self._operands, self.results[index].height
        if self._copies:
            moved = [i for i in self._moved if i in places]
            numbers = [
                start + numbered((operands[i].height,))
                if i in moved
                else np.full(operands[i].height, -1)
                for i, start in zip(self._moved, _starts(operands, self._moved, moved), strict=True)
            ]
            sources = np.concatenate([[-1], *numbers], dtype=np.int32)[self._copied(index)]
            wiring = Wiring.of_pairs(numbered(sources.shape), sources)
            factors = factors_of(wiring, height, sum(operands[i].height for i in moved))
            return [Term(factors, [operands[i].pattern for i in moved])] if moved else []  # type: ignore[misc]
        if linear := self._step.linear_places:  # It is piecewise constant in any others.
            places = [i for i in places if i in linear]
        wirings = [self._wiring(i, self.results[index].shape) for i in places]
        if None in wirings:
            return None
        return [
            Term(factors_of(wiring, height, operands[i].height), [operands[i].pattern])  # type: ignore[arg-type, list-item]
            for i, wiring in zip(places, wirings, strict=True)
        ]

    def _probed(self) -> list[tf.Tensor] | None:
        """Its results on the numbers of the elements that it moves, which count from 1."""
        step, operands, moved = self._step, self._operands, self._moved
        inputs = [x.value for x in operands]
        if not self._is_shaped or any(x is None for i, x in enumerate(inputs) if i not in moved):
            return None
        for i, start in zip(moved, _starts(operands, moved, moved), strict=True):
            inputs[i] = tf.constant(numbered(operands[i].shape or ()) + (start + 1.0))
        return _ran(step, inputs)

    def _copied(self, index: int) -> np.ndarray:
        return np.asarray((self._copies or [])[index]).astype(np.int32)

    def _shapes(self) -> list[Shape | None]:
        step, operands = self._step, self._operands
        if step.type == "IdentityN":
            return [x.shape for x in operands]
        shapes = list(map(static_shape, self._copies or step.outputs))
        if None in shapes and step.op and not runs_functions(step.type):
            with _internals.scratch_graph(), contextlib.suppress(ValueError):
                copy = _internals.copy_of(step.op, list(map(_placeholder, operands, step.inputs)))
                shapes = list(map(static_shape, copy.outputs))
        pairs = zip(operands, step.inputs, strict=True)
        is_set = all(x.value is not None or is_differentiable(y) for x, y in pairs)
        if None in shapes and step.record.reads and self._is_shaped and is_set:
            # Where a record tells what is read, the floats have no say in the shapes.
            shapes = list(map(static_shape, _ran(step, _stand_ins(step, operands)) or step.outputs))
        return shapes

    def _result(self, index: int, shape: Shape | None) -> Fact:
        if not is_differentiable(self._step.outputs[index]):
            return constant(self._copies[index]) if self._copies else Fact(shape)
        return Fact(shape, support=self._support(index, shape))

    def _support(self, index: int, shape: Shape | None) -> np.ndarray | None:
        """A linear op gives 0 where all that it reads is 0, and an elementwise one may."""
        step, operands = self._step, self._operands
        flat = lambda x: np.ones(x.height, bool) if x.support is None else x.support.ravel()
        if self._copies:
            given = np.concatenate([[False], *(flat(operands[i]) for i in self._moved)])
            return partial(given[self._copied(index)])
        if step.record.elementwise and self._is_shaped:
            unknown: list[Any] = [x.support for x in operands if x.value is None]
            is_partial = all(x is not None for x in unknown)
            if is_partial and (at_zero := _ran(step, _stand_ins(step, operands))):
                found = functools.reduce(np.logical_or, unknown, np.asarray(at_zero[0]) != 0)
                return partial(functools.reduce(np.logical_and, self._masks(), found))
        places = [i for i in step.linear_places if is_differentiable(step.inputs[i])]
        if not places:  # A product's wiring leaves out the zeros of the other factor.
            factors = self._factors()
            has_zeros = any(operands[i].support is not None for i in factors)
            places = sorted(factors, key=lambda i: not operands[i].pattern)[:has_zeros]
        elif step.record.elementwise and any(operands[i].support is None for i in places):
            return None
        wirings = [self._wiring(i, shape) for i in places]
        if not places or None in wirings:
            return None
        support = np.zeros(height_of(shape) + 1, bool)
        for i, (results, sources) in zip(places, wirings, strict=True):  # type: ignore[misc]
            support[results[np.append(flat(operands[i]), False)[sources].any(1)]] = True
        return partial(support[:-1].reshape(shape))

    def _factors(self) -> list[int]:
        record = self._step.record
        places = [*record.factors, record.fused]
        return [i for i in places if i is not None and i < len(self._operands)]

    def _masks(self, but: int | None = None) -> list[np.ndarray]:
        supports = (self._operands[i].support for i in self._factors() if i != but)
        return [x for x in supports if x is not None]

    def _wiring(self, place: int, shape: Shape | None) -> Wiring | None:
        if (place, shape) not in self._wirings:
            self._wirings[place, shape] = self._found_wiring(place, shape)
        return self._wirings[place, shape]

    def _found_wiring(self, place: int, shape: Shape | None) -> Wiring | None:
        record, operands = self._step.record, self._operands
        if shape is None or not self._is_shaped:
            return None
        if 0 in (math.prod(shape), operands[place].height):
            return Wiring.none()
        site = Site(self._step, operands, place, shape)
        if not record.elementwise:
            return record.reads(site) if record.reads else None
        if not (masks := self._masks(but=place)):
            return aligned(site)
        return Wiring.of_pairs(site.results, np.where(masks[0], site.sources, -1))


def _starts(operands: Sequence[Fact], places: Sequence[int], counted: Sequence[int]) -> list[int]:
    """The number of the first element at each place, among those at the places that are counted."""
    kept = set(counted)
    heights = [operands[i].height * (i in kept) for i in places]
    return [0, *itertools.accumulate(heights)][:-1]


def _stand_ins(step: Step, operands: Sequence[Fact]) -> list[tf.Tensor]:
    pairs = zip(operands, step.inputs, strict=True)
    return [tf.zeros(x.shape, y.dtype) if x.value is None else x.value for x, y in pairs]


def _placeholder(x: Fact, like: tf.Tensor) -> tf.Tensor:
    """Shape inference reads sizes and axes."""
    if x.value is not None and x.height <= 64:
        return tf.constant(x.value.numpy(), like.dtype)
    return tf.compat.v1.placeholder(like.dtype, like.shape if x.shape is None else x.shape)


def _ran(step: Step, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor] | None:
    """It may fail in a branch that is never taken, or have a kernel under XLA alone."""
    with contextlib.suppress(tf.errors.OpError):
        return step.run(inputs) if hasattr(tf.raw_ops, step.type) else None
    return None
