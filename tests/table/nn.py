"""Softmax, convolutions, pools and normalizations."""

import functools

import numpy as np
import tensorflow as tf

from tests.support.growth import DOZEN, indices, matrix, normal, raw
from tests.support.row import REAL, Row, on_older_releases, uniform

_ops = tf.raw_ops
SINGLE = ("float32",)
NO_XLA = {"xla": "XLA has no kernel for the op"}
NEEDS_RULES = {"again_with_rules_off": "stock raises: it cannot differentiate the backward pass"}
LOGITS = uniform(2, 3, low=-2, high=2)
FILTER = uniform(2, 2, 2, 2, low=-1, high=1)
VECTORS = [uniform(2, seed=seed) for seed in range(4)]


def spaced(*shape, seed=0):
    """Values so far apart that no finite difference moves a maximum."""
    count = np.prod(shape)
    return np.random.default_rng(seed).permutation(count).reshape(shape) / count * 4 - 2


IMAGES, VOLUMES = spaced(2, 4, 3, 2), spaced(1, 3, 2, 4, 2)


def batch(count, rank=4):
    """Images or volumes of about this many elements."""
    side, channels = ((32, 16)[rank - 4], 32) if count > DOZEN else (2, 2)
    return normal(max(1, count // side ** (rank - 2) // channels), *[side] * (rank - 2), channels)


def batched(op, f, *others, rank=4):
    """`grow` for an f of a batch, and of what `others` make from its number of channels."""

    def grow(count):
        x = batch(count, rank)
        return [Row(op, f, [x, *(make(x.shape[-1]) for make in others)])]

    return grow


def cross_entropy(x, labels):
    return _ops.SoftmaxCrossEntropyWithLogits(features=x, labels=labels)[0]


def sparse_cross_entropy(x, labels):
    return _ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)[0]


def many_labels(count):
    rows, classes = matrix(count)
    op, labels = "SparseSoftmaxCrossEntropyWithLogits", indices(rows, below=classes)
    return [Row(op, sparse_cross_entropy, [normal(rows, classes)], integers=[labels])]


SOFTMAX = [
    Row(
        "Softmax",
        tf.nn.softmax,
        [LOGITS],
        dtypes=REAL,
        skip={"broadcast_upstream": "the gradient is then 0, so only rounding would be compared"},
        grow=[(10_000, 100)],
    ),
    Row("LogSoftmax", tf.nn.log_softmax, [LOGITS], dtypes=REAL, grow=[(10_000, 100)]),
    Row(
        "SoftmaxCrossEntropyWithLogits",
        cross_entropy,
        [LOGITS, uniform(2, 3)],
        dtypes=REAL,
        grow=[(10_000, 100)] * 2,
    ),
    Row(
        "SoftmaxCrossEntropyWithLogits",
        cross_entropy,
        [LOGITS[:1], uniform(2, 3)],
        "broadcast",
        corner=True,
    ),
    Row(
        "SparseSoftmaxCrossEntropyWithLogits",
        sparse_cross_entropy,
        [LOGITS],
        dtypes=REAL,
        integers=[[2, 0]],
        grow=many_labels,
    ),
    Row("Softsign", tf.nn.softsign, [LOGITS], dtypes=REAL),
    Row("SoftsignGrad", raw("SoftsignGrad"), [uniform(2, 3), LOGITS], corner=True),
]


def conv2d(strides=1, padding="SAME", dilations=1):
    return functools.partial(tf.nn.conv2d, strides=strides, padding=padding, dilations=dilations)


def conv(rank, **attributes):
    return raw("Conv", strides=[1, 2, *[1] * (rank - 2)], padding="SAME", **attributes)


def pad_and_convolve(x, w):
    paddings = [[0, 0], [3, 2], [0, 1], [0, 0]]
    same = {"mode": "SYMMETRIC", "strides": [1, 5, 1, 1], "padding": "SAME"}
    return _ops.FusedPadConv2D(input=x, paddings=paddings, filter=w, **same)


def resize_and_convolve(x, w, align=False):
    paddings = [[0, 0], [1, 0], [0, 1], [0, 0]]
    same = {"mode": "REFLECT", "strides": [1, 1, 5, 1], "padding": "VALID"}
    return _ops.FusedResizeAndPadConv2D(
        input=x, size=[3, 5], paddings=paddings, filter=w, resize_align_corners=align, **same
    )


CONVOLUTIONS = [
    Row(
        "Conv2D",
        conv2d([2, 1], dilations=[1, 2]),
        [uniform(2, 4, 3, 4), FILTER],
        "dilated-grouped",
        skip=NEEDS_RULES,
        dtypes=REAL,
        grow=batched("Conv2D", conv2d(), lambda channels: normal(3, 3, channels, channels)),
    ),
    Row("Conv2D", conv2d(), [uniform(2, 4, 3, 4), FILTER], "grouped", corner=True),
    Row(
        "Conv2DBackpropInput",
        lambda x, w: tf.nn.conv2d_transpose(
            x, w, [2, 6, 5, 2], 2, [[0, 0], [2, 0], [0, 1], [0, 0]]
        ),
        [IMAGES, FILTER],
    ),
    Row("Conv", conv(4, dilations=[1, 1, 2, 1]), [IMAGES, FILTER], corner=True),
    Row(
        "Conv", conv(5, batch_dims=2), [uniform(2, 1, 3, 2, 2, 2), FILTER[None]], "3d", corner=True
    ),
    Row("FusedPadConv2D", pad_and_convolve, [IMAGES[:1], FILTER], skip=NO_XLA, corner=True),
    Row("FusedResizeAndPadConv2D", resize_and_convolve, [IMAGES[:1], FILTER], skip=NO_XLA),
    Row(
        "FusedResizeAndPadConv2D",
        functools.partial(resize_and_convolve, align=True),
        [IMAGES[:1], FILTER],
        "aligned",
        skip=NO_XLA,
        corner=True,
    ),
]

WINDOWS = {"ksize": [1, 2, 3, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
BOXES = {"ksize": [1, 2, 2, 3, 1], "strides": [1, 2, 1, 2, 1], "padding": "SAME"}
HALVED = {"ksize": 2, "strides": 2, "padding": "VALID"}
halved, halved_3d = (functools.partial(f, **HALVED) for f in (tf.nn.max_pool2d, tf.nn.max_pool3d))


def pool_v2(x, widths, strides):
    return _ops.MaxPoolV2(input=x, ksize=widths, strides=strides, padding="SAME")


def backward(pool, op, windows):
    """A backward op of a pool, as a function of the pool's input and of its own gradient."""

    def f(x, g):
        y = getattr(_ops, pool)(input=x, **windows)
        return getattr(_ops, op)(orig_input=x, orig_output=y, grad=g, **windows)

    return f


def argmax_pool(x, g, **attributes):
    """The pool's output, and its backward op's."""
    y, argmax = _ops.MaxPoolWithArgmax(input=x, **WINDOWS, **attributes)
    return y, _ops.MaxPoolGradWithArgmax(input=x, grad=g, argmax=argmax, **WINDOWS, **attributes)


def fractional(pool, overlapping):
    """The raw op, whose windows do not depend on a global seed that a session would lack."""
    fixed = {"pooling_ratio": [1, 1.6, 1.4, 1], "deterministic": True, "seed": 87654321, "seed2": 3}
    return lambda x: pool(value=x, overlapping=overlapping, **fixed)[0]


def pulled_back(f):
    """The gradients of ‖f‖² / 2, which run f's backward ops."""

    def gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = f(*inputs)
        return tape.gradient(y, list(inputs), y, unconnected_gradients="zero")

    return gradients


def dilation(x, w, strides=(1, 2, 1, 1), padding="SAME"):
    return tf.nn.dilation2d(x, w, strides, padding, "NHWC", [1, 1, 2, 1])


POOLS = [
    Row(
        "MaxPool", raw("MaxPool", **WINDOWS), [IMAGES], dtypes=REAL, grow=batched("MaxPool", halved)
    ),
    Row(
        "MaxPool",
        lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
        [IMAGES],
        "channels",
        corner=True,
    ),
    Row("MaxPoolV2", pool_v2, [IMAGES], integers=[[1, 3, 2, 1], [1, 2, 1, 1]]),
    Row(
        "MaxPool3D",
        raw("MaxPool3D", **BOXES),
        [VOLUMES],
        dtypes=("bfloat16", "float32"),
        grow=batched("MaxPool3D", halved_3d, rank=5),
    ),
    *(
        Row(op, backward(pool, op, WINDOWS), [IMAGES, uniform(2, 4, 3, 2)], corner=True)
        for pool, op in [
            ("MaxPool", "MaxPoolGrad"),
            ("MaxPoolV2", "MaxPoolGradV2"),
        ]
    ),
    Row(
        "MaxPoolGradGradV2",
        backward("MaxPoolV2", "MaxPoolGradGradV2", {**WINDOWS, "padding": "VALID"}),
        [IMAGES, uniform(2, 4, 3, 2)],
        skip={"xla": "XLA's kernel takes no float64"},
        corner=True,
    ),
    Row(
        "MaxPool3DGrad",
        backward("MaxPool3D", "MaxPool3DGrad", BOXES),
        [VOLUMES, uniform(1, 2, 2, 2, 2)],
        dtypes=SINGLE,
        corner=True,
    ),
    Row("AvgPool3D", raw("AvgPool3D", data_format=None, **BOXES), [VOLUMES], dtypes=SINGLE),
    Row(
        "MaxPoolGradWithArgmax",
        argmax_pool,
        [IMAGES, uniform(2, 4, 3, 2)],
        skip=NO_XLA | NEEDS_RULES,
    ),
    Row(
        "MaxPoolGradWithArgmax",
        functools.partial(argmax_pool, include_batch_in_index=True),
        [IMAGES, uniform(2, 4, 3, 2)],
        "batch-in-index",
        skip=NO_XLA,
        corner=True,
    ),
    Row(
        "FractionalAvgPool",
        fractional(_ops.FractionalAvgPool, True),
        [IMAGES],
        skip=NO_XLA | NEEDS_RULES,
        grow=[(32, 32, 32, 32)],
    ),
    *(
        Row(op, pulled_back(fractional(pool, overlaps)), [IMAGES], label, skip=NO_XLA, corner=True)
        for op, pool in [
            ("FractionalAvgPoolGrad", _ops.FractionalAvgPool),
            ("FractionalMaxPoolGrad", _ops.FractionalMaxPool),
        ]
        for label, overlaps in [("", False), ("overlapping", True)]
    ),
    Row(
        ("Dilation2DBackpropInput", "Dilation2DBackpropFilter"),
        pulled_back(dilation),
        [IMAGES, uniform(3, 2, 2)],
        skip=NO_XLA | NEEDS_RULES,
    ),
]


def batch_norm(op, outputs=3, **attributes):
    return lambda *inputs: raw(op, **attributes)(*inputs)[:outputs]


def batch_norm_backward(op, **attributes):
    """Through a sine, as the norm of a normalized batch hardly depends on the batch."""
    f = batch_norm(op.replace("Grad", ""), outputs=1, **attributes)
    return pulled_back(lambda *inputs: tf.sin(f(*inputs)[0]))


def lrn(radius, beta):
    return functools.partial(tf.nn.lrn, depth_radius=radius, bias=1.5, alpha=0.7, beta=beta)


def isotonic(x):
    return tf.nn.isotonic_regression(x)[0]


STATISTICS = [functools.partial(uniform, seed=seed) for seed in range(4)]
MOVING = {"exponential_avg_factor": 0.25}
NORMALIZATIONS = [
    Row(
        "LRN",
        lrn(1, 0.75),
        [spaced(1, 2, 1, 4)],
        dtypes=("float16", "float32"),
        skip=NEEDS_RULES,
        grow=batched("LRN", lrn(2, 0.75)),
    ),
    Row("LRNGrad", pulled_back(lrn(5, 0.5)), [spaced(1, 2, 1, 4)], dtypes=SINGLE, corner=True),
    Row(
        "FusedBatchNormV3",
        batch_norm("FusedBatchNormV3", **MOVING),
        [IMAGES, *VECTORS],
        dtypes=SINGLE,
        grow=batched("FusedBatchNormV3", batch_norm("FusedBatchNormV3", outputs=1), *STATISTICS),
    ),
    Row(
        "FusedBatchNormV3",
        batch_norm("FusedBatchNormV3", is_training=False, data_format="NCDHW"),
        [spaced(2, 2, 1, 2, 3), *VECTORS],
        "inference",
        dtypes=SINGLE,
    ),
    *(
        Row(op, f, [spaced(2, 2, 3, 2), *VECTORS], dtypes=SINGLE, corner=True)
        for op, f in [
            ("FusedBatchNorm", batch_norm("FusedBatchNorm", data_format="NCHW")),
            ("FusedBatchNormV2", batch_norm("FusedBatchNormV2", is_training=False)),
            ("FusedBatchNormGrad", batch_norm_backward("FusedBatchNormGrad", is_training=False)),
            ("FusedBatchNormGradV2", batch_norm_backward("FusedBatchNormGradV2")),
            (
                "FusedBatchNormGradV3",
                batch_norm_backward("FusedBatchNormGradV3", data_format="NCHW"),
            ),
        ]
    ),
    Row(
        "IsotonicRegression",
        isotonic,
        [uniform(2, 2, 4)],
        dtypes=REAL,
        skip=NO_XLA,
        grow=[(100, 10_000)],
    ),
]


def ctc(x):
    labels = tf.SparseTensor([[0, 0], [0, 1], [1, 0]], [1, 1, 0], [2, 2])
    return tf.compat.v1.nn.ctc_loss(labels, x, [4, 3])


def long_sequences(count):
    steps, classes = matrix(count // 2)
    labels = tf.SparseTensor([[0, 0], [1, 0]], [1, 0], [2, 1])
    f = lambda x: tf.compat.v1.nn.ctc_loss(labels, x, [steps] * 2)
    return [Row("CTCLoss", f, [normal(steps, 2, classes)])]


SEQUENCES = [
    Row(
        "CTCLoss",
        ctc,
        [uniform(4, 2, 3)],
        dtypes=SINGLE,
        skip=NO_XLA,
        corner=True,
        grow=long_sequences,
    )
]

STRAIGHT_THROUGH = {"first_order": "the gradient ignores the steps on purpose"}
OLD_XLA = {
    "FakeQuantWithMinMaxVarsPerChannel": on_older_releases(xla="XLA's op rounds to other steps"),
    "QuantizeAndDequantizeV4": on_older_releases(xla="XLA lacks stock's backward kernel"),
}
ENDS = [np.array(-1.0), np.array(1.3)]  # Even ends would put 0 on a tie between two steps.
QUANTIZATIONS = [
    Row(op, f, [LOGITS, *ends], dtypes=SINGLE, skip=skip, corner=True, grow=grow)
    for op, f, ends in [
        ("FakeQuantWithMinMaxArgs", raw("FakeQuantWithMinMaxArgs", min=-1, max=1), []),
        ("FakeQuantWithMinMaxVars", raw("FakeQuantWithMinMaxVars"), ENDS),
        (
            "FakeQuantWithMinMaxVarsPerChannel",
            raw("FakeQuantWithMinMaxVarsPerChannel"),
            [-uniform(3), uniform(3)],
        ),
        ("QuantizeAndDequantizeV4", raw("QuantizeAndDequantizeV4", range_given=True), ENDS),
    ]
    for skip in [STRAIGHT_THROUGH | OLD_XLA.get(op, {})]
    for grow in [[(333_333, 3), *map(np.shape, ends)]]
]

ROWS = SOFTMAX + CONVOLUTIONS + POOLS + NORMALIZATIONS + SEQUENCES + QUANTIZATIONS
