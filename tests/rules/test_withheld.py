"""Where a tape keeps too little: right wherever the tensors are there, and else one warning."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.linear import assert_gradient, differences, pulled_back
from tests.support.row import uniform
from tests.table.colours import COLOURS, HSV
from tests.table.images import SMALL, TRANSFORM, traced, warp
from tests.table.sparse import FIRST, SHAPE, X, Y, first, second
from tests.table.withheld import opaque
from tfgrads._core.rules import withheld

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def nothing_was_warned_of():
    withheld.forget()


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


@pytest.mark.every_release
@pytest.mark.parametrize("steps", ["graph reverse", "symbolic graph", "xla reverse"])
def test_right_wherever_the_tensors_are_there(steps):
    actual = modes.mix(tf.image.hsv_to_rgb, steps)(tf.constant(HSV))
    assert_close(actual, differences(tf.image.hsv_to_rgb, HSV, np.ones_like(HSV), 1e-6), 1e-8)


@pytest.mark.every_release
@pytest.mark.parametrize("steps", ["forward", "forward graph"])
def test_forward_mode_has_the_tensors(steps):
    f, x = tf.image.hsv_to_rgb, tf.constant(HSV)
    assert_close(modes.mix(f, steps)(x), (f(x + 1e-6) - f(x - 1e-6)) / 2e-6, 1e-8)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize(
    ("op", "f", "way_out"),
    [
        ("HSVToRGB", tf.image.hsv_to_rgb, "tf.function"),
        ("RandomShuffle", tf.random.shuffle, "tf.gather"),
        ("OneHot", lambda x: tf.one_hot([1], 2, x[0], x[1]), "tf.where"),
    ],
)
def test_elsewhere_the_result_is_stocks_and_one_warning_names_the_way_out(op, f, way_out, runner):
    x = tf.constant(HSV[0])
    with pytest.warns(UserWarning, match=f"{op}.*{way_out}") as caught:
        assert [runner(lambda x: gradient(f, x))(x) for _ in range(2)] == [None, None]
    assert len(caught) == 1


def test_ops_that_raise_on_stock_still_raise():
    plus = lambda x, y: tf.raw_ops.SparseDenseCwiseAdd(
        sp_indices=FIRST, sp_values=x, sp_shape=SHAPE, dense=y
    )
    with pytest.raises(NotImplementedError, match=r"SparseSparseMaximum.*tf\.function"):
        gradient(lambda x: tf.sparse.maximum(first(x), second(Y)).values, tf.constant(X))
    with pytest.raises(NotImplementedError, match=r"SparseDenseCwiseAdd.*dense operand"):
        gradient(lambda y: plus(X, y), tf.constant(Y))
    assert gradient(lambda x: plus(x, Y), tf.constant(X)).numpy().tolist() == [1] * 5


def test_silence_for_what_is_piecewise_constant_or_not_asked_for():
    x = tf.constant(HSV)
    assert gradient(tf.floor, x) is None
    assert gradient(lambda w: w * tf.image.hsv_to_rgb(x), tf.constant(1.0, tf.float64)) > 0


def test_a_warp_warns_of_its_fill_value_only_where_that_matters():
    x, transform = SMALL.astype("f"), TRANSFORM.astype("f")
    assert_gradient(lambda t: warp(x, t)[:, :2, 1:], transform, 1e-3, 1e-3)
    with pytest.warns(UserWarning, match="ImageProjectiveTransformV3.*fill value"):
        assert_gradient(lambda t: warp(x, t), transform, 1e-3, 1e-3)


def test_keras_random_hue_in_a_function():
    layer = keras.layers.RandomHue((0.2, 0.2), value_range=(0, 1))
    x = tf.constant(COLOURS, tf.float32)
    drawn = layer.get_random_transformation(x, seed=1)
    assert_gradient(traced(lambda x: layer.transform_images(x, drawn)), x, 1e-3, 1e-3)


@pytest.mark.parametrize("runner", [modes.unranked, modes.xla])
def test_a_shuffle_sends_each_gradient_back_to_its_row(runner):
    x = tf.constant([[1.0, 2], [2, 1], [0, 3], [1, 2], [5, 5]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = runner(tf.random.shuffle)(x)
    np.testing.assert_array_equal(tape.gradient(y, x, y * y), x * x)


def test_stateful_truncated_normals_move_with_their_parameters():
    """Shifting or scaling all that describes a row does the same to its samples."""
    args = [tf.constant(x, tf.float64) for x in ([0.5, -1], [1, 2], -2.0, [1, 3])]
    sample = traced(
        lambda mean, stddev, low, high: tf.raw_ops.ParameterizedTruncatedNormal(
            shape=[2, 3], means=mean, stdevs=stddev, minvals=low, maxvals=high
        )
    )
    g = uniform(2, 3) * [[0], [1]]
    with tf.GradientTape() as tape:
        tape.watch(args)
        y = sample(*args)
    mean, stddev, low, high = found = tape.gradient(y, args, tf.constant(g))
    assert mean[0] == stddev[0] == high[0] == 0
    np.testing.assert_allclose(mean[1] + low + high[1], g.sum())
    np.testing.assert_allclose(sum(map(np.vdot, found, args)), np.vdot(g, y))


@pytest.mark.every_release
@pytest.mark.parametrize("steps", ["graph reverse", "reverse graph"])
def test_ops_that_no_rule_can_follow_say_so(steps):
    f = lambda x: sum(map(tf.reduce_sum, opaque(x).values()))
    with pytest.warns(UserWarning) as caught:
        assert not modes.mix(f, steps)(tf.constant([1.0, 2, 3])).numpy().any()
    told = [
        str(w.message).split()[4].rstrip(",") for w in caught if "No gradient" in str(w.message)
    ]
    assert sorted(told) == sorted(opaque(tf.ones([3])))


def test_an_upstream_gradient_of_zero_stays_zero_in_a_function():
    [actual] = pulled_back(traced(tf.image.hsv_to_rgb), [tf.constant(HSV * np.inf)], 0 * HSV)
    assert not actual.numpy().any()
