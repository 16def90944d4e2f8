"""Colours, and boxes that are drawn or chosen."""

import itertools

import numpy as np
import tensorflow as tf

from tests.support.row import Row, uniform
from tests.table.images import NO_XLA, SINGLE, growing, square_images

image = tf.image
# A colour from each sector of hues. Shifting and saturating them crosses no edge narrowly.
COLOURS = np.array(list(itertools.permutations([0.9, 0.45, 0.3]))) * np.linspace(0.6, 1, 6)[:, None]
COLOURS[::2] -= 0.13
COLOURS = COLOURS.reshape(1, 2, 3, 3)
HSV = np.stack([np.arange(6) / 6 + 0.05, uniform(6, high=0.9), uniform(6)], 1)
BOXES = np.array(
    [[0.1, 0.1, 0.6, 0.7], [0.7, 0.9, 0.2, 0.3], [-0.2, 0.5, 0.4, 1.2], [0.15, 0.2, 0.65, 0.8]]
)


def drawn(x, colours):
    boxes = [[[0.0, 0.0, 1.0, 0.4], [0.9, 0.4, 1.0, 0.7]]]
    return [image.draw_bounding_boxes(x, boxes, palette) for palette in (None, colours)]


def chosen(boxes, scores, sigma):
    by_class = image.combined_non_max_suppression(boxes[None, :, None], scores[None], 2, 5, 0.4)
    return (
        image.non_max_suppression_with_scores(boxes, scores[:, 0], 3, soft_nms_sigma=sigma)[1],
        image.non_max_suppression_with_scores(boxes, scores[:, 1], 4, 0.4)[1],
        *by_class[:2],
    )


ROWS = [
    Row(
        "RGBToHSV",
        image.rgb_to_hsv,
        [COLOURS],
        corner=True,
        grow=growing("RGBToHSV", image.rgb_to_hsv),
    ),
    Row("HSVToRGB", image.hsv_to_rgb, [HSV]),
    Row("AdjustHue", image.adjust_hue, [COLOURS, -0.42], dtypes=SINGLE),
    Row("AdjustSaturation", image.adjust_saturation, [COLOURS, 1.3], dtypes=SINGLE, corner=True),
    Row(
        "AdjustContrastv2",
        image.adjust_contrast,
        [COLOURS, 1.3],
        dtypes=SINGLE,
        corner=True,
        grow=lambda count: [
            Row("AdjustContrastv2", image.adjust_contrast, [square_images(count), 1.3])
        ],
    ),
    Row(
        ("DrawBoundingBoxes", "DrawBoundingBoxesV2"),
        drawn,
        [uniform(1, 3, 4, 3), uniform(2, 4)],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
    ),
    Row(
        ("NonMaxSuppressionV5", "CombinedNonMaxSuppression"),
        chosen,
        [BOXES, [[0.9, 0.3], [0.7, 0.6], [0.2, 0.8], [0.5, 0.4]], 0.5],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
    ),
]
