"""Drawing boxes, and choosing among them. Where a box lands and which are chosen are constants."""

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, formula, shared
from tfgrads._core.rules.restated import pull_back
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._core.tensors.selection import keep_where
from tfgrads._rules.image.sampling import as_float, sizes

_ops = tf.raw_ops


@withheld_formula("DrawBoundingBoxes", "DrawBoundingBoxesV2", widened=True)
def draw(_: tf.Tensor, boxes: tf.Tensor, *palette: tf.Tensor) -> Partials:
    """Stock has no gradient."""

    @shared
    def painted(g: tf.Tensor) -> tf.Tensor:
        """The number of each pixel's colour; −1 where the image shows."""
        blank = {"images": tf.fill([*sizes(g)[:3], 1], -1.0), "boxes": tf.stop_gradient(boxes)}
        if not palette:
            return tf.cast(_ops.DrawBoundingBoxes(**blank), tf.int32)
        numbers = as_float(tf.range(dimensions(palette[0])[0]))[:, None]
        return tf.cast(_ops.DrawBoundingBoxesV2(**blank, colors=numbers), tf.int32)

    def by_colours(g: tf.Tensor) -> tf.Tensor:
        count, depth = dimensions(palette[0])[0], dimensions(palette[0])[1]
        sums = tf.math.unsorted_segment_sum(g, painted(g)[..., 0], tf.maximum(count, 2))
        return tf.pad(sums[:count, :depth], [[0, 0], [0, tf.maximum(depth - sizes(g)[3], 0)]])

    return [lambda g: keep_where(painted(g) < 0, g), None, by_colours][: 2 + len(palette)]


@formula("NonMaxSuppressionV5")
def suppress(*inputs: tf.Tensor, outs: list[tf.Tensor]) -> Partials:
    """Stock has no rule. Soft suppression has gradients in the boxes and in sigma too."""
    boxes, scores, *_, sigma = inputs
    chosen = outs[0][: outs[2]]

    def chosen_scores(boxes: tf.Tensor, scores: tf.Tensor, sigma: tf.Tensor) -> tf.Tensor:
        """Bodla et al., "Soft-NMS" (ICCV 2017): a score decays with each earlier box's overlap."""
        order, is_soft = tf.range(tf.size(chosen)), sigma > 0
        overlaps = keep_where(is_soft & (order < order[:, None]), _overlaps(_rows(boxes, chosen)))
        toll = tf.reduce_sum(overlaps * overlaps, 1) / (2 * keep_where(is_soft, sigma, 1))
        return times(_rows(scores, chosen), tf.exp(-toll))

    @shared
    def gradients(_: tf.Tensor, g: tf.Tensor, __: tf.Tensor) -> list[tf.Tensor]:
        widened = lambda *x: narrow(chosen_scores(*map(widen, x)), g.dtype)
        # Without a fresh state, no tape records while forward mode is at work on an op.
        with _internals.forwardprop_util.push_forwardprop_state():
            return pull_back(widened, [boxes, scores, sigma], g[: outs[2]])

    by_boxes, by_scores, by_sigma = (lambda *g, i=i: gradients(*g)[i] for i in range(3))
    return by_boxes, by_scores, None, None, None, by_sigma


def _rows(x: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    return tf.gather_nd(x, tf.reshape(numbers, [-1, 1]))


def _overlaps(boxes: tf.Tensor) -> tf.Tensor:
    """Intersection over union, for all pairs of boxes. Either diagonal may describe a box."""
    first, second = tf.split(boxes, 2, 1)
    low, high = tf.minimum(first, second), tf.maximum(first, second)
    area = lambda sides: sides[..., 0] * sides[..., 1]
    common = area(tf.nn.relu(tf.minimum(high, high[:, None]) - tf.maximum(low, low[:, None])))
    union = area(high - low) + area(high - low)[:, None] - common
    return common / keep_where(union > 0, union, 1)


@formula("CombinedNonMaxSuppression")
def suppress_by_class(
    boxes: tf.Tensor, scores: tf.Tensor, outs: list[tf.Tensor], *, clip_boxes: bool
) -> Partials:
    """Stock has no rule."""
    # The op does not say which boxes it chose: each is the first with its class, score and corners.
    chosen_boxes, chosen_scores, classes, count = map(tf.stop_gradient, outs)
    batch, _, box_classes, _ = sizes(boxes)
    clipped = tf.clip_by_value(boxes, 0, 1) if clip_boxes else boxes
    classes = tf.cast(classes, tf.int32)
    columns = tf.minimum(classes, box_classes - 1)
    of_class = lambda x, which: tf.gather(tf.stop_gradient(x), which, axis=2, batch_dims=1)
    matches = tf.equal(of_class(scores, classes), chosen_scores[:, None])
    matches &= tf.reduce_all(tf.equal(of_class(clipped, columns), chosen_boxes[:, None]), -1)
    anchors = tf.argmax(matches, 1, tf.int32)
    images = tf.zeros_like(anchors) + tf.range(batch)[:, None]
    is_valid = tf.range(tf.shape(anchors)[1]) < count[:, None]

    def by_boxes(g: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        places = tf.stack([images, anchors, columns], -1)
        spread = tf.scatter_nd(places, keep_where(is_valid[..., None], g), tf.shape(boxes))
        return keep_where(tf.equal(clipped, boxes), spread)

    def by_scores(_: tf.Tensor, g: tf.Tensor, *__: tf.Tensor) -> tf.Tensor:
        places = tf.stack([images, anchors, classes], -1)
        return tf.scatter_nd(places, keep_where(is_valid, g), tf.shape(scores))

    return by_boxes, by_scores
