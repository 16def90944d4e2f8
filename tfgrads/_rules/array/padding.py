"""Padding, and the diagonal ops. A padding value gets the gradient of every place that it fills."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.absorbing import keep_where
from tfgrads._core.broadcasting import Gradient
from tfgrads._core.declare import is_wanted, rule
from tfgrads._core.dimensions import are_known, dimensions, shaped_like
from tfgrads._core.sparse import densify
from tfgrads._rules.array.repetition import total

_ops = tf.raw_ops


@rule("PadV2")
def pad(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """The constant has a gradient."""
    x, paddings, g = op.inputs[0], op.inputs[1], densify(g)
    in_x = in_constant = None
    if is_wanted(op, 0):
        in_x = shaped_like(tf.slice(g, paddings[:, 0], tf.shape(x, paddings.dtype)), x)
    if is_wanted(op, 2):
        filled = _ops.PadV2(input=_blank(dimensions(x)), paddings=paddings, constant_values=1.0)
        in_constant = _total_where(filled, g)
    return [in_x, None, in_constant]


@rule("MirrorPad")
def mirror_pad(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works for empty tensors."""
    g, mode = densify(g), tf.compat.as_str(op.get_attr("mode"))
    fold = functools.partial(_ops.MirrorPadGrad, paddings=op.inputs[1], mode=mode)
    if mode == "REFLECT" or g.shape.num_elements():
        return [fold(input=g), None]
    # The kernel refuses an empty axis, so each gets one element for the time being.
    lent = tf.cast(tf.equal(tf.shape(g), 0), tf.int32)
    start = tf.zeros_like(lent)
    folded = fold(input=tf.pad(g, tf.stack([start, lent], axis=1)))
    gradient = tf.slice(folded, start, tf.shape(folded, tf.int32) - lent)
    return [gradient if tf.executing_eagerly() else shaped_like(gradient, fold(input=g)), None]


@rule("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """The padding value has a gradient; V2 keeps its own alignment."""
    g, band = densify(g), _band(op, op.inputs[1])
    diagonals = _diagonals(g, band)
    in_padding = None
    if is_wanted(op, 4):
        in_padding = _total_where(_matrices(_blank(dimensions(diagonals)), g, band, padding=1), g)
    return [diagonals, None, None, None, in_padding]


@rule("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """The padding value has a gradient; bands with unknown shapes; V2 keeps its own alignment."""
    x, g, band = op.inputs[0], densify(g), _band(op, op.inputs[1])
    if not g.shape[-2:].is_fully_defined():  # Shape inference rejects a band of unknown size.
        g = shaped_like(tf.identity(g), _diagonals(x, band))
    in_x = _matrices(g, x, band) if is_wanted(op, 0) else None
    in_padding = None
    if is_wanted(op, 2):
        in_padding = _total_where(_diagonals(_blank(dimensions(x)[-2:]), band, padding=1), g)
    return [in_x, None, in_padding]


@rule("MatrixSetDiagV2")
def matrix_set_diag(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Keeps the op's own alignment."""
    g, band = densify(g), _band(op, op.inputs[2])
    zeros = tf.zeros_like(op.inputs[1])
    return [_ops.MatrixSetDiagV3(input=g, diagonal=zeros, **band), _diagonals(g, band), None]


def _band(op: tf.Operation, k: tf.Tensor) -> dict[str, Any]:
    return {"k": k, "align": op.get_attr("align") if op.type.endswith("V3") else "LEFT_LEFT"}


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
