"""Max pooling. Near any x it picks fixed elements, so each derivative picks or spreads them.

A tie goes to the first element in row-major order, at every order of derivative.
"""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import Site, Wiring, no_pole, over_examples
from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.rules.declare import Partials, attribute, formula, is_wanted, rule
from tfgrads._core.tensors import dimensions
from tfgrads._core.tensors.dimensions import Size, are_known, product, reshape, sizes_of
from tfgrads._core.tensors.placement import is_compiling, is_on_cpu
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.sparse import densify
from tfgrads._rules.array.indexing import take
from tfgrads._rules.nn import tiles
from tfgrads._rules.nn.window_wiring import pooled, unpooled
from tfgrads._rules.nn.windows import Axis, first_maxima, padding_before

_ops = tf.raw_ops


class _Pool:
    """The windows of a pooling op or of one of its backward ops."""

    def __init__(self, op: tf.Operation, x: tf.Tensor, y: tf.Tensor) -> None:
        self.x, self.y, self.is_3d = x, y, "3D" in op.type
        self.layout = {name: attribute(op, name) for name in ("padding", "data_format")}
        if op.type.endswith("V2"):
            self.widths, self.strides = map(dimensions.integers, op.inputs[-2:])
        else:
            self.widths, self.strides = attribute(op, "ksize"), attribute(op, "strides")
        if self.layout["padding"] == "EXPLICIT":
            self.layout["explicit_paddings"] = attribute(op, "explicit_paddings")

    @property
    def axes(self) -> list[Axis]:
        rank = 5 if self.is_3d else 4
        sizes, counts = sizes_of(self.x, rank), sizes_of(self.y, rank)
        shapes = [(sizes[i], counts[i], self.widths[i], self.strides[i]) for i in range(rank)]
        return [Axis(*shape, self._before(i, Axis(*shape))) for i, shape in enumerate(shapes)]

    def pick(self, v: tf.Tensor) -> tf.Tensor:
        """The elements of v where x has its maxima."""
        axes = self.axes
        windows = {i: axis.coordinates() for i, axis in enumerate(axes) if i and _is_pooled(axis)}
        positions = first_maxima(self.x, [axis.size for axis in axes], windows)
        return dimensions.shaped_like(take(v, positions), self.y)

    def spread(self, g: tf.Tensor) -> tf.Tensor:
        """Each element of g added where its maximum came from."""
        on_cpu = is_on_cpu(self.x)
        is_plain = self.layout["data_format"][-1] == "C" and are_known(self.widths, self.strides)
        if on_cpu and is_plain and tiles.are_faster(self.x, self.widths, self.strides):
            compute = lambda x, g: [tiles.spread(x, g, self.axes[1:-1])]
        elif self._has_kernel(on_cpu):
            return self._by_kernel(g)
        else:
            compute = lambda x, g: [narrow(self._by_planes(widen(x), widen(g)), g.dtype)]

        self.x, self.y = localize(self.x), localize(self.y)

        def pullback(known: Tensors, upstream: Tensors) -> list[tf.Tensor]:
            return [tf.zeros_like(known[0]), self.pick(densify(upstream[0]))]

        return dimensions.shaped_like(attach(compute, [self.x, g], pullback)[0], self.x)

    def _has_kernel(self, on_cpu: bool) -> bool:
        """On a CPU, the 3-D kernel credits near-maxima, and the 2-D one pools no channels."""
        if not on_cpu or is_compiling():
            return True
        channels = 3 if self.layout["data_format"] == "NHWC" else 1
        return not self.is_3d and (not are_known(self.widths) or self.widths[channels] == 1)

    def _by_kernel(self, g: tf.Tensor) -> tf.Tensor:
        kernel = _ops.MaxPool3DGrad if self.is_3d else _ops.MaxPoolGrad
        if not are_known(self.widths, self.strides):
            kernel = _ops.MaxPoolGradV2
        same = {"ksize": self.widths, "strides": self.strides, **self.layout}
        return kernel(orig_input=self.x, orig_output=self.y, grad=g, **same)

    def _by_planes(self, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        """The 2-D kernel on two axes at a time. Taking the last axes first keeps row-major ties."""
        axes, steps = self.axes, []
        padding = "SAME" if self.layout["padding"] == "SAME" else "VALID"
        last = max((i for i, axis in enumerate(axes) if _is_pooled(axis)), default=0)
        for end in range(last + 1, 1, -2):
            start = max(end - 2, 1)
            plane = [*axes[start:end], Axis(1, 1, 1, 1)][:2]
            outer = product([axis.size for axis in axes[:start]])
            inner = product([axis.count for axis in axes[end:]])
            widths = [axis.width for axis in plane]
            # Windows over channels always tile them, and their strides may be a tensor.
            strides = [axis.stride for axis in plane] if self.is_3d else widths
            window = {"ksize": [1, *widths, 1], "strides": [1, *strides, 1], "padding": padding}
            images = reshape(x, [outer, *(axis.size for axis in plane), inner])
            x = _ops.MaxPool(input=images, **window)
            steps.append((images, x, window, [axis.before for axis in plane]))
        for images, maxima, window, before in reversed(steps):
            g = reshape(g, sizes_of(maxima, 4))
            # Given the maxima, oneDNN takes over, and credits the padding of a window that is all
            # −∞. TensorFlow's own kernel reads only their shape.
            maxima = maxima if are_known(before) and not any(before) else g
            g = _ops.MaxPoolGrad(orig_input=images, orig_output=maxima, grad=g, **window)
        return reshape(g, [axis.size for axis in axes])

    def _before(self, index: int, axis: Axis) -> Size:
        if "explicit_paddings" in self.layout:
            return self.layout["explicit_paddings"][2 * index]
        if dimensions.is_one(axis.width):
            return 0
        return padding_before(axis.size, axis.width, axis.stride, self.layout["padding"])


def _in_gradient(site: Site) -> Wiring | None:
    """A backward op is piecewise constant in its other inputs."""
    return unpooled(site) if site.place == 2 else Wiring.none()


@rule("MaxPool", "MaxPoolV2", "MaxPool3D", selects=True, stacking=over_examples(0), reads=pooled)
def max_pool(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
    """Faster where windows do not overlap; pools channels; in 3-D, credits only the maximum."""
    x, *settings = op.inputs
    return [_Pool(op, x, op.outputs[0]).spread(densify(g)), *(None for _ in settings)]


@rule(
    "MaxPoolGrad",
    "MaxPoolGradV2",
    "MaxPool3DGrad",
    factors=(2,),
    bounds=no_pole,
    stacking=over_examples(0, 1, 2),
    reads=_in_gradient,
)
def max_pool_backward(op: tf.Operation, v: tf.Tensor) -> list[tf.Tensor | None]:
    """Right with unknown shapes, explicit padding and infinite input."""
    return _in_third_input(op, _Pool(op, *op.inputs[:2]).pick(densify(v)))


@rule("MaxPoolGradGradV2")
def max_pool_second_backward(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
    """Stock has no rule."""
    return _in_third_input(op, _Pool(op, *op.inputs[:2]).spread(densify(g)))


@formula("MaxPoolGradWithArgmax")
def argmax_pool_backward(
    x: tf.Tensor, _: tf.Tensor, argmax: tf.Tensor, *, include_batch_in_index: bool
) -> Partials:
    """Stock has no rule."""

    def pick(v: tf.Tensor) -> tf.Tensor:
        if include_batch_in_index:
            return take(v, argmax)
        batch, *others = sizes_of(x, 4)
        starts = tf.cast(tf.range(batch), argmax.dtype) * tf.cast(product(others), argmax.dtype)
        return take(v, argmax + starts[:, None, None, None])

    return lambda _: tf.zeros_like(x), pick


def _is_pooled(axis: Axis) -> bool:
    return not (dimensions.is_one(axis.width) and dimensions.is_one(axis.stride))


def _in_third_input(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    """A backward op is piecewise constant in the pool's input and output: zeros, as in stock."""
    flat = [tf.zeros_like(x) if is_wanted(op, i) else None for i, x in enumerate(op.inputs[:2])]
    return [*flat, gradient, *(None for _ in op.inputs[3:])]
