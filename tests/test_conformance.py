"""Every row of the op table, against independent references and in every mode.

A loss that is not linear in the op's output gives even a linear op derivatives of every order.
Order k + 1 is the gradient of order k's inner product with a fixed direction.
"""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.row import uniform
from tests.table import ROWS


def weights(like, seed):
    """Fixed values in the static shape and dtype of an eager tensor."""
    real, imaginary = (uniform(*like.shape, low=-1, high=1, seed=seed + k) for k in (0, 50))
    values = real + 1j * imaginary if like.dtype.is_complex else real
    return np.asarray(values).astype(like.dtype.as_numpy_dtype)


def inner(tensors, arrays):
    products = (x * np.conj(a) for x, a in zip(tensors, arrays, strict=True))
    return functools.reduce(tf.add, (tf.reduce_sum(tf.math.real(p)) for p in products))


def on_tape(scalar, args):
    with tf.GradientTape() as tape:
        tape.watch(args)
        y, lower = scalar(*args)
    return list(map(modes.dense, tape.gradient(y, args), args)), lower


def in_graph(scalar, args):
    y, lower = scalar(*args)
    return list(map(modes.dense, tf.compat.v1.gradients(y, args), args)), lower


class Problem:
    def __init__(self, row):
        self.f, self.args = row.f, row.tensors()
        self.weights = weights(self.f(*self.args), seed=1)
        self.directions = [weights(x, seed=2 + i) for i, x in enumerate(self.args)]
        self.is_double = self.args[0].dtype.real_dtype == tf.float64

    def loss(self, *args):
        y = self.f(*args)
        return inner([y + y * y * 0.25], [self.weights])

    def orders(self, count, differentiate=on_tape):
        """A function that gives the gradients of orders 1 to `count`."""

        def scalar(*args):
            if count == 1:
                return self.loss(*args), []
            lower = self.orders(count - 1, differentiate)(*args)
            return inner(lower[-1], self.directions), lower

        def gradients(*args):
            highest, lower = differentiate(scalar, list(args))
            return [*lower, highest]

        return gradients

    @functools.cached_property
    def expected(self):
        return self.orders(3)(*self.args)

    def assert_close(self, actual, expected, double=1e-9, single=2e-4):
        tolerance = double if self.is_double else single
        for a, e in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
            assert np.shape(a) == np.shape(e)
            assert np.isfinite(e).all()
            scale = np.max(np.abs(e), initial=1)
            np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance * scale)


@functools.cache
def problem_of(name):
    return Problem(next(row for row in ROWS if row.name == name))


def runs_the_op(row, p):
    traced = modes.graph(row.f).get_concrete_function(*p.args).graph.as_graph_def()
    nodes = itertools.chain(traced.node, *(f.node_def for f in traced.library.function))
    assert set(row.ops) <= {node.op for node in nodes}


def first_order(row, p):
    step = 2.0**-17 if p.is_double else 2.0**-8
    p.assert_close(*tf.test.compute_gradient(row.f, p.args, delta=step), double=1e-6, single=1e-2)


def higher_orders(row, p):
    step = 2.0**-19 if p.is_double else 2.0**-8
    ahead, behind = (
        p.orders(2)(*(x + h * v for x, v in zip(p.args, p.directions, strict=True)))
        for h in (step, -step)
    )
    differences = tf.nest.map_structure(lambda a, b: (a - b) / (2 * step), ahead, behind)
    p.assert_close(p.expected[1:], differences, double=1e-6, single=1e-2)


def graph(row, p):
    p.assert_close(modes.graph(p.orders(2))(*p.args), p.expected[:2])


def xla(row, p):
    p.assert_close(modes.xla(p.orders(2))(*p.args), p.expected[:2])


def dynamic(row, p):
    p.assert_close(modes.dynamic(p.orders(1))(*p.args), p.expected[:1])


def unranked(row, p):
    p.assert_close(modes.unranked(p.orders(1))(*p.args), p.expected[:1])


def session(row, p):
    count = 1 if row.compiles_kernels else 2  # Each session compiles them anew.
    p.assert_close(modes.session(p.orders(count, in_graph))(*p.args), p.expected[:count])


def forward(row, p):
    """Tangents of the op, and of its backward pass."""
    cotangent = tf.constant(p.weights)

    def pullback(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = p.f(*args)
        return y, list(map(modes.dense, tape.gradient(y, list(args), cotangent), args))

    def along_directions(*args):
        return inner(pullback(*args)[1], p.directions), None

    with tf.autodiff.ForwardAccumulator(p.args, list(map(tf.constant, p.directions))) as acc:
        y, gradients = pullback(*p.args)
    tangent, *second = (modes.dense(acc.jvp(x), x) for x in (y, *gradients))
    p.assert_close(inner([tangent], [p.weights]), inner(gradients, p.directions))
    p.assert_close(second, on_tape(along_directions, p.args)[0])


def jacobian(row, p):
    with tf.GradientTape() as tape:
        tape.watch(p.args)
        y = p.f(*p.args)
        parts = tf.reshape(tf.math.real((y + y * y * 0.25) * np.conj(p.weights)), [-1])
    blocks = tape.jacobian(parts, p.args, unconnected_gradients="zero")
    p.assert_close([tf.reduce_sum(block, 0) for block in blocks], p.expected[0])


def again_with_rules_off(row, p):
    """Our gradient, built at an upstream gradient of 0, differentiated by stock's rules."""
    upstream = tf.zeros_like(p.weights)
    with tf.GradientTape() as tape:
        tape.watch(p.args)
        y = p.f(*p.args)
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(upstream)
        gradients = map(modes.dense, tape.gradient(y, p.args, upstream), p.args)
        first = inner(gradients, p.directions)
    expected = modes.dense(outer.gradient(first, upstream), upstream)
    with tfgrads.enabled(False):
        p.assert_close(modes.dense(outer.gradient(first, upstream), upstream), expected)
    ordinary = on_tape(lambda *x: (inner([p.f(*x)], [p.weights]), None), p.args)[0]
    p.assert_close(inner([expected], [p.weights]), inner(ordinary, p.directions))


def narrower_dtypes(row, p):
    widest = [x.dtype for x in p.args]
    for dtype in row.dtypes[:-1]:
        args = row.tensors(dtype)
        rounded = list(map(tf.cast, args, widest))
        actual, expected = (on_tape(lambda *x: (p.f(*x), None), x)[0] for x in (args, rounded))
        tolerance = {"float16": 1e-2, "bfloat16": 6e-2}.get(dtype, 2e-5)
        assert [g.dtype for g in actual] == [x.dtype for x in args]
        p.assert_close(list(map(tf.cast, actual, widest)), expected, tolerance, tolerance)


CHECKS = [
    runs_the_op,
    first_order,
    higher_orders,
    graph,
    xla,
    dynamic,
    unranked,
    session,
    forward,
    jacobian,
    again_with_rules_off,
    narrower_dtypes,
]


def applies(row, check):
    is_ours = not set(row.ops).isdisjoint(tfgrads.registered_ops())
    return check.__name__ not in row.skip and (is_ours or check is not again_with_rules_off)


@pytest.mark.parametrize(
    ("row", "check"),
    [
        pytest.param(row, check, id=f"{row.name}-{check.__name__}")
        for row in ROWS
        for check in CHECKS
        if applies(row, check)
    ],
)
def test_row(row, check):
    check(row, problem_of(row.name))


def exact_derivative(row, point, wrt):
    """By central differences at 250 digits, with steps far below each argument's size."""
    with mp.workdps(250):
        sizes = [abs(x) or 1 for x in point]
        scaled = lambda *u: row.exact(*(x + d * s for x, d, s in zip(point, u, sizes, strict=True)))
        orders = [wrt.count(i) for i in range(len(point))]
        value = mp.diff(scaled, [0] * len(point), orders, h=mp.mpf(10) ** -40)
        value = 0 if abs(value) < 1e-70 * max(abs(row.exact(*point)), 1e-30) else value
        return float(value / mp.fprod(sizes[i] for i in wrt))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("row", [row for row in ROWS if row.exact], ids=lambda row: row.name)
def test_edges_and_tails_to_third_order(row, dtype, tolerance):
    args = [tf.constant(column, dtype) for column in np.array(row.points, float).T]
    points = [tuple(map(mp.mpf, point)) for point in np.array(args, float).T]
    if row.from_output:
        with mp.workdps(250):
            points = [(row.from_output(mp.mpf(y)),) for y in np.array(row.f(*args), float)]
    limits = np.finfo(dtype)
    for order in (1, 2, 3):
        for wrt in itertools.product(range(len(args)), repeat=order):
            actual = modes.mix(row.f, "reverse " * order, wrt)(*args).numpy()
            expected = np.array([exact_derivative(row, point, wrt) for point in points])
            size = np.abs(expected)
            normal = (size >= limits.tiny) & (size <= limits.max)
            message = f"by arguments {wrt} at {row.points}"
            np.testing.assert_allclose(actual[normal], expected[normal], tolerance, err_msg=message)
            zero = size == 0
            scale = np.max(size[normal], initial=1)
            np.testing.assert_allclose(actual[zero], 0, atol=tolerance * scale, err_msg=message)


def test_every_registered_op_has_a_row():
    assert set(tfgrads.registered_ops()) - {op for row in ROWS for op in row.ops} == set()


def test_rows_have_distinct_names_and_skip_real_checks():
    assert len({row.name for row in ROWS}) == len(ROWS)
    assert {name for row in ROWS for name in row.skip} <= {check.__name__ for check in CHECKS}
