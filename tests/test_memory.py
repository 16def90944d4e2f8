"""Long eager runs through the special functions hold on to nothing."""

import gc
import pathlib

import pytest
import tensorflow as tf

import tfgrads
from tests.support.row import RELEASE
from tfgrads import _internals

STATM = pathlib.Path("/proc/self/statm")


def step(a, k):
    with tf.GradientTape() as tape:
        x = tf.sigmoid(a)
        terms = [
            tf.math.igamma(a, x),
            tf.math.betainc(a, a, x),
            tf.math.zeta(1 + a, x),
            tf.math.bessel_i1e(a),
            tf.random.stateless_gamma([3], [k, 0], a, dtype=a.dtype),
            tfgrads.sigmoid(a),
        ]
    tape.gradient(terms, a)


def held():
    gc.collect()
    resident_pages = int(STATM.read_text().split()[1])
    return len(gc.get_objects()), resident_pages, len(_internals.gradient_entries())


@pytest.mark.skipif(not STATM.exists(), reason="reads the resident size from /proc")
def test_a_thousand_steps_leave_memory_flat():
    a = tf.Variable([0.5, 2, 30], dtype=tf.float64)
    for k in range(100):
        step(a, k)
    objects, pages, rules = held()
    for k in range(1000):
        step(a, k)
    objects_after, pages_after, rules_after = held()
    assert objects_after - objects < 200
    if RELEASE > (2, 16):  # There every `tf.constant` leaks, with or without tfgrads.
        assert pages_after - pages < 1000
    assert rules_after <= rules
