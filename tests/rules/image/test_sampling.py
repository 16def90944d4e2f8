"""Resizes, crops and warps, in the image and in their geometry, for every attribute."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.linear import assert_adjoint, assert_gradient, pulled_back
from tests.support.row import uniform
from tests.table.images import BOXES, IMAGES, SCALE, TRANSLATION, crop, scale_and_translate, warp

IMAGE = uniform(1, 3, 4, 1).astype("f")
PAIR = IMAGES[..., :1].astype("f")
METHODS = [
    "bilinear",
    "nearest",
    "bicubic",
    "area",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "mitchellcubic",
]
FILTERS = [
    "lanczos1",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "box",
    "triangle",
    "keyscubic",
    "mitchellcubic",
]
FILL_MODES = ["CONSTANT", "REFLECT", "WRAP", "NEAREST"]
# Samples fall far outside on both sides, and none near a pixel's centre.
WIDE = np.array([[3.31, 0.47, -4.41, -0.83, 3.67, -3.2713, 0.02, -0.01]], "f")


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_resize_method(method, antialias):
    assert_adjoint(lambda x: tf.image.resize(x, [7, 2], method, antialias=antialias), IMAGE, 1e-5)


@pytest.mark.parametrize("size", [(1, 9), (5, 1), (3, 4)])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("op", ["Bilinear", "NearestNeighbor", "Bicubic", "Area"])
def test_the_alignments_of_version_1(op, align_corners, size):
    resize = getattr(tf.raw_ops, f"Resize{op}")
    assert_adjoint(lambda x: resize(images=x, size=size, align_corners=align_corners), IMAGE, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_resizes_in_other_dtypes(dtype):
    for method in METHODS[:5]:
        f = lambda x, method=method: tf.cast(tf.image.resize(x, [4, 3], method), tf.float32)
        x, g = tf.cast(IMAGE, dtype), uniform(1, 4, 3, 1).astype("f")
        [actual] = pulled_back(f, [x], g)
        assert actual.dtype == dtype
        assert_close(actual, pulled_back(f, [tf.constant(IMAGE)], g)[0], 1e-2)


@pytest.mark.parametrize(
    ("method", "dtype"), [("bilinear", "float64"), ("bilinear", "float32"), ("nearest", "float32")]
)
def test_second_order_under_xla(method, dtype):
    f = lambda x: tf.cast(tf.image.resize(x, [5, 3], method), dtype) ** 3
    x = tf.cast(IMAGE, dtype)
    assert_close(modes.mix(f, "reverse reverse xla")(x), modes.mix(f, "reverse reverse")(x), 1e-5)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("kernel", FILTERS)
def test_the_scale_and_translation_of_every_filter(kernel, antialias):
    def f(place):
        how = {"kernel_type": kernel, "antialias": antialias}
        return scale_and_translate(PAIR, place[:2], place[2:], **how)

    assert_gradient(f, np.concatenate([SCALE + 0.01, TRANSLATION]).astype("f"), 1e-3, 3e-3)


@pytest.mark.parametrize("size", [(1, 3), (3, 1)])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crops(method, size):
    f = functools.partial(crop, size=size, method=method, extrapolation_value=2)
    boxes = BOXES.astype("f")
    assert_adjoint(lambda x: f(x, boxes), PAIR, 1e-5)
    assert_gradient(lambda boxes: f(PAIR, boxes), boxes, 1e-3, 1e-3)
    assert_gradient(modes.reverse(lambda boxes: f(PAIR, boxes) ** 2), boxes, 1e-3, 1e-3)


@pytest.mark.parametrize("interpolation", ["BILINEAR", "NEAREST"])
@pytest.mark.parametrize("fill_mode", FILL_MODES)
def test_warps(fill_mode, interpolation):
    f = functools.partial(warp, interpolation=interpolation, fill_mode=fill_mode, size=(4, 5))
    transforms = np.concatenate([WIDE, WIDE / 7])
    for chosen in (WIDE, transforms):
        assert_adjoint(lambda x, chosen=chosen: f(x, chosen, 0.5), PAIR, 1e-5)
    assert_adjoint(lambda x: f(x, WIDE, 0.5), PAIR[:, :1, :1], 1e-5)
    assert_gradient(lambda fill: f(PAIR, transforms, fill), 0.5, 1, 1e-5)


@pytest.mark.parametrize("fill_mode", FILL_MODES)
def test_a_warp_in_its_transform(fill_mode):
    """In a graph, the rule finds the fill value that the tape dropped."""
    f = lambda t: warp(PAIR, t, 0.5, fill_mode=fill_mode, size=(4, 5))
    assert_gradient(f, WIDE, 1e-4, 5e-3, modes.graph if fill_mode == "CONSTANT" else modes.eager)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.RandomRotation((0.1, 0.1)),
        lambda: keras.layers.RandomZoom((0.4, 0.4), (-0.3, -0.3), fill_mode="constant"),
        lambda: keras.layers.RandomTranslation((0.2, 0.2), (0.4, 0.4), fill_mode="wrap"),
    ],
    ids=["rotation", "zoom", "translation"],
)
def test_keras_augmentations(layer):
    assert_adjoint(functools.partial(layer(), training=True), IMAGE, 1e-5)


def test_an_empty_batch_and_no_boxes():
    none = tf.zeros([0, 3, 4, 1])
    for f in (
        *(functools.partial(tf.image.resize, size=[2, 2], method=m) for m in METHODS[:5]),
        lambda x: warp(x, WIDE),
    ):
        assert modes.mix(lambda x, f=f: f(x) ** 2, "reverse reverse")(none).shape == none.shape
    f = lambda x: tf.image.crop_and_resize(x, none[:, 0, :, 0], tf.zeros([0], tf.int32), [2, 2])
    assert not modes.mix(lambda x: f(x) ** 2, "reverse reverse")(tf.constant(IMAGE)).numpy().any()


def test_eager_gradients_of_crops_of_several_sizes_and_both_methods():
    x = tf.constant(IMAGE)
    for method, count in (("nearest", 2), ("bilinear", 3), ("bilinear", 4), ("nearest", 5)):
        boxes = np.tile([0.0, 0, 1, 1], (count, 1))
        f = lambda x, b=boxes, m=method: tf.image.crop_and_resize(
            x, b, [0] * len(b), [len(b)] * 2, m
        )
        assert_close(tf.reduce_sum(modes.reverse(f)(x)), count**3, 1e-5)


def test_a_saved_gradient_penalty_through_a_resize(tmp_path):
    f = modes.reverse(lambda x: tf.image.resize(x, [5, 3]) ** 3)
    x = tf.constant(IMAGE)
    loaded = modes.saved_and_loaded(f, [x], tmp_path)
    assert_close(modes.reverse(loaded)(x), modes.reverse(f)(x), 1e-5)


@pytest.mark.parametrize("size", [(1, 2), (3, 2), (2, 1)])
def test_areas_with_aligned_corners_on_an_axis_of_one_pixel(size):
    f = lambda x: tf.raw_ops.ResizeArea(images=x, size=size, align_corners=True)
    units = np.eye(3, dtype="f").reshape(3, 1, 3, 1)
    expected = tf.reduce_sum(f(units), [1, 2, 3])
    np.testing.assert_allclose(modes.reverse(f)(tf.constant(units[:1]))[0, 0, :, 0], expected, 1e-6)


@pytest.mark.parametrize("runner", [modes.eager, modes.dynamic])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crops_that_overlap_lose_no_term(method, runner):
    """The kernel is the reference, on one box at a time."""
    random = np.random.default_rng(0)
    x = tf.constant(random.normal(size=(2, 9, 12, 8)), tf.float32)
    boxes = np.concatenate([[[0, 0, 1, 1]], random.uniform(-0.2, 1.2, (99, 4))]).astype("f")
    owners = random.integers(0, 2, 100, "i")
    squares = lambda at: (
        lambda x: tf.image.crop_and_resize(x, boxes[at], owners[at], [14, 7], method) ** 2
    )
    expected = sum(modes.reverse(squares(slice(i, i + 1)))(x) for i in range(100))
    for _ in range(5):
        assert_close(runner(modes.reverse(squares(slice(None))))(x), expected, 1e-5)
