"""Telling the axes that index examples from those that a matrix runs over."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import checked_integer
from tfgrads._calls.structures import as_point, is_differentiable, paths, with_variables
from tfgrads._core.tensors.dimensions import (
    Dimensions,
    Size,
    dimensions,
    joined,
    product,
    reshape,
    shaped_like,
)
from tfgrads._numerics.systems.vectors import uneven

_MOST_AXES = 254  # Of any tensor.


def as_real_point(x: Any, *, or_complex: bool = False, argument: str = "x") -> Any:
    x = as_point(x, argument)
    leaves = with_variables(x)
    for name, leaf in zip(paths(leaves, argument), tf.nest.flatten(leaves), strict=True):
        if not is_differentiable(leaf) or (leaf.dtype.is_complex and not or_complex):
            found = leaf.dtype.name if tf.is_tensor(leaf) else repr(leaf)
            kind = "float or complex" if or_complex else "real float"
            raise TypeError(f"{name} must have a {kind} dtype, but is {found}")
    return x


class BatchAxes:
    """The first `batch_dims` axes of every leaf are the batch, and the others are its own."""

    def __init__(self, x: Any, batch_dims: int, *, same_batch: bool = True) -> None:
        self.batch_dims = checked_integer(batch_dims, "batch_dims", most=_MOST_AXES)
        self.batch, self._same_batch = tf.TensorShape([None] * self.batch_dims), same_batch
        self._check(x, "x")

    def check_outputs(self, y: Any) -> None:
        self._check(y, "f(x)")

    def size(self, x: Any) -> Size:
        """The number of elements in one example."""
        return product(_sizes(x)[self.batch_dims :])

    def count(self, x: Any) -> Size:
        """The number of examples."""
        return product(_sizes(x)[: self.batch_dims])

    def is_empty(self, x: Any) -> bool:
        return x.shape.rank is not None and 0 in x.shape[self.batch_dims :].as_list()

    def units(self, leaves: Sequence[Any], index: int, k: Any) -> list[Any]:
        """The k-th unit vector of one leaf, in every example, and None for the other leaves."""
        x = leaves[index]
        sizes = _sizes(x)
        unit = tf.cast(tf.one_hot(k, self.size(x), dtype=x.dtype.real_dtype), x.dtype)
        unit = reshape(unit, sizes[self.batch_dims :])
        unit = tf.broadcast_to(unit, sizes) if self.batch_dims else unit
        unit.set_shape(x.shape)
        return only(leaves, index, unit)

    def may_interact(self, x: Any) -> bool:
        """Whether x may hold several examples, each with some elements."""
        count = x.shape[: self.batch_dims].num_elements()
        return self.batch_dims > 0 and count not in (0, 1) and not self.is_empty(x)

    def direction(self, x: Any) -> tf.Tensor:
        """A vector with an entry for each element of one example, none of them alike."""
        return spread_out(self.size(x), x.dtype)

    def directions(self, x: Any, weights: tf.Tensor) -> tf.Tensor:
        """In the shape of x, the direction times each example's weight."""
        rows = tf.multiply(tf.cast(weights[:, None], x.dtype), self.direction(x))
        return shaped_like(reshape(rows, _sizes(x)), x)

    def by_example(self, x: tf.Tensor) -> tf.Tensor:
        """x as a matrix with a row for each example."""
        return reshape(x, [self.count(x), self.size(x)])

    def block(self, stacked: tf.Tensor | None, y: Any, x: Any, *, by_rows: bool) -> tf.Tensor:
        """dy/dx from its stacked rows, or from its stacked columns. None stands for zeros."""
        sizes = joined(_sizes(y), _sizes(x)[self.batch_dims :])
        if stacked is None:
            return tf.zeros(sizes, (x if by_rows else y).dtype)
        if self.batch_dims or not by_rows:
            outer, inner = (y, x) if by_rows else (x, y)
            table = reshape(stacked, [self.size(outer), self.count(y), self.size(inner)])
            stacked = tf.transpose(table, [1, 0, 2] if by_rows else [1, 2, 0])
        matrix = reshape(stacked, sizes)
        # Forward mode fails on `tf.ensure_shape` in a graph.
        matrix.set_shape(y.shape.concatenate(x.shape[self.batch_dims :]))
        return matrix

    def _check(self, structure: Any, argument: str) -> None:
        for name, leaf in zip(paths(structure, argument), tf.nest.flatten(structure), strict=True):
            if not is_differentiable(leaf) or leaf.shape.rank is None:
                continue
            problem = f"batch_dims is {self.batch_dims}, but {name} has shape {leaf.shape}"
            if leaf.shape.rank < self.batch_dims:
                raise ValueError(problem)
            if self._same_batch:
                if not self.batch.is_compatible_with(leaf.shape[: self.batch_dims]):
                    raise ValueError(f"{problem}, and the batch has shape {self.batch}")
                self.batch = self.batch.merge_with(leaf.shape[: self.batch_dims])


def only(leaves: Sequence[Any], index: int, value: tf.Tensor) -> list[Any]:
    return [value if i == index else None for i in range(len(leaves))]


def spread_out(count: Size, dtype: tf.DType) -> tf.Tensor:
    """Distinct numbers between 1 and 2."""
    return tf.cast(tf.add(uneven(tf.zeros([count], tf.float64)), 1), dtype)


def _sizes(x: Any) -> Dimensions:
    return x.shape.as_list() if x.shape.is_fully_defined() else dimensions(tf.convert_to_tensor(x))
