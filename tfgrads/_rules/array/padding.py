"""Padding, and the diagonal ops. A padding value gets the gradient of every place that it fills."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import aligned
from tfgrads._core.ops.bounds import sums
from tfgrads._core.ops.records import FIRST, describe
from tfgrads._core.ops.stack import HIGHEST_RANK, prefixed, vary_only
from tfgrads._core.ops.stacking import over_leading_axes
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.declare import Partial, Partials, formula, shared
from tfgrads._core.tensors.dimensions import are_known, dimensions, integers, shaped_like
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.array.repetition import total

_ops = tf.raw_ops


def _padded(step: Step, x: Any, paddings: Any, *value: Any) -> list[tf.Tensor] | None:
    if not vary_only([x, paddings, *value], [0]) or x.shape.rank == HIGHEST_RANK:
        return None
    return step.run([x.values, prefixed([0, 0], paddings), *value])


@formula("PadV2", linear=slice(0, 3, 2), selects=True, stacking=_padded, reads=aligned)
def pad(x: tf.Tensor, paddings: tf.Tensor) -> Partials:
    """The constant has a gradient."""
    filled = lambda: _ops.PadV2(input=_blank(dimensions(x)), paddings=paddings, constant_values=1.0)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        widths = integers(paddings)
        begin = [before for before, _ in widths] if are_known(widths) else widths[:, 0]
        return shaped_like(tf.slice(g, begin, dimensions(x)), x) if x.shape.rank != 0 else g

    return in_x, None, lambda g: _total_where(filled(), g)


@formula("MirrorPad", linear=FIRST, selects=True, stacking=_padded)
def mirror_pad(_: None, paddings: tf.Tensor, *, mode: str) -> Partial:
    """Works for empty tensors."""
    fold = functools.partial(_ops.MirrorPadGrad, paddings=paddings, mode=mode)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        if mode == "REFLECT" or g.shape.num_elements():
            return fold(input=g)
        # The kernel refuses an empty axis, so each gets one element for the time being.
        lent = tf.cast(tf.equal(tf.shape(g), 0), tf.int32)
        start = tf.zeros_like(lent)
        folded = fold(input=tf.pad(g, tf.stack([start, lent], axis=1)))
        gradient = tf.slice(folded, start, tf.shape(folded, tf.int32) - lent)
        return gradient if tf.executing_eagerly() else shaped_like(gradient, fold(input=g))

    return in_x


@formula("MatrixDiagV3", bounds=sums, stacking=over_leading_axes(), moves=slice(0, 5, 4))
def matrix_diag(_: None, k: tf.Tensor, *, align: str) -> Partials:
    """The padding value has a gradient."""
    band = {"k": k, "align": align}
    diagonals = shared(lambda g: _diagonals(g, band))
    filled = lambda g: _matrices(_blank(dimensions(diagonals(g))), g, band, padding=1)
    return diagonals, None, None, None, lambda g: _total_where(filled(g), g)


@formula("MatrixDiagPartV3", bounds=sums, stacking=over_leading_axes(), moves=slice(0, 3, 2))
def matrix_diag_part(x: tf.Tensor, k: tf.Tensor, *, align: str) -> Partials:
    """The padding value has a gradient; works for bands with unknown shapes."""
    band = {"k": k, "align": align}
    filled = lambda: _diagonals(_blank(dimensions(x)[-2:]), band, padding=1)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        if not g.shape[-2:].is_fully_defined():  # Shape inference rejects a band of unknown size.
            g = shaped_like(tf.identity(g), _diagonals(x, band))
        return _matrices(g, x, band)

    return in_x, None, lambda g: _total_where(filled(), g)


@formula("MatrixDiagV2")
def left_aligned_diag(diagonal: None, k: tf.Tensor) -> Partials:
    """The padding value has a gradient; keeps the op's own alignment."""
    return matrix_diag(diagonal, k, align="LEFT_LEFT")


@formula("MatrixDiagPartV2")
def left_aligned_diag_part(x: tf.Tensor, k: tf.Tensor) -> Partials:
    """The padding value has a gradient; bands with unknown shapes; keeps the op's own alignment."""
    return matrix_diag_part(x, k, align="LEFT_LEFT")


@formula("MatrixSetDiagV2")
def left_aligned_set_diag(_: None, diagonal: tf.Tensor, k: tf.Tensor) -> Partials:
    """Keeps the op's own alignment."""
    band = {"k": k, "align": "LEFT_LEFT"}
    in_x = lambda g: _ops.MatrixSetDiagV3(input=g, diagonal=tf.zeros_like(diagonal), **band)
    return in_x, lambda g: _diagonals(g, band)


describe("Pad", linear=FIRST, bounds=sums, stacking=_padded, moves=FIRST, reads=aligned)
describe("MirrorPadGrad", linear=FIRST, bounds=sums, stacking=_padded)
describe("MatrixBandPart", linear=FIRST, bounds=sums, stacking=over_leading_axes(), moves=FIRST)
describe("MatrixSetDiagV3", linear=slice(2), selects=True, stacking=over_leading_axes(2))
describe("Diag", "DiagPart", linear=FIRST, bounds=sums, moves=FIRST)


def _diagonals(matrices: tf.Tensor, band: dict[str, Any], padding: int = 0) -> tf.Tensor:
    value = tf.constant(padding, matrices.dtype)
    return _ops.MatrixDiagPartV3(input=matrices, padding_value=value, **band)


def _matrices(
    diagonals: tf.Tensor, like: tf.Tensor, band: dict[str, Any], padding: int = 0
) -> tf.Tensor:
    shape = dimensions(like)
    rows, columns = shape[-2], shape[-1]
    if not are_known(rows, columns):
        # With a constant k, shape inference takes unknown sizes for a square. No k exceeds this.
        band = band | {"k": tf.minimum(band["k"], rows + columns)}
    value = tf.constant(padding, diagonals.dtype)
    matrices = _ops.MatrixDiagV3(
        diagonal=diagonals, num_rows=rows, num_cols=columns, padding_value=value, **band
    )
    return shaped_like(matrices, like)


def _total_where(filled: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """Selecting, unlike subtracting the rest from the whole, neither cancels nor spreads a NaN."""
    return total(keep_where(tf.cast(filled, tf.bool), g))


_blank = functools.partial(tf.zeros, dtype=tf.float32)
