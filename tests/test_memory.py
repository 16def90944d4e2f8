"""Long eager runs through the special functions hold on to nothing."""

import ctypes
import gc
import pathlib

import pytest
import tensorflow as tf

import tfgrads
from tests.support.process import python
from tests.support.row import RELEASE
from tfgrads import _internals

STATM = pathlib.Path("/proc/self/statm")


def held_after(steps):
    a = tf.Variable([0.5, 2, 30], dtype=tf.float64)
    for k in range(steps):
        with tf.GradientTape() as tape:
            x = tfgrads.sigmoid(a)
            terms = [
                tf.math.igamma(a, x),
                tf.math.betainc(a, a, x),
                tf.math.zeta(1 + a, x),
                tf.math.bessel_i1e(a),
                tf.random.stateless_gamma([3], [k, 0], a, dtype=a.dtype),
            ]
        tape.gradient(terms, a)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that the allocator keeps are no leak.
    resident_pages = int(STATM.read_text().split()[1])
    return len(gc.get_objects()), resident_pages, len(_internals.gradient_entries())


@pytest.mark.slow
@pytest.mark.skipif(not STATM.exists(), reason="reads the resident size from /proc")
def test_a_thousand_steps_leave_memory_flat():
    # In a fresh process, where no earlier test moves the resident size.
    objects, pages, rules = map(int, python("-m", "tests.test_memory").stdout.split())
    assert objects < 200
    assert rules == 0
    if RELEASE > (2, 16):  # There every `tf.constant` leaks, with or without tfgrads.
        assert pages < 1000


if __name__ == "__main__":
    tfgrads.enable()
    warm, later = held_after(100), held_after(1000)
    print(*(after - before for before, after in zip(warm, later, strict=True)))
