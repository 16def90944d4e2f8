import asyncio
import concurrent.futures
import gc
import math

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.process import python
from tests.support.registry import registry
from tfgrads import _internals

EVERY_PATCH = """
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import forwardprop_util
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import ops
from tensorflow.python.ops.parallel_for import pfor

owners = pywrap_tfe, forwardprop_util, concrete_function._TapeGradientFunctions, tf.raw_ops
tables = [pfor._pfor_converter_registry, *map(vars, owners)]
state = lambda: [type(ops.gradient_registry), *map(dict, tables)]
before = state()

import tfgrads.register
assert state() != before
x = tf.Variable([[2.0, 1.0], [1.0, 3.0]])
with tf.GradientTape() as tape:
    y = tf.math.zeta(x + 1, 2.0) * tf.linalg.det(x)
tape.jacobian(y, x), tfgrads.laplacian(tf.sin, x), tfgrads.audit(tf.sin, x)
tfgrads.disable()
print(state() == before)
"""


@pytest.fixture(autouse=True)
def rules_on():
    """Unlike the other tests, these start outside any block and with the rules off."""
    tfgrads.disable()
    before = registry()
    yield
    tfgrads.disable()
    assert registry() == before


def slope(f, x=0.0, mode="reverse"):
    return float(modes.mix(f, mode)(tf.constant(x)))


def distance(x):
    return tf.sqrt(tf.square(x))


def xdivy(x):
    return tf.math.xdivy(x, 4.0)


@pytest.mark.parametrize("mode", ["reverse", "forward", "reverse graph", "forward graph"])
def test_every_mode_follows_the_switch_at_once(mode):
    for _ in range(2):
        assert slope(xdivy, mode=mode) == 0
        tfgrads.enable()
        assert tfgrads.is_enabled()
        assert slope(xdivy, mode=mode) == 0.25
        tfgrads.disable()
        assert not tfgrads.is_enabled()


def test_switching_is_idempotent():
    tfgrads.enable()
    once = registry()
    tfgrads.enable()
    assert registry() == once
    tfgrads.disable()
    tfgrads.disable()
    assert np.isnan(slope(distance))


def test_an_excluded_op_keeps_its_rule():
    tfgrads.enable(exclude=["Xdivy"])
    assert (slope(xdivy), slope(distance)) == (0, 0)
    tfgrads.enable()
    assert slope(xdivy) == 0.25


@pytest.mark.parametrize("mode", ["reverse", "reverse graph", "reverse xla"])
def test_without_absorption_the_other_fixes_stay(mode):
    with tfgrads.enabled(absorb_zeros=False):
        assert np.isnan(slope(distance, mode=mode))
        assert slope(xdivy, mode=mode) == 0.25


def test_blocks_nest_and_restore_on_exceptions():
    with tfgrads.enabled():
        with pytest.raises(ZeroDivisionError), tfgrads.enabled(False):
            assert slope(xdivy) == 0
            raise ZeroDivisionError
        assert slope(xdivy) == 0.25
        tfgrads.disable()
        assert slope(xdivy) == 0
    assert not tfgrads.is_enabled()


def test_blocks_of_generators_may_overlap():
    def holding(**options):
        with tfgrads.enabled(**options):
            yield

    first, second = holding(on=False), holding(exclude=["Sqrt"])
    next(first), next(second)
    first.close()
    assert tfgrads.is_enabled() and slope(xdivy) == 0.25
    tfgrads.disable()
    assert not tfgrads.is_enabled()
    tfgrads.enable()  # Still within the second block, which undoes it.
    second.close()
    assert not tfgrads.is_enabled()


def test_blocks_of_tasks_may_overlap():
    async def task(on, turns, inside=lambda: None):
        with tfgrads.enabled(on):
            await asyncio.sleep(0)
            inside()
            for _ in range(turns):
                await asyncio.sleep(0)
            return tfgrads.is_enabled()

    async def overlapping():
        return await asyncio.gather(task(True, 0, tfgrads.disable), task(True, 3))

    assert asyncio.run(overlapping()) == [False, True]
    assert not tfgrads.is_enabled()


def test_one_block_may_be_entered_twice():
    block = tfgrads.enabled()
    with block:
        with tfgrads.enabled(False), block:
            assert tfgrads.is_enabled()
        assert tfgrads.is_enabled()
    assert not tfgrads.is_enabled()


def test_disabling_undoes_every_patch():
    """In a process of its own, where nothing was patched before."""
    assert python("-c", EVERY_PATCH).stdout == "True\n"


def test_a_block_is_not_a_question():
    with pytest.raises(TypeError, match="is_enabled"):
        bool(tfgrads.enabled())


@pytest.mark.parametrize("while_on", [False, True])
def test_another_librarys_rule_survives(while_on):
    entries = _internals.gradient_entries()
    stock = entries["Sqrt"]
    try:
        with tfgrads.enabled(while_on):
            del entries["Sqrt"]
            tf.RegisterGradient("Sqrt")(lambda op, g: 7 * g)
        tfgrads.enable()
        assert slope(tf.sqrt, 4.0) == 0.25
        tfgrads.disable()
        assert slope(tf.sqrt, 4.0) == 7
    finally:
        entries["Sqrt"] = stock


@pytest.fixture
def free_name():
    """An op that stock leaves without a rule, and that we fill."""
    yield "Mod"
    tfgrads.disable()
    del _internals.gradient_entries()["Mod"]
    for cache in _internals.forward_mode_caches():
        cache.clear()


def remainder(x):
    return tf.raw_ops.Mod(x=x, y=3.0)


@pytest.mark.every_release
@pytest.mark.parametrize("while_on", [False, True])
def test_a_users_rule_wins_under_a_name_that_stock_leaves_free(free_name, while_on):
    with tfgrads.enabled(while_on):
        if while_on:
            assert slope(remainder, 4.0, "forward") == 1
        tf.RegisterGradient(free_name)(lambda op, g: [7 * g, None])
        assert slope(remainder, 4.0) == slope(remainder, 4.0, "forward") == 7
        with pytest.raises(KeyError, match="two gradient"):
            tf.RegisterGradient(free_name)(lambda op, g: [g, None])
    for switch in (tfgrads.enable, tfgrads.disable):
        switch()
        assert slope(remainder, 4.0) == 7


def test_a_free_name_may_be_marked_as_having_no_gradient(free_name):
    tfgrads.enable()
    tf.no_gradient(free_name)
    assert slope(remainder, 4.0) == 0


def test_an_override_outranks_a_rule_that_is_registered_meanwhile(free_name):
    with tfgrads.enabled(), tfgrads.override({free_name: lambda op, g: [2 * g, None]}):
        tf.RegisterGradient(free_name)(lambda op, g: [7 * g, None])
        assert slope(remainder, 4.0) == 2
    assert slope(remainder, 4.0) == 7


def test_a_name_that_stock_has_taken_stays_taken():
    with tfgrads.enabled(), pytest.raises(KeyError, match="two gradient"):
        tf.RegisterGradient("Sqrt")(lambda op, g: g)


def cube(t):
    a = t + 0
    return a * (a * a)


@pytest.mark.every_release
def test_nested_accumulators_with_a_repeated_operand():
    with tfgrads.enabled():
        assert slope(cube, 0.6, "forward forward") == pytest.approx(3.6)


@pytest.mark.every_release
def test_a_function_first_called_with_a_repeated_argument_keeps_its_tangents_apart():
    product = modes.graph(lambda x, y: x * y)
    with tfgrads.enabled():
        assert slope(lambda a: product(a, product(a, a)), 2.0, "forward") == 12


@pytest.mark.every_release
@pytest.mark.parametrize("runner", ["", "graph"])
@pytest.mark.parametrize(
    ("steps", "expected"), [("forward forward reverse", 6), ("graph forward reverse", 3.6)]
)
def test_a_tape_follows_the_tangents_of_traced_functions(steps, expected, runner):
    with tfgrads.enabled():
        assert slope(cube, 0.6, f"{steps} {runner}") == pytest.approx(expected)


@pytest.mark.every_release
@pytest.mark.parametrize("runner", ["", "graph"])
def test_training_on_a_tangent_reaches_an_embedding(runner):
    table = tf.Variable([1.0, 2.0])
    model = modes.graph(lambda t: tf.reduce_sum(tf.sin(tf.gather(table, [1, 1]) * t)))

    def step(t):
        with (
            tf.GradientTape() as tape,
            tf.autodiff.ForwardAccumulator(t, tf.constant(1.0)) as accumulator,
        ):
            y = model(t)
        return tape.gradient(accumulator.jvp(y), table)

    with tfgrads.enabled():
        in_table = modes.mix(step, runner)(tf.constant(0.5))
    assert in_table.numpy() == pytest.approx([0, 2 * (math.cos(1) - math.sin(1))], rel=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfgrads.enable(exclude=["Sqrt", "sqrtt"]), ValueError, "exclude.*'Sqrt'"),
        (lambda: tfgrads.enabled(exclude=["Xlog"]), ValueError, "exclude.*'Xlogy'"),
        (lambda: tfgrads.enable(exclude=[tf.sqrt]), TypeError, "exclude"),
        (lambda: tfgrads.enable(exclude=3), TypeError, "exclude"),
        (lambda: tfgrads.enable(absorb_zeros="no"), TypeError, "absorb_zeros"),
        (lambda: tfgrads.enabled(jit_compile="no"), TypeError, "jit_compile"),
        (lambda: tfgrads.enabled(["Sqrt"]), TypeError, "on must be"),
        (lambda: tfgrads.override({"Rellu": print}), ValueError, "rules.*'Relu'"),
        (lambda: tfgrads.override({"Relu": 3}), TypeError, r"rules\['Relu'\]"),
        (lambda: tfgrads.override(["Relu"]), TypeError, "rules"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    before = registry()
    with pytest.raises(error, match=message):
        call()
    assert registry() == before
    assert not tfgrads.is_enabled()


def test_a_failure_halfway_changes_nothing(monkeypatch):
    before, new_entry, countdown = registry(), _internals.new_entry, iter(range(10))

    def failing(rule):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        return new_entry(rule)

    monkeypatch.setattr(_internals, "new_entry", failing)
    with pytest.raises(KeyboardInterrupt):
        tfgrads.enable()
    assert registry() == before
    assert not tfgrads.is_enabled()


@pytest.mark.parametrize(
    "remove",
    [
        lambda patch: patch.delattr(_internals.forwardprop, "_jvp_function_cache"),
        lambda patch: patch.delattr(_internals.forwardprop_util, "pack_tangents"),
        lambda patch: patch.delattr(_internals.concrete_function, "_TapeGradientFunctions"),
        lambda patch: patch.delitem(_internals.pfor._pfor_converter_registry, "Roll"),
    ],
)
def test_a_tensorflow_without_our_internals_is_named(remove, monkeypatch):
    before = registry()
    with monkeypatch.context() as patch:
        remove(patch)
        with pytest.raises(ImportError, match=r"2\.16 to 2\.22"):
            tfgrads.enable()
    assert not tfgrads.is_enabled() and registry() == before
    assert [patch.path for patch in _internals.PATCHES if patch.is_in_place] == []


@pytest.mark.parametrize("mode", ["reverse", "forward", "reverse graph", "symbolic session"])
def test_override(mode, either_switch):
    straight_through = {"Relu": lambda op, g: g, "Floor": lambda op, g: 2 * g}
    with tfgrads.override(straight_through):
        assert slope(lambda x: tf.floor(tf.nn.relu(x)), -1.0, mode) == 2
        with tfgrads.override({"Relu": lambda op, g: 3 * g}), tfgrads.enabled():
            assert slope(tf.nn.relu, -1.0, mode) == 3
        assert slope(tf.nn.relu, -1.0, mode) == 1
    assert slope(tf.nn.relu, -1.0, mode) == 0


def test_override_explains_a_dropped_tensor():
    with tfgrads.override({"Exp": lambda op, g: g * op.outputs[0] * 2}):
        assert slope(tf.exp) == 2
    with (
        tfgrads.override({"Exp": lambda op, g: g * op.inputs[0]}),
        pytest.raises(ValueError, match=r"Exp reads op.inputs.*kept op.outputs\[0\]"),
    ):
        slope(tf.exp)


def test_switching_from_threads_leaves_the_registry_and_memory_as_they_were():
    def switch(k):
        with tfgrads.enabled(k % 2 == 0), tfgrads.override({"Floor": lambda op, g: g}):
            (tfgrads.enable, tfgrads.disable)[k % 3 == 0]()
            return slope(tf.sqrt, 4.0)

    def objects_after(count):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert set(pool.map(switch, range(count))) == {0.25}
        gc.collect()
        return len(gc.get_objects())

    before, warm = registry(), objects_after(20)
    assert objects_after(120) - warm < 100
    assert registry() == before
    assert not tfgrads.is_enabled()
