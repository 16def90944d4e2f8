"""Every built-in Keras layer that takes floats, against finite differences.

A layer is called without state, so a random one draws the same numbers each time.
"""

import inspect
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import modes
from tests.support.checks import tracing_tangents_only_of
from tests.support.compare import assert_close
from tests.support.problem import on_tape, products, weights
from tests.support.row import RELEASE

SHAPES = {0: (2, 3), 1: (2, 4, 2), 2: (2, 4, 4, 3), 3: (2, 2, 2, 4, 2), 4: (2, 2, 2, 2, 2, 1)}
UNIT = {"value_range": (0, 1)}


class Case(NamedTuple):
    """`axes` lie between the batch and the channels. `call` makes the layer's inputs from x."""

    name: str
    axes: int
    options: dict
    call: object = lambda x: [x]
    label: str = ""


def each(names, axes, call=lambda x: [x], label="", **options):
    return [Case(name, axes, options, call, label) for name in names.split()]


def ranked(names, ranks=(1, 2, 3), extra=0, call=lambda x: [x], **options):
    """The 1D, 2D and 3D layers of each name."""
    return [Case(f"{name}{n}D", n + extra, options, call) for name in names.split() for n in ranks]


two = lambda x: [x, 1.2 - x * x]
two_steps = lambda x: [x[:, :2]]
CASES = [
    *each("ELU LeakyReLU PReLU ReLU Softmax", 0, lambda x: [x - 0.45]),
    *each("Activation", 0, activation="gelu"),
    *each("AdditiveAttention Attention", 1, lambda x: [two(x)]),
    *each("MultiHeadAttention", 1, two, num_heads=2, key_dim=2),
    *each("GroupedQueryAttention", 1, two, head_dim=2, num_query_heads=2, num_key_value_heads=1),
    *ranked("Conv", filters=2, kernel_size=2, padding="same"),
    *each("Conv2D", 2, label="dilated", filters=2, kernel_size=2, dilation_rate=2),
    *each("Conv2D", 2, label="grouped", filters=3, kernel_size=2, groups=3),
    *(Case(f"Conv{n}DTranspose", n, {"filters": 1, "kernel_size": 2}) for n in (1, 2, 3)),
    *ranked("DepthwiseConv", (1, 2), kernel_size=2),
    *ranked("SeparableConv", (1, 2), filters=2, kernel_size=2),
    *each("Dense", 1, units=2, activation="tanh"),
    *each("EinsumDense", 0, equation="ab,bc->ac", output_shape=2),
    *each("Lambda", 0, function=tf.exp),
    *each("Identity Masking Flatten ActivityRegularization", 1),
    *each("Add Average Concatenate Maximum Minimum Multiply Subtract", 0, lambda x: [two(x)]),
    *each("Dot", 0, lambda x: [two(x)], axes_=1, normalize=True),
    *each("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", 2),
    *each("GroupNormalization", 1, groups=2),
    *ranked("AdaptiveAveragePooling AdaptiveMaxPooling", output_size=2),
    *ranked("AveragePooling MaxPooling", pool_size=2),
    *ranked("GlobalAveragePooling GlobalMaxPooling ZeroPadding UpSampling"),
    *ranked("Cropping", (1,), cropping=(1, 0)),
    *ranked("Cropping", (2, 3), cropping=0),
    *each("UpSampling2D", 2, label="bilinear", interpolation="bilinear"),
    *each("Permute", 1, dims=(2, 1)),
    *each("RepeatVector", 0, n=2),
    *each("Reshape", 1, target_shape=(8,)),
    *each("AlphaDropout Dropout GaussianDropout", 1, rate=0.3),
    *ranked("SpatialDropout", rate=0.3),
    *each("GaussianNoise", 0, stddev=0.1),
    *each("SimpleRNN", 1, units=2),  # One loop is enough: each takes seconds to differentiate.
    *each("GRU LSTM", 1, two_steps, units=2, unroll=True),
    *ranked("ConvLSTM", extra=1, call=two_steps, filters=1, kernel_size=1, unroll=True),
    *each("Bidirectional", 1, layer=lambda: layers.SimpleRNN(2, unroll=True, dtype="float64")),
    *each("TimeDistributed", 1, layer=lambda: layers.Dense(2, dtype="float64")),
    *each("Normalization", 0, mean=0.3, variance=2.0),
    *each("Rescaling", 0, scale=2.0),
    *each(
        "MelSpectrogram",
        0,
        lambda x: [tf.concat([x, x * x, 1 - x], 1)],
        fft_length=8,
        sequence_stride=4,
        num_mel_bins=2,
    ),
    *each("STFTSpectrogram", 1, frame_length=4, frame_step=2),
    *each("CenterCrop RandomCrop", 2, height=3, width=2),
    *(
        Case("Resizing", 2, {"height": 3, "width": 5, "interpolation": method}, label=method)
        for method in ("nearest", "bilinear", "bicubic", "lanczos3")
    ),
    *each("RandomFlip", 2),
    *each("RandomRotation RandomGrayscale", 2, factor=0.6),
    *each("RandomTranslation RandomZoom", 2, height_factor=0.3, width_factor=0.3),
    *each("RandomShear", 2, x_factor=0.3, y_factor=0.3),
    *each("RandomPerspective", 2, scale=0.4),
    *each("RandomElasticTransform RandomErasing RandomGaussianBlur RandomInvert", 2, **UNIT),
    *each("AutoContrast", 2, **UNIT),
    *each("RandomBrightness RandomContrast RandomColorDegeneration", 2, factor=0.1, **UNIT),
    *each("RandomHue RandomSaturation RandomSharpness", 2, factor=(0.3, 0.45), **UNIT),
    *each("RandomColorJitter", 2, contrast_factor=0.1, hue_factor=0.2, **UNIT),
    *each("Solarization", 2, threshold_factor=0.6, **UNIT),
    *each("CutMix MixUp Mosaic", 2),
]

LEFT_OUT = {
    "take no floats": """CategoryEncoding Embedding HashedCrossing Hashing IntegerLookup
        ReversibleEmbedding StringLookup TextVectorization""",
    "are piecewise constant, or draw ops that are": """AugMix Discretization Equalization
        ContrastLimitedAdaptiveHistogramEqualization RandAugment RandomPosterization""",
    "give some weights a gradient that is not the derivative, on purpose": """SpectralNormalization
        TernaryDense""",
    "are parts of the recurrent layers": "GRUCell LSTMCell RNN SimpleRNNCell StackedRNNCells",
    "compute nothing themselves": """FlaxLayer InputLayer JaxLayer Layer MaxNumBoundingBoxes
        Pipeline TFSMLayer TorchModuleWrapper Wrapper""",
}
# Their kernels, or Keras, round to float32.
SINGLE = """AdaptiveAveragePooling3D AdaptiveMaxPooling3D AveragePooling3D MaxPooling3D
    MelSpectrogram RandomColorJitter RandomPerspective RandomRotation RandomShear RandomTranslation
    RandomZoom Resizing UpSampling2D"""
THROUGH_MOMENTS = "BatchNormalization", "GroupNormalization", "LayerNormalization"
# A tape keeps nothing of `hsv_to_rgb`, so these have a gradient only inside a function.
THROUGH_HSV = "RandomColorJitter", "RandomHue", "RandomSaturation"


def test_no_layer_is_forgotten():
    built_in = {
        kind.__name__
        for _, kind in inspect.getmembers(layers, inspect.isclass)
        if issubclass(kind, layers.Layer)
    }
    accounted = {case.name for case in CASES}.union(*map(str.split, LEFT_OUT.values()))
    assert sorted(built_in - accounted) == []


def holds_the_mean_fixed(moments):
    """Whether the variance has a second derivative along a shift, which cannot change it."""
    variance = lambda t: moments(tf.range(3.0) + t, [0])[1]
    return abs(modes.mix(variance, "reverse reverse")(tf.constant(0.0))) > 1e-6


def test_moments_are_right_on_new_releases_and_reduce_variance_on_all():
    assert RELEASE < (2, 22) or not holds_the_mean_fixed(tf.nn.moments)
    assert not holds_the_mean_fixed(lambda x, axes: (None, tf.math.reduce_variance(x, axes)))


def loss_and_arguments(case, dtype):
    """A loss that bends every output, as a function of the input and the weights."""
    keras.utils.set_random_seed(0)
    options = {k.rstrip("_"): v() if k == "layer" else v for k, v in case.options.items()}
    layer, shape = getattr(layers, case.name)(dtype=dtype, **options), SHAPES[case.axes]
    spaced = np.random.default_rng(0).permutation(np.linspace(0.1, 0.9, np.prod(shape)))
    x = tf.constant(spaced.reshape(shape), dtype)
    phases = weights(layer(*case.call(x), training=True)[0], seed=1)
    state = [tf.constant(v.numpy()) for v in layer.non_trainable_variables]
    training = {"training": True} if "training" in inspect.signature(layer.call).parameters else {}

    def loss(x, *trainable):
        y, _ = layer.stateless_call(trainable, state, *case.call(x), **training)
        return tf.reduce_sum(tf.sin(y + phases))

    loss = modes.graph(loss) if case.name in THROUGH_HSV else loss
    return loss, [x, *(v + weights(v.value, seed=3) / 4 for v in layer.trainable_variables)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.label}".strip("-"))
def test_derivatives(case):
    if not hasattr(layers, case.name):
        pytest.skip("this release of Keras lacks the layer")
    if case.name in THROUGH_MOMENTS and holds_the_mean_fixed(tf.nn.moments):
        pytest.xfail("this release of TensorFlow stops the mean's gradient; see docs/limits.md")
    is_single = case.name in SINGLE.split()
    step, rtol = (2e-3, 2e-3) if is_single else (1e-6, 1e-6)
    loss, args = loss_and_arguments(case, "float32" if is_single else "float64")
    direction = [tf.constant(weights(x, seed=5)) for x in args]

    def gradient(*args):
        return on_tape(lambda *args: ([y := loss(*args)], [tf.ones_like(y)], y), args)

    def hessian_product(*args):
        return on_tape(lambda *args: (first := gradient(*args)[0], direction, first), args)

    (ahead, high), (behind, low) = (
        gradient(*(x + t * v for x, v in zip(args, direction, strict=True))) for t in (step, -step)
    )
    slope = (high - low) / (2 * step)
    curvature = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]

    second, first = hessian_product(*args)
    terms = products(first, direction)
    noise = rtol * np.linalg.norm(terms)
    assert noise > 0
    assert_close(terms.sum(), slope, 0, noise, "gradient")
    assert_close(flat(second), flat(curvature), rtol, where="eager Hessian")

    signature = [tf.TensorSpec([None, *args[0].shape[1:]], args[0].dtype)]
    traced = modes.graph(lambda x: hessian_product(x, *args[1:])[0])
    second = traced.get_concrete_function(*signature)(args[0])
    assert_close(flat(second), flat(curvature), rtol, where="traced Hessian")

    with (
        tracing_tangents_only_of(()),
        tf.autodiff.ForwardAccumulator(args, direction) as accumulator,
    ):
        y = loss(*args)
    assert_close(accumulator.jvp(y), slope, 0, noise, "forward mode")


def flat(tensors):
    return np.concatenate(list(map(np.ravel, tensors)))
