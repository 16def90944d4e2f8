import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads._core import compiled as module
from tfgrads._core.compiled import BUCKETS, compiled

sum_and_product = compiled(lambda x, y: (x + y, x * y))


@pytest.mark.parametrize("runner", [None, *modes.RUNNERS])
@pytest.mark.parametrize("shapes", [((), ()), ((2, 1), (3,)), ((0, 2), ()), ((70_001,), (1,))])
def test_arguments_broadcast(runner, shapes):
    x, y = (np.random.default_rng(0).uniform(size=shape) for shape in shapes)
    found = modes.mix(sum_and_product, runner or "")(tf.constant(x), tf.constant(y))
    for actual, expected in zip(found, (x + y, x * y), strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_array_equal(actual, expected)


def test_eager_calls_of_any_size_use_few_lengths_and_little_padding():
    lengths = []

    def identity(x):
        lengths.append(len(x))
        return x

    for size in np.geomspace(1, 1e6, 40).astype(int):
        lengths.clear()
        x = tf.range(size)
        np.testing.assert_array_equal(module._in_chunks(identity, [x], size), x)
        assert set(lengths) <= set(BUCKETS)
        assert sum(lengths) <= 2 * size + BUCKETS[2]
