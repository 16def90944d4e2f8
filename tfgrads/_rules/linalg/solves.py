"""Inverses and square systems. For A X = B, B's gradient is Y = A⁻ᴴ G, and A's is −Y Xᴴ."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import (
    Labelled,
    Site,
    Stack,
    Step,
    Wiring,
    as_columns,
    by_labels,
    from_the_right,
    over_leading_axes,
    within_last,
)
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.rules.absorbing import unless_dropped
from tfgrads._core.rules.declare import Partial, Partials, formula, minus, shared
from tfgrads._core.rules.masks import or_zero
from tfgrads._numerics.matrices import algebra
from tfgrads._numerics.matrices.algebra import dot, inner, like, outer, size
from tfgrads._numerics.matrices.implicit import LinearSystem
from tfgrads._numerics.matrices.members import is_sound, is_used, sparing

Binary = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def _stacked(step: Step, matrix: Any, right: Any) -> Any:
    """The rows become more columns, so that the matrix is neither copied nor factored again."""
    if not isinstance(matrix, Stack) and matrix.shape.rank == right.shape.rank == 2:
        return as_columns(lambda wide: step.run([matrix, wide])[0], right)
    if step.type == "MatrixSolve":
        return over_leading_axes(2)(step, matrix, right)
    rank = step.outputs[0].shape.rank  # The triangular kernel broadcasts.
    return step.run(
        [x.of_rank(rank, compact=False) if isinstance(x, Stack) else x for x in (matrix, right)]
    )


def _by_columns(site: Site) -> Wiring:
    """Each column of the solution reads its matrix, and the same column of the right side."""
    core = ["row", "column" if site.place == 0 else -1]
    sources = Labelled(site.sources, [*range(-site.sources.ndim, -2), *core])
    return by_labels(from_the_right(site.results), sources)


@formula("MatrixInverse", costly=True, stacking=over_leading_axes(), reads=within_last(2))
def inverse(out: tf.Tensor, *, adjoint: bool) -> Partial:
    """An unused member of a batch that is not finite gets zero, not NaN."""
    # d(A⁻¹) = −A⁻¹ dA A⁻¹.
    pullback = lambda x, g: -dot(outer(x, g), x) if adjoint else -inner(x, outer(g, x))
    return lambda g: sparing(lambda x: pullback(x, g), [out], [g])


@formula("MatrixSolve", factors=(1,), stacking=_stacked, reads=_by_columns)
def solve(a: tf.Tensor, out: tf.Tensor, *, adjoint: bool) -> Partials:
    """An unused member of a batch whose solution is not finite gets zero, not NaN."""
    return _partials(out, lambda g: tf.linalg.solve(a, g, adjoint=not adjoint), outer, adjoint)


@formula("MatrixTriangularSolve", core_ranks=2, factors=(1,), stacking=_stacked, reads=_by_columns)
def triangular_solve(a: tf.Tensor, out: tf.Tensor, *, lower: bool, adjoint: bool) -> Partials:
    """An unused member of a batch that is singular gets zero, not NaN."""
    solve_adjoint = lambda g: tf.linalg.triangular_solve(a, g, lower, not adjoint)
    product = lambda x, y: (algebra.lower if lower else algebra.upper)(outer(x, y))
    return _partials(out, solve_adjoint, product, adjoint)


@formula("BandedTriangularSolve", core_ranks=2, reads=_by_columns)
def banded_solve(a: tf.Tensor, out: tf.Tensor, *, lower: bool, adjoint: bool) -> Partials:
    """Right for a single band, and never forms an n by n matrix."""
    bands = tf.range(size(a, -2))
    offsets = -bands if lower else tf.reverse(bands, [0])
    solve_adjoint = lambda g: tf.linalg.banded_triangular_solve(a, g, lower, not adjoint)
    return _partials(out, solve_adjoint, _in_bands(offsets), adjoint)


@formula("TridiagonalSolve", factors=(1,), stacking=over_leading_axes(2), reads=_by_columns)
def tridiagonal_solve(
    a: tf.Tensor, out: tf.Tensor, *, partial_pivoting: bool, perturb_singular: bool
) -> Partials:
    """Right for complex systems; an unused member of a batch that is singular gets zero."""

    def solve(a: Tensors, b: Tensors) -> Tensors:
        options = {"partial_pivoting": partial_pivoting, "perturb_singular": perturb_singular}
        return [tf.raw_ops.TridiagonalSolve(diagonals=a[0], rhs=b[0], **options)]

    def solve_adjoint(a: Tensors, g: Tensors) -> Tensors:
        above, main, below = tf.unstack(tf.math.conj(a[0]), 3, -2)
        zero = tf.zeros_like(main[..., :1])
        above, below = tf.concat([below[..., 1:], zero], -1), tf.concat([zero, above[..., :-1]], -1)
        return solve([tf.stack([above, main, below], -2)], g)

    product = _in_bands(tf.constant([1, 0, -1]))
    # The solve carries its own rule, for stock's would get the next order wrong.
    system = LinearSystem(solve, solve_adjoint, lambda _, x, y: [-product(y[0], x[0])]).adjoint

    def in_b(g: tf.Tensor) -> tf.Tensor:
        # That rule spares no member by itself.
        spared = lambda: tf.where(is_used(g) | is_sound(out), a, like([[0], [1], [0]], a))
        matrix = unless_dropped(lambda: a, spared)
        return system.solution([matrix], lambda: [matrix], [g])[0]

    return _partials(out, in_b, product, adjoint=False)


def _partials(x: tf.Tensor, solve_adjoint: Partial, product: Binary, adjoint: bool) -> Partials:
    """`product` gives X Yᴴ in the form in which A is stored."""

    @shared
    def in_b(g: tf.Tensor) -> tf.Tensor:
        y = solve_adjoint(g)  # The solve's own rule spares the next order.
        return unless_dropped(lambda: y, lambda: or_zero(is_used(g) | is_sound(x), y))

    def in_a(g: tf.Tensor) -> tf.Tensor:
        y = in_b(g)
        return sparing(lambda x: product(x, y) if adjoint else product(y, x), [x], [g])

    return minus(in_a), in_b


def _in_bands(offsets: tf.Tensor) -> Binary:
    """X Yᴴ, where row k stores a matrix's entries (i, i + offsets[k])."""

    def product(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        n = size(y, -2)
        places = algebra.as_column(offsets) + tf.range(n)
        padded = tf.concat([tf.math.conj(y), tf.zeros_like(y[..., :1, :])], -2)
        shifted = tf.gather(padded, tf.where((places >= 0) & (places < n), places, n), axis=-2)
        return tf.reduce_sum(tf.expand_dims(x, -3) * shifted, -1)

    return product
