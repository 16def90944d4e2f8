"""Which element of a window gets the gradient, in each form and at each order."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.growth import indices, normal
from tests.support.problem import on_tape
from tfgrads import _internals
from tfgrads._rules.nn import tiles


def with_ties(*shape):
    return tf.constant(indices(*shape, below=3), tf.float32)


def pulled_back(f, g):
    return lambda x: on_tape(lambda x: ([f(x)], [g], None), [x])[0][0]


def upstream_for(f, x):
    return tf.constant(indices(*f(x).shape, below=50) + 1, x.dtype)


def stocks(f, g, x, run=lambda f: f):
    with tfgrads.enabled(False):
        return run(pulled_back(f, g))(x)


def assert_one_choice_at_every_order(f, x, run=lambda f: f):
    """The gradient of the gradient picks from the very elements that the gradient went to."""
    g, v = upstream_for(f, x), np.float32(indices(*x.shape, below=9))

    def both(x, g):
        first = lambda g: pulled_back(f, g)(x)
        return pulled_back(first, v)(g), first(g)

    picked, spread = run(both)(x, g)
    assert np.sum(picked * g) == np.sum(spread * v)


@pytest.fixture
def tiles_at_any_size(monkeypatch):
    monkeypatch.setattr(tiles, "is_compiling", lambda: True)


@pytest.mark.parametrize(
    ("shape", "widths", "is_tiled"),
    [
        ((1, 64, 128, 8), (2, 2), True),
        ((1, 64, 127, 8), (2, 2), False),
        ((1, 128, 128, 7), (2, 2), False),
        ((1, 256, 264, 8), (4, 8), True),
        ((1, 256, 264, 8), (3, 11), False),
    ],
    ids=["enough", "too-few-elements", "too-few-channels", "most-taps", "too-many-taps"],
)
def test_either_side_of_where_a_graph_takes_tiles(shape, widths, is_tiled, monkeypatch):
    monkeypatch.setattr(_internals, "uses_onednn", lambda: False)
    f, x = lambda x: tf.nn.max_pool2d(x, widths, widths, "SAME"), with_ties(*shape)
    g = upstream_for(f, x)
    gradient = modes.graph(pulled_back(f, g)).get_concrete_function(x)
    assert is_tiled != any(op.type == "MaxPoolGrad" for op in gradient.graph.get_operations())
    np.testing.assert_array_equal(gradient(x), stocks(f, g, x))


@pytest.mark.every_release
@pytest.mark.usefixtures("tiles_at_any_size")
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("channels", [1, 3, 4, 6, 7, 16])
@pytest.mark.parametrize("widths", [(2, 2), (3, 2), (1, 4)])
def test_tiles_break_ties_as_stock_does(widths, channels, padding):
    f, x = lambda x: tf.nn.max_pool2d(x, widths, widths, padding), with_ties(2, 7, 6, channels)
    g = upstream_for(f, x)
    np.testing.assert_array_equal(pulled_back(f, g)(x), stocks(f, g, x))


@pytest.mark.usefixtures("tiles_at_any_size")
@pytest.mark.parametrize("run", [modes.graph, modes.xla, modes.dynamic, modes.unranked])
def test_tiles_in_graphs(run):
    f, x = lambda x: tf.nn.max_pool2d(x, 3, 3, "SAME"), with_ties(2, 7, 6, 8)
    g = upstream_for(f, x)
    np.testing.assert_array_equal(run(pulled_back(f, g))(x), stocks(f, g, x))
    assert_one_choice_at_every_order(f, x, run)


@pytest.mark.usefixtures("tiles_at_any_size")
@pytest.mark.parametrize(
    "steps", ["forward", "jacobian", "reverse forward", "graph reverse reverse"]
)
def test_tiles_in_other_modes(steps):
    f = lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID") ** 2
    x = with_ties(1, 2, 4, 8) + tf.range(4.0)[:, None] / 8 + tf.range(2.0)[:, None, None] / 16
    with tfgrads.enabled(False):
        expected = modes.mix(f, steps)(x)
    np.testing.assert_allclose(modes.mix(f, steps)(x), expected, 1e-6)


@pytest.mark.usefixtures("tiles_at_any_size")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 8])
def test_tiles_with_masked_windows_and_an_infinite_gradient(channels, dtype):
    row = np.array([-np.inf, -np.inf, -np.inf, 1, 2, np.inf])[:, None] + np.zeros(channels)
    x = tf.constant(row[None, None], dtype)
    g = tf.constant(np.array([1, np.inf, 2])[None, None, :, None] + np.zeros(channels), dtype)
    gradient = pulled_back(lambda x: tf.nn.max_pool2d(x, [1, 2], [1, 2], "VALID"), g)(x)
    assert tf.cast(gradient, tf.float32)[0, 0, :, -1].numpy().tolist() == [1, 0, 0, np.inf, 0, 2]


@pytest.mark.usefixtures("tiles_at_any_size")
def test_a_second_derivative_of_zero_is_not_none():
    x = with_ties(1, 2, 2, 8)
    with tf.GradientTape() as tape:
        tape.watch(x)
        first = modes.reverse(lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"))(x)
    np.testing.assert_array_equal(tape.gradient(first, x), tf.zeros_like(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
        lambda x: tf.nn.max_pool2d(x, [3, 2], [1, 2], "SAME"),
        lambda x: tf.nn.max_pool2d(x, 2, 3, "SAME"),
        lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [2, 0], [1, 2], [0, 0]]),
        lambda x: tf.nn.max_pool3d(x[..., None], [2, 3, 2], [2, 1, 1], "SAME"),
        lambda x: tf.nn.max_pool_with_argmax(x, 3, 2, "SAME")[0],
        lambda x: tf.nn.fractional_max_pool(x, [1, 1.7, 2.3, 1], overlapping=True, seed=1)[0],
        lambda x: tf.nn.dilation2d(
            x, with_ties(2, 3, 2), [1, 2, 1, 1], "SAME", "NHWC", [1, 2, 2, 1]
        ),
    ],
    ids=["tiles", "overlapping", "gaps", "explicit", "3d", "argmax", "fractional", "dilation"],
)
def test_ties_go_one_way_at_every_order(f):
    x = with_ties(2, 7, 6, 2)
    assert_one_choice_at_every_order(f, x, modes.session)


@pytest.mark.usefixtures("tiles_at_any_size")
@pytest.mark.parametrize("shape", [(0, 4, 4, 8), (0, 4, 4, 1), (0, 4, 4, 4, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_an_empty_batch(shape, stride):
    f = lambda x: tf.nn.max_pool(x, 2, stride, "SAME") ** 2
    assert modes.mix(f, "reverse reverse")(tf.zeros(shape)).shape == shape


def at_first_maxima(x, g, widths, strides, padding):
    """g added at the first maximum of each window, for a width and a stride on every axis."""
    windows = list(zip(x.shape, g.shape, widths, strides, strict=True))
    before = [max((m - 1) * s + w - n, 0) // 2 * (padding == "SAME") for n, m, w, s in windows]
    expected = np.zeros(x.shape)
    for place, share in np.ndenumerate(g):
        starts = np.multiply(place, strides) - before
        window = tuple(slice(max(i, 0), i + w) for i, w in zip(starts, widths, strict=True))
        expected[window].flat[np.argmax(x.numpy()[window])] += share
    return expected


@pytest.mark.every_release
@pytest.mark.parametrize("run", [modes.eager, modes.graph, modes.dynamic])
@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(
    ("widths", "strides"),
    [
        ([2, 2, 2], [1, 1, 1]),
        ([2, 2, 2], [2, 2, 2]),
        ([3, 2, 3], [2, 3, 1]),
        ([3, 1, 1], [1, 1, 1]),
        ([2, 3, 1], [1, 2, 1]),
        ([1, 1, 1], [1, 1, 1]),
    ],
    ids=str,
)
def test_three_dimensions_credit_the_first_maximum_alone(widths, strides, padding, run):
    """Stock's CPU kernel credits everything within 1e-5. The second volume is all masked."""
    f = lambda x: tf.nn.max_pool3d(x, widths, strides, padding)
    x = tf.concat([with_ties(1, 3, 4, 4, 2) * 1e-6, tf.fill([1, 3, 4, 4, 2], -np.inf)], 0)
    g = upstream_for(f, x)
    expected = at_first_maxima(x, g, [1, *widths, 1], [1, *strides, 1], padding)
    np.testing.assert_array_equal(run(pulled_back(f, g))(x), expected)


def test_three_dimensions_with_channels_first():
    if not _internals.uses_onednn():
        pytest.skip("on a CPU, only oneDNN has this forward kernel")
    f, x = lambda x: tf.nn.max_pool3d(x, 2, 1, "SAME", "NCDHW"), with_ties(2, 2, 3, 4, 3)
    g = upstream_for(f, x)
    expected = at_first_maxima(x, g, [1, 1, 2, 2, 2], [1] * 5, "SAME")
    np.testing.assert_array_equal(pulled_back(f, g)(x), expected)


def test_pooling_channels_with_strides_that_are_known_only_at_run_time():
    widths, x = [1, 1, 1, 3], with_ties(2, 3, 2, 6)
    pool = lambda s: (
        lambda x: tf.raw_ops.MaxPoolV2(input=x, ksize=widths, strides=s, padding="VALID")
    )
    g = upstream_for(pool(widths), x)
    found = modes.graph(lambda x, s: pulled_back(pool(s), g)(x))(x, tf.constant(widths))
    np.testing.assert_array_equal(found, at_first_maxima(x, g, widths, widths, "VALID"))


@pytest.mark.parametrize(
    "widths", [(1, 2, 2, 1), [*np.array([1, 2, 2, 1])]], ids=["tuple", "numpy"]
)
def test_attributes_as_the_caller_spelled_them(widths):
    explicit = {"padding": "EXPLICIT", "explicit_paddings": (0, 0, 1, 0, 0, 1, 0, 0)}
    f = lambda x: tf.raw_ops.MaxPool(
        input=x, ksize=widths, strides=widths, data_format=None, **explicit
    )
    x = with_ties(2, 5, 5, 2)
    g = upstream_for(f, x)
    np.testing.assert_array_equal(pulled_back(f, g)(x), stocks(f, g, x))


def test_a_second_derivative_with_an_unknown_batch():
    f, x = lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"), tf.constant(normal(2, 3, 3, 1))
    second = modes.mix(lambda x: f(x) ** 2 / 2, "reverse reverse dynamic")(x)
    np.testing.assert_array_equal(second, modes.reverse(f)(x))


def test_channels_first_under_xla():
    f = modes.xla(lambda x: tf.nn.max_pool2d(x, [2, 3], 2, "SAME", "NCHW"))
    assert_one_choice_at_every_order(f, with_ties(2, 2, 5, 4), modes.xla)
