import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads import random
from tfgrads.random._philox import philox

SEED, NAN, INF = [1, 2], np.nan, np.inf
NOT_POSITIVE = [0, -1, NAN, INF]
# A valid value of each parameter, then the invalid ones.
PARAMETERS = {
    random.gamma: {"alpha": [2, *NOT_POSITIVE], "beta": [3, *NOT_POSITIVE]},
    random.log_gamma: {"alpha": [2, *NOT_POSITIVE], "beta": [3, *NOT_POSITIVE]},
    random.beta: {"a": [2, *NOT_POSITIVE], "b": [3, *NOT_POSITIVE]},
    random.student_t: {"df": [2, 0, -1, NAN, -INF]},
    random.truncated_normal: {
        "mean": [0, NAN, INF, -INF],
        "stddev": [1, *NOT_POSITIVE],
        "low": [-1, 2, 3, NAN, INF],
        "high": [2, -1, -3, NAN, -INF],
    },
    random.von_mises: {"concentration": [2, -1e-9, NAN, INF], "loc": [0, NAN, INF]},
}
each_sampler = pytest.mark.parametrize("sampler", PARAMETERS, ids=lambda f: f.__name__)


def valid(sampler):
    return {name: values[0] for name, values in PARAMETERS[sampler].items()}


@each_sampler
def test_invalid_parameters_give_nan_in_their_own_elements(sampler):
    for name, values in PARAMETERS[sampler].items():
        draw = lambda x, name=name: sampler(x.shape, SEED, **valid(sampler) | {name: x})
        x = tf.constant(values, tf.float32)
        assert draw(x)[0] == draw(x[:1])[0]
        assert np.isnan(draw(x)[1:]).all(), name
        slopes = modes.reverse(draw)(x)
        assert np.isfinite(slopes[0])
        assert name == "loc" or np.isnan(slopes[1:]).all(), name


def test_an_invalid_dirichlet_parameter_spoils_only_its_row():
    draws = random.dirichlet([2, 2], SEED, [[1, 2], [1, -2]])
    np.testing.assert_array_equal(np.isnan(draws), [[False, False], [True, True]])


@each_sampler
def test_shapes_that_do_not_broadcast(sampler):
    for name, value in valid(sampler).items():
        for shape in [(2,), (1, 4, 3), (4, 3, 1)]:
            with pytest.raises(ValueError, match=f"{name} has shape .* does not broadcast"):
                sampler([4, 3], SEED, **valid(sampler) | {name: np.full(shape, value, float)})


@each_sampler
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)], ids=str)
def test_shape_and_dtype(sampler, shape):
    draws = sampler(shape, SEED, **valid(sampler))
    assert (draws.shape, draws.dtype) == (shape, tf.float32)
    wide = sampler(tf.TensorShape(shape), SEED, **valid(sampler), dtype=tf.float64)
    np.testing.assert_array_equal(tf.cast(wide, tf.float32), draws)


def test_broadcast_parameters_sum_the_gradients_of_their_samples():
    alpha, rate = tf.Variable([[0.5], [4.0]]), tf.Variable([1.0, 2.0, 3.0])
    spread = [tf.broadcast_to(x, [4, 2, 3]) for x in (alpha, rate)]
    with tf.GradientTape() as tape:
        tape.watch(spread)
        draws = [random.gamma([4, 2, 3], SEED, *x) for x in ((alpha, rate), spread)]
    small, large = tape.gradient(draws, [[alpha, rate], spread])
    np.testing.assert_array_equal(*draws)
    np.testing.assert_allclose(small[0], np.sum(large[0], (0, 2))[:, None], 1e-6)
    np.testing.assert_allclose(small[1], np.sum(large[1], (0, 1)), 1e-6)


def test_partly_known_shapes():
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32), tf.TensorSpec([None])])
    def draw(rows, alpha):
        draws = random.dirichlet([rows, 3], SEED, alpha)
        assert draws.shape.as_list() == [None, 3]
        return draws

    np.testing.assert_allclose(draw(2, [1, 2, 3]), random.dirichlet([2, 3], SEED, [1, 2, 3]), 1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError):
        draw(2, [1, 2])


def test_a_seed_means_its_two_integers_whatever_their_type():
    seeds = [np.array(SEED), tf.constant(SEED, tf.uint32), tf.Variable(SEED), (tf.constant(1), 2)]
    for seed in seeds:
        np.testing.assert_array_equal(random.gamma([3], seed, 2), random.gamma([3], SEED, 2))


def test_draws_do_not_repeat_or_change_across_chunks():
    draws = random.gamma([70_000], SEED, 2, dtype=tf.float64).numpy()
    assert len(set(draws)) == len(draws)
    np.testing.assert_allclose(draws[:3], random.gamma([3], SEED, 2, dtype=tf.float64), 1e-14)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": 7}, ValueError, "seed must hold two integers"),
        ({"seed": [1, 2, 3]}, ValueError, "seed must hold two integers"),
        ({"seed": None}, TypeError, "seed must hold integers"),
        ({"seed": [1.0, 2.0]}, TypeError, "seed must hold integers"),
        ({"shape": 3}, ValueError, "shape must be a vector"),
        ({"shape": [-1]}, ValueError, "negative sizes"),
        ({"shape": [None, 3]}, TypeError, "shape must hold integers"),
        ({"shape": []}, ValueError, "axis that sums to 1"),
        ({"dtype": tf.int32}, TypeError, "dtype must be float16"),
        ({"alpha": "one"}, TypeError, "alpha must hold real numbers"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        random.dirichlet(**{"shape": [3], "seed": SEED, "alpha": 1.0} | arguments)


def test_philox_gives_the_bits_of_tensorflows_generator():
    key, low, high = np.random.default_rng(0).integers(2**64, size=3, dtype=np.uint64)
    expected = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[5, 2], key=np.array([key]), counter=np.array([low, high]), alg=1, dtype=tf.uint64
    )
    counters = low + np.arange(5, dtype=np.uint64)
    actual = philox(*map(tf.constant, (key, counters, high)))
    np.testing.assert_array_equal(np.stack(actual, 1), expected)
