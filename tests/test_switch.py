import concurrent.futures
import gc

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tfgrads import _internals


@pytest.fixture(autouse=True)
def rules_on():
    """Unlike the other tests, these start outside any block and with the rules off."""
    tfgrads.disable()
    before = registry()
    yield
    tfgrads.disable()
    assert registry() == before


def registry():
    """The identity of every entry, but for those that come and go with traced custom gradients."""
    entries = _internals.gradient_entries().copy()
    return {name: id(entry) for name, entry in entries.items() if "CustomGradient" not in name}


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


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfgrads.enable(exclude=["Sqrt", "sqrtt"]), ValueError, "exclude.*'Sqrt'"),
        (lambda: tfgrads.enabled(exclude=["Xlog"]), ValueError, "exclude.*'Xlogy'"),
        (lambda: tfgrads.enable(exclude=[tf.sqrt]), TypeError, "exclude"),
        (lambda: tfgrads.enable(exclude=3), TypeError, "exclude"),
        (lambda: tfgrads.enable(absorb_zeros="no"), TypeError, "absorb_zeros"),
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
    before, register, countdown = registry(), tf.RegisterGradient, iter(range(10))

    def failing(name):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        return register(name)

    monkeypatch.setattr(tf, "RegisterGradient", failing)
    with pytest.raises(KeyboardInterrupt):
        tfgrads.enable()
    assert registry() == before
    assert not tfgrads.is_enabled()


def test_a_tensorflow_without_our_internals_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(_internals.forwardprop, "_jvp_function_cache")
        with pytest.raises(ImportError, match=r"2\.16 to 2\.22"):
            tfgrads.enable()
    assert not tfgrads.is_enabled()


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

    before, warm = registry(), objects_after(50)
    assert objects_after(1000) - warm < 200
    assert registry() == before
    assert not tfgrads.is_enabled()
