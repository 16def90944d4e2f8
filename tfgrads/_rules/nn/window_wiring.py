"""Which elements the windows of pools and convolutions read."""

from collections.abc import Hashable, Sequence

import numpy as np

from tfgrads._core.ops import Labelled, Operand, Site, Wiring, by_labels, numbered
from tfgrads._rules.nn.windows import padding_before

_IMAGE, _KERNEL, _OUTPUT = range(3)


def pooled(site: Site) -> Wiring | None:
    attributes = site.step.attributes
    if "ksize" in attributes:
        widths, strides = attributes["ksize"], attributes["strides"]
    else:
        widths, strides = site.known(-2), site.known(-1)
    if widths is None or strides is None:
        return None
    axes = range(len(site.shape))
    patches = _patches(site, site.sources, axes, site.shape, widths, strides, -1)
    return by_labels(Labelled(site.results, axes), patches)


def unpooled(site: Site) -> Wiring | None:
    """For the gradient of a pool, which is its transpose."""
    operands = [Operand(site.shape), *site.operands[1:]]
    found = pooled(Site(site.step, operands, 0, site.shape_of(site.place)))
    return found and Wiring(found.sources, found.results)


def convolved(site: Site) -> Wiring:
    """A convolution and its two gradients each give one of the three factors of one sum."""
    name = site.step.type
    if "BackpropInput" in name:
        roles = {1: _KERNEL, 2: _OUTPUT}
    else:
        roles = {0: _IMAGE, 2: _OUTPUT} if "BackpropFilter" in name else {0: _IMAGE, 1: _KERNEL}
    [result], [other] = {0, 1, 2} - set(roles.values()), set(roles) - {site.place}
    shapes = {role: site.shape_of(place) for place, role in roles.items()} | {result: site.shape}
    *taps, depth, _ = shapes[_KERNEL]
    rank, channel = len(taps) + 2, site.step.channel_axis % (len(taps) + 2)
    spatial = [axis for axis in range(1, rank) if axis != channel]
    channels, outputs = shapes[_IMAGE][channel], shapes[_OUTPUT][channel]
    depth = 1 if name.startswith("Depthwise") else depth
    groups = channels // depth

    def labelled(role: int, array: np.ndarray, fill: int = -1) -> Labelled:
        if role == _KERNEL:
            labels = [*(("tap", axis) for axis in spatial), "in", "group", "out"]
            return Labelled(array.reshape(*taps, depth, groups, outputs // groups), labels)
        array = np.moveaxis(array, channel, -1)
        array = array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
        if role == _OUTPUT:
            return Labelled(array, [0, *spatial, "group", "out"])
        strides = [site.step.attributes["strides"][axis] for axis in spatial]
        counts = [shapes[_OUTPUT][axis] for axis in spatial]
        patches = _patches(site, np.moveaxis(array, 0, -1), spatial, counts, taps, strides, fill)
        return Labelled(patches.array, [*patches.labels, "group", "in", 0])

    support = site.operands[other].support
    support = np.ones(site.shape_of(other), bool) if support is None else support
    return by_labels(
        labelled(result, numbered(shapes[result])),
        labelled(roles[site.place], site.sources),
        labelled(roles[other], support, fill=False),
    )


def _patches(
    site: Site,
    array: np.ndarray,
    axes: Sequence[int],
    counts: Sequence[int],
    widths: Sequence[int],
    strides: Sequence[int],
    fill: int,
) -> Labelled:
    """Each first axis, which is one of the op's `axes`, as two: its windows, and their taps."""
    attributes, labels = site.step.attributes, list[Hashable]()
    padding = attributes["padding"].decode()
    for axis, count, width, stride in zip(axes, counts, widths, strides, strict=True):
        dilation = (attributes.get("dilations") or [1] * 5)[axis]
        here, size = len(labels), array.shape[len(labels)]
        if padding == "EXPLICIT":
            before = attributes["explicit_paddings"][2 * axis]
        else:
            before = padding_before(size, int((width - 1) * dilation + 1), int(stride), padding)
        places = np.arange(count)[:, None] * stride - before + np.arange(width) * dilation
        places = np.where((places >= 0) & (places < size), places, size)
        array = np.insert(array, size, fill, here).take(places, here)
        labels += [axis, ("tap", axis)]
    return Labelled(array, labels)
