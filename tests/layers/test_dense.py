import keras
import numpy as np
import pytest
import tensorflow as tf

from tfgrads.layers import DenseLocalReparameterization

MEAN = np.array([[1.0, -2.0], [0.5, 0.25], [0.0, 3.0]])
STDDEV = np.array([[0.1, 1.0], [2.0, 0.3], [0.5, 0.7]])
BIAS = np.array([0.5, -1.0])


def known_layer(**settings):
    layer = DenseLocalReparameterization(2, seed=0, **settings)
    layer.build((None, 3))
    layer.set_weights([MEAN, np.log(STDDEV), BIAS])
    return layer


def test_each_row_is_a_fresh_draw_with_the_moments_of_a_sampled_kernel():
    layer, x = known_layer(), np.array([1.0, -0.5, 2.0])
    call = tf.function(lambda: layer(np.tile(x, (2, 20_000, 1))))
    first, second = call().numpy().reshape(-1, 2), call().numpy().reshape(-1, 2)
    np.testing.assert_allclose(first.mean(0), x @ MEAN + BIAS, atol=0.03)
    np.testing.assert_allclose(first.var(0), x**2 @ STDDEV**2, rtol=0.03)
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", ["float32", "float64", "mixed_float16"])
def test_kl_term_is_added_once_however_often_the_layer_is_called(dtype):
    layer, x = known_layer(prior_stddev=2, kl_weight=0.1, dtype=dtype), keras.Input([3])
    model = keras.Model(x, layer(x) + layer(2 * x))
    for _ in range(2):
        model(np.ones((1, 3)))
    exact = (np.log(2 / STDDEV) + (STDDEV**2 + MEAN**2) / 8 - 0.5).sum()
    np.testing.assert_allclose(model.losses, [0.1 * exact], rtol=1e-6)


@pytest.mark.parametrize("name", ["kernel_mean", "bias"])
def test_kl_term_stands_beside_regularizers(name):
    layer, x = known_layer(activity_regularizer=lambda y: tf.constant(1.0)), keras.Input([3])
    getattr(layer, name).regularizer = lambda w: tf.constant(0.25)
    model = keras.Model(x, layer(x) + layer(2 * x))
    exact = (-np.log(STDDEV) + (STDDEV**2 + MEAN**2) / 2 - 0.5).sum()
    for _ in range(2):
        model(np.ones((1, 3)))
        np.testing.assert_allclose(sorted(map(float, model.losses)), [0.25, 1, 1, exact], 1e-6)


def test_the_seed_repeats_the_kernel_and_the_noise_which_are_independent():
    def kernel_and_noise():
        layer = DenseLocalReparameterization(4000, seed=3)
        return (layer(np.ones((1, 1))) - layer.kernel_mean)[0], layer.kernel_mean[0]

    noise, kernel = kernel_and_noise()
    np.testing.assert_array_equal(kernel_and_noise(), [noise, kernel])
    for shift in (0, 1):
        assert abs(np.corrcoef(np.roll(noise, shift), kernel)[0, 1]) < 0.05
        assert abs(np.corrcoef(np.roll(noise, shift) ** 2, kernel)[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("dtype", "jit_compile"),
    [("float32", False), ("float32", True), ("mixed_float16", True), ("mixed_bfloat16", False)],
)
def test_zero_rows_leave_the_gradients_finite(dtype, jit_compile, either_switch):
    layer = known_layer(dtype=dtype)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, tape.gradient(y, [x, *layer.trainable_weights])

    # In float16, the square of the second row underflows and that of the third overflows.
    y, gradients = run(tf.constant([[0, 0, 0], [1e-5, 0, 0], [300, 0, 1]]))
    assert y.dtype == layer.compute_dtype
    assert all(np.isfinite(g).all() for g in [tf.cast(y, tf.float32), *gradients])
    np.testing.assert_array_equal(tf.cast(y[0], tf.float32), BIAS)
    np.testing.assert_array_equal(gradients[0][0], MEAN.sum(1))


def test_training_recovers_the_posterior_of_a_linear_model():
    rng, count = np.random.default_rng(0), 40
    x = rng.standard_normal((count, 3)) * (np.arange(count) >= 4)[:, None]
    y = x @ [[1.0], [-2.0], [0.5]] + rng.standard_normal((count, 1))
    precision = x.T @ x + np.eye(3) / 0.3**2
    layer = DenseLocalReparameterization(
        1, use_bias=False, prior_stddev=0.3, kl_weight=1 / count, seed=0
    )
    model = keras.Sequential([keras.Input([3]), layer])
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 500))
    model.compile(optimizer, lambda y, found: (y - found) ** 2 / 2, jit_compile=True)
    batches = tf.data.Dataset.from_tensors((np.tile(x, (8, 1)), np.tile(y, (8, 1))))
    model.fit(batches.repeat(500), shuffle=False, verbose=0)
    np.testing.assert_allclose(layer.kernel_mean, np.linalg.solve(precision, x.T @ y), atol=0.02)
    stddev = np.exp(layer.kernel_log_stddev.numpy()[:, 0])
    np.testing.assert_allclose(stddev, np.diag(precision) ** -0.5, rtol=0.1)


@pytest.mark.parametrize(
    "setting",
    [{"units": 0}, {"units": 1.5}, {"prior_stddev": 0}, {"initial_stddev": "1"}, {"kl_weight": -1}],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(setting))} must be"):
        DenseLocalReparameterization(**{"units": 1, **setting})
