"""Every transform through every kind of control flow, against the same steps taken one by one."""

import mpmath
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.loops import (
    DIRECTION,
    EXAMPLES,
    POINT,
    PROGRAMS,
    TURNS_TAKEN,
    WEIGHT,
    expected,
    total,
)
from tfgrads._core.ops.steps import functions_in, with_bodies

V = tf.constant(DIRECTION)


def per_example(f, _):
    return tfgrads.per_example_gradients(total(f), WEIGHT, tf.constant(EXAMPLES))


def trained(bend):
    """The gradient in the weight of a second derivative along V."""

    def gradient(f, x):
        with tf.GradientTape() as tape:
            y = bend(total(f), x)
        return modes.dense(tape.gradient(y, WEIGHT), WEIGHT)

    return gradient


# Each transform of a function at a point, and its value from the references of a program.
TRANSFORMS = {
    "jacobian": (tfgrads.jacobian, lambda known: known("jacobian")),
    "jvp": (lambda f, x: tfgrads.jvp(f, [x], [V])[1], lambda known: known("series")[1]),
    "hessian": (lambda f, x: tfgrads.hessian(total(f), x), lambda known: known("hessian")),
    "hvp": (lambda f, x: tfgrads.hvp(total(f), x, V), lambda known: known("hessian") @ DIRECTION),
    "gauss_newton": (
        lambda f, x: tfgrads.gauss_newton_product(f, tf.nn.l2_loss, x, V),
        lambda known: known("jacobian").T @ known("series")[1],
    ),
    "per_example": (per_example, lambda known: known("examples")),
    "series": (
        lambda f, x: tf.stack(tfgrads.directional_derivatives(f, x, V, 3)),
        lambda known: known("series"),
    ),
    "laplacian": (tfgrads.laplacian, lambda known: known("laplacian")),
    "trained_hessian": (
        trained(lambda f, x: tf.einsum("i,ij,j", V, tfgrads.hessian(f, x), V)),
        lambda known: known("bend in weight"),
    ),
    "trained_series": (
        trained(lambda f, x: tfgrads.directional_derivatives(f, x, V, 2)[2]),
        lambda known: known("bend in weight"),
    ),
}
# What runs the transform, and what runs the function.
PLACES = {
    "graph": (modes.graph, modes.eager),
    "called": (modes.eager, modes.graph),
    "xla": (modes.xla, modes.eager),
}


def check(name, transform, outer, inner):
    (apply, reference), f = TRANSFORMS[transform], inner(PROGRAMS[name])
    found = outer(lambda x: apply(f, x))(tf.constant(POINT))
    assert_close(found, reference(lambda what: expected(name, what)), 1e-11)


# XLA itself computes these two wrongly or not at all, and cannot add lists of lists.
NOT_COMPILED = {"growing_array", "growing_state", "array_in_cond"}
INSIDE = [name for name in PROGRAMS if name != "counts_its_turns"]


def cases(per_program, start=0):
    """Each program with a few of the transforms and places, so that all of them come up."""
    ways = [(t, place) for place in PLACES for t in TRANSFORMS]
    picked = (
        (name, *ways[(start + 7 * i + 11 * k) % len(ways)])
        for i, name in enumerate(INSIDE)
        for k in range(per_program)
    )
    return [case for case in picked if not (case[0] in NOT_COMPILED and case[2] == "xla")]


@pytest.mark.every_release
@pytest.mark.parametrize(("name", "transform", "place"), cases(1))
def test_one_way_through_each_program(name, transform, place):
    check(name, transform, *PLACES[place])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "transform", "place"), cases(5, start=11))
def test_more_ways_through_each_program(name, transform, place):
    check(name, transform, *PLACES[place])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_with_the_rules_off(transform):
    with tfgrads.enabled(False):
        check("scan", transform, *PLACES["graph"])


@pytest.mark.parametrize("transform", ["jacobian", "hessian", "per_example"])
def test_a_loop_with_an_effect_falls_back_and_runs_once(transform):
    for what in ("jacobian", "hessian", "examples"):  # The references take turns too.
        expected("counts_its_turns", what)
    TURNS_TAKEN.assign(0)
    check("counts_its_turns", transform, *PLACES["graph"])
    assert TURNS_TAKEN.numpy() == (6 if transform == "per_example" else 2)


@pytest.mark.parametrize("name", ["array_in_cond", "solves"])
def test_a_series_is_trained_through_an_outer_array_and_past_a_probe(name):
    check(name, "trained_series", *PLACES["graph"])


@pytest.mark.parametrize("is_variable", [True, False])
def test_a_source_that_only_a_body_reads(is_variable):
    w = (tf.Variable if is_variable else tf.constant)([1.0, 2.0])
    rows = tf.constant([[1.0, 2.0], [3.0, 4.0]])
    f = lambda x: tf.reduce_sum(tf.cond(x[0] > 2, lambda: w * x, lambda: w * w * x))
    each = modes.graph(lambda: tfgrads.per_example_gradients(f, w, rows))()
    [[bend]] = modes.graph(lambda: tfgrads.hessian(lambda: f(rows[0]), [w]))()
    assert_close([each, bend], [np.array([[2, 8], [3, 4]]), np.diag([2, 4])], 1e-6)


def traced(transform, f):
    function = modes.graph(lambda x: transform(f, x)).get_concrete_function(tf.constant(POINT))
    return list(with_bodies(function.graph.get_operations()))


def depth_of_loops(ops):
    inner = lambda op: [depth_of_loops(f.graph.get_operations()) for f in functions_in(op)]
    return max((op.type.endswith("While") + max(inner(op), default=0) for op in ops), default=0)


@pytest.mark.parametrize("transform", ["jacobian", "hessian", "per_example", "laplacian"])
@pytest.mark.parametrize("name", ["scan", "turns_from_data"])
def test_the_rows_share_their_loops(name, transform):
    assert depth_of_loops(traced(TRANSFORMS[transform][0], PROGRAMS[name])) == 1


@pytest.mark.parametrize("name", ["while_loop", "cond_in_loop", "call"])
def test_a_series_grows_as_the_square_of_its_order(name):
    series = lambda order: lambda f, x: tfgrads.directional_derivatives(f, x, V, order)
    low, high = (len(traced(series(order), PROGRAMS[name])) for order in (4, 8))
    assert high < 4 * low


def test_only_the_op_that_cannot_go_inside_falls_back():
    def f(x):
        y = tf.reshape(tf.py_function(tf.sin, [x], x.dtype), [])
        return tf.while_loop(lambda i, _: i < 3, lambda i, z: (i + 1, z * y), (0, y))[1]

    x, one = tf.constant(0.7, tf.float64), tf.ones([], tf.float64)
    found = modes.graph(lambda x: tfgrads.directional_derivatives(f, x, one, 3))(x)
    exact = [mpmath.diff(lambda t: mpmath.sin(t) ** 4, 0.7, k) for k in range(4)]
    assert_close(found, list(map(float, exact)), 1e-12)


def power(x, turns, most=None):
    body = lambda i, y: (i + 1, y * x)
    return tf.while_loop(lambda i, _: i < turns, body, (0, x), maximum_iterations=most)[1]


@pytest.mark.parametrize("most", [None, 4, 2**16, 2**16 + 1, 2**31 - 1])
def test_a_bound_on_the_turns_need_not_be_near(most):
    bend = modes.graph(lambda x, turns: tfgrads.hessian(lambda x: power(x, turns, most), x))
    assert_close(bend(tf.constant(2.0), tf.constant(4)), 20 * 2.0**3, 1e-6)


def test_a_series_under_xla_needs_no_bound():
    f = lambda x: tf.while_loop(lambda y: y < 30, lambda y: [y * x], [x])[0]
    found = modes.xla(lambda x: tfgrads.directional_derivatives(f, x, 1.0, 3))(tf.constant(2.0))
    assert_close(found, [32.0, 80.0, 160.0, 240.0], 1e-6)


def test_examples_take_their_own_numbers_of_turns_with_no_bound():
    w, turns = tf.Variable(1.5), tf.constant([3, 0, 7, 1])
    each = modes.graph(lambda: tfgrads.per_example_gradients(lambda n: power(w * 1, n), w, turns))
    assert_close(each(), (turns.numpy() + 1) * 1.5 ** turns.numpy(), 1e-6)


@pytest.mark.parametrize("transform", ["hessian", "series"])
def test_a_loop_draws_its_noise_once(transform):
    """f is c x³ for a random c, which its value tells."""
    step = lambda y, x: y * x * tf.random.uniform([], 1, 2, x.dtype)
    values = []

    def f(x):
        values.append(tf.foldl(step, tf.stack([x] * 3), tf.ones_like(x)))
        return values[-1]

    def run(x):
        if transform == "hessian":
            return tfgrads.hessian(f, x), values[0]
        return tfgrads.directional_derivatives(f, x, tf.ones_like(x), 2)[2], values[0]

    bend, value = modes.graph(run)(tf.constant(2.0, tf.float64))
    assert_close(bend, value.numpy() * 6 / 4, 1e-12)


def at_each_turn(step):
    return lambda x: tf.foldl(lambda y, _: y + step(x), tf.zeros([2]), tf.zeros_like(x))


BENDS = {
    "hessian": tfgrads.hessian,
    "hvp": lambda f, x: tfgrads.hvp(f, x, 1.0),
    "series": lambda f, x: tfgrads.directional_derivatives(f, x, 1.0, 2)[2],
}


@pytest.mark.parametrize("bend", BENDS)
def test_a_selection_in_a_loop_absorbs_and_an_accident_is_loud(bend):
    at_zero = lambda step: modes.graph(lambda x: BENDS[bend](at_each_turn(step), x))(tf.zeros([]))
    assert at_zero(lambda x: tf.where(x > 0, tf.math.log(x), x * x)).numpy() == 4
    assert not np.isfinite(at_zero(lambda x: tf.exp(2 * tf.math.log(x))))


def test_a_hessian_through_a_loop_is_saved(tmp_path):
    x, bend = tf.constant(2.0), lambda x: tfgrads.hessian(lambda x: power(x, 4, 4), x)
    loaded = modes.saved_and_loaded(bend, [x], tmp_path)
    assert_close([loaded(x), modes.reverse(loaded)(x)], [160.0, 240.0], 1e-6)


def test_the_transforms_go_through_a_loop_that_was_saved(tmp_path):
    x = tf.constant(2.0)
    loaded = modes.saved_and_loaded(lambda x: power(x, 4, 4), [x], tmp_path)
    assert_close([bend(loaded, x) for bend in BENDS.values()], [160.0] * 3, 1e-6)
