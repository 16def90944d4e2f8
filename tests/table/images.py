"""Resizes, crops, warps and colours."""

import functools
import math

import numpy as np
import tensorflow as tf

from tests.support.row import REAL, Row, uniform

_ops = tf.raw_ops
SINGLE = ("float32",)
NO_XLA = {"xla": "XLA has no kernel for the op"}
IMAGES = uniform(2, 3, 4, 2)
SMALL = uniform(1, 3, 4, 1)
CROPS = uniform(2, 2, 3, 2, low=-1, high=1)
# No sample lies within a finite difference's step of a pixel's centre, where slopes jump.
BOXES = np.array([[0.1, 0.2, 0.8, 0.9], [0.85, -0.3, 0.3, 0.6]])
OWNERS = [1, 0]
SCALE, TRANSLATION = np.array([0.8, 1.3]), np.array([0.23, -0.41])
TRANSFORM = np.array([[0.9, 0.1, -0.4, -0.1, 0.95, 0.5, 0.02, -0.01]])
HALF_PIXEL = {"half_pixel_centers": True}


def square_images(count, channels=3):
    side = max(2, math.isqrt(count // channels))
    return uniform(1, side, side, channels)


def growing(op, f, channels=3):
    """For an `f` of images that takes any size."""
    return lambda count: [Row(op, f, [square_images(count, channels)])]


def doubled(op, **attributes):
    def f(x):
        return getattr(_ops, op)(images=x, size=[2 * n for n in x.shape[1:3]], **attributes)

    return growing(op, f)


def resize_row(op, label="", **options):
    attributes = {label: True} if label else {}
    f = lambda x: getattr(_ops, op)(images=x, size=[5, 3], **attributes)
    return Row(op, f, [IMAGES], label, grow=doubled(op, **attributes), **options)


def scale_and_translate(x, scale, translation, size=(3, 4), **attributes):
    return _ops.ScaleAndTranslate(
        images=x, size=size, scale=scale, translation=translation, **attributes
    )


def lanczos(x):
    return tf.image.resize(x, [2 * n for n in x.shape[1:3]], "lanczos3")


def crop(x, boxes, size=(2, 3), **options):
    return tf.image.crop_and_resize(x, boxes, OWNERS, size, **options)


def grown_crop(count):
    x = square_images(count // 2)
    f = functools.partial(crop, size=x.shape[1:3])
    return [Row("CropAndResize", f, [np.concatenate([x, x]), BOXES])]


def backward_kernels(g, x, boxes, scale):
    like = {"grads": g, "original_image": tf.stop_gradient(x)}
    cropping = {"grads": g, "boxes": boxes, "box_ind": OWNERS}
    return (
        _ops.ResizeBicubicGrad(**like, **HALF_PIXEL),
        _ops.ResizeNearestNeighborGrad(grads=g, size=[3, 2], align_corners=True),
        _ops.ScaleAndTranslateGrad(**like, scale=scale, translation=scale - 1),
        _ops.CropAndResizeGradImage(**cropping, image_size=IMAGES.shape, T=tf.float32),
        _ops.CropAndResizeGradBoxes(**cropping, image=x),
    )


def traced(f):
    """A tape keeps all the tensors of a function that is called under it."""
    return tf.function(f, autograph=False)


def warp(x, transforms, fill=0.0, interpolation="BILINEAR", fill_mode="CONSTANT", size=(3, 3)):
    return _ops.ImageProjectiveTransformV3(
        images=x,
        transforms=transforms,
        output_shape=size,
        fill_value=fill,
        interpolation=interpolation,
        fill_mode=fill_mode,
    )


def shifted(x):
    """Stock is right for a shift by whole pixels."""
    return warp(x, [[1.0, 0, 1, 0, 1, 0, 0, 0]], size=x.shape[1:3])


def glimpses(x):
    offsets = [[-0.9, 0.2], [0.4, 0.9]]
    return (
        tf.image.extract_glimpse(x, [2, 3], offsets, noise="zero"),
        _ops.ExtractGlimpse(
            input=x,
            size=[3, 2],
            offsets=offsets,
            normalized=False,
            uniform_noise=False,
            noise="zero",
        ),
    )


ROWS = [
    resize_row("ResizeBilinear", "half_pixel_centers", dtypes=REAL[:3]),
    resize_row("ResizeBilinear", "align_corners", corner=True),
    resize_row("ResizeBicubic", "half_pixel_centers", dtypes=REAL[:3], skip=NO_XLA),
    resize_row("ResizeNearestNeighbor", "half_pixel_centers", dtypes=REAL),
    resize_row("ResizeArea", dtypes=REAL[:3], skip=NO_XLA),
    Row(
        "ResizeBilinearGrad",
        traced(lambda g: _ops.ResizeBilinearGrad(grads=g, original_image=IMAGES.astype("f"))),
        [CROPS],
        dtypes=SINGLE,
        corner=True,
    ),
    Row(
        "ScaleAndTranslate",
        scale_and_translate,
        [SMALL, SCALE, TRANSLATION],
        dtypes=SINGLE,
        skip=NO_XLA,
        grow=growing("ScaleAndTranslate", lanczos),
    ),
    Row("CropAndResize", crop, [IMAGES, BOXES], dtypes=SINGLE, skip=NO_XLA, grow=grown_crop),
    Row(
        (
            *("ResizeBicubicGrad", "ResizeNearestNeighborGrad", "ScaleAndTranslateGrad"),
            *("CropAndResizeGradImage", "CropAndResizeGradBoxes"),
        ),
        backward_kernels,
        [CROPS, IMAGES, BOXES, SCALE],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
    ),
    Row(
        "ImageProjectiveTransformV3",
        functools.partial(warp, fill_mode="REFLECT"),
        [IMAGES, TRANSFORM],
        dtypes=SINGLE,
        skip=NO_XLA,
        grow=growing("ImageProjectiveTransformV3", shifted),
    ),
    Row(
        "ImageProjectiveTransformV2",
        lambda x, t: _ops.ImageProjectiveTransformV2(
            images=x, transforms=t, output_shape=[3, 3], interpolation="BILINEAR"
        ),
        [IMAGES, TRANSFORM],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
        grow=lambda count: [],
    ),
    Row(
        ("ExtractGlimpseV2", "ExtractGlimpse"),
        glimpses,
        [IMAGES],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
    ),
]
