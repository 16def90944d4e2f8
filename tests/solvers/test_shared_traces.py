"""Eager solves share the solver's trace, and must never see an earlier call's values or rules."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.solvers.support import double
from tests.support.modes import reverse
from tfgrads import find_root, odeint
from tfgrads._calls import sharing
from tfgrads._solvers.ode import forward
from tfgrads._solvers.roots import residual

pytestmark = pytest.mark.every_release


def test_a_repeated_root_is_traced_once_and_has_each_exponent_s_slope():
    slope = reverse(lambda p: find_root(lambda x: x**p - 8 + 0 * tf.tanh(x), double(2.5)))
    with mock.patch.object(residual, "jacobians", wraps=residual.jacobians) as traced:
        for p in (2.0, 3.0, 1.0):
            np.testing.assert_allclose(slope(double(p)), -np.log(8) * 8 ** (1 / p) / p**2)
    assert traced.call_count == 1


def test_a_repeated_stiff_solve_is_traced_once():
    def end(k):
        return odeint(lambda _, y: -k * y, double(1), [0, 1], method="stiff")[-1]

    with mock.patch.object(forward, "solve", wraps=forward.solve) as traced:
        for k in (1.0, 2.0):
            np.testing.assert_allclose(reverse(end)(double(k)), -np.exp(-k), rtol=1e-6)
    assert traced.call_count == 1


def test_solves_in_one_graph_share_a_trace_if_their_equations_are_the_same():
    def chain(k, count):
        y = double(1)
        for power in (1, 1, 1, 2):
            f = lambda _, y, power=power: -power * k * y * tf.cast(count, y.dtype)
            y = odeint(f, y, [0, 1])[-1]
        return y

    with mock.patch.object(forward, "solve", wraps=forward.solve) as traced:
        found = tf.function(chain, autograph=False)(double(0.1), tf.constant(2))
    np.testing.assert_allclose(found, np.exp(-1), 1e-7)
    assert traced.call_count == 2


@pytest.mark.parametrize(
    "held",
    [
        float,
        double,
        lambda value: tf.Variable(double(value)),
        lambda value: tf.Variable(double(value), trainable=False),
        lambda value: tf.constant(int(value)),
        lambda value: tf.Variable(int(value)),
        lambda value: tf.fill([2000], int(value)),
    ],
    ids=["number", "tensor", "variable", "fixed", "integer", "counter", "many integers"],
)
def test_whatever_the_function_reads_is_current(held):
    for value in (2.0, 5.0):
        factor = held(value)

        def f(x, a, factor=factor):
            return x * tf.reduce_max(tf.cast(factor, x.dtype)) - a

        slope = reverse(lambda a, f=f: find_root(f, double(0), args=(a,)))
        np.testing.assert_allclose(slope(double(1)), 1 / value)


@pytest.mark.parametrize(("size", "traces"), [(1024, 1), (1025, 2)])
def test_equal_integers_share_a_trace_up_to_1024_of_them(size, traces):
    def root(last):
        counts = tf.constant([0] * (size - 1) + [last])
        return find_root(lambda x: x - tf.cast(tf.reduce_sum(counts), x.dtype), double(0))

    with mock.patch.object(residual, "jacobians", wraps=residual.jacobians) as traced:
        np.testing.assert_allclose([root(2), root(2)], 2)
    assert traced.call_count == traces
    np.testing.assert_allclose(root(3), 3)


def test_another_custom_rule_is_another_equation():
    def slope_with(factor):
        passed = tf.custom_gradient(lambda a: (a, lambda g: factor * g))
        return reverse(lambda a: find_root(lambda x: x - passed(a), double(0)))(double(1))

    np.testing.assert_allclose([slope_with(2), slope_with(3)], [2, 3])


def test_a_change_of_the_rules_is_seen():
    slope = reverse(lambda a: find_root(lambda x: x - tf.sin(a), double(0)))
    np.testing.assert_allclose(slope(double(1)), np.cos(1))
    with tfgrads.override({"Sin": lambda op, g: 7 * g}):
        np.testing.assert_allclose(slope(double(1)), 7)
    np.testing.assert_allclose(slope(double(1)), np.cos(1))


def test_few_equations_are_kept():
    data = tf.ones([3], tf.float64)
    find_root(lambda x, data: x - data, tf.zeros_like(data), args=(data,))
    kept = weakref.ref(data)
    del data
    for power in range(4):
        gc.collect()
        assert kept() is not None
        find_root(lambda x, power=power: x - 2**power, double(0))
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize(("jobs", "traces"), [(64, 1), (65, 2)])
def test_an_equation_keeps_its_last_64_traces(jobs, traces):
    equation, traced = object(), []

    def times(job):
        def multiply(x):
            traced.append(job)
            return job * x

        return sharing.in_graph(multiply, equation, job)

    for job in [*range(1, jobs + 1), 1]:
        assert times(job)(double(3)) == 3 * job
    assert traced.count(1) == traces
