"""Embedding lookups: sparse gradients, in every mode and inside control flow."""

import contextlib
import pickle

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.row import uniform

v1 = tf.compat.v1
TABLE = uniform(5, 2)

LOOKUPS = {
    "gather": lambda table, i: tf.gather(table, [i, i]),
    "constant": lambda table, i: tf.nn.embedding_lookup(table, [4]),
    "int64": lambda table, i: tf.gather(table, tf.cast([i + 1], tf.int64)),
    "int16": lambda table, i: tf.gather(tf.identity(table), tf.cast([i], tf.int16)),
    "gather_nd": lambda table, i: tf.gather_nd(table, tf.constant([[3], [0]], tf.int64)),
    "nothing": lambda table, i: tf.zeros([], table.dtype),
}


def branch(name, table, i):
    return lambda: tf.reduce_sum(LOOKUPS[name](table, i) ** 2) * tf.cast(i + 1, table.dtype)


def looped(table, other):
    def step(i, total):
        return i + 1, total + tf.cond(i > 1, branch("gather", table, i), branch(other, table, i))

    return tf.while_loop(lambda i, _: i < 4, step, (0, tf.zeros([], table.dtype)))[1]


def unrolled_gradient(other):
    f = lambda table: sum(branch("gather" if i > 1 else other, table, i)() for i in range(4))
    return modes.reverse(f)(tf.constant(TABLE))


@contextlib.contextmanager
def control_flow(version):
    was_v2 = v1.control_flow_v2_enabled()
    switches = {1: v1.disable_control_flow_v2, 2: v1.enable_control_flow_v2}
    switches[version]()
    try:
        yield
    finally:
        switches[2 if was_v2 else 1]()


@pytest.mark.parametrize("other", LOOKUPS)
@pytest.mark.parametrize(("version", "use_resource"), [(1, False), (1, True), (2, True)])
def test_cond_in_a_loop_equals_the_unrolled_computation(other, version, use_resource):
    expected = unrolled_gradient(other)
    with control_flow(version), tf.Graph().as_default(), v1.Session() as session:
        table = v1.Variable(TABLE, use_resource=use_resource)
        [g] = tf.gradients(looped(table, other), table)
        session.run(table.initializer)
        assert isinstance(g, tf.IndexedSlices) or version == 2
        np.testing.assert_allclose(session.run(tf.convert_to_tensor(g)), expected)


@pytest.mark.parametrize("other", ["int64", "int16", "gather_nd"])
@pytest.mark.parametrize("first", [True, False])
def test_branches_may_mix_index_dtypes(other, first):
    table = tf.Variable(TABLE)

    @modes.graph
    def gradient(first):
        with tf.GradientTape() as tape:
            y = tf.cond(first, branch("gather", table, 1), branch(other, table, 1))
        return tape.gradient(y, table)

    g = gradient(tf.constant(first))
    taken = lambda table: branch("gather" if first else other, table, 1)()
    assert isinstance(g, tf.IndexedSlices)
    np.testing.assert_allclose(tf.convert_to_tensor(g), modes.reverse(taken)(tf.constant(TABLE)))


SPARSE = {
    "gather": lambda x: tf.gather(x, [[3], [3]]),
    "gather_nd": lambda x: tf.gather_nd(x, [[3], [3]]),
    "concat-rows": lambda x: tf.gather(tf.concat([TABLE, x], 0), [8, 0, 8]),
    "concat-columns": lambda x: tf.gather(tf.concat([TABLE, x], -1), [3, 3]),
    "snapshot": lambda x: tf.gather(tf.raw_ops.Snapshot(input=x), [3, 3]),
}


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
@pytest.mark.parametrize("name", SPARSE)
def test_only_the_rows_that_were_read_have_a_gradient(name, make):
    table = make(TABLE)
    with tf.GradientTape() as tape:
        tape.watch(table)
        y = SPARSE[name](table)
    g = tape.gradient(y, table)
    assert (list(g.indices), list(g.dense_shape)) == ([3, 3], [5, 2])
    np.testing.assert_array_equal(g.values, np.ones([2, 2]))


def gathered(x):
    picked = tf.gather_nd(tf.raw_ops.Gather(params=x, indices=[2, 0, 1]), [[1], [2], [0]])
    return tf.gather(picked, [0, 1, 2])


def scattered(x):
    """Its gradient is a lookup in the upstream gradient."""
    return tf.scatter_nd([[0], [1], [2]], x, [3])


@pytest.mark.parametrize("steps", modes.FIRST_ORDER + modes.SECOND_ORDER)
@pytest.mark.parametrize("identity", [gathered, scattered])
def test_every_mix_of_modes(identity, steps):
    cubes = lambda x: identity(identity(x) ** 3)
    x = np.array([1.0, 2, 3])
    expected = 3 * x**2 if steps in modes.FIRST_ORDER else 6 * x
    np.testing.assert_allclose(modes.mix(cubes, steps)(tf.constant(x)), expected)


@pytest.mark.parametrize("runner", [lambda f: f, modes.graph], ids=["eager", "graph"])
def test_forward_mode_through_a_variable(runner):
    table, tangent = tf.Variable(TABLE), tf.constant(uniform(5, 2, seed=1))

    def tangents():
        with tf.autodiff.ForwardAccumulator(table, tangent) as accumulator:
            rows = table.sparse_read([3, 0]), table.gather_nd([[3], [0]])
        return accumulator.jvp(rows)

    np.testing.assert_array_equal(runner(tangents)(), [tangent.numpy()[[3, 0]]] * 2)


@pytest.mark.parametrize("runner", [lambda f: f, modes.graph], ids=["eager", "graph"])
def test_batched_lookup_in_a_variable_of_unknown_shape(runner):
    table = tf.Variable(np.ones([2, 3]), shape=tf.TensorShape(None))

    def gradient():
        with tf.GradientTape() as tape:
            tape.watch(table)
            read = {"resource": table.handle, "dtype": table.dtype, "batch_dims": 1}
            y = tf.raw_ops.ResourceGather(indices=[[2, 2], [0, 1]], **read)
        return tape.gradient(y, table)

    np.testing.assert_array_equal(runner(gradient)(), [[0, 0, 2], [1, 1, 0]])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_slices_have_the_real_type_and_add_up_in_float32(dtype):
    table = tf.Variable(tf.zeros([2, 1], dtype))
    with tf.GradientTape() as tape:
        y = tf.gather(table, [0] * 4096)
    g = tape.gradient(y, table)
    assert type(g) is tf.IndexedSlices
    assert b"tfgrads" not in pickle.dumps(g)
    assert tf.convert_to_tensor(g).numpy().tolist() == [[4096], [0]]
