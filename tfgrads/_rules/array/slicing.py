"""Taking slices, and overwriting them."""

import itertools
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import (
    FIRST,
    Labelled,
    Site,
    Step,
    Wiring,
    aligned,
    by_labels,
    constant,
    describe,
    prefixed,
    sums,
    vary_only,
)
from tfgrads._core.rules.declare import Partial, Partials, formula, is_wanted, rule
from tfgrads._core.tensors import dimensions as dims
from tfgrads._core.tensors.broadcasting import Gradient, unbroadcast
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import as_index, densify
from tfgrads._internals import EagerTensor
from tfgrads._rules.array.shapes import reshaped

_ops = tf.raw_ops
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_HIGHEST_RANK_TO_PAD = 6


def _stacked_block(step: Step, x: Any, begin: Any, size: Any) -> list[tf.Tensor] | None:
    if not vary_only([x, begin, size], [0]):
        return None
    return step.run([x.values, prefixed(0, begin), prefixed(-1, size)])


def _stacked_strides(step: Step, *operands: Any) -> Any:
    place, shape = (0 if step.type == "StridedSlice" else 4), step.outputs[0].shape
    if not vary_only(operands, [place]):
        return None
    x, (begin, end, strides) = operands[place], operands[1:4]
    keeps_all = shape.is_fully_defined() and x.shape.num_elements() == shape.num_elements()
    if keeps_all and min(constant(strides) or [0]) > 0:
        return reshaped(step, x)  # An index such as `[:, None]`.
    masks = {name: step.attributes[name] << 1 for name in _MASKS}
    masks |= {name: masks[name] | 1 for name in ("begin_mask", "end_mask")}  # A leading `:`.
    limits = prefixed(0, begin), prefixed(0, end), prefixed(1, strides)
    first = [prefixed(x.count, operands[0])] if place else [x.values]
    return step.run([*first, *limits, x.values], **masks)


def _whole_axes(site: Site) -> Wiring | None:
    """For bounds that are not known. The axes that `:` and `...` stand for pass."""
    if (strides := site.known(3)) is None:
        return None
    is_gradient = site.step.type.endswith("Grad")
    whole, part = (site.results, site.sources) if is_gradient else (site.sources, site.results)
    has = lambda mask, i: (site.step.attributes[f"{mask}_mask"] or 0) >> i & 1
    spanned = whole.ndim - sum(
        not (has("new_axis", i) or has("ellipsis", i)) for i in range(len(strides))
    )
    axes, labels = iter(range(whole.ndim)), list[Any]()
    for i, stride in enumerate(strides):
        if has("ellipsis", i):
            labels += itertools.islice(axes, spanned)
        elif has("new_axis", i):
            labels.append(("new", i))
        elif has("shrink_axis", i):
            next(axes)
        else:
            is_whole, axis = stride == 1 and has("begin", i) and has("end", i), next(axes)
            labels.append(axis if is_whole else ("cut", axis))
    sides = Labelled(whole, range(whole.ndim)), Labelled(part, [*labels, *axes])
    return by_labels(*sides) if is_gradient else by_labels(*sides[::-1])


@formula("Slice", linear=FIRST, selects=True, stacking=_stacked_block, reads=aligned)
def slice_(x: tf.Tensor, begin: tf.Tensor, *, out: tf.Tensor) -> Partial:
    """Works above rank 6, and at second order under XLA."""
    begin, shape, sizes = dims.integers(begin), dims.dimensions(x), dims.dimensions(out)
    if not isinstance(shape, list) or (not dims.are_known(begin) and is_compiling()):
        return lambda g: dims.shaped_like(_place(g, begin, sizes, shape), x)
    if dims.are_known(begin, sizes, shape):
        paddings = [[b, n - b - size] for b, size, n in zip(begin, sizes, shape, strict=True)]
    else:
        paddings = tf.stack([begin, tf.subtract(shape, begin) - sizes], axis=1)
    if len(shape) <= _HIGHEST_RANK_TO_PAD:
        return lambda g: dims.shaped_like(_ops.Pad(input=g, paddings=paddings) if shape else g, x)

    def axis_by_axis(g: tf.Tensor) -> tf.Tensor:
        for axis in range(len(shape)):
            g = dims.reshape(
                g, [dims.product(shape[:axis]), sizes[axis], dims.product(sizes[axis + 1 :])]
            )
            g = tf.pad(g, [[0, 0], paddings[axis], [0, 0]])
        return dims.reshape(g, shape)

    return axis_by_axis


# These two pass five attributes along unread, which a formula would have to spell out.
@rule(
    "StridedSlice",
    linear=FIRST,
    selects=True,
    counts=FIRST,
    stacking=_stacked_strides,
    reads=_whole_axes,
)
def strided_slice(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """Works with int16 indices."""
    x, bounds = op.inputs[0], _bounds(op)
    shape = tf.shape(x, bounds["begin"].dtype)
    gradient = _ops.StridedSliceGrad(shape=shape, dy=densify(g), **bounds)
    return [dims.shaped_like(gradient, x), None, None, None]


@rule("TensorStridedSliceUpdate", moves=slice(0, 5, 4))
def strided_slice_update(op: tf.Operation, g: Gradient) -> list[Gradient | None]:
    """The sum for a broadcast value accumulates in float32 for half precision."""
    g, bounds, value = densify(g), _bounds(op), op.inputs[4]
    overwritten = _ops.StridedSlice(input=g, **bounds)
    in_input = in_value = None
    if is_wanted(op, 0):
        zeros = tf.zeros_like(overwritten)
        in_input = _ops.TensorStridedSliceUpdate(input=g, value=zeros, **bounds)
    if is_wanted(op, 4):
        # The value may have more leading axes than the slice, all of size 1.
        leading = dims.ones(dims.rank(value) - dims.rank(overwritten))
        overwritten = dims.reshape(overwritten, dims.joined(leading, dims.dimensions(overwritten)))
        in_value = unbroadcast(overwritten, value, [overwritten])
    return [in_input, None, None, None, in_value]


@formula("XlaDynamicUpdateSlice")
def dynamic_update(x: tf.Tensor, update: tf.Tensor, start: tf.Tensor) -> Partials:
    """Stock has no rule, so `keras.ops.slice_update` has no gradient."""
    sizes = tf.shape(update, tf.int32)
    begin = tf.clip_by_value(tf.cast(start, tf.int32), 0, tf.shape(x, tf.int32) - sizes)

    def by_input(g: tf.Tensor) -> tf.Tensor:
        covered = _place(tf.ones_like(update), begin, sizes, tf.shape(x, tf.int32))
        return dims.shaped_like(keep_where(tf.equal(covered, 0), g), x)

    return by_input, lambda g: dims.shaped_like(tf.slice(g, begin, sizes), update)


describe(
    "StridedSliceGrad",
    linear=slice(4, 5),
    bounds=sums,
    stacking=_stacked_strides,
    moves=slice(4, 5),
    reads=_whole_axes,
)


def _bounds(op: tf.Operation) -> dict[str, Any]:
    """The keywords that select the op's strided slice."""
    vectors = (as_index(_rebuilt_if_constant(op.inputs[i])) for i in (1, 2, 3))
    bounds = dict(zip(("begin", "end", "strides"), vectors, strict=True))
    return bounds | {mask: op.get_attr(mask) for mask in _MASKS}


def _rebuilt_if_constant(x: tf.Tensor) -> tf.Tensor:
    """XLA needs constant bounds, and a loop's gradient would read these from a stack."""
    if isinstance(x, EagerTensor):
        return x
    value = tf.get_static_value(x)
    return x if value is None else tf.constant(value, x.dtype)


def _place(g: tf.Tensor, begin: Any, sizes: Any, shape: Any) -> tf.Tensor:
    """Zeros with g at `begin`: slower than padding, but for any rank and offset at run time."""
    begin = tf.convert_to_tensor(begin, tf.int32)
    return _ops.StridedSliceGrad(
        shape=shape, begin=begin, end=begin + sizes, strides=tf.ones_like(begin), dy=g
    )
