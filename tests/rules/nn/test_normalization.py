"""The fast forms of LRN, batch statistics, CTC and simulated quantization."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.growth import normal


@pytest.mark.parametrize(
    ("channels", "radius", "beta", "steps"),
    [
        (3, 5, 0.5, "reverse"),
        (64, 0, 1.0, "reverse"),
        (64, 2, 2.0, "reverse xla"),
        (64, 2, 0.75, "reverse reverse"),
        (64, 2, 0.75, "forward"),
        (64, 2, 0.75, "reverse unranked"),
        (300, 40, 0.6, "reverse graph"),
        (300, 2, 0.75, "reverse reverse"),
    ],
)
def test_response_normalization_of_a_large_input(channels, radius, beta, steps):
    x = normal(2, 4096 // channels, 1, channels)
    band = 1.0 * (np.abs(np.subtract.outer(range(channels), range(channels))) <= radius)
    written_out = lambda x: tf.sin(x * (2 + 0.25 * (x * x) @ band) ** -beta)
    f = lambda x: tf.sin(tf.nn.lrn(x, radius, 2, 0.25, beta))
    with tfgrads.enabled(False):
        expected = modes.mix(written_out, steps.removesuffix(" xla"))(tf.constant(x))
    assert_close(modes.mix(f, steps)(tf.constant(x, tf.float32)), expected, 2e-5)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
@pytest.mark.parametrize("shape", [(1, 1, 65, 63), (1, 1, 64, 64), (1, 4, 4, 256), (1, 4, 4, 257)])
def test_response_normalization_either_side_of_4096_elements_and_of_256_channels(shape, steps):
    f = lambda x: tf.sin(tf.nn.lrn(x, 2, 2, 0.25, 0.75))
    x = tf.constant(normal(*shape), tf.float32)
    with tfgrads.enabled(False):
        expected = modes.reverse(f)(x)
    assert_close(modes.mix(f, steps)(x), expected, 1e-5)


@pytest.mark.parametrize("steps", ["reverse", "reverse reverse"])
def test_response_normalization_after_a_tile_under_xla(steps):
    f = lambda x: tf.sin(tf.nn.lrn(tf.tile(x, [1, 2, 2, 7]), 2, 1, 0.1, 0.75))
    x = tf.constant(normal(2, 5, 6, 3), tf.float32)
    assert_close(modes.mix(f, f"{steps} xla")(x), modes.mix(f, steps)(x), 1e-5)


@pytest.mark.every_release
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("steps", ["reverse", "reverse reverse reverse"])
def test_batch_norm_is_its_formula(steps, dtype):
    x, scale = tf.constant(normal(3, 2, 2, 2), dtype), np.array([1.5, 0.5])
    weights = normal(3, 2, 2, 2, seed=1)

    def loss(y, mean, variance):
        y, mean, variance = (tf.cast(t, tf.float64) for t in (y, mean, variance))
        return tf.reduce_sum(tf.sin(y) * weights) + tf.reduce_sum(mean**3 * variance**2)

    def written_out(x):
        mean = tf.reduce_mean(x, [0, 1, 2])
        variance = tf.reduce_mean((x - mean) ** 2, [0, 1, 2])
        return loss((x - mean) * scale / tf.sqrt(variance + 0.001), mean, variance * 12 / 11)

    def moved(f, x):
        direction = tf.constant(normal(*x.shape, seed=2), x.dtype)
        return modes.mix(lambda t: f(x + t * direction), steps)(tf.zeros([], x.dtype))

    fused = lambda x: loss(*tf.compat.v1.nn.fused_batch_norm(x, np.float32(scale), [0.0, 0.0]))
    expected = moved(written_out, tf.cast(x, tf.float64))
    assert_close(moved(fused, x), expected, 30 * np.finfo(dtype).eps)


def ctc(labels, lengths, **options):
    sparse = tf.ragged.constant(labels, tf.int32).to_sparse()
    return lambda x: tf.compat.v1.nn.ctc_loss(sparse, x, lengths, **options)


def over_all_paths(labels, lengths, preprocess_collapse_repeated=False, ctc_merge_repeated=True):
    once = lambda symbols: [symbol for symbol, _ in itertools.groupby(symbols)]
    spelled = lambda path: [k for k in (once(path) if ctc_merge_repeated else path) if k != 2]

    def loss(x, target, length):
        target = once(target) if preprocess_collapse_repeated else target
        paths = [p for p in itertools.product(range(3), repeat=length) if spelled(p) == target]
        log_p = tf.reduce_sum(np.eye(3)[np.array(paths)] * tf.nn.log_softmax(x[:length]), [1, 2])
        return -tf.math.log(tf.reduce_sum(tf.exp(log_p)))

    return lambda x: tf.stack([loss(x[:, i], labels[i], lengths[i]) for i in range(len(labels))])


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ("reverse reverse graph", {}),
        ("reverse reverse dynamic", {"ctc_merge_repeated": False}),
        ("symbolic symbolic graph", {"preprocess_collapse_repeated": True}),
        ("reverse forward graph", {}),
    ],
)
def test_second_derivatives_of_ctc(steps, options):
    arguments, x = ([[1, 1], [0], [0, 1]], [4, 2, 3]), tf.constant(normal(4, 3, 3))
    direction = normal(4, 3, 3, seed=1)
    moved = lambda f: lambda t: tf.reduce_sum(f(x + t * direction) ** 2)
    origin = tf.zeros([], x.dtype)
    expected = modes.mix(moved(over_all_paths(*arguments, **options)), "reverse reverse")(origin)
    assert_close(modes.mix(moved(ctc(*arguments, **options)), steps)(origin), expected, 1e-5)


@pytest.mark.parametrize(
    ("quantize", "slopes"),
    [
        (lambda x, a, b: tf.quantization.fake_quant_with_min_max_args(x, -1, 2), [[0, 1, 0]]),
        (tf.quantization.fake_quant_with_min_max_vars, [[0, 1, 0], [1, 0, 0], [0, 0, 1]]),
        (
            lambda *args: tf.quantization.quantize_and_dequantize_v2(*args, range_given=True),
            [[0, 1, 0], [0, 0, 0]],
        ),
    ],
)
def test_straight_through_gradients_hold_forward_and_at_second_order(quantize, slopes):
    args = tf.constant([-3, 0.4, 5]), tf.constant(-1.0), tf.constant(2.0)
    for index, expected in enumerate(slopes):
        np.testing.assert_array_equal(modes.forward(quantize, index)(*args), expected)
    second = modes.mix(lambda *args: quantize(*args) ** 2, "reverse reverse")(*args)
    np.testing.assert_array_equal(second, [0, 2, 0])


def test_a_range_for_each_channel_under_xla():
    ends = {"input_min": [-1.0, -0.1], "input_max": [0.2, 1.0], "range_given": True}
    f = lambda x: tf.raw_ops.QuantizeAndDequantizeV4(input=x, axis=1, **ends)
    x = tf.constant([[[-2.0, 0.1, 0.5], [-0.5, 0.1, 0.5]]])
    np.testing.assert_array_equal(modes.mix(f, "reverse xla")(x), [[[0, 1, 0], [0, 1, 1]]])
