"""What a gradient would cost on an accelerator, from the kernel registry and a simulation."""

import collections

import keras
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, placement
from tfgrads import _internals

IDS, LABELS = tf.constant([[3, 1, 4, 1, 0, 0], [2, 7, 1, 8, 2, 8]]), tf.constant([0, 3])


def training_step(policy="float32"):
    inputs, options = keras.Input([6], dtype="int32"), {"dtype": policy}
    x = keras.layers.Embedding(9, 8, mask_zero=True, **options)(inputs)
    attended = keras.layers.MultiHeadAttention(2, 4, dropout=0.1, **options)(x, x)
    x = keras.layers.LayerNormalization(**options)(x + attended)
    x = keras.layers.GRU(8, unroll=True, **options)(keras.layers.Dense(8, "relu", **options)(x))
    model = keras.Model(inputs, keras.layers.Dense(5, **options)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step():
        with tf.GradientTape() as tape:
            value = loss(LABELS, model(IDS, training=True))
        return lambda: tape.gradient(value, model.trainable_variables)

    return step


@pytest.fixture
def unreadable(monkeypatch):
    monkeypatch.setattr(_internals.tensors, "_HOST", "no device")
    assert _internals.host_array(IDS) is None


def ops_of(run):
    types = collections.Counter()
    with _internals.observing_ops(lambda op_type, *_: types.update([tf.compat.as_str(op_type)])):
        run()
    return types


@pytest.mark.usefixtures("unreadable")
def test_an_eager_step_takes_about_as_many_ops_as_on_stock():
    step = training_step()
    ours = ops_of(step()).total()
    with tfgrads.enabled(False):
        assert ours <= 1.1 * ops_of(step()).total()


@pytest.mark.usefixtures("unreadable")
def test_a_system_is_solved_once_on_the_way_back():
    f = lambda a: tf.linalg.solve(a, tf.ones([2, 3, 1]))[0]
    assert ops_of(lambda: modes.reverse(f)(tf.eye(3, batch_shape=[2])))["MatrixSolve"] == 2


@pytest.mark.usefixtures("unreadable")
def test_selections_and_kinks_still_absorb():
    f = lambda x: tf.where(x > 0, tf.math.log(x), 0) + tf.sqrt(tf.square(x))
    assert modes.reverse(f)(tf.constant([0.0, 1.0])).numpy().tolist() == [0, 2]


def nodes(f, *args):
    return list(
        placement.nodes_of(modes.graph(f).get_concrete_function(*args).graph.as_graph_def())
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_half_precision_step_needs_no_kernel_that_a_gpu_lacks(policy):
    step = training_step(policy)
    stranded = lambda: {x.op for x in nodes(lambda: step()()) if not placement.runs_on_gpu(x)}
    ours = stranded()
    with tfgrads.enabled(False):
        assert ours <= stranded()


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_masks_need_no_kernel_that_a_gpu_lacks(dtype):
    f = lambda x: tf.where(x > 0, tf.exp(x) * tf.sqrt(x * x) * tf.math.log(x), 0)
    found = nodes(modes.mix(f, "reverse reverse"), tf.ones([2], dtype))
    assert not {node.op for node in found if not placement.runs_on_gpu(node)}


def test_sparse_cross_entropy_does_not_scatter():
    f = lambda logits: tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits)
    assert not [x.op for x in nodes(modes.reverse(f), tf.ones([2, 5])) if "Scatter" in x.op]
