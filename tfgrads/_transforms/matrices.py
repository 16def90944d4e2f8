"""Jacobians, Hessians and diagonals, from one vectorized pass for all their rows or columns."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import checked_integer
from tfgrads._calls.callbacks import calls_user_code
from tfgrads._calls.convention import Target
from tfgrads._calls.structures import dense, is_differentiable, matching, packed
from tfgrads._calls.trace import Trace
from tfgrads._core.rules.flow import aside, nan_where
from tfgrads._core.rules.passes import mirrored
from tfgrads._core.tensors.dimensions import are_known, dimensions, reshape, shaped_like
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems.vectors import dot
from tfgrads._transforms.axes import BatchAxes, as_real_point, only
from tfgrads._transforms.independence import checked_blocks, if_independent
from tfgrads._transforms.products import traced_gradient
from tfgrads._transforms.rows.mapping import map_rows
from tfgrads._transforms.separation import are_proved_apart
from tfgrads._transforms.taylor.directions import observed, pushed_forward
from tfgrads._transforms.taylor.series import Opaque

# For each output, the block for each input. An output without derivatives has None.
Blocks = list[list[tf.Tensor] | None]


@calls_user_code
def jacobian(
    f: Callable[..., Any], x: Any, batch_dims: int = 0, *, chunk_size: int | None = None
) -> Any:
    """The derivatives of `y = f(x)`, with shape `y.shape + x.shape[batch_dims:]`.

    For nested values, `jacobian(f, x)[a][b]` is the block of `y[a]` in `x[b]`.

    Args:
        batch_dims: how many leading axes of `x` and `y` index examples. It raises if they
            affect one another.
        chunk_size: the most rows or columns to compute at once. The default bounds the memory.
    """
    target = Target(f, as_real_point(x, or_complex=True))
    x, chunk_size = target.x, checked_chunk_size(chunk_size)
    axes = BatchAxes(x, batch_dims)
    trace = observed(target)
    axes.check_outputs(trace.output)
    blocks = None
    if _prefers_columns(trace, axes):
        with contextlib.suppress(Opaque, LookupError):
            blocks = _by_columns(trace, axes, chunk_size)
    blocks = blocks or _by_rows(trace, trace.outputs, axes, chunk_size)
    if not are_proved_apart(trace, axes.batch):
        blocks = checked_blocks(blocks, trace, trace.outputs, axes)
    return packed(trace.output, _nested_like(x, blocks))


@calls_user_code
def hessian(
    f: Callable[..., Any], x: Any, batch_dims: int = 0, *, chunk_size: int | None = None
) -> Any:
    """The second derivatives of a scalar `f`, with shape `x.shape + x.shape[batch_dims:]`.

    For a nested `x`, `hessian(f, x)[a][b]` is the block of `x[a]` and `x[b]`. With `batch_dims`,
    `f` gives a scalar for each example, or their sum. The options are those of `jacobian`.
    """
    target = Target(f, as_real_point(x))
    x, chunk_size = target.x, checked_chunk_size(chunk_size)
    axes = BatchAxes(x, batch_dims)
    trace = traced_gradient(target, batch=axes.batch, persistent=True)
    with mirrored():
        blocks = _by_rows(trace, trace.inputs, axes, chunk_size)
    blocks = checked_blocks(blocks, trace, trace.inputs, axes)
    return packed(x, _nested_like(x, _as_loud_as_mirrored(blocks, trace.inputs, axes)))


@calls_user_code
def diag_jacobian(f: Callable[..., Any], x: Any, batch_dims: int = 0) -> Any:
    """The derivative of each element of `f(x)` in the same element of `x`, shaped like `x`.

    It costs as much as the whole Jacobian. The first `batch_dims` axes share their passes, so
    they must index examples. It raises if those affect one another.
    """
    target = Target(f, as_real_point(x))
    x, axes = target.x, BatchAxes(target.x, batch_dims, same_batch=False)
    matched = lambda point: matching(target(point), point, "f(x)", "x")
    trace = Trace(matched, x, isolate=target.isolate, persistent=True, inside=True)

    def diagonal(index: int, leaf: Any) -> tf.Tensor:
        def pulled(trace: Trace, cotangents: list[Any]) -> tf.Tensor:
            return axes.by_example(dense(trace.pull(cotangents)[index], leaf))

        def summary(rows: tf.Tensor) -> tf.Tensor:
            return dot(finite_part(rows), axes.direction(leaf))

        def entries(k: Any) -> list[tf.Tensor]:
            row = pulled(trace, axes.units(trace.inputs, index, k))
            diagonal = tf.reduce_sum(keep_where(tf.equal(tf.range(axes.size(leaf)), k), row), 1)
            return [diagonal, summary(row)] if axes.may_interact(leaf) else [diagonal]

        def response(trace: Trace, weights: tf.Tensor) -> list[tf.Tensor]:
            given = only(trace.inputs, index, axes.directions(leaf, weights))
            return [summary(pulled(trace, given))[:, None]]

        if axes.is_empty(leaf):
            return tf.zeros_like(leaf)
        columns, *summaries = map(tf.transpose, map_rows(entries, axes.size(leaf)))
        result = shaped_like(reshape(columns, tf.shape(leaf)), leaf)
        plain = [dot(x, axes.direction(leaf))[:, None] for x in summaries]
        return if_independent(result, trace, response, plain) if plain else result

    return packed(x, [diagonal(index, leaf) for index, leaf in enumerate(trace.inputs)])


def jacobians(trace: Trace, *, unrolled: bool = False) -> list[tf.Tensor]:
    """The block of a trace's only output in each of its inputs. `unrolled` is as in `map_rows`."""
    [blocks] = _by_rows(trace, trace.outputs, BatchAxes(trace.outputs, 0), unrolled=unrolled)
    return blocks or []


def checked_chunk_size(chunk_size: Any) -> int | None:
    return None if chunk_size is None else checked_integer(chunk_size, "chunk_size", least=1)


def _as_loud_as_mirrored(blocks: Any, inputs: list[Any], axes: BatchAxes) -> Blocks:
    """NaN for each finite entry of a Hessian whose mirror image is not finite."""

    def block(a: int, b: int) -> tf.Tensor:
        own, (x, y) = blocks[a][b], (inputs[a], inputs[b])
        with aside():
            is_tame = reshape(is_finite(blocks[b][a]), [axes.count(x), axes.size(y), axes.size(x)])
            is_tame = reshape(tf.transpose(is_tame, [0, 2, 1]), dimensions(own))
            spoiler = nan_where(is_finite(own) & ~is_tame, own.dtype)
        return shaped_like(own + spoiler, own)

    return [[block(a, b) for b in range(len(inputs))] for a in range(len(inputs))]


def _nested_like(x: Any, blocks: Blocks) -> list[Any]:
    return [None if row is None else packed(x, row) for row in blocks]


def _prefers_columns(trace: Trace, axes: BatchAxes) -> bool:
    """Forward mode makes a pass for each input, and reverse mode one for each output."""
    outputs = [y for y in trace.outputs if is_differentiable(y)]
    dtypes = {x.dtype for x in trace.inputs + outputs}
    if not trace.inputs or len(dtypes) != 1 or not dtypes.pop().is_floating:
        return False  # The two modes would differ in their dtypes, or by a conjugate.
    if not all(x.shape[axes.batch_dims :].is_fully_defined() for x in trace.inputs):
        return False
    columns, rows = ([axes.size(x) for x in side] for side in (trace.inputs, outputs))
    return not are_known(rows) or sum(columns) < sum(rows)


def _by_rows(
    trace: Trace,
    like: list[Any],
    axes: BatchAxes,
    chunk_size: int | None = None,
    *,
    unrolled: bool = False,
) -> Blocks:
    """The blocks of outputs that are shaped like `like`."""
    inputs = trace.inputs

    def blocks(index: int, y: Any) -> list[tf.Tensor]:
        def row(k: Any) -> list[tf.Tensor]:
            return trace.pullback(axes.units(like, index, k))

        rows = (
            [None] * len(inputs)
            if axes.is_empty(y)
            else map_rows(row, axes.size(y), chunk_size, unrolled=unrolled)
        )
        return [axes.block(r, y, x, by_rows=True) for r, x in zip(rows, inputs, strict=True)]

    return [blocks(index, y) if is_differentiable(y) else None for index, y in enumerate(like)]


def _by_columns(trace: Trace, axes: BatchAxes, chunk_size: int | None) -> Blocks:
    outputs = [y for y in trace.outputs if is_differentiable(y)]

    def blocks(index: int, x: Any) -> list[tf.Tensor]:
        def column(k: Any) -> list[tf.Tensor]:
            units = axes.units(trace.inputs, index, k)
            [found] = pushed_forward(trace, units, [1], linear_only=True)
            return [tangent for tangent in found if tangent is not None]

        empty = axes.is_empty(x)
        columns = [None] * len(outputs) if empty else map_rows(column, axes.size(x), chunk_size)
        return [axes.block(c, y, x, by_rows=False) for c, y in zip(columns, outputs, strict=True)]

    found = zip(*(blocks(index, x) for index, x in enumerate(trace.inputs)), strict=True)
    return [list(next(found)) if is_differentiable(y) else None for y in trace.outputs]
