"""Accumulators and `tape.jacobian` at higher orders through control flow, where stock raises."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.loops import POINT, PROGRAMS, WEIGHT, along_direction

MODES = [
    "graph forward forward",
    "forward forward graph",
    "graph reverse forward",
    "reverse forward graph",
    "graph forward reverse",
    "reverse graph forward",
    "graph reverse jacobian",
    "reverse jacobian graph",
    "forward forward xla",
    "reverse forward xla",
]
NAMES = [name for name in PROGRAMS if name != "counts_its_turns" and "growing" not in name]


def check(name, steps):
    """The reference takes the same derivatives of Python's own loop, with tapes alone."""
    x, reference = tf.constant(POINT), PROGRAMS[name]
    for step in filter(modes.DERIVATIVES.__contains__, steps.split()):
        is_forward = step == "forward"
        reference = (
            along_direction(reference, np.ones(3)) if is_forward else modes.reverse(reference)
        )
    with tfgrads.enabled(False):
        wanted = reference(x)
    assert_close(modes.mix(PROGRAMS[name], steps)(x), wanted, 1e-11)


@pytest.mark.every_release
@pytest.mark.parametrize("steps", MODES)
@pytest.mark.parametrize("name", ["while_loop", "cond"])
def test_each_mode(name, steps):
    check(name, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps"), [(name, MODES[(i + k) % 8]) for i, name in enumerate(NAMES) for k in (0, 3)]
)
def test_each_program(name, steps):
    check(name, steps)


def test_three_accumulators():
    check("while_loop", "graph forward forward forward")


@pytest.mark.parametrize("steps", ["graph forward forward", "forward forward graph"])
def test_accumulators_follow_a_variable_that_only_a_body_reads(steps):
    x, ones = tf.constant(POINT), tf.ones_like(WEIGHT)
    step = lambda i, y: (i + 1, y * WEIGHT)
    f = lambda: tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]

    def bend(f):
        with tf.autodiff.ForwardAccumulator(WEIGHT, ones) as outer:
            with tf.autodiff.ForwardAccumulator(WEIGHT, ones) as inner:
                y = f()
            slope = inner.jvp(y)
        return outer.jvp(slope)

    found = bend(modes.graph(f)) if steps.startswith("graph") else modes.graph(lambda: bend(f))()
    assert_close(found, 6 * WEIGHT.numpy() * POINT, 1e-12)


@pytest.mark.parametrize("weight", [tf.constant, tf.Variable])
def test_nested_tapes_around_a_recurrence_differentiate_no_probe(weight):
    w, start = weight(np.array([[0.5, -0.8], [1.1, 0.3]])), tf.zeros([1, 2], tf.float64)
    f = lambda x: tf.scan(lambda h, x: tf.tanh(h @ w + x), tf.stack([x, x * x]), start)[-1]
    x = tf.constant(0.3, tf.float64)
    with tfgrads.enabled(False):
        wanted = modes.mix(f, "reverse reverse")(x)
    assert_close(modes.mix(f, "graph reverse reverse")(x), wanted, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["graph reverse jacobian", "reverse graph forward"])
def test_the_gradient_of_an_lstm(steps):
    check("lstm", steps)
