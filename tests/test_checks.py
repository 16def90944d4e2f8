"""Each check of the op table fails on a rule that is broken in the way it looks for."""

import dataclasses

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import beside_stock, checks, edges, oracle, placement
from tests.support.compare import assert_close, largest
from tests.support.problem import Problem
from tests.support.row import Row, uniform
from tests.table import ROWS, beta_zeta
from tfgrads._rules import RULES

ops = tf.raw_ops
SINE = Row("Sin", tf.sin, [uniform(3)], exact=mp.sin, points=[(0,), (1e-20,), (2,)])
TINY_SINE = dataclasses.replace(SINE, f=lambda x: 1e-7 * tf.sin(x))


def right(op, g):
    return g * tf.cos(op.inputs[0])


def assert_fails(check, row, rule, message=None):
    """The eager reference comes from the right rule, so that only the check can notice."""
    problem = Problem(row)
    assert problem.expected
    with tfgrads.override({row.ops[0]: rule}), pytest.raises(AssertionError, match=message):
        checks.run(check, problem)


def test_a_missing_rule_fails_however_small_the_function():
    checks.run(checks.first_order, Problem(TINY_SINE))
    with tfgrads.override({"Sin": lambda op, g: None}), pytest.raises(AssertionError):
        checks.run(checks.first_order, Problem(TINY_SINE))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_rule_scaled_by_1_004_fails(dtype):
    row = dataclasses.replace(SINE, dtypes=[dtype])
    checks.run(checks.first_order, Problem(row))
    scaled = tfgrads.override({"Sin": lambda op, g: 1.004 * right(op, g)})
    with scaled, pytest.raises(AssertionError, match="Not equal to tolerance"):
        checks.run(checks.first_order, Problem(row))


def in_single_precision(check):
    """With the rows whose op gives float32 whatever it is given."""
    is_single = lambda row: (
        row.dtypes[-1] == "float32" or row.name == "ResizeBilinear-align_corners"
    )
    rows = [row for row in ROWS if is_single(row) and checks.applies(check, row)]
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def with_gradients_changed(row, change, places):
    changed = tf.custom_gradient(lambda x: (tf.identity(x), change))
    f = lambda *args: row.f(*(changed(x) if i in places else x for i, x in enumerate(args)))
    return Problem(dataclasses.replace(row, f=f))


@in_single_precision(checks.first_order)
def test_a_single_precision_row_fails_if_any_one_gradient_is_scaled_by_1_004(row):
    places = [i for i, gradient in enumerate(Problem(row).expected[0]) if largest(gradient)]
    assert places
    for i in places:
        problem = with_gradients_changed(row, lambda g: 1.004 * g, [i])
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            checks.run(checks.first_order, problem)


@in_single_precision(checks.higher_orders)
def test_a_single_precision_row_fails_if_only_its_second_order_is_scaled_by_1_004(row):
    steeper = lambda g: g + 0.004 * (g - tf.stop_gradient(g))
    problem = with_gradients_changed(row, steeper, range(len(row.args)))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        checks.run(checks.higher_orders, problem)


def test_no_row_has_a_tolerance_that_would_hide_such_an_error():
    assert [row.name for row in ROWS if row.tolerance and row.tolerance.relative > 1e-3] == []


@pytest.mark.parametrize(
    "name", ["graph", "xla", "dynamic", "unranked", "session", "forward", "jacobian"]
)
def test_each_mode_notices_a_small_error_in_a_small_function(name):
    assert_fails(getattr(checks, name), TINY_SINE, lambda op, g: right(op, g) * (1 + 1e-6))


def test_a_slope_that_is_constant_to_the_tape_fails_at_higher_orders():
    rule = lambda op, g: g * tf.stop_gradient(tf.cos(op.inputs[0]))
    assert_fails(checks.higher_orders, TINY_SINE, rule)


@pytest.mark.parametrize("check", [checks.dynamic, checks.forward, checks.jacobian])
def test_betainc_in_b_is_checked_outside_eager_reverse_mode(check):
    def wrong_when_traced(op, g):
        in_a, in_b, in_x = RULES["Betainc"](op, g)
        return in_a, in_b if in_b is None or tf.executing_eagerly() else 1.001 * in_b, in_x

    [row] = [row for row in beta_zeta.ROWS if row.name == "Betainc"]
    first_order_only = dataclasses.replace(row, corner=True)
    assert all(checks.applies(mode, row) for mode in checks.CHECKS)
    assert_fails(check, first_order_only, wrong_when_traced, "Not equal to tolerance")


def test_the_edges_fail_when_no_point_is_judged():
    row = Row("Exp", tf.exp, [uniform(3)], exact=mp.exp, points=[(-200,), (200,)])
    edges.check(row, "float64")
    with pytest.raises(AssertionError, match="at no point"):
        edges.check(row, "float32")


def test_the_edges_judge_a_tiny_derivative_by_its_own_size():
    rule = lambda op, g: g * tf.cos(op.inputs[0] + 1e-19)
    with tfgrads.override({"Sin": rule}), pytest.raises(AssertionError, match=r"\(0, 0\)"):
        edges.check(SINE, "float64")


def with_an_unused_infinity(op, g):
    return tf.where(True, right(op, g), g / 0)


def with_a_mixed_product(op, g):
    """Plain TensorFlow casts the array, and NumPy's rules widen the gradient."""
    return right(op, g) * np.ones(1)


def with_a_strict_shape(op, g):
    return ops.AddN(inputs=[g, 0 * op.inputs[0]]) * tf.cos(op.inputs[0])


def leaning_on_absorbed_zeros(op, g):
    [x] = op.inputs
    with tf.GradientTape() as tape:
        tape.watch(x)
        zero = 0 * tf.math.log(x)
    return right(op, g) + tape.gradient(zero, x)


@pytest.mark.parametrize(
    ("check", "rule"),
    [
        (beside_stock.check_numerics, with_an_unused_infinity),
        (beside_stock.numpy_promotion, with_a_mixed_product),
        (beside_stock.broadcast_upstream, with_a_strict_shape),
        (beside_stock.without_absorbing, leaning_on_absorbed_zeros),
    ],
)
def test_a_rule_that_fails_only_under_a_setting(check, rule, monkeypatch):
    monkeypatch.setitem(RULES, "Sin", rule)
    with tfgrads.enabled():
        problem = Problem(SINE)
        checks.run(checks.first_order, problem)
        with pytest.raises(AssertionError, match="eager at"):
            checks.run(check, problem)


def test_a_loop_in_pfor_fails_where_stock_has_none(monkeypatch):
    monkeypatch.setitem(RULES, "Sin", lambda op, g: tf.math.nextafter(*[right(op, g)] * 2))
    with tfgrads.enabled(), pytest.raises(AssertionError, match="NextAfter"):
        checks.run(checks.jacobian, Problem(dataclasses.replace(SINE, corner=True)))


@pytest.mark.skipif(not placement.gpu_kernels("Sin"), reason="this build has no GPU kernels")
@pytest.mark.parametrize("lowered", [True, False])
def test_a_roll_of_booleans_fails_inside_an_if_that_is_not_lowered(lowered):
    def rule(op, g):
        x = op.inputs[0]
        if tf.executing_eagerly():
            return right(op, g)
        rolled = lambda: tf.where(tf.roll(x < 9, 1, 0), g, 0)
        chosen = tf.cond(tf.size(x) > 0, rolled, lambda: g)
        if not lowered:
            chosen.op.inputs[0].op._clear_attr("_lower_using_switch_merge")
        return right(op, chosen)

    row = dataclasses.replace(SINE, corner=True)
    if lowered:
        with tfgrads.override({"Sin": rule}):
            checks.run(checks.dynamic, Problem(row))
    else:
        assert_fails(checks.dynamic, row, rule, "no GPU kernel.*Roll")


@pytest.mark.parametrize(
    ("actual", "expected"), [(0, 1e-30), (1e-30, 1e-50), (1e38, 1e50), (-np.inf, 1e50), (np.nan, 0)]
)
def test_no_entry_escapes_the_comparison(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(np.float32([1, actual]), np.array([1, expected]), 1e-3, scale=0)


def test_the_oracle_against_closed_forms():
    f = lambda x, y: x**y
    x, y = 1e-9, 2.5
    found = np.concatenate([oracle.exact(f, wrt, [(x, y)]) for wrt in ([], [0, 0], [0, 1])])
    expected = [x**y, y * (y - 1) * x ** (y - 2), x ** (y - 1) * (1 + y * np.log(x))]
    assert_close(found, np.array(expected), 1e-14, scale=0)
    assert oracle.derivative(f, [0, 0, 0], 0.3, 2) == 0
