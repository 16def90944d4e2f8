"""Both sides of each size at which an array rule changes its way, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.problem import on_tape
from tests.support.row import uniform

in_either_mode = pytest.mark.parametrize("runner", [modes.eager, modes.graph])


def pulled_back(f, args, upstream, runner):
    gradients = lambda *args: on_tape(lambda *x: ([f(*x)], [upstream], None), args)[0]
    return runner(gradients)(*map(tf.constant, args))


@in_either_mode
@pytest.mark.parametrize(
    ("batch", "count", "channels"),
    [
        # From 10,000 terms on, a sparse product adds them.
        (1, 3333, 1),
        (1, 3334, 1),
        # Under 8 channels, a batch lies side by side.
        (2, 240, 7),
        (2, 240, 8),
        # Over 31, rows are cut into parts, if any width divides them.
        (2, 60, 31),
        (2, 60, 32),
        (2, 60, 37),
    ],
)
def test_overlapping_patches(batch, count, channels, runner):
    extract = lambda x: tf.image.extract_patches(x, [1, 1, 3, 1], [1] * 4, [1] * 4, "VALID")
    x, upstream = np.zeros([batch, 1, count + 2, channels]), uniform(batch, 1, count, 3 * channels)
    expected = x.copy()
    for tap, part in enumerate(np.split(upstream, 3, -1)):
        expected[:, :, tap : tap + count] += part
    np.testing.assert_allclose(pulled_back(extract, [x], upstream, runner)[0], expected, 1e-14)


@in_either_mode
@pytest.mark.parametrize("has_duplicate", [False, True])
@pytest.mark.parametrize(
    ("count", "slots"),
    [
        # Up to 1,024 indices are searched for a duplicate beforehand.
        (1024, 2000),
        (1025, 2000),
        # Over 32 slots for each index, the indices are hashed.
        (1025, 32 * 1025),
        (1025, 32 * 1025 + 1),
    ],
)
def test_overwriting(count, slots, has_duplicate, runner):
    places = np.random.default_rng(0).permutation(slots)[:count]
    upstream = uniform(slots)
    if has_duplicate:
        places[-1] = places[0]
    in_tensor, in_updates = upstream.copy(), upstream[places]
    in_tensor[places] = 0
    in_updates[0] *= not has_duplicate
    f = lambda x, updates: tf.tensor_scatter_nd_update(x, places[:, None], updates)
    found = pulled_back(f, [np.zeros(slots), np.zeros(count)], upstream, runner)
    np.testing.assert_array_equal(found[0], in_tensor)
    np.testing.assert_array_equal(found[1], in_updates)


@in_either_mode
@pytest.mark.parametrize("rank", [6, 7])
def test_a_slice_at_the_highest_rank_that_pads_and_the_next(rank, runner):
    begin, upstream = [axis % 2 for axis in range(rank)], uniform(*[2] * rank)
    f = lambda x: tf.slice(x, begin, upstream.shape)
    [found] = pulled_back(f, [np.zeros([3] * rank)], upstream, runner)
    np.testing.assert_array_equal(found, np.pad(upstream, [(b, 1 - b) for b in begin]))
