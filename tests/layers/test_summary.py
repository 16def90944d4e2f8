import collections
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tfgrads.layers import ActivationSummary

# Under relu6, the units are dead, saturated, alive, and alive for one example.
X = np.array([[-1, 7, 1, -1], [-2, 8, 2, 3]], np.float32)


def written(folder):
    """Each tag's values, by step."""
    found = collections.defaultdict(dict)
    files = [str(path) for path in folder.rglob("events.*")]
    for record in tf.data.TFRecordDataset(files).as_numpy_iterator():
        event = tf.compat.v1.Event.FromString(record)
        for value in event.summary.value:
            found[value.tag][event.step] = tf.make_ndarray(value.tensor)
    return found


def extent(histogram):
    return histogram[0, 0], histogram[-1, 1], histogram[:, 2].sum()


@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_shares_and_histograms(steps, tmp_path):
    layer, writer = (
        ActivationSummary("relu6", name="act"),
        tf.summary.create_file_writer(str(tmp_path)),
    )
    gradient = modes.mix(lambda x: layer(x) * [-2, 1, 5, np.inf], steps)
    with writer.as_default(step=7 if steps == "reverse" else tf.Variable(7, dtype=tf.int64)):
        np.testing.assert_array_equal(gradient(tf.constant(X))[:, :3], [[0, 0, 5]] * 2)
    writer.close()
    found = written(tmp_path)
    assert found["act/dead"] == found["act/saturated"] == {7: 0.25}
    np.testing.assert_allclose(extent(found["act/activations"][7]), (0, 6, 8))
    np.testing.assert_allclose(extent(found["act/gradients"][7]), (-2, 5, 6))


def test_fit_with_the_tensorboard_callback_writes_a_step_for_each_batch(tmp_path):
    layer = ActivationSummary("tanh", name="act", dtype="mixed_float16")
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2), layer])
    model.compile("sgd", "mse", jit_compile=False)
    callback = keras.callbacks.TensorBoard(tmp_path, update_freq=1, write_graph=False)
    model.fit(X, X[:, :2], batch_size=1, callbacks=[callback], verbose=0)
    found = written(tmp_path)
    for tag in ("dead", "saturated", "activations", "gradients"):
        first, second = found[f"act/{tag}"]  # Versions of Keras count from 0 or from 1.
        assert (first, second) in [(0, 1), (1, 2)]


@pytest.mark.parametrize("steps", ["", "forward", "reverse reverse"])
def test_writing_changes_no_derivative(steps, tmp_path, either_switch):
    x = tf.constant(X)
    with tf.summary.create_file_writer(str(tmp_path)).as_default():
        found = modes.mix(ActivationSummary("softplus"), steps)(x)
    np.testing.assert_allclose(found, modes.mix(tf.nn.softplus, steps)(x))


@pytest.mark.parametrize(
    ("activation", "loss", "steps"),
    [
        ("sigmoid", keras.losses.binary_crossentropy, "reverse"),
        ("sigmoid", keras.losses.binary_crossentropy, "reverse graph"),
        ("softmax", keras.losses.categorical_crossentropy, "reverse"),
        (lambda x: tf.raw_ops.Sigmoid(x=x), keras.losses.binary_crossentropy, "reverse graph"),
    ],
)
def test_a_cross_entropy_still_reads_the_logits(activation, loss, steps, tmp_path):
    layer = ActivationSummary(activation, name="act")
    slope = modes.mix(lambda x: loss(tf.constant([[1.0, 0.0]]), layer(x)), steps)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        found = slope(tf.constant([[-20.0, 20.0]]))
    writer.close()
    size = 1 if activation == "softmax" else 0.5
    np.testing.assert_allclose(found, [[-size, size]], 1e-6)
    np.testing.assert_allclose(
        extent(written(tmp_path)["act/gradients"][0]), (-size, size, 2), 1e-6
    )


def test_under_xla_it_warns_and_is_only_the_activation(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default(), pytest.warns(UserWarning, match="jit_compile"):
        found = modes.mix(ActivationSummary("relu"), "reverse xla")(tf.constant(X))
    np.testing.assert_array_equal(found, X > 0)


def test_tensorboard_is_needed_only_to_write(tmp_path, monkeypatch):
    layer, writer = ActivationSummary("relu"), tf.summary.create_file_writer(str(tmp_path))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    np.testing.assert_array_equal(layer(X), np.maximum(X, 0))
    assert not layer.weights
    with writer.as_default(), pytest.raises(ImportError, match=r"tfgrads\[tensorboard\]"):
        layer(X)
