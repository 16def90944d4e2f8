"""Arithmetic between two sparse tensors, or a sparse and a dense one."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.absorbing import over, times
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.rules.withheld import refuse_withheld, withheld_formula
from tfgrads._core.tensors.dimensions import dimensions, reshape, shaped_like
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._core.tensors.sparse import densify
from tfgrads._rules.array.indexing import take
from tfgrads._rules.sparse.entries import add_at, cells, count, numbers, size

_ops = tf.raw_ops


@formula("SparseAdd")
def add(*inputs: tf.Tensor, outs: list[tf.Tensor]) -> Partials:
    """Higher orders and forward mode."""
    indices = inputs[0], inputs[3], outs[0]
    pullback = lambda known, g: [_merged(densify(g[0]), densify(g[1]), *known[1:]), *[None] * 3]

    @shared
    def both(_: tf.Tensor, g: tf.Tensor, __: tf.Tensor) -> Tensors:
        gradients = attach(_parted, [g, *indices], pullback)
        return list(map(shaped_like, gradients, (inputs[1], inputs[4])))

    return None, lambda *g: both(*g)[0], None, None, lambda *g: both(*g)[1]


@withheld_formula("SparseAddGrad")
def add_backward(_: tf.Tensor, *indices: tf.Tensor) -> Partials:
    """Stock has no gradient."""
    return [lambda first, second: _merged(first, second, *indices)]


def _parted(g: tf.Tensor, first: tf.Tensor, second: tf.Tensor, total: tf.Tensor) -> Tensors:
    return _ops.SparseAddGrad(
        backprop_val_grad=g, a_indices=first, b_indices=second, sum_indices=total
    )


def _merged(first: tf.Tensor, second: tf.Tensor, *indices: tf.Tensor) -> tf.Tensor:
    """The adjoint of `_parted`. A sum that fell under the threshold has no place."""
    places = tf.concat(_parted(numbers(indices[2], 1), *indices), 0) - 1
    return add_at(places, tf.concat([first, second], 0), count(indices[2]))


@withheld_formula("SparseSparseMaximum", "SparseSparseMinimum", stock_raises=True)
def extreme(*inputs: tf.Tensor, out: tf.Tensor, op_type: str) -> Partials:
    """Stock raises. A tie goes to the first operand, as it does for dense tensors."""
    first, first_values, shape, second, second_values, _ = inputs

    def places(first_numbers: tf.Tensor, second_numbers: tf.Tensor) -> tf.Tensor:
        """Where one operand's entries go: its numbers win over the other's zeros."""
        _, sources = _ops.SparseSparseMaximum(
            a_indices=first,
            a_values=first_numbers,
            a_shape=shape,
            b_indices=second,
            b_values=second_numbers,
            b_shape=shape,
        )
        return add_at(sources - 1, numbers(out), tf.math.count_nonzero(sources))

    in_first = places(numbers(first, 1), tf.zeros_like(numbers(second)))
    in_second = places(tf.zeros_like(numbers(first)), numbers(second, 1))
    x, y = add_at(in_first, first_values, count(out)), add_at(in_second, second_values, count(out))
    first_wins = x >= y if op_type.endswith("Maximum") else x <= y
    by_first = lambda _, g: shaped_like(take(keep_where(first_wins, g), in_first), first_values)
    by_second = lambda _, g: shaped_like(
        take(replace_where(first_wins, g), in_second), second_values
    )
    return None, by_first, None, None, by_second


@withheld_formula("SparseDenseCwiseAdd", needs_inputs=False)
def add_dense(
    indices: tf.Tensor | None,
    _: None,
    shape: tf.Tensor,
    dense: tf.Tensor,
    *,
    wanted: Callable[[int], bool],
) -> Partials:
    """Stock raises."""
    if indices is None and wanted(3):
        refuse_withheld("SparseDenseCwiseAdd", "its gradient in the dense operand")
    return None, lambda g: g, None, lambda g: _summed(g, _places(indices, shape, dense), dense)


@formula("SparseDenseCwiseMul")
def multiply(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, dense: tf.Tensor) -> Partials:
    """A dense operand of any rank; selections absorb."""
    places = _places(indices, shape, dense)
    by_values = lambda g: times(take(dense, places), g)
    return None, by_values, None, lambda g: _summed(times(values, g), places, dense)


@formula("SparseDenseCwiseDiv", widened=True)
def divide(indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, dense: tf.Tensor) -> Partials:
    """A dense operand of any rank; no overflow; selections absorb."""
    places = _places(indices, shape, dense)
    divisors = take(dense, places)
    by_values = shared(lambda g: over(g, divisors))
    by_dense = lambda g: -_summed(times(over(values, divisors), by_values(g)), places, dense)
    return None, by_values, None, by_dense


def _places(indices: tf.Tensor, shape: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
    """The element of the flattened dense operand that each entry meets."""
    sizes = tf.shape(dense, tf.int64)
    return cells(indices, tf.concat([tf.ones([size(shape) - size(sizes)], tf.int64), sizes], 0))


def _summed(g: tf.Tensor, places: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
    return reshape(add_at(places, g, size(dense)), dimensions(dense))
