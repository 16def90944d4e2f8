"""Functions of three numbers with control flow, which read `WEIGHT`, and their derivatives.

Eagerly a loop or a conditional is Python's own, so stock's tapes differentiate it op by op, and
share nothing with the code under test.
"""

import functools

import keras
import numpy as np
import tensorflow as tf

import tfgrads
from tests.support.modes import dense, graph

POINT, DIRECTION = np.array([0.7, -0.4, 0.9]), np.array([0.3, 1.1, -0.6])
# They differ from each other in their branches, and in their numbers of turns.
EXAMPLES = np.array([POINT, [-0.8, 0.5, 0.2], [0.1, 1.3, -1.2]])
WEIGHT = tf.Variable([0.5, -0.8, 1.1], dtype=tf.float64)
PROGRAMS = {}


def program(f):
    PROGRAMS[f.__name__] = f
    return f


def turn(y, x):
    return tf.sin(y * WEIGHT + tf.reverse(x, [0])) + 0.3 * y * x


def repeat(step, start, count=3):
    body = lambda i, y: (i + 1, step(i, y))
    return tf.while_loop(lambda i, _: i < count, body, (0, start), maximum_iterations=8)[1]


def sequence(x):
    return tf.stack([x, x * x, -x, tf.cos(x)])


@program
def while_loop(x):
    return repeat(lambda _, y: turn(y, x), x)


@program
def no_turns(x):
    return repeat(lambda _, y: turn(y, x), x * x * x * WEIGHT, tf.cast(x[0] > 9, tf.int32))


@program
def turns_from_data(x):
    goes_on = lambda level, _: level < 2
    step = lambda level, y: (level * 1.5 + 0.1, turn(y, x) * level)
    return tf.while_loop(goes_on, step, (x[0] * x[0] + 0.3, x), maximum_iterations=20)[1]


@program
def scan(x):
    return tf.reduce_sum(tf.scan(turn, sequence(x), x) ** 2, 0)


@program
def reverse_scan(x):
    step = lambda state, y: (turn(state[0], y), state[1] + state[0] * y)
    states, sums = tf.scan(step, sequence(x), (x, x), reverse=True)
    return states[1] * sums[0]


@program
def foldl(x):
    return tf.foldl(turn, sequence(x), x)


@program
def map_fn(x):
    return tf.reduce_sum(tf.map_fn(lambda y: turn(y, x), sequence(x)), 0)


@program
def cond(x):
    return tf.cond(x[0] > 0.3, lambda: turn(x, x), lambda: WEIGHT * x * x * x)


@program
def switch_case(x):
    index = tf.cast(x[0] > 0, tf.int32) + tf.cast(x[1] > 1, tf.int32)
    return tf.switch_case(index, [lambda: -x, lambda: turn(x, x), lambda: tf.exp(WEIGHT * x)])


@program
def call(x):
    return graph(while_loop)(x) if tf.inside_function() else while_loop(x)


@program
def autograph(x):
    def python(x):
        y = x
        for row in sequence(x):
            if row[0] < -0.75:
                continue
            y = turn(y, row)
        return y

    return (tf.autograph.to_graph(python) if tf.inside_function() else python)(x)


@program
def loop_in_loop(x):
    return repeat(lambda _, y: repeat(lambda _, z: turn(z, y), x, 2), x, 2)


@program
def cond_in_loop(x):
    return repeat(lambda _, y: tf.cond(y[0] > 0.5, lambda: turn(y, x), lambda: y * x + 0.4), x)


@program
def loop_in_cond(x):
    return tf.cond(x[0] > 0.3, lambda: scan(x), lambda: WEIGHT * x * x)


@program
def picks(x):
    table = sequence(x)
    return repeat(lambda i, y: turn(y, table[i]) * tf.gather(WEIGHT, i) + table[-1, i], x)


@program
def tensor_array(x):
    """Each turn reads what the last two wrote."""
    start = tf.TensorArray(x.dtype, 5, clear_after_read=False, element_shape=[3])
    step = lambda i, a: a.write(i + 2, turn(a.read(i), a.read(i + 1)))
    return tf.reduce_sum(repeat(step, start.write(0, x).write(1, x * x)).stack(), 0)


@program
def array_in_cond(x):
    start = tf.TensorArray(x.dtype, 3, clear_after_read=False, element_shape=[3])
    step = lambda i, a: tf.cond(
        x[i] > 0, lambda: a.write(i, turn(x, x[i] * x)), lambda: a.write(i, x * x)
    )
    return tf.reduce_sum(repeat(step, start).stack(), 0)


@program
def custom_gradient(x):
    """The rule is not the slope of the value, and closes over a tensor of its turn."""

    @tf.custom_gradient
    def bent(y):
        slope = tf.cos(y)
        return tf.stop_gradient(tf.sin(y)), lambda g: 2 * g * slope

    return repeat(lambda _, y: bent(y * WEIGHT) * x, x)


@program
def tape_inside(x):
    def descend(_, y):
        with tf.GradientTape() as tape:
            tape.watch(y)
            energy = turn(y, x)
        return y - 0.2 * tape.gradient(energy, y)

    return repeat(descend, 2 * x, 2)


@program
def solves(x):
    """A probe of NaN travels with its series, since the factorization has a pole."""

    def step(_, y):
        root = tf.linalg.cholesky(y[:, None] * y + tf.linalg.diag(x * x + WEIGHT * WEIGHT))
        return tf.linalg.triangular_solve(root, x[:, None])[:, 0]

    return repeat(step, x, 2)


@program
def complex_state(x):
    z = tf.complex(x, WEIGHT * x)
    return tf.math.imag(repeat(lambda _, y: tf.math.conj(y) * z + y * y / 4, z, 2))


@program
def growing_array(x):
    start = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[3])
    step = lambda _, state: (state[0].write(state[0].size(), state[1]), turn(state[1], x))
    return tf.reduce_sum(repeat(step, (start, x))[0].stack(), 0)


@program
def growing_state(x):
    step = lambda i, y: (i + 1, tf.concat([y, turn(y[-1], x)[None]], 0))
    shapes = tf.TensorShape([]), tf.TensorShape([None, 3])
    return tf.reduce_sum(tf.while_loop(lambda i, _: i < 3, step, (0, x[None]), shapes)[1], 0)


TURNS_TAKEN = tf.Variable(0, dtype=tf.int64)


@program
def counts_its_turns(x):
    def step(_, y):
        TURNS_TAKEN.assign_add(1)
        return turn(y, x)

    return repeat(step, x, 2)


def _recurrent(kind, **options):
    keras.utils.set_random_seed(0)
    layer = kind(3, dtype="float64", **options)
    layer.build((None, 4, 3))
    return layer


_LSTM = _recurrent(keras.layers.LSTM)
_GRU = _recurrent(keras.layers.GRU, return_sequences=True, go_backwards=True)


@program
def lstm(x):
    return _LSTM(sequence(x * WEIGHT)[None])[0]


@program
def masked_gru(x):
    rows = sequence(x * WEIGHT)[None]
    return tf.reduce_sum(_GRU(rows, mask=rows[..., 0] > 0.2)[0], 0)


def total(f):
    return lambda x: tf.reduce_sum(f(x) * tf.constant([1.0, -2, 0.5], tf.float64))


def along_direction(f, v):
    """The derivative of each result in one direction, by a tape's transpose."""

    def derivative(x):
        with tf.GradientTape() as outer:
            outer.watch(u := tf.ones_like(x))
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = f(x)
            pulled = dense(inner.gradient(y, x, u), x)
        return dense(outer.gradient(pulled, u, tf.constant(v)), u)

    return derivative


def _in_weight(f, x):
    with tf.GradientTape() as tape:
        y = total(f)(tf.constant(x))
    return dense(tape.gradient(y, WEIGHT), WEIGHT)


@functools.cache
def expected(name, what):
    f, x, axes = PROGRAMS[name], tf.constant(POINT), np.eye(3)
    along = lambda *directions: functools.reduce(along_direction, directions, f)
    compute = {
        "jacobian": lambda: np.stack([along(v)(x) for v in axes], -1),
        "hessian": lambda: [[total(along(u, v))(x) for u in axes] for v in axes],
        "laplacian": lambda: sum(along(v, v)(x) for v in axes),
        "series": lambda: [along(*[DIRECTION] * k)(x) for k in range(4)],
        "examples": lambda: [_in_weight(f, example) for example in EXAMPLES],
        "bend in weight": lambda: _in_weight(along(DIRECTION, DIRECTION), POINT),
    }
    with tfgrads.enabled(False):
        return np.array(compute[what]())
