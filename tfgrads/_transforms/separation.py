"""Proving from the traced steps that the examples of a batch do not affect one another.

Cut a tensor, in row-major order, into an equal piece for each example. In an input, each piece
depends on its own example alone. A reshape keeps that so, and so does an op that works index by
index on the first axes, along which the cuts run. Any other step defeats the proof, as does any
rule but an op's own. The examples may be independent all the same, which `independence` measures.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.stack import constant
from tfgrads._core.ops.steps import Step, post_order
from tfgrads._core.rules import registry
from tfgrads._transforms.taylor.expansions import expand
from tfgrads._transforms.taylor.series import Opaque, Series

# For a step and the place of an input: so many first axes pass to the outputs index by index,
# provided that they keep their sizes.
Passing = Callable[[Step, int], int]


def are_proved_apart(trace: Trace, batch: tf.TensorShape) -> bool:
    """Whether the steps of an observed trace show that no derivative links two examples."""
    count = batch.num_elements()  # If it is not known, it may be 1 in one leaf, and be broadcast.
    if not (batch.rank and count and all(isinstance(x, tf.Tensor) for x in trace.inputs)):
        return False
    has_batch = lambda x: x.shape.rank and x.shape[: batch.rank].as_list() == batch.as_list()
    with contextlib.suppress(Opaque), trace.resumed():
        varies = Series(trace, trace.inputs, expand, linear_only=True).varies

        def sources(y: tf.Tensor) -> Iterable[tf.Tensor]:
            step = trace.maker(y)
            return filter(varies, step.inputs) if step else ()

        def holds(y: tf.Tensor) -> bool:
            if (step := trace.maker(y)) is None:
                return any(y is x for x in trace.inputs)
            places = [i for i, x in enumerate(step.inputs) if varies(x)]
            return all(_keeps_pieces(step, place, y, count) for place in places)

        outputs = [y for y in trace.outputs if is_differentiable(y) and varies(y)]
        ends = [*trace.inputs, *outputs]
        return all(map(has_batch, ends)) and all(map(holds, post_order(outputs, sources)))
    return False


def _keeps_pieces(step: Step, place: int, y: tf.Tensor, count: int) -> bool:
    """Whether each of the `count` pieces of y reads only the same piece of an input."""
    if step.author:
        return step.author is _internals.Author.COPY and len(step.inputs) == 1
    if registry.is_overridden(step.type) or (step.op and _internals.has_custom_rule(step.op)):
        return False
    if step.type in ("Reshape", "ExpandDims", "Squeeze"):
        return True
    x, passing = (
        step.inputs[place],
        _aligned if step.record.elementwise else _PASSING.get(step.type),
    )
    if passing is None or not all(z.shape.is_fully_defined() for z in (x, *step.outputs)):
        return False
    passed = _shared_start(x.shape[: max(passing(step, place), 0)], y.shape)
    return bool(x.shape[:passed].num_elements() % count == 0)


def _rank(step: Step, place: int) -> int:
    return int(step.inputs[place].shape.rank)


def _aligned(step: Step, place: int) -> int:
    """Broadcasting to a higher rank would move the axes."""
    rank = _rank(step, place)
    return rank if rank == step.outputs[0].shape.rank else 0


def _before_axes(holder: int) -> Passing:
    """For an op that works along the axes which the input at `holder` names."""

    def passing(step: Step, place: int) -> int:
        axes, rank = constant(step.inputs[holder]), _rank(step, place)
        return 0 if axes is None else int(np.min(np.mod(axes, max(rank, 1)), initial=rank))

    return passing


def _before_new_axis(step: Step, place: int) -> int:
    rank = max(_rank(step, place), step.outputs[0].shape.rank)
    return int(step.attributes["axis"] or 0) % rank


def _of_matrices(step: Step, place: int) -> int:
    """The rows of the left factor pass too."""
    is_flipped = step.attributes["transpose_a" if step.type == "MatMul" else "adj_x"]
    return _aligned(step, place) - (2 if place or is_flipped else 1)


def _of_einsum(step: Step, place: int) -> int:
    given, result = tf.compat.as_str(step.attributes["equation"]).split("->")
    return _shared_start(given.split(",")[place].partition(".")[0], result)


def _of_images(step: Step, place: int) -> int:
    """XLA can pool over the batch too."""
    return int(place == 0 and step.attributes.get("ksize", [1])[0] == 1)


def _of_transpose(step: Step, place: int) -> int:
    return _shared_start(constant(step.inputs[1]) or [], range(_rank(step, place)))


def _of_strides(step: Step, place: int) -> int:
    """The axes that leading `:` and `...` stand for."""
    strides, count = constant(step.inputs[3]) or [], 0
    has = lambda mask, i: (step.attributes[f"{mask}_mask"] or 0) >> i & 1
    for i, stride in enumerate(strides):
        if has("ellipsis", i):
            later = range(i + 1, len(strides))
            return _rank(step, place) - sum(not has("new_axis", j) for j in later)
        is_whole = stride == 1 and has("begin", i) and has("end", i)
        if not is_whole or has("new_axis", i) or has("shrink_axis", i):
            break
        count += 1
    return count


def _shared_start(a: Iterable[object], b: Iterable[object]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))


_PASSING: dict[str, Passing] = {
    name: passing
    for names, passing in (
        ("AddN BiasAdd BroadcastTo IdentityN Select", _aligned),
        # These change the size of any axis along which they move something.
        ("ConcatV2 Split SplitV Slice Tile Pad PadV2 MirrorPad", _aligned),
        ("Sum Mean Max Min Prod EuclideanNorm Cumsum Cumprod ReverseV2", _before_axes(1)),
        ("GatherV2", _before_axes(2)),
        ("Pack Unpack", _before_new_axis),
        ("Softmax LogSoftmax", lambda step, place: _rank(step, place) - 1),
        ("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", _of_matrices),
        ("Einsum", _of_einsum),
        ("Conv2D Conv3D DepthwiseConv2dNative AvgPool MaxPool", _of_images),
        ("Transpose", _of_transpose),
        ("StridedSlice", _of_strides),
    )
    for name in names.split()
}
