"""One example's gradient, kept as the thin matrices that it is a product of.

A weight's gradient is Aᵀ B, with a row of A and of B for each token or other use. An embedding's A
has a single 1 in each row. Then ⟨Aᵀ B, Cᵀ D⟩ = Σ (A Cᵀ) ⊙ (B Dᵀ) gives the norm, over all uses of a
shared weight, without the product (Goodfellow, 2015; Li et al., 2022). That sum can cancel, so it
is taken in float64. The factors are read off the ops that made the gradient.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense
from tfgrads._core.ops.stack import constant
from tfgrads._core.tensors.dimensions import assumed_size, dimensions, product, reshape, shaped_like
from tfgrads._core.tensors.precision import HALF, cast, in_double, widen
from tfgrads._core.tensors.selection import keep_where

_SAME_ORDER = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Cast")


class Factor(NamedTuple):
    """A matrix with `width` columns, or a vector that holds the column of each row's 1."""

    rows: tf.Tensor
    width: int

    @property
    def is_index(self) -> bool:
        return bool(self.rows.dtype.is_integer)

    def gram(self, other: "Factor") -> tf.Tensor:
        if self.is_index and other.is_index:
            return tf.cast(tf.equal(self.rows[:, None], other.rows), tf.float64)
        if self.is_index:
            return tf.transpose(other.gram(self))
        if other.is_index:
            return in_double(tf.gather(self.rows, other.rows, axis=1))
        wide = in_double(self.rows)
        return tf.matmul(wide, wide if other is self else in_double(other.rows), transpose_b=True)


class Outer(NamedTuple):
    """leftᵀ right, in any shape that has its elements in row-major order."""

    left: Factor
    right: Factor

    def flipped(self) -> "Outer":
        return Outer(self.right, self.left)

    def inner(self, other: "Outer") -> tf.Tensor:
        return tf.reduce_sum(self.left.gram(other.left) * self.right.gram(other.right))

    def inner_with_dense(self, matrix: tf.Tensor) -> tf.Tensor:
        if self.right.is_index:
            return self.flipped().inner_with_dense(tf.transpose(matrix))
        left = self.left.rows
        image = tf.gather(matrix, left) if self.left.is_index else in_double(left) @ matrix
        return tf.reduce_sum(image * in_double(self.right.rows))

    def times(self, weight: tf.Tensor) -> tf.Tensor:
        """The matrix, in the weight's dtype, by an op that a sum over examples can join."""
        if self.right.is_index:
            return tf.transpose(self.flipped().times(weight))
        left, right = self.left.rows, cast(self.right.rows, weight.dtype)
        if self.left.is_index:
            return tf.math.unsorted_segment_sum(right * weight, left, self.left.width)
        left, is_left_thinner = cast(left, weight.dtype), self.left.width < self.right.width
        left, right = (left * weight, right) if is_left_thinner else (left, right * weight)
        return tf.matmul(left, right, transpose_a=True)


class Factored:
    """The gradient of the tensor or variable `like`: some products, and a dense rest."""

    def __init__(self, gradient: Any, like: Any) -> None:
        self._like, self._outers, self._rest = like, list[Outer](), list[tf.Tensor]()
        if gradient is not None and like.dtype.is_floating and like.shape.is_fully_defined():
            self._split(gradient)
        widths = {(outer.left.width, outer.right.width) for outer in self._outers}
        held = sum(assumed_size(factor.rows) for outer in self._outers for factor in outer)
        if len(widths) != 1 or held >= assumed_size(like):
            self._outers, self._rest = [], [dense(gradient, like)]

    def squared_norm(self) -> tf.Tensor:
        """In float64."""
        terms = [a.inner(a) for a in self._outers]
        terms += [2 * a.inner(b) for a, b in itertools.combinations(self._outers, 2)]
        if self._rest:
            rest = in_double(tf.add_n(self._rest))
            parts = [tf.math.real(rest), tf.math.imag(rest)] if rest.dtype.is_complex else [rest]
            terms += [2 * tf.nn.l2_loss(part) for part in parts]  # One pass, with no copy.
            for outer in self._outers:
                matrix = reshape(rest, [outer.left.width, outer.right.width])
                terms.append(2 * outer.inner_with_dense(matrix))
        return tf.add_n(terms)

    def times(self, weight: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        """In float32 at least, as many such are added."""
        like, sizes = self._like, dimensions(self._like)
        weight = tf.cast(weight, tf.float32 if like.dtype in HALF else like.dtype)
        if len(self._outers) == 1 and not self._rest:
            [(rows, values)] = self._outers
            if rows.is_index and rows.width == sizes[0]:
                scaled = tf.reshape(cast(values.rows, weight.dtype) * weight, [-1, *sizes[1:]])
                return tf.IndexedSlices(scaled, rows.rows, tf.constant(sizes))
        terms = [reshape(outer.times(weight), sizes) for outer in self._outers]
        terms += [widen(tf.add_n(self._rest)) * weight] if self._rest else []
        return shaped_like(tf.add_n(terms), like)

    def _split(self, gradient: Any) -> None:
        sizes = self._like.shape.as_list()
        for term in _terms(gradient):
            if outers := _outers(term, math.prod(sizes)):
                self._outers += outers
            else:
                self._rest.append(cast(reshape(dense(term, None), sizes), self._like.dtype))


def _terms(y: Any) -> list[Any]:
    """Tensors that add up to y, but for their shapes and dtypes."""
    op = _plain_op(y)
    if op is None or not (op.type == "AddN" or op.type in _SAME_ORDER):
        return [y]
    return [term for x in op.inputs[: None if op.type == "AddN" else 1] for term in _terms(x)]


def _outers(y: Any, size: int) -> list[Outer]:
    """Products that add up to y, which has this size; none if it is not made of such alone."""
    if isinstance(y, tf.IndexedSlices):
        return _of_rows(y.values, y.indices, size)
    if (op := _plain_op(y)) is None:
        return []
    if op.type == "UnsortedSegmentSum":
        return _of_rows(op.inputs[0], op.inputs[1], size)
    if op.type == "Transpose":
        found = [_outers(term, size) for term in _terms(op.inputs[0])]
        outers = list(itertools.chain(*found)) if all(found) else []
        return [x.flipped() for x in outers] if all(_is_flipped(x, op) for x in outers) else []
    labelled = _Labelled.of(y)
    return labelled.as_outer() if labelled else []


def _of_rows(values: tf.Tensor, rows: tf.Tensor, size: int) -> list[Outer]:
    if rows.shape.rank is None or not (width := values.shape[rows.shape.rank :].num_elements()):
        return []
    count = product(dimensions(rows))
    values, rows = reshape(values, [count, width]), tf.cast(reshape(rows, [count]), tf.int32)
    inside = tf.clip_by_value(rows, 0, size // width - 1)
    values = keep_where(tf.equal(rows, inside)[:, None], values)  # As a segment sum drops them.
    return [Outer(Factor(inside, size // width), Factor(values, width))]


def _is_flipped(outer: Outer, transpose: tf.Operation) -> bool:
    """Whether it exchanges the axes of the left factor, as a block, with those of the right."""
    x, order = transpose.inputs
    if order.op.type == "InvertPermutation" and (inverse := constant(order.op.inputs[0])):
        order = np.argsort(inverse).tolist()
    elif not (order := constant(order)):
        return False
    is_rotation = order == [*range(order[0], len(order)), *range(order[0])]
    return is_rotation and x.shape[: order[0]].num_elements() == outer.left.width


@dataclasses.dataclass(frozen=True)
class _Labelled:
    """A product of two tensors, with a label for each axis as in `einsum`."""

    factors: Sequence[tf.Tensor]
    given: Sequence[str]
    result: str

    @classmethod
    def of(cls, y: tf.Tensor) -> "_Labelled | None":
        if (op := _plain_op(y)) is None or any(x.shape.rank is None for x in op.inputs):
            return None
        if op.type == "Sum":
            inner, axes = cls.of(op.inputs[0]), _summed_axes(op)
            if inner is None or axes is None or len(inner.result) != op.inputs[0].shape.rank:
                return None
            kept = [label for axis, label in enumerate(inner.result) if axis not in axes]
            return cls(inner.factors, inner.given, "".join(kept))
        if op.type == "Einsum" and len(op.inputs) == 2:
            equation = op.get_attr("equation").decode()
        elif op.type in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
            names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
            left, right = map(op.get_attr, names)
            equation = f"...{'ki' if left else 'ik'},...{'jk' if right else 'kj'}->...ij"
        else:
            return None
        spare = "".join(sorted(set(string.ascii_letters) - set(equation)))
        parts = zip(equation.replace("->", ",").split(","), (*op.inputs, y), strict=True)
        # An ellipsis takes its labels from the end, as broadcasting aligns the axes.
        *given, result = (
            part.replace("...", spare[len(spare) - x.shape.rank + len(part) - 3 :])
            for part, x in parts
        )
        return cls(list(op.inputs), given, result)

    def as_outer(self) -> list[Outer]:
        """Both factors must have every summed axis, and the result's must not alternate."""
        axes = [
            {label: size for label, size in zip(labels, x.shape, strict=True) if size != 1}
            for labels, x in zip(self.given, self.factors, strict=True)
        ]
        kept = [label for label in self.result if label in axes[0] or label in axes[1]]
        order = (0, 1) if not kept or kept[0] in axes[0] else (1, 0)
        own = [[label for label in kept if label in axes[i]] for i in order]
        summed = [sorted(axes[i].keys() - kept) for i in order]
        repeats = any(len(set(labels)) < len(labels) for labels in (*self.given, self.result))
        is_known = all(axes[i].get(label, 1) is not None for i in order for label in kept)
        if repeats or own[0] + own[1] != kept or summed[0] != summed[1] or not is_known:
            return []
        return [Outer(*(self._factor(i, summed[0], x) for i, x in zip(order, own, strict=True)))]

    def _factor(self, place: int, summed: list[str], own: list[str]) -> Factor:
        x, labels = self.factors[place], self.given[place]
        width = math.prod(x.shape[labels.index(label)] for label in own)
        order = [labels.index(label) for label in (*summed, *own)]
        count = product([dimensions(x)[axis] for axis in order[: len(summed)]])
        if order != sorted(order):
            x = tf.transpose(x, [*order, *sorted(set(range(len(labels))) - set(order))])
        return Factor(reshape(x, [count, width]), width)


def _summed_axes(op: tf.Operation) -> list[int] | None:
    x, axes = op.inputs
    # Stock's rule for a matrix that was broadcast over batches computes that it sums them all.
    if axes.op.type == "BroadcastGradientArgs":
        own, other = (axes.op.inputs[i].shape[0] for i in (axes.value_index, 1 - axes.value_index))
        return list(range(other)) if own == 0 and other is not None else None
    known = constant(axes)
    return None if known is None else np.mod(np.ravel(known), max(x.shape.rank, 1)).tolist()


def _plain_op(y: Any) -> tf.Operation | None:
    """The op that made y from floats, if a copy of it has the same derivatives."""
    if not (tf.is_symbolic_tensor(y) and y.op.inputs and y.op.inputs[0].dtype.is_floating):
        return None
    return None if _internals.has_custom_rule(y.op) else y.op
