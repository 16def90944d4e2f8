import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.explain.lines import line_of
from tfgrads import testing
from tfgrads.testing import assert_gradients, check_gradients

EVERY_MODE = ("reverse", "forward", "graph", "xla")


def check(f, *args, **options):
    """Reverse mode alone, which is all that the differences need."""
    return check_gradients(f, *args, modes=["reverse"], **options)


def scaled(f, factor):
    """f, with its gradient off by a factor."""

    @tfgrads.custom_gradient
    def wrong(x):
        return f(x), lambda g: factor * tfgrads.vjp(f, x)[1](g)[0]

    return wrong


def only(report):
    [failure] = report.failures
    assert not report.ok
    return failure


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (tf.math.log, [1e-4, 1e-15]),
        (lambda x: x**2, 1e5),
        (lambda x: 100 + 0.01 * x, [0, 1, 1e3]),
        (tf.exp, [1e-8, 0, -40]),
        (lambda x: tf.sin(3.1 * x), 1e4),
        (lambda x: tf.sin(1000 * x), 0.3),
        (lambda x: tf.math.log(1 + x), 1e-10),
        (lambda x: x * (1 - tf.sigmoid(x)), [8, 12, 30]),
        (lambda x: tf.math.log(1 + tf.exp(x)), [-50, -30, -12]),
        (lambda x: x / x - 1, [1e-3, 0.7]),
        (lambda x: tf.reduce_sum(tf.nn.softmax(x)), [0.1, 2]),
        (tf.nn.relu, [-1e-3, 1e-3]),
        (lambda x: x**3, 0),
    ],
)
def test_raises_no_false_alarm(f, x, dtype):
    report = check(f, np.array(x, dtype))
    assert report.ok, report


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "factor", "x"),
    [
        (tf.sin, 1.001, 1),
        (tf.math.log, 1.001, 1e-4),
        (tf.exp, 1.01, -40),
        (lambda x: 100 + 0.01 * x, 1.01, 1),
        (lambda x: tf.exp(-((1000 * (x - 1)) ** 2)), 0, 1.001),
        (tf.sin, np.nan, 1),
    ],
)
def test_catches_a_wrong_rule(f, factor, x, dtype):
    failure = only(check(scaled(f, factor), dtype(x)))
    assert (failure.kind, failure.order) == ("wrong", 1)
    np.testing.assert_allclose(failure.expected, tfgrads.value_and_gradient(f, dtype(x))[1], 2e-3)


def test_report_names_argument_element_order_mode_and_both_values():
    wrong = scaled(tf.square, np.array([1, 1.001]))
    report = check_gradients(lambda a, b: a + wrong(b["w"]), 1.0, {"w": np.array([2.0, 3.0])})
    failure = only(report)
    assert (failure.argument, failure.element) == ("args[1]['w'] (b)", (1,))
    assert failure.modes == EVERY_MODE
    for text in ("args[1]['w']", "element [1]", "order 1", "reverse", "is 6.006,", "give 6 ±"):
        assert text in str(report)


def test_every_mode_passes_a_right_function(either_switch):
    def f(x, count, z):
        if tf.reduce_sum(x) > 0:
            x = x**count
        return {"real": x * tf.abs(z), "complex": z * z, "integer": tf.size(x)}

    report = check_gradients(f, np.array([0.5, 2.0]), 3, np.complex128(1 + 2j), order=1)
    assert (report.ok, report.modes, report.notes) == (True, EVERY_MODE, [])


def test_tells_the_modes_apart():
    @tf.custom_gradient
    def traced_wrongly(x):
        return 2 * x, lambda g: g * (2 if tf.executing_eagerly() else 3)

    assert only(check_gradients(traced_wrongly, 1.0)).modes == ("graph", "xla")


def test_catches_a_rule_that_is_wrong_only_at_second_order():
    @tf.custom_gradient
    def cube(x):
        return x**3, lambda g: 3 * g * x * tf.stop_gradient(x)

    assert check(cube, np.float64(2), order=1).ok
    failure = only(check_gradients(cube, np.float64(2)))
    assert (failure.order, failure.modes, failure.computed) == (2, EVERY_MODE, 6)
    assert failure.expected == pytest.approx(12)


def test_catches_faults_in_the_upstream_gradient():
    ignoring = tf.custom_gradient(lambda x: (x * x, lambda g: 2 * x))
    assert only(check(ignoring, 1.0)).order == 1
    stopping = tf.custom_gradient(lambda x: (x * x, lambda g: 2 * x * tf.stop_gradient(g)))
    assert only(check(stopping, 1.0)).argument == "the upstream gradient of output"


def test_catches_a_missing_conjugate():
    square = lambda conj: tf.custom_gradient(lambda z: (z * z, lambda g: 2 * conj(z) * g))
    assert check(square(tf.math.conj), np.complex128(1 + 2j)).ok
    assert "imaginary part" in str(check(square(tf.identity), np.complex128(1 + 2j)))


def test_tells_none_from_zero():
    failure = only(check(tf.stop_gradient, 1.0))
    assert (failure.kind, failure.computed) == ("none", None)
    assert only(check(scaled(tf.identity, 0), 1.0)).computed == 0
    unused = check(lambda x, y: x, 1.0, 2.0)
    assert unused.ok
    assert "args[1] (y) is None, not zero" in str(unused)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("f", "x", "order"),
    [
        (tf.abs, 0, 1),
        (tf.sign, 0, 1),
        (tf.floor, 1, 1),
        (tf.sqrt, 0, 1),
        (tf.sqrt, -1, 1),
        (lambda x: tf.exp(x) + tf.maximum(x, 1.5), 1.5, 1),
        (lambda x: x * tf.abs(x), 0, 2),
    ],
)
def test_jumps_and_kinks_are_not_wrong_gradients(f, x, order, dtype):
    report = check(f, dtype(x))
    assert (only(report).kind, report.order) == ("not differentiable", order)
    assert "not differentiable here" in str(report)


@pytest.mark.slow
def test_a_million_elements():
    x = np.random.default_rng(0).normal(size=10**6)
    assert check(tf.sin, x, order=1).ok
    factors = np.where(np.arange(x.size) == 123456, 1.1, 1)
    assert only(check(scaled(tf.sin, factors), x)).element == (123456,)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        (64, 64),
        (65, 64),
        (64, 65),
        (65, 65),
        *(pytest.param(10**6 // 64 + k, 64, marks=pytest.mark.slow) for k in (0, 1)),
    ],
)
def test_the_last_sizes_checked_entry_by_entry_and_the_first_projected(inputs, outputs):
    x, matrix = np.linspace(0.1, 1, inputs), np.random.default_rng(0).normal(size=(outputs, 2))
    through = lambda f: lambda x: tf.linalg.matvec(matrix, f(x)[-2:])
    assert check(through(tf.sin), x, order=1).ok
    wrong = scaled(tf.sin, np.where(np.arange(inputs) == inputs - 1, 1.001, 1))
    failures = check(through(wrong), x, order=1).failures
    assert {(failure.kind, failure.element) for failure in failures} == {("wrong", (inputs - 1,))}


@pytest.mark.parametrize(("sizes", "count"), [([4, 4], 8), ([5, 4], 8), ([4, 4, 1], 9)])
def test_four_failures_are_kept_for_each_argument_and_eight_are_printed(sizes, count):
    f = lambda *args: sum(tf.reduce_sum(scaled(tf.sin, 2)(x)) for x in args)
    report = check(f, *map(np.ones, sizes), order=1)
    assert len(report.failures) == count
    assert str(report).count("finite differences give") == 8
    assert ("and more, in .failures" in str(report)) == (count > 8)


@pytest.mark.parametrize("count", [39, 40])
def test_an_op_that_is_wrong_only_in_a_graph_is_named_among_the_first_40(count):
    def f(x):
        for _ in range(count):
            x = -x
        return tf.sin(x)

    rule = lambda op, g: g * tf.cos(op.inputs[0]) * (1 if tf.executing_eagerly() else 2)
    with tfgrads.override({"Sin": rule}):
        failure = only(check_gradients(f, np.float64(0.3), order=1, modes=["graph"]))
    assert (failure.kind, failure.op) == ("wrong", "Sin" if count < 40 else None)


def test_projections_find_a_kink_and_a_small_fault():
    x = np.random.default_rng(0).normal(size=(20, 30))
    assert check(lambda x: tf.nn.relu(x) @ tf.transpose(x), x).ok
    assert only(check(scaled(lambda x: tf.reduce_sum(tf.sin(x)), 1.001), x)).kind == "wrong"
    x[7, 3] = 0
    failure = only(check(tf.nn.relu, x))
    assert (failure.kind, failure.element) == ("not differentiable", (7, 3))


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_variables_are_checked_in_place_and_put_back(make):
    w = make(np.float32(0.3))
    assert check_gradients(lambda: tf.sin(w), w, order=1).notes == []
    assert only(check(lambda _: scaled(tf.sin, 2)(w), w)).expected == pytest.approx(0.955, 1e-3)
    assert w.numpy() == np.float32(0.3)


def test_a_layer_stands_for_its_variables():
    layer = keras.layers.Dense(2, "tanh", dtype="float64")
    layer.build((1, 2))
    assert check(lambda layer, x: layer(x), layer, np.array([[0.3, -1.0]])).ok


def test_modes_that_cannot_run():
    eager_only = lambda x: x * float(tf.ones_like(x).numpy())
    report = check_gradients(eager_only, 1.0, order=1)
    assert (report.ok, report.modes) == (True, ("reverse", "forward"))
    assert "mode xla is skipped" in str(report)
    assert only(check_gradients(eager_only, 1.0, modes="graph")).kind == "error"


def test_assertions():
    with pytest.raises(AssertionError, match="finite differences give"):
        assert_gradients(scaled(tf.sin, 2), 1.0, modes=["reverse"])
    case = testing.TestCase()
    assert isinstance(case, tf.test.TestCase)
    case.assertGradientsCorrect(scaled(tf.sin, 1.01), 1.0, modes=["reverse"], rtol=0.1)
    with pytest.raises(AssertionError):
        case.assertGradientsCorrect(scaled(tf.sin, 1.01), 1.0, modes=["reverse"])


@pytest.mark.parametrize(
    ("f", "x", "options", "error", "message"),
    [
        (tf.sin, 1.0, {"order": 0}, ValueError, "order must be"),
        (tf.sin, 1.0, {"modes": ["backward"]}, ValueError, "modes must be"),
        (tf.sin, 1.0, {"rtol": -1}, ValueError, "rtol must be"),
        (tf.abs, np.ones(2, bool), {}, TypeError, "needs a float or complex argument"),
        (tf.size, 1.0, {}, TypeError, "f must return a float"),
        (lambda: tf.ones([]), 1.0, {}, TypeError, "must be a variable"),
        (lambda x: x * tf.random.normal([9]), 1.0, {}, ValueError, "different values"),
    ],
)
def test_bad_input(f, x, options, error, message):
    with pytest.raises(error, match=message):
        check_gradients(f, x, **options)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: 1e8 + x + tf.stop_gradient(x), np.float32(1)),
        (lambda x: 1e8 + tf.stop_gradient(x), np.float32(1)),
        (lambda x: 1e17 + x + tf.stop_gradient(x), np.float64(1)),
        (lambda x: (1e8 + x + tf.stop_gradient(x)) - 1e8, np.float32(1)),
        (lambda x: 1e9 + tf.reduce_sum(x + tf.stop_gradient(x)), np.ones(100, np.float32)),
        (lambda x: 1e8 + tf.reduce_sum(x + tf.stop_gradient(x)), np.ones(100, np.float32)),
        (lambda x: 1e7 + tf.reduce_sum(x) + tf.stop_gradient(x[0]), np.ones(100, np.float32)),
        (tf.math.reciprocal_no_nan, np.float32(0)),
        (tf.math.reciprocal_no_nan, np.float64(0)),
        (lambda x: tf.math.divide_no_nan(1.0, x * x), np.float32(0)),
    ],
)
def test_claims_no_agreement_that_it_could_not_see_fail(f, x):
    report = check(f, x)
    assert not report.ok
    assert "agree" not in str(report)


def test_tells_hidden_derivatives_from_confirmed_ones():
    assert only(check(lambda x: 1e8 + x, np.float32(1))).kind == "unresolved"
    pole = only(check(lambda x: 2 * tf.math.divide_no_nan(1.0, x), 0.0))
    assert (pole.kind, pole.op) == ("not differentiable", "DivNoNan")
    assert str(check(lambda x: 1e8 + x, np.float64(1), order=1)).startswith("Gradients agree")
    assert str(check(tf.exp, np.float32([1, 20]), order=1)).startswith("Gradients agree")
    tiny = check(lambda x: 1 + 1e-12 * (x + tf.stop_gradient(x)), np.float32(1))
    assert tiny.ok
    assert "agree" not in str(tiny)
    assert "rounding hides derivatives under" in str(tiny)


def halved(x):
    y = tf.exp(tf.sin(x))
    y = y + tf.stop_gradient(y)  # here
    return tf.reduce_sum(y * y)


def doubled(x):
    y = scaled(tf.sin, 2)(tf.exp(x))  # here
    return tf.cos(y) + x


def kinked(x):
    y = tf.abs(x - 0.5)  # here
    return tf.exp(y) + tf.sin(x)


def spoiled(x):
    y = scaled(tf.sin, np.nan)(tf.exp(x))  # here
    return tf.cos(y)


@pytest.mark.parametrize(
    ("f", "op"),
    [(halved, "StopGradient"), (doubled, "wrong"), (kinked, "Abs"), (spoiled, "wrong")],
)
@pytest.mark.parametrize("size", [1, 100])
def test_names_the_op_at_fault(f, op, size):
    report = check(f, np.linspace(0.5, 0.9, size))
    failure = report.failures[0]
    assert (failure.op, failure.filename, failure.lineno) == (op, __file__, line_of(f))
    assert f"At fault: {op}" in str(report)


def test_names_an_op_by_its_registered_rule():
    def f(x):
        y = tf.sin(2 * x)  # here
        return tf.exp(y)

    first = lambda op, g: 1.01 * g * tf.cos(op.inputs[0])
    forward = lambda op, g: tf.stop_gradient(g) * tf.cos(op.inputs[0])
    graph = lambda op, g: g * tf.cos(op.inputs[0]) * (1 if tf.executing_eagerly() else 2)
    raising = lambda op, g: 1 / 0
    cases = (first, "reverse"), (forward, "forward"), (graph, "graph"), (raising, "reverse")
    for rule, mode in cases:
        with tfgrads.override({"Sin": rule}):
            failure = check_gradients(f, np.float64(0.3), modes=[mode]).failures[0]
        assert (failure.op, failure.lineno) == ("Sin", line_of(f))


def test_names_the_forward_op_at_second_order():
    def f(x):
        y = tf.sin(2 * x)  # here
        return tf.exp(y)

    # The rule of Sin runs Cos.
    with tfgrads.override({"Cos": lambda op, g: g}):
        failure = check(f, np.float64(0.3)).failures[0]
    assert (failure.order, failure.op, failure.lineno) == (2, "Sin", line_of(f))


def test_leaves_a_model_as_it_found_it():
    layers = (
        keras.layers.BatchNormalization(dtype="float64"),
        keras.layers.Dropout(0.5, dtype="float64"),
    )
    model = keras.Sequential([keras.Input((2,), dtype="float64"), *layers])
    x, before = np.array([[0.0, 1], [2, 5], [3, -1]]), [v.numpy() for v in model.variables]
    loss = lambda: tf.reduce_sum(tf.sin(model(x, training=True)))
    report = check_gradients(loss, model.trainable_variables, order=1)
    assert report.ok, report
    assert check(loss, order=1).ok
    np.testing.assert_equal([v.numpy() for v in model.variables], before)


def test_ragged_arguments():
    x = tf.ragged.constant([[1.0, 2.0], [3.0]], tf.float64)
    assert check(lambda x: tf.reduce_sum(x * x, 1), x).ok
