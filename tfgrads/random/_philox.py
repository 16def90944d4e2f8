"""Philox4x32-10 (Salmon and others, 2011), which gives the bits of TensorFlow's own generator.

Written elementwise, it fuses into the kernel that uses it and runs about twice as fast. Each
32-bit word is held in a uint64, which has room for a whole product.
"""

import numpy as np
import tensorflow as tf

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(key: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The 128 random bits at the counter (low, high), for a key of 64 bits."""
    (a, b), (c, d), keys = _words(low), _words(high), _words(key)
    first, second, *steps = map(_unsigned, _MULTIPLIERS + _KEY_STEPS)
    for _ in range(_ROUNDS):
        (a_low, a_high), (c_low, c_high) = _words(a * first), _words(c * second)
        a, b, c, d = c_high ^ b ^ keys[0], c_low, a_high ^ d ^ keys[1], a_low
        keys = _low_word(keys[0] + steps[0]), _low_word(keys[1] + steps[1])
    return a | tf.bitwise.left_shift(b, 32), c | tf.bitwise.left_shift(d, 32)


def open_unit_interval(bits: tf.Tensor) -> tf.Tensor:
    """A float64 from 52 of the bits, strictly between 0 and 1 and symmetric about a half."""
    exponent_of_one = _unsigned(0x3FF << 52)
    from_one_to_two = tf.bitcast(tf.bitwise.right_shift(bits, 12) | exponent_of_one, tf.float64)
    return from_one_to_two - (1 - 2**-53)


def _words(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return _low_word(x), tf.bitwise.right_shift(x, 32)


def _low_word(x: tf.Tensor) -> tf.Tensor:
    return x & _unsigned(0xFFFFFFFF)


def _unsigned(number: int) -> tf.Tensor:
    """Under NumPy's promotion rules, a bare Python integer would have to fit in an int32."""
    return tf.constant(np.uint64(number))
