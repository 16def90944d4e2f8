"""A large linear system, from products with its matrix alone.

The method is DQGMRES (Saad and Wu, Numer. Linear Algebra Appl. 3, 1996): GMRES that keeps only its
latest directions. So memory is fixed, and for a symmetric matrix it is MINRES, which needs about
√κ steps a digit. The relative error is at most the condition number κ times the relative residual.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.loops import choose, integer, loop, with_row
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import all_finite, length, max_norm

Product = Callable[[tf.Tensor], tf.Tensor]

_WINDOW = 12
_MOST_STEPS = 20_000
# A run ends when this many steps leave more than this share of its residual.
_PATIENCE, _STAGNANT = 100, 0.995


class _Run(NamedTuple):
    """The matrices are rings: step j has row j modulo the window."""

    count: tf.Tensor
    x: tf.Tensor
    residual: tf.Tensor  # An estimate of its length, with a sign.
    earlier: tf.Tensor  # The same, at the last test for stagnation.
    newest: tf.Tensor
    basis: tf.Tensor
    directions: tf.Tensor
    rotation: tf.Tensor  # The product of the Givens rotations, without its last row,
    last_row: tf.Tensor  # which the next rotation still changes.


def solve_in_units(
    product: Product, b: tf.Tensor, rtol: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor
) -> list[tf.Tensor]:
    """`solve` for equations and unknowns that have these units, and its backward error in them.

    Scaling would spoil a symmetry, so it is only for what a first try leaves in those units.
    """

    def attempt(_: Any, is_scaled: Any, missing: Any, x: Any, left: Any, before: Any) -> Any:
        down, across = choose(is_scaled, (rows, columns), (tf.ones_like(b), tf.ones_like(b)))
        change, rest = solve(lambda v: product(v * across) / down, missing / down, rtol)
        found = shaped_like(x + change * across, x)
        missing = shaped_like(b - product(found), b)
        size = tf.maximum(max_norm(b / rows), max_norm(found / columns))
        gap = tf.math.divide_no_nan(max_norm(missing / rows), size)
        is_unseen = (gap > tf.minimum(1000 * rtol, 0.01)) & ((gap > 10 * rest) | is_uneven)
        rest = choose(is_scaled, tf.minimum(max_norm(missing) / max_norm(b), gap), rest)
        is_better = (gap < before) & (rest <= 10 * tf.maximum(left, rtol)) & all_finite(found)
        is_kept = ~is_scaled | is_better
        kept = choose(is_kept, (found, rest, gap), (x, left, before))
        return ~is_scaled & is_unseen, tf.constant(True), missing, *kept

    one = tf.ones([], b.dtype)
    is_uneven = tf.reduce_any([max_norm(x) > 1e4 * tf.reduce_min(x) for x in (rows, columns)])
    start = tf.constant(True), tf.constant(False), b, tf.zeros_like(b), one, one
    return list(loop(lambda goes_on, *_: goes_on, attempt, *start)[-3:])


def solve(product: Product, b: tf.Tensor, rtol: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x, and the length of b − product(x) over that of b: at most `rtol`, if that can be had."""
    scale = max_norm(finite_part(b))
    unit = tf.math.divide_no_nan(finite_part(b), scale)
    whole = length(unit)

    def refine(count: Any, x: tf.Tensor, rest: tf.Tensor, _: Any) -> Any:
        steps, change = _correction(product, rest, 0.5 * rtol * whole)
        better = shaped_like(x + change, x)
        left = shaped_like(unit - product(better), rest)
        before, after = length(rest), length(left)
        goes_on = (after < 0.9 * before) & (after > rtol * whole) & (count + steps < _MOST_STEPS)
        return count + steps, *choose(after < before, (better, left), (x, rest)), goes_on

    start = integer(0), tf.zeros_like(unit), unit, whole > 0
    _, x, rest, _ = loop(lambda *state: state[-1], refine, *start)
    lost = tf.reduce_sum(b - b)  # NaN, if b is not finite.
    return x * scale + lost, tf.math.divide_no_nan(length(rest), whole)


def _correction(product: Product, b: tf.Tensor, goal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The number of steps taken, and their approximation to the solution."""

    def step(run: _Run) -> list[_Run]:
        here, ahead = run.count % _WINDOW, (run.count + 1) % _WINDOW
        basis, image = with_row(run.basis, here, run.newest), product(run.newest)
        overlaps = tf.linalg.matvec(basis, image)
        image -= _combined(overlaps, basis)
        below, diagonal = length(image), tf.reduce_sum(run.last_row * overlaps)
        pivot = tf.sqrt(diagonal * diagonal + below * below)
        cosine, sine = diagonal / pivot, below / pivot
        above = tf.reduce_sum(run.rotation * overlaps, 1)
        direction = (run.newest - _combined(above, run.directions)) / pivot
        entering = tf.one_hot(ahead, _WINDOW, dtype=b.dtype)
        last_row = run.last_row * (1 - entering)
        after = _Run(
            run.count + 1,
            run.x + finite_part(cosine * run.residual * direction),
            -sine * run.residual,
            tf.where(tf.equal(run.count % _PATIENCE, 0), run.residual, run.earlier),
            image / below,
            basis,
            with_row(run.directions, here, direction),
            with_row(run.rotation * (1 - entering), here, cosine * last_row + sine * entering),
            cosine * entering - sine * last_row,
        )
        return [tf.nest.map_structure(shaped_like, after, run)]

    def goes_on(run: _Run) -> tf.Tensor:
        left = tf.abs(run.residual)
        gains = (run.count % _PATIENCE > 0) | (left < _STAGNANT * tf.abs(run.earlier))
        return (left > goal) & gains & (run.count < _MOST_STEPS)

    size, ring = length(b), tf.zeros([_WINDOW, *dimensions(b)], b.dtype)
    small = tf.zeros([_WINDOW, _WINDOW], b.dtype), tf.one_hot(0, _WINDOW, dtype=b.dtype)
    first = _Run(integer(0), tf.zeros_like(b), size, 2 * size, b / size, ring, ring, *small)
    [last] = loop(goes_on, step, first)
    return last.count, last.x


def _combined(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.matmul(weights[None], rows)[0]
