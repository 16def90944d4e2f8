"""A real op library, in which 1 is stored as 1024, so TensorFlow's own product would be far off."""

import pathlib
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import tfgrads
from tests.support import modes
from tfgrads import _internals

ONE = 1024
NAMES = {"add": "FixedAdd", "subtract": "FixedSub", "multiply": "FixedMul", "divide": "FixedDiv"}
X, Y = np.array([[1.5], [-3.0]]), np.array([2.0, 0.5, 4.0])
UPSTREAM = np.arange(1.0, 7.0).reshape(2, 3)
SLOPES = {"add": (1, 1), "subtract": (1, -1), "multiply": (Y, X), "divide": (1 / Y, -X / Y**2)}


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("no C++ compiler to build the op library with")
    source = pathlib.Path(__file__).with_name("fixed_point.cc")
    built = str(tmp_path_factory.mktemp("ops") / "fixed_point.so")
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", built, *flags], check=True)
    library = tf.load_op_library(built)
    functions = {
        "add": library.fixed_add,
        "negate": lambda x: library.fixed_sub(0.0, x),
        "multiply": library.fixed_mul,
        "divide": library.fixed_div,
        "reduce_sum": tf.reduce_sum,
    }
    tfgrads.register_arithmetic(op_names=NAMES, **functions)
    yield {**functions, "subtract": library.fixed_sub}
    for name in NAMES.values():
        del _internals.gradient_entries()[name]


@pytest.mark.parametrize("run", [lambda f: f, modes.graph, modes.unranked])
@pytest.mark.parametrize("role", NAMES)
def test_broadcast_gradients(functions, role, run, either_switch):
    def gradients(x, y, upstream):
        return tfgrads.vjp(functions[role], x, y)[1](upstream)

    in_x, in_y = run(gradients)(*(tf.constant(ONE * x) for x in (X, Y, UPSTREAM)))
    assert_array_equal(in_x, ONE * np.sum(UPSTREAM * SLOPES[role][0], 1, keepdims=True))
    assert_array_equal(in_y, ONE * np.sum(UPSTREAM * SLOPES[role][1], 0))


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
def test_many_rows_of_a_jacobian(functions, run):
    factors = np.arange(1.0, 10.0)
    f = lambda x: functions["multiply"](x, functions["negate"](ONE * factors))
    found = run(lambda x: tfgrads.jacobian(f, x))(tf.constant(ONE * factors))
    assert_array_equal(found, np.diag(-factors))


def test_only_the_librarys_ops_compute_and_they_survive_disable(functions):
    tfgrads.disable()
    x, upstream, ran = tf.constant(ONE * Y), tf.constant(ONE * np.ones(3)), []
    with tf.GradientTape() as tape:
        tape.watch(x)
        square = functions["multiply"](x, x)
    with _internals.observing_ops(lambda op_type, *_: ran.append(op_type)):
        gradient = tape.gradient(square, x, upstream)
    assert ran == ["FixedMul", "FixedMul", "FixedAdd"]
    assert_array_equal(gradient, 2 * ONE * Y)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"op_names": {**NAMES, "divide": "FixedDivide"}},
            ValueError,
            "'FixedDivide' is not an op",
        ),
        ({"op_names": {"times": "FixedMul"}}, ValueError, "'times' is not one of"),
        ({"op_names": {"multiply": "Mul"}}, ValueError, "TensorFlow's own"),
        ({"op_names": {"negate": "FixedSub"}}, ValueError, "must have 1 input"),
        ({"op_names": ["FixedAdd"] * 4}, ValueError, "given twice"),
        ({"op_names": "FixedAdd"}, TypeError, "op_names must give"),
        ({"negate": None}, TypeError, "negate must be callable"),
    ],
)
def test_bad_input_registers_nothing(functions, change, error, message):
    arguments = {"op_names": NAMES, **functions, **change}
    del arguments["subtract"]
    before = dict(_internals.gradient_entries())
    with pytest.raises(error, match=message):
        tfgrads.register_arithmetic(**arguments)
    assert all(_internals.gradient_entries()[name] is before[name] for name in NAMES.values())
