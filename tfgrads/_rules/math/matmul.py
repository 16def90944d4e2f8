"""Products of matrices and tensors."""

import string
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import (
    Labelled,
    Labels,
    Site,
    Wiring,
    at_the_ends,
    by_labels,
    numbered,
    within_last,
)
from tfgrads._core.ops.records import describe
from tfgrads._core.ops.stack import Stack, vary_only
from tfgrads._core.ops.stacking import as_columns, over_leading_axes, stacks
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._core.tensors.dimensions import dimensions, product, reshape
from tfgrads._core.tensors.precision import cast

_PRODUCT: dict[str, Any] = {"factors": (0, 1), "mixes": True, "uses_all": True}
_LARGE_PRODUCT = 2**22  # From so many multiplications on, a batched kernel is the slower one.


def _of_product(site: Site, given: list[Labels], result: Labels) -> Wiring:
    """Each set of labels may hold a dot, for any batch axes."""

    def labelled(array: np.ndarray, labels: Labels) -> Labelled:
        batch = range(len(labels) - 1 - array.ndim, 0)
        return Labelled(
            array, [x for label in labels for x in (batch if label == "." else [label])]
        )

    support = site.operands[1 - site.place].support if len(given) == 2 else None
    factor = None if support is None else labelled(support, given[1 - site.place])
    return by_labels(
        labelled(site.results, result), labelled(site.sources, given[site.place]), factor
    )


def _of_matrices(site: Site) -> Wiring:
    names = ("transpose_a", "transpose_b") if site.step.type == "MatMul" else ("adj_x", "adj_y")
    left, right = (site.step.attributes[name] for name in names)
    return _of_product(site, [".ki" if left else ".ik", ".jk" if right else ".kj"], ".ij")


def _of_equation(site: Site) -> Wiring:
    given, result = site.step.attributes["equation"].decode().replace("...", ".").split("->")
    return _of_product(site, given.split(","), result)


def _of_entries(site: Site) -> Wiring:
    """For a sparse matrix times a dense one."""
    flipped = lambda array: array.T if site.step.attributes["adjoint_b"] else array
    dense, results = flipped(site.numbers(3)), site.results
    if (indices := site.known(0)) is None:
        return at_the_ends(site) if site.place == 1 else Wiring(results.T, dense.T)
    rows, columns = indices.T[::-1] if site.step.attributes["adjoint_a"] else indices.T
    sources = numbered((len(rows), 1)) if site.place == 1 else dense[columns]
    if (support := site.operands[4 - site.place].support) is not None:
        sources = np.where(
            flipped(support)[columns] if site.place == 1 else support[:, None], sources, -1
        )
    return Wiring.of_pairs(results[rows], sources)


def _stacked(step: Step, a: Any, b: Any) -> tf.Tensor | None:
    """All the rows make one large call to the kernel."""
    if len({x.dtype for x in (*step.inputs, *step.outputs)}) > 1:
        return None
    names = ("transpose_a", "transpose_b") if step.type == "MatMul" else ("adj_x", "adj_y")
    flip_a, flip_b = (step.attributes[name] for name in names)
    is_adjoint = step.type != "MatMul" and step.outputs[0].dtype.is_complex
    if not is_adjoint and not isinstance(b, Stack) and b.shape.rank == 2:
        return _times_matrix(a, flip_a, b, flip_b)
    if not is_adjoint and not isinstance(a, Stack) and a.shape.rank == 2:
        # One tall product, even with two transposes, beats a wide one and a batch of small ones.
        return _flipped(_times_matrix(b, not flip_b, a, not flip_a))
    work = (step.outputs[0].shape.num_elements() or 0) * (a.shape[-2 if flip_a else -1] or 0)
    if step.type == "MatMul" and work >= _LARGE_PRODUCT and a.suits_a_kernel_each:
        return None
    rank = step.outputs[0].shape.rank
    a, b = (x.of_rank(rank, compact=False) if isinstance(x, Stack) else x for x in (a, b))
    if is_adjoint:
        return tf.matmul(a, b, adjoint_a=flip_a, adjoint_b=flip_b)
    if a.shape[-2 if flip_a else -1] == 1:  # Outer products.
        return tf.multiply(_flipped(a) if flip_a else a, _flipped(b) if flip_b else b)
    return tf.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b)


def _times_matrix(a: Stack, flip_a: bool, matrix: tf.Tensor, flip: bool) -> tf.Tensor:
    inner = -2 if flip_a else -1
    is_compact = a.compact.shape[inner] == a.shape[inner]
    values = a.compact if is_compact else a.values
    values = _flipped(values) if flip_a else values
    *outer, size = dimensions(values)
    if a.pick and is_compact and values.shape[1:-1].num_elements() == 1:
        result = a.pick(tf.transpose(matrix) if flip else matrix)
    else:
        result = tf.matmul(reshape(values, [product(outer), size]), matrix, transpose_b=flip)
    return reshape(result, [*outer, dimensions(matrix)[0 if flip else 1]])


def _flipped(x: tf.Tensor) -> tf.Tensor:
    """The transposed matrices, without a copy if they are vectors."""
    if 1 not in x.shape[-2:].as_list():
        return tf.linalg.matrix_transpose(x)
    *batch, rows, columns = dimensions(x)
    return reshape(x, [*batch, columns, rows])


@formula("BatchMatMulV2", "BatchMatMulV3", stacking=_stacked, **_PRODUCT, reads=_of_matrices)
def batch_matmul(x: tf.Tensor, y: tf.Tensor, *, adj_x: bool, adj_y: bool) -> Partials:
    """Sums over broadcast batches in float32 for half precision; V3 may mix dtypes."""

    def in_x(g: tf.Tensor) -> tf.Tensor:
        factors = (
            (cast(y, g.dtype), adj_y, g, True) if adj_x else (g, False, cast(y, g.dtype), not adj_y)
        )
        return _product(*factors, grad_x=True)

    def in_y(g: tf.Tensor) -> tf.Tensor:
        factors = (
            (g, True, cast(x, g.dtype), adj_x) if adj_y else (cast(x, g.dtype), not adj_x, g, False)
        )
        return _product(*factors, grad_y=True)

    return _summed_to(x, in_x), _summed_to(y, in_y)


describe("MatMul", "BatchMatMul", stacking=_stacked, **_PRODUCT, reads=_of_matrices)
describe("Cross", factors=(0, 1), stacking=over_leading_axes(2), reads=within_last(1))


@stacks("Einsum", **_PRODUCT, reads=_of_equation)
def einsum(step: Step, *operands: Any) -> tf.Tensor:
    equation = step.attributes["equation"].decode()
    row = next(letter for letter in string.ascii_letters if letter not in equation)
    given, result = equation.split("->")
    pairs = list(zip(given.split(","), operands, strict=True))
    given = ",".join(row * isinstance(x, Stack) + axes for axes, x in pairs)
    values = [x.values if isinstance(x, Stack) else x for x in operands]
    return step.run(values, equation=f"{given}->{row}{result}")[0]


@stacks("SparseTensorDenseMatMul", factors=(1, 3), reads=_of_entries)
def sparse_product(step: Step, *operands: Any) -> tf.Tensor | None:
    """The dense factors lie side by side."""
    if not vary_only(operands, [3]) or step.attributes["adjoint_b"]:
        return None
    return as_columns(lambda wide: step.run([*operands[:3], wide])[0], operands[3])


def _product(a: tf.Tensor, adj_a: bool, b: tf.Tensor, adj_b: bool, **hint: bool) -> tf.Tensor:
    return tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=adj_a, adj_y=adj_b, **hint)


def _summed_to(operand: tf.Tensor, partial: Partial) -> Partial | None:
    """Not left to `core_ranks`, because the sum must come before the cast to a narrower dtype."""

    def summed(g: tf.Tensor) -> tf.Tensor:
        batches = partial(g)
        return cast(unbroadcast(batches, operand, [batches], core_rank=2), operand.dtype)

    return None if operand.dtype.is_integer else summed
