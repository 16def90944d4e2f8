"""Rules that tie a backward kernel to its adjoint, where the op sits in a function under tapes."""

import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.row import uniform
from tests.table.images import BOXES, crop
from tests.table.sparse import first, second

MAPS = {
    "bilinear": lambda x: tf.image.resize(x, [3, 2]),
    "nearest": lambda x: tf.image.resize(x, [3, 2], "nearest"),
    "antialiased": lambda x: tf.image.resize(x, [1, 2], antialias=True),
    "crop": lambda x: crop(x, BOXES),
    "rfft3d": lambda x: tf.math.imag(tf.signal.rfft3d(x[..., 0])),
    "sparse add": lambda x: (
        tf.sparse.add(first(tf.reshape(x, [-1])[:5]), second(x[0, 0, :, 0])).values
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_second_order_through_a_function_of_unknown_shapes(name):
    f, x = lambda x: MAPS[name](x) ** 3, tf.constant(uniform(2, 2, 3, 1), tf.float32)
    expected = modes.mix(f, "reverse reverse")(x)
    assert_close(modes.mix(f, "dynamic reverse reverse")(x), expected, 1e-5)


@pytest.mark.parametrize("steps", ["reverse", "forward", "reverse graph", "reverse xla"])
def test_quantization_with_no_range_clips_nothing(steps):
    f = lambda x: tf.quantization.quantize_and_dequantize_v2(x, 0.0, 0.0, range_given=False)
    assert modes.mix(f, steps)(tf.constant([0.3, -0.7])).numpy().tolist() == [1, 1]
