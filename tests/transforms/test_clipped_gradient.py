import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import clipped_gradient
from tfgrads._transforms.factors import Factored

rng = np.random.default_rng(0)
WORDS, WIDTH = 40, 24
TOKENS = tf.constant(rng.integers(0, 6, (7, 3)))  # So few that they repeat within an example.
E, W, K = (
    tf.Variable(rng.normal(size=shape) / 4)
    for shape in ([WORDS, WIDTH], [WIDTH, WIDTH], [WIDTH, 6, 4])
)
BIAS = tf.Variable(rng.normal(size=WIDTH))
VARIABLES = [E, W, K, BIAS]


def by_definition(loss, variables, batch, max_norm):
    total, norms = [np.zeros(v.shape) for v in variables], []
    for k in range(len(tf.nest.flatten(batch)[0])):
        with tf.GradientTape() as tape:
            y = loss(tf.nest.map_structure(lambda x: x[k], batch))  # noqa: B023
        found = tape.gradient(y, variables, unconnected_gradients="zero")
        found = [tf.convert_to_tensor(g).numpy() * np.float64(1) for g in found]
        norms.append(np.sqrt(sum(np.sum(abs(g) ** 2) for g in found)))
        total = [a + g * min(1, max_norm / norms[-1]) for a, g in zip(total, found, strict=True)]
    return total, np.array(norms)


def embedded(tokens):
    return tf.tanh(tf.gather(E, tokens) + BIAS)


# For each use of the weights, the places of those whose gradients stay factored.
USES = {
    "dense": (lambda h: h @ W, [0, 1]),
    "shared": (lambda h: tf.tanh(h @ W) @ W, [0, 1]),
    "transposed and plain": (lambda h: tf.tanh(h @ W) @ tf.transpose(W), [0, 1]),
    "tied": (lambda h: tf.matmul(h, E, transpose_b=True), [0]),
    "tied by a transpose": (lambda h: h @ tf.transpose(E), [0]),
    "tied by einsum": (lambda h: tf.einsum("...d,vd->...v", h, E), [0]),
    "gathered twice": (lambda h: h * tf.nn.embedding_lookup(E, 3), [0]),
    "columns gathered": (lambda h: h * tf.gather(tf.transpose(W), [1, 1, 2]), [0, 1]),
    "batched": (lambda h: tf.raw_ops.BatchMatMulV2(x=tf.stack([h, h * h]), y=W), [0, 1]),
    "batch of one": (lambda h: tf.raw_ops.BatchMatMulV2(x=h[None], y=tf.expand_dims(W, 0)), [0, 1]),
    "vector": (lambda h: tf.linalg.matvec(W, h[0]), [0, 1]),
    "heads": (lambda h: tf.einsum("td,dhk->thk", h, K), [0, 2]),
    "tensordot": (lambda h: tf.tensordot(h, K, 1), [0, 2]),
    "alternating axes": (lambda h: tf.einsum("th,dhk->tdk", h[:, :6], K), [0]),
    "a matrix for each head": (lambda h: h[None] @ tf.transpose(K, [1, 0, 2]), [0]),
    "two splits": (lambda h: tf.reshape(h @ W, [-1, 12]) @ tf.reshape(W, [12, -1]), [0]),
    "decay": (lambda h: h @ W + tf.nn.l2_loss(W) / 9 + tf.nn.l2_loss(E) / 9, [0, 1]),
    "scaled by the example": (lambda h: h @ (W * h[0, 0]) + h @ W, [0, 1]),
    "longer than wide": (lambda h: tf.tile(h, [4, 1]) @ W, [0]),
    "just shorter": (lambda h: tf.tile(h, [4, 1])[:11] @ W, [0, 1]),
    "loop": (lambda h: tf.foldl(lambda s, x: tf.tanh(s @ W + x), h[:, None], h[:1]), [0]),
}


def loss_by(use):
    return lambda tokens: tf.reduce_sum(tf.sin(USES[use][0](embedded(tokens))))


def check(run, loss, variables=VARIABLES, batch=TOKENS, rtol=1e-11, **options):
    max_norm = np.median(by_definition(loss, variables, batch, 1)[1])
    found = run(lambda batch: clipped_gradient(loss, variables, batch, max_norm, **options))(batch)
    assert_close(found, by_definition(loss, variables, batch, max_norm), rtol)


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_weight(use, either_switch):
    check(modes.graph, loss_by(use))


@pytest.mark.parametrize("use", USES)
@pytest.mark.every_release
def test_which_gradients_stay_factored(use, either_switch):
    def places(tokens):
        with tf.GradientTape() as tape:
            y = loss_by(use)(tokens)
        pairs = enumerate(zip(tape.gradient(y, VARIABLES), VARIABLES, strict=True))
        return [i for i, (g, v) in pairs if Factored(g, v)._outers]

    assert list(map(int, modes.graph(places)(TOKENS[0]))) == USES[use][1]


@pytest.mark.parametrize("run", [modes.eager, modes.xla, modes.dynamic])
@pytest.mark.parametrize("chunk_size", [None, 1, 3])
@pytest.mark.every_release
def test_modes_and_chunks(run, chunk_size):
    loss = lambda tokens: loss_by("tied")(tokens) + loss_by("decay")(tokens)
    check(run, loss, chunk_size=chunk_size)


class TiedHead(keras.layers.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.embedding.embeddings))


def transformer(words, dropout=0.0, dtype=None):
    keras.utils.set_random_seed(0)
    tokens, embedding = keras.Input([3], dtype="int64"), keras.layers.Embedding(words, 16)
    x = embedding(tokens)
    x = x + keras.layers.MultiHeadAttention(2, 8, dropout=dropout)(x, x, use_causal_mask=True)
    x = keras.layers.Dense(16, "gelu", dtype=dtype)(keras.layers.LayerNormalization()(x))
    model = keras.Model(tokens, TiedHead(embedding)(x))
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    return model, lambda one: tf.reduce_mean(entropy(one[::-1], model(one[None], training=True)[0]))


@pytest.mark.every_release
@pytest.mark.parametrize(("dtype", "rtol"), [(None, 1e-4), ("mixed_float16", 1e-2)])
def test_a_transformer_holds_no_table_for_each_example(dtype, rtol):
    model, loss = transformer(500, dtype=dtype)
    step = tf.function(lambda: clipped_gradient(loss, model, TOKENS, 0.1))
    expected, norms = by_definition(loss, model.trainable_variables, TOKENS, 0.1)
    total = lambda gradients: np.concatenate([np.ravel(g) for g in gradients])
    found = step()
    assert_close([total(found[0]), found[1]], [total(expected), norms], rtol)
    made = [y for op in step.get_concrete_function().graph.get_operations() for y in op.outputs]
    assert max(y.shape.num_elements() or 0 for y in made) < 7 * 500 * 16 / 4


def test_each_example_has_its_own_dropout():
    model, loss = transformer(50, dropout=0.5)
    same = tf.tile(TOKENS[:1], [12, 1])
    total, norms = tf.function(lambda: clipped_gradient(loss, model, same, 1e-3))()
    assert len(set(norms.numpy())) > 6
    assert 0 < tf.linalg.global_norm(total) <= 12e-3


@pytest.mark.parametrize("run", [modes.eager, modes.graph, modes.dynamic, modes.xla])
def test_a_loss_that_writes_takes_the_examples_in_turn(run):
    calls = tf.Variable(0)

    def counted(tokens):
        calls.assign_add(1)
        return loss_by("dense")(tokens)

    found = run(lambda batch: clipped_gradient(counted, VARIABLES, batch, 3.0))(TOKENS)
    assert_close(found, by_definition(loss_by("dense"), VARIABLES, TOKENS, 3.0), 1e-11)
    assert calls.numpy() == len(TOKENS)


def test_norms_where_the_uses_nearly_cancel():
    """In float32 the sum over pairs of uses would lose every digit."""
    w = tf.Variable(rng.normal(size=(30, 30)).astype("f"))
    x = tf.constant(rng.normal(size=(4, 1, 30)).astype("f"))
    near = x * (1 + 2.0**-13)
    loss = lambda one: tf.reduce_sum(one[0] @ w - one[1] @ w)
    _, norms = modes.graph(lambda: clipped_gradient(loss, w, (x, near), 1.0))()
    assert_close(norms, np.linalg.norm(x - near, axis=(1, 2)) * 30**0.5, 1e-5)


@pytest.mark.parametrize("run", [modes.eager, modes.graph, modes.xla])
def test_extreme_examples(run):
    w = tf.Variable(tf.ones([9, 9]))
    step = run(lambda x: clipped_gradient(lambda x: tf.reduce_sum(x[None] @ w), w, x, 3.0))
    total, norms = step(tf.constant([0, 1e30, 1e-30])[:, None] * tf.ones(9))
    assert_close(norms, [np.array([0, 9e30, 9e-30])], 1e-6, scale=0)
    assert_close(total, np.full((9, 9), 1 / 3), 1e-6)
    for spoiled in (np.nan, np.inf):
        total, norms = step(tf.constant([1.0, spoiled, 1.0])[:, None] * tf.ones(9))
        assert np.isfinite(norms).tolist() == [True, False, True]
        assert np.isnan(total).all()


@pytest.mark.parametrize("run", [modes.eager, modes.graph, modes.dynamic])
def test_an_empty_batch(run):
    w = tf.Variable([1.0, 2.0])
    loss = lambda x: tf.reduce_sum(w / x)  # Not finite on any zeros that stand in.
    total, norms = run(lambda x: clipped_gradient(loss, w, x, 1.0))(tf.zeros([0, 2]))
    assert (total.numpy().tolist(), norms.shape) == ([0, 0], [0])


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
def test_structures_dtypes_and_a_variable_that_is_listed_twice(run):
    z, half, unused = tf.Variable([3j]), tf.Variable(1, dtype=tf.float16), tf.Variable(1.0)
    loss = lambda x: x * (tf.cast(abs(z[0]), x.dtype) * 3 + tf.cast(half, x.dtype) * 4)
    variables = {"z": z, "half": (half, half), "unused": unused}
    total, norms = run(lambda x: clipped_gradient(loss, variables, x, 5))(tf.constant([0.5, 2]))
    assert_close(norms, np.array([2.5, 10]), 1e-6)
    assert_close(total, {"z": np.array([4.5j]), "half": (6.0, 6.0), "unused": 0.0}, 1e-6)
    assert total["half"][0].dtype == tf.float16


def test_its_derivative_in_the_limit_and_the_weights():
    def outcome(limit):
        total, norms = clipped_gradient(loss_by("tied"), [E], TOKENS, limit)
        return tf.reduce_sum(tf.sin(total[0])) + tf.reduce_sum(norms)

    def slopes(limit):
        with tf.GradientTape() as tape:
            tape.watch(limit)
            y = outcome(limit)
        return tape.gradient(y, [limit, BIAS])

    limit = tf.constant(np.median(by_definition(loss_by("tied"), [E], TOKENS, 1)[1]) + 0.01)
    found = modes.graph(slopes)(limit)
    assert_close(found[0], (outcome(limit + 1e-6) - outcome(limit - 1e-6)) / 2e-6, 1e-6)
    assert_close(found, slopes(limit), 1e-10)


def test_no_limit_gives_the_plain_sum():
    loss = loss_by("dense")
    found = clipped_gradient(loss, VARIABLES, TOKENS, np.inf)
    assert_close(found, by_definition(loss, VARIABLES, TOKENS, np.inf), 1e-12)


@pytest.mark.parametrize("max_norm", [0, -1.0, np.nan, [1.0, 2.0], tf.constant(0.0)])
def test_a_bad_limit(max_norm):
    with pytest.raises(ValueError, match="max_norm must be a positive scalar"):
        clipped_gradient(loss_by("dense"), VARIABLES, TOKENS, max_norm)


def test_a_bad_limit_that_only_a_graph_knows():
    step = tf.function(lambda limit: clipped_gradient(loss_by("dense"), W, TOKENS, limit))
    assert np.isnan(step(tf.constant(-1.0))[0]).all()
