"""`tape.jacobian` and `tf.vectorized_map` go through the gradient of a traced conditional."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.modes import eager, graph

pytestmark = pytest.mark.every_release

POINTS = np.array([[2.0, 3], [-2, 0.5], [-0.5, 1.5], [0.5, -3]])
YES = tf.Variable(True, trainable=False)


def branch(x):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x * x * x, lambda: -x)


def switch(x):
    index = tf.cast(x[0] > 0, tf.int32) + tf.cast(x[1] > 1, tf.int32)
    return tf.switch_case(index, [lambda: -x, lambda: x * x * x * x, lambda: tf.sin(2 * x)])


def even(x):
    """Its branches keep as many intermediates as each other, and every row takes the first."""
    return tf.cond(tf.identity(YES), lambda: x * x * x, lambda: (x + x) * x)


@tf.custom_gradient
def cube(x):
    slope = 3 * x * x
    return tf.stop_gradient(x**3), lambda g: g * slope


def twice(f, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, f(y)), (0, x))[1]


def in_branch(f):
    return lambda x: tf.cond(x[1] > 0, lambda: f(x), lambda: tf.exp(2 * x))


def of_branch(x):
    return 6 * x * (x.sum() > 0)


def of_switch(x):
    return [0 * x, 12 * x**2, -4 * np.sin(2 * x)][int(x[0] > 0) + int(x[1] > 1)]


def of_branch_twice(x):
    return 72 * x**7 if x.sum() > 0 else -6 * x


def of_in_branch(second):
    return lambda x: second(x) if x[1] > 0 else 4 * np.exp(2 * x)


# Each function, and its second derivative.
PROGRAMS = {
    "cond": (branch, of_branch),
    "switch": (switch, of_switch),
    "even": (even, lambda x: 6 * x),
    "cond in cond": (in_branch(branch), of_in_branch(of_branch)),
    "switch in cond": (in_branch(switch), of_in_branch(of_switch)),
    "cond in switch": (
        lambda x: tf.switch_case(
            tf.cast(x[1] > 0, tf.int32), [lambda: tf.exp(2 * x), lambda: branch(x)]
        ),
        of_in_branch(of_branch),
    ),
    "cond in loop": (lambda x: twice(branch, x), of_branch_twice),
    "loop in cond": (in_branch(lambda x: twice(tf.square, x)), of_in_branch(lambda x: 12 * x**2)),
}
# What runs the tapes, and what runs the function.
PLACES = {"called": (eager, graph), "inside": (graph, eager), "both": (graph, graph)}


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


def jacobian(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.jacobian(y, x)


def hessian(f, x):
    return jacobian(lambda x: gradient(f, x), x)


def mapped(f):
    return lambda x: tf.vectorized_map(f, x)


def has_loop(f, x):
    return "While" in str(graph(f).get_concrete_function(tf.constant(x)).graph.as_graph_def())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_hessian_in_every_branch(name, place):
    (f, second), (outer, inner) = PROGRAMS[name], PLACES[place]
    f = inner(f)
    found = outer(lambda x: hessian(f, x))
    for x in POINTS:
        assert_close(found(tf.constant(x)), np.diag(second(x)), 1e-13)


@pytest.mark.parametrize("inner", [eager, graph])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_row_takes_its_own_branch(name, inner):
    f, second = PROGRAMS[name]
    f = inner(f)
    found = tf.vectorized_map(lambda x: gradient(lambda x: gradient(f, x), x), tf.constant(POINTS))
    assert_close(found, np.array([second(x) for x in POINTS]), 1e-13)


@pytest.mark.parametrize("place", PLACES)
def test_variables_and_captured_tensors(place):
    (outer, inner), w, c = PLACES[place], tf.Variable(POINTS[0]), tf.constant(POINTS[1])
    f = lambda x, c: tf.cond(x[0] > 0, lambda: c * w * w * w * x, lambda: tf.sin(w) * x * x)

    @outer
    def blocks(x, c):
        with tf.GradientTape() as second:
            second.watch([x, c])
            with tf.GradientTape() as first:
                y = inner(f)(x, c)
            slope = first.gradient(y, w)
        return second.jacobian(slope, [w, x, c], unconnected_gradients="zero")

    x, z = POINTS[3], POINTS[2]
    cases = [
        (x, [6 * c * w * x, 3 * c * w**2, 3 * w**2 * x]),
        (z, [-np.sin(w) * z**2, 2 * np.cos(w) * z, 0 * z]),
    ]
    for point, expected in cases:
        assert_close(blocks(tf.constant(point), c), list(map(np.diag, expected)), 1e-13)


def test_a_switch_with_several_results_and_an_index_for_each_row():
    branches = lambda x: [lambda: (x, -x), lambda: (2 * x, x * x)]
    f = lambda x: tf.switch_case(tf.cast(x[0] > 0, tf.int32), branches(x))
    second = POINTS[:, :1] > 0
    expected = np.where(second, 2 * POINTS, POINTS), np.where(second, POINTS**2, -POINTS)
    assert_close(mapped(f)(tf.constant(POINTS)), expected, 0)


@pytest.mark.parametrize("runner", [eager, graph])
@pytest.mark.parametrize(
    ("f", "second"),
    [
        (branch, of_branch),
        (lambda x: tf.cond(YES, lambda: tf.sin(x), lambda: tf.cos(x)), lambda x: -np.sin(x)),
    ],
)
def test_two_tapes_around_a_map(f, second, runner):
    found = runner(lambda x: gradient(lambda x: gradient(mapped(f), x), x))(tf.constant(POINTS))
    assert_close(tf.convert_to_tensor(found), np.array(list(map(second, POINTS))), 1e-13)


@pytest.mark.parametrize("place", PLACES)
def test_the_hessian_has_a_gradient(place):
    outer, inner = PLACES[place]
    third = outer(lambda x: gradient(lambda x: hessian(inner(branch), x), x))
    assert_close(third(tf.constant(POINTS[0])), np.full(2, 6.0), 1e-14)


def test_a_loop_whose_limit_follows_the_row():
    """Its gradient gives the loop inputs that are younger than itself."""
    limit = lambda x: 1 + tf.cast(x[0] < 0, tf.int32)
    f = lambda x: tf.while_loop(
        lambda _: True, lambda y: [branch(y)], [x], maximum_iterations=limit(x)
    )
    expected = [[12, 27], [-12, -0.75], 9 * POINTS[2] ** 8, [-1, -1]]
    found = mapped(lambda x: gradient(f, x))(tf.constant(POINTS))
    assert_close(found, np.array(expected), 1e-14)


def test_unknown_shapes_no_rows_and_maps_in_maps():
    x = tf.constant(POINTS)
    assert_close(modes.unranked(lambda x: hessian(branch, x))(x[0]), np.diag([12.0, 18]), 0)
    assert mapped(lambda x: gradient(branch, x))(x[:0]).shape == (0, 2)
    expected = np.array([np.diag(of_branch(row)) for row in POINTS])
    assert_close(mapped(lambda x: hessian(branch, x))(x), expected, 1e-14)


def test_rows_in_chunks():
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.constant([1.0, 2, 3]))
        slope = gradient(graph(branch), x)
    assert_close(tape.jacobian(slope, x, parallel_iterations=2), np.diag([6.0, 12, 18]), 0)


def test_each_row_draws_its_own_noise_once():
    def f(x):
        noise = tf.random.normal([], dtype=x.dtype)
        return noise, gradient(lambda x: noise * branch(x), x)

    noise, slopes = mapped(f)(tf.ones([4, 2], tf.float64))
    assert len(set(noise.numpy())) == 4
    assert_close(slopes, np.outer(noise, [3, 3]), 1e-14)


def test_a_custom_gradient_in_a_branch():
    f = graph(lambda x: tf.cond(x[0] > 0, lambda: cube(x + 1), lambda: -x))
    assert_close(hessian(f, tf.constant(POINTS[0])), np.diag([18.0, 24]), 0)


@pytest.mark.parametrize("runner", [eager, graph])
def test_a_custom_gradient_of_looped_rows_raises_only_when_it_is_taken(runner):
    f = runner(mapped(lambda x: cube(x) + gradient(branch, x)))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(POINTS[::2]))
        y = f(x)
    assert_close(y, x**3 + 3 * x**2, 1e-14)
    with pytest.raises(tf.errors.InvalidArgumentError, match="its result has no gradient"):
        tape.gradient(y, x)


def test_what_pfor_can_batch_stays_batched():
    assert not has_loop(lambda x: jacobian(branch, x), POINTS[0])
    assert not has_loop(mapped(branch), POINTS)
    assert not has_loop(mapped(lambda x: gradient(even, x)), POINTS)
    f = mapped(lambda x: even(x) + cube(x))
    second = graph(lambda x: gradient(lambda x: gradient(f, x), x))(tf.constant(POINTS))
    assert_close(tf.convert_to_tensor(second), 12 * POINTS, 1e-14)


def test_no_loop_is_made_where_it_is_not_wanted():
    slope, x = lambda x: gradient(branch, x), tf.constant(POINTS)
    with pytest.raises(ValueError):
        tf.vectorized_map(slope, x, fallback_to_while_loop=False)
    with tfgrads.enabled(exclude="tf.vectorized_map"), pytest.raises(ValueError):
        tf.vectorized_map(slope, x)
