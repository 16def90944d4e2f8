"""Where a tape keeps too little: the switch makes it keep all."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.linear import assert_gradient, differences, pulled_back
from tests.support.row import uniform
from tests.table.colours import COLOURS, HSV
from tests.table.images import SMALL, TRANSFORM, traced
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
@pytest.mark.parametrize("steps", [*modes.FIRST_ORDER, *modes.SECOND_ORDER])
def test_right_in_every_mode(steps):
    """Along (0, 1, 1) a hue of 0.1 has a blue of (0.8 + t) (0.5 − t)."""
    blue = lambda t: tf.image.hsv_to_rgb([0.1, 0.5, 0.8] + t * np.array([0, 1, 1]))[2]
    actual = modes.mix(blue, steps)(tf.constant(0, tf.float64))
    assert_close(actual, [-0.3, -2][modes.order_of(steps) - 1], 1e-14)


@pytest.mark.every_release
@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize(
    "f",
    [
        tf.image.hsv_to_rgb,
        lambda x: tf.raw_ops.HSVToRGB(images=x),
        lambda x: tf.one_hot([1, 0, 1], 3, x[0], x[1]),
        lambda x: tf.ragged.range(x, x + 2.3 * x[0], x[0]).values,
        lambda x: tf.sparse.maximum(first(X * x[0]), second(Y * x[1])).values,
        lambda x: tf.raw_ops.SparseDenseCwiseAdd(
            sp_indices=FIRST, sp_values=X, sp_shape=SHAPE, dense=Y * x[0]
        ),
        lambda x: tf.nn.ctc_greedy_decoder(x[None, None], [1])[1],
    ],
)
def test_right_directly_on_a_tape(f, runner):
    x = np.array([0.1, 0.5, 0.8])
    squares = lambda x: f(x) ** 2
    expected = differences(squares, x, np.ones(f(tf.constant(x)).shape), 1e-6)
    assert_close(runner(modes.reverse(squares))(tf.constant(x)), expected, 1e-8)


def test_a_variable_that_is_handed_to_the_op():
    x = tf.Variable(HSV)
    assert_close(gradient(tf.image.hsv_to_rgb, x), gradient(tf.image.hsv_to_rgb, x + 0), 0)


def test_an_op_that_ran_with_the_rules_off_gives_stocks_result_and_names_the_way_out():
    off = lambda f: lambda x: with_rules_off(f, x)
    with pytest.warns(UserWarning, match="HSVToRGB.*before the forward pass") as caught:
        assert [gradient(off(tf.image.hsv_to_rgb), tf.constant(HSV)) for _ in "12"] == [None] * 2
    assert len(caught) == 1
    with pytest.raises(NotImplementedError, match=r"SparseSparseMaximum.*before the forward pass"):
        gradient(off(lambda x: tf.sparse.maximum(first(x), second(Y)).values), tf.constant(X))


def with_rules_off(f, x):
    with tfgrads.enabled(False):
        return f(x)


def test_silence_for_what_is_piecewise_constant_or_not_asked_for():
    x = tf.constant(HSV)
    assert gradient(tf.floor, x) is None
    assert gradient(lambda w: w * tf.image.hsv_to_rgb(x), tf.constant(1.0, tf.float64)) > 0


def test_a_warp_knows_its_fill_value():
    x, transform = SMALL.astype("f"), TRANSFORM.astype("f")
    filled = lambda t, fill: tf.raw_ops.ImageProjectiveTransformV3(
        images=x, transforms=t, output_shape=x.shape[1:3], fill_value=fill, interpolation="BILINEAR"
    )
    assert_gradient(lambda t: filled(t, 2.0), transform, 1e-3, 1e-3)
    assert_gradient(lambda fill: filled(transform, fill), np.float32(2), 1e-2, 1e-3)


def test_keras_random_hue():
    layer = keras.layers.RandomHue((0.2, 0.2), value_range=(0, 1))
    x = tf.constant(COLOURS, tf.float32)
    drawn = layer.get_random_transformation(x, seed=1)
    assert_gradient(lambda x: layer.transform_images(x, drawn), x, 1e-3, 1e-3)


@pytest.mark.parametrize("runner", [modes.eager, modes.unranked, modes.xla])
def test_a_shuffle_sends_each_gradient_back_to_its_row(runner):
    x = tf.constant([[1.0, 2], [2, 1], [0, 3], [1, 2], [5, 5]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = runner(tf.random.shuffle)(x)
    np.testing.assert_array_equal(tape.gradient(y, x, y * y), x * x)


def test_stateful_truncated_normals_move_with_their_parameters():
    """Shifting or scaling all that describes a row does the same to its samples."""
    args = [tf.constant(x, tf.float64) for x in ([0.5, -1], [1, 2], -2.0, [1, 3])]
    sample = lambda mean, stddev, low, high: tf.raw_ops.ParameterizedTruncatedNormal(
        shape=[2, 3], means=mean, stdevs=stddev, minvals=low, maxvals=high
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
