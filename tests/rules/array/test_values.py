"""Conventions and magnitudes that differences of the forward op cannot check."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.row import uniform
from tests.table.corners import HAS_POLICY

ops = tf.raw_ops
MANY = 4096
ZEROS = np.zeros(MANY, np.int32)


def gradient(f, *args, upstream=None):
    args = [tf.convert_to_tensor(x) for x in args]
    with tf.GradientTape() as tape:
        tape.watch(args)
        y = f(*args)
    found = tape.gradient(y, args, None if upstream is None else tf.cast(upstream, y.dtype))
    return [tf.convert_to_tensor(g).numpy() for g in found]


def overwrite_all(x):
    whole = {"begin": [0], "end": [MANY], "strides": [1]}
    return ops.TensorStridedSliceUpdate(input=tf.zeros([MANY, 2], x.dtype), value=x, **whole)


def both(f):
    return lambda x: tf.stack([f(x[0]), f(x[1])])


HALF_SUMS = {
    "gather-rows": lambda x: tf.gather(x[None], ZEROS),
    "gather-columns": lambda x: tf.gather(x[:, None], ZEROS, axis=1),
    "gather-twice": lambda x: tf.gather(tf.gather(x[None], [0]), ZEROS),
    "gather-scaled": lambda x: tf.gather(x[None] * 1, ZEROS),
    "gather_nd-rows": lambda x: tf.gather_nd(x[None], ZEROS[:, None]),
    "gather_nd": lambda x: tf.gather_nd(x[None, None], np.zeros([MANY, 2], np.int32)),
    "tile": lambda x: tf.tile(x, [MANY]),
    "broadcast": lambda x: tf.broadcast_to(x, np.int64([MANY, 2])),
    "fill": both(lambda x: tf.fill([MANY], x)),
    "overwrite": overwrite_all,
    "pad": both(lambda x: tf.pad(tf.zeros([1], x.dtype), [[MANY, 0]], constant_values=x)),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", HALF_SUMS)
def test_half_precision_sums_do_not_stall(name, dtype):
    [found] = gradient(HALF_SUMS[name], tf.ones([2], dtype))
    assert found.dtype.name == dtype
    np.testing.assert_array_equal(found.astype(float), [MANY, MANY])


def test_patches_add_half_precision_in_float32():
    extract = lambda x: tf.image.extract_patches(x, [1, 1, 600, 1], [1] * 4, [1] * 4, "VALID")
    [found] = gradient(extract, tf.ones([1, 1, 1199, 1], tf.bfloat16))
    assert found[0, 0, 599, 0] == 600


@pytest.mark.parametrize("f", [tf.unique, tf.unique_with_counts])
def test_equal_elements_share_evenly(f):
    [found] = gradient(lambda x: f(x)[0], [5.0, 7, 5, 5], upstream=[6, 1])
    np.testing.assert_array_equal(found, [2, 1, 2, 2])


def test_equal_columns_share_evenly():
    f = lambda x: ops.UniqueV2(x=x, axis=[-1])[0]
    [found] = gradient(f, [[1.0, 1, 1], [2, 3, 2]], upstream=[[2, 4], [6, 8]])
    np.testing.assert_array_equal(found, [[1, 4, 1], [3, 8, 3]])


def test_an_overwritten_update_gets_nothing_even_of_infinity():
    f = lambda x, u: tf.tensor_scatter_nd_update(x, [[1], [1]], u)
    found = gradient(f, [1.0, 2], [5.0, 5], upstream=[3, np.inf])
    np.testing.assert_array_equal(found, [[3, 0], [0, np.inf]])


@pytest.mark.parametrize("steps", ["graph reverse", "xla reverse"])
def test_few_duplicates_in_a_large_tensor(steps):
    f = lambda u: tf.tensor_scatter_nd_update(tf.zeros([1000]), [[7], [1], [7]], u) ** 2
    np.testing.assert_array_equal(modes.mix(f, steps)(tf.constant([1.0, 2, 3])), [0, 4, 6])


def test_ties_in_a_scatter_share_evenly_and_losers_absorb():
    f = lambda x, u: tf.tensor_scatter_nd_max(x, [[0], [0], [1]], u)
    in_x, in_updates = gradient(f, [2.0, 1], [2.0, 2, 0], upstream=[3, np.inf])
    np.testing.assert_array_equal(in_x, [1, np.inf])
    np.testing.assert_array_equal(in_updates, [1, 1, 0])


@pytest.mark.skipif(not HAS_POLICY, reason="this TensorFlow has no bad_indices_policy")
def test_an_ignored_update_of_zero_gets_no_gradient():
    ignoring = {"indices": [[0], [5]], "bad_indices_policy": "IGNORE"}
    f = lambda x, u: ops.TensorScatterMax(tensor=x, updates=u, **ignoring)
    np.testing.assert_array_equal(gradient(f, [1.0, 1], [2.0, 0]), [[0, 1], [1, 0]])


def test_a_padding_value_sees_only_the_padding():
    f = lambda x, c: tf.pad(x, [[1, 1]], constant_values=c)
    assert gradient(f, [1.0, 1], 0.5, upstream=[1, 1e30, np.nan, 2])[1] == 3


def test_patches_of_more_pixels_than_float32_can_count():
    width = 2**24 + 4
    extract = lambda x: tf.image.extract_patches(x, [1] * 4, [1, 1, width - 2, 1], [1] * 4, "VALID")
    [found] = gradient(extract, tf.zeros([1, 1, width, 1], tf.float16), upstream=[[[[2], [3]]]])
    np.testing.assert_array_equal(np.flatnonzero(found), [0, width - 2])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("batch", "channels", "taps", "stride", "rate"),
    [(1, 1, 9, 1, 2), (16, 3, 3, 2, 1), (2, 64, 2, 3, 3), (1, 37, 2, 1, 1), (3, 2, 4, 4, 1)],
)
def test_large_patches_return_to_their_pixels(batch, channels, taps, stride, rate, padding):
    sizes = [1, taps, 2, 1], [1, stride, 2, 1], [1, rate, 1, 1]
    extract = lambda x: tf.image.extract_patches(x, *sizes, padding)
    numbers = np.arange(1.0, batch * 61 * 31 * channels + 1).reshape(batch, 61, 31, channels)
    origins = extract(numbers).numpy().astype(int)
    upstream = uniform(*origins.shape)
    upstream.flat[upstream.size // 2] = np.inf
    expected = np.bincount(origins.ravel(), upstream.ravel(), numbers.size + 1)[1:]
    np.testing.assert_allclose(gradient(extract, numbers, upstream=upstream)[0].ravel(), expected)


@pytest.mark.parametrize("steps", ["xla reverse", "reverse reverse xla", "forward forward"])
def test_large_patches_in_other_modes(steps):
    f = lambda x: tf.image.extract_patches(x, [1, 1, 2, 1], [1] * 4, [1] * 4, "VALID") ** 2
    found = modes.mix(lambda x: tf.reduce_sum(f(x)), steps)(tf.ones([2, 50, 60, 2]))
    assert np.sum(found) == 2 * (2 * 50 * 59 * 2 * 2)


def window_sums(x):
    """Slices whose offsets a compiler cannot know."""
    step = lambda i, total: (i + 1, total + tf.reduce_sum(tf.slice(x, [i], [2]) ** 3))
    return tf.while_loop(lambda i, _: i < 2, step, (0, 0.0), maximum_iterations=2)[1]


def window_after_the_least(x):
    return tf.slice(x, [tf.argmin(x, output_type=tf.int32) + 1], [2]) ** 3


@pytest.mark.parametrize(
    ("f", "steps", "expected"),
    [
        (window_sums, "reverse xla", [3, 24, 27]),
        (window_after_the_least, "reverse reverse xla", [0, 12, 18]),
        (window_after_the_least, "reverse forward xla", [0, 12, 18]),
        (
            lambda x: tf.gather(tf.concat([x, x], 0), [1, 5]) ** 3,
            "reverse reverse xla",
            [0, 12, 18],
        ),
        (lambda x: tf.math.top_k(x, 2)[0] ** 3, "reverse reverse xla", [0, 12, 18]),
    ],
)
def test_run_time_offsets_under_xla(f, steps, expected):
    np.testing.assert_allclose(modes.mix(f, steps)(tf.constant([1.0, 2, 3])), expected, 1e-6)
