"""Each family of ops at the size of a real model, beside stock.

The op table's rows hold a dozen elements. At these sizes TensorFlow takes other kernels and stops
caching, and the rules take their faster forms. Stock is right at all of these points.
"""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.growth import indices, normal
from tests.support.row import floats_in, uniform

# A transformer's activations, a convolutional network's, a batch of photographs, and a vocabulary.
TOKENS, FEATURES, PHOTOS, WORDS = (8, 128, 768), (8, 56, 56, 64), (4, 224, 224, 3), 30_000
NODES, EDGES = 20_000, 100_000
SEED = [1, 2]
CASES = {}


def case(*draws, dtype="float32"):
    """Each argument is a shape to fill with normal values, or a function that gives an array."""

    def declare(f):
        def args():
            pairs = enumerate(draws)
            arrays = [x() if callable(x) else normal(*x, seed=seed) for seed, x in pairs]
            return [tf.constant(x.astype(dtype)) for x in arrays]

        CASES[f.__name__] = f, args
        return f

    return declare


def between(low, high, *shape, seed=0):
    return lambda: uniform(*shape, low=low, high=high, seed=seed)


def kernel_matrix():
    """A Gaussian process's, on 512 points."""
    t = np.linspace(0, 50, 512)
    return np.exp(-((t[:, None] - t) ** 2)) + 0.1 * np.eye(512)


def covariances():
    x = normal(8, 64, 256)
    return x @ x.transpose(0, 2, 1) / 256


def adjacency(values):
    """Each node has five neighbours."""
    rows = np.arange(EDGES) // 5
    columns = np.arange(EDGES) % 5 * (NODES // 5) + indices(EDGES, below=NODES // 5)
    return tf.SparseTensor(np.stack([rows, columns], 1), values, [NODES, NODES])


@case(TOKENS, TOKENS[-1:])
def activations(x, bias):
    x += bias
    return tf.nn.gelu(x), tf.nn.silu(x), tf.tanh(x), tf.nn.relu(x), tf.nn.softplus(x)


@case(TOKENS, between(0.5, 2, *TOKENS[1:]))
def arithmetic(x, scale):
    log_density = -0.5 * (x / scale) ** 2 - tf.math.log(scale)
    return tf.where(x > 0, tf.exp(log_density), tf.sqrt(scale) * tf.sin(x)), tf.maximum(x, scale)


@case(TOKENS)
def reductions(x):
    reduce = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_logsumexp
    norms = tf.math.reduce_euclidean_norm(x, 2)
    return [f(x, axis) for f in reduce for axis in (1, 2)], norms, tf.math.top_k(x, 40).values


@case(between(0.9, 1.1, 1024, 192))
def products_along_rays(transmittance):
    running = tf.math.cumprod(transmittance, 1, exclusive=True)
    return running, tf.reduce_prod(transmittance, 1), tf.cumsum(transmittance, 1)


@case((EDGES, 16))
def messages_on_a_graph(x):
    targets = indices(EDGES, below=NODES)
    unsorted = tf.math.unsorted_segment_sum(x, targets, NODES)
    ordered = np.arange(EDGES) // 5
    return unsorted, tf.math.segment_mean(x, ordered), tf.math.segment_max(x, ordered)


@case((WORDS, 128))
def embedding(table):
    return tf.nn.embedding_lookup(table, indices(32, 128, below=WORDS))


@case((WORDS, 64))
def embedding_bags(table):
    return tf.sparse.segment_mean(table, indices(20_480, below=WORDS), np.arange(20_480) // 20)


@case(TOKENS, (8, 20, 768))
def masked_positions(x, replacements):
    places = indices(8, 20, below=6) + 6 * np.arange(20, dtype=np.int32)
    pairs = np.stack(np.broadcast_arrays(np.arange(8)[:, None], places), -1)
    replaced = tf.tensor_scatter_nd_update(x, pairs, replacements)
    return tf.gather(x, places, batch_dims=1), tf.gather_nd(x, pairs), replaced


@case(TOKENS)
def rearrangements(x):
    first, _, last = tf.split(x, 3, -1)
    heads = tf.transpose(tf.reshape(first, [8, 128, 4, 64]), [0, 2, 1, 3])
    joined = tf.concat([tf.tile(last[:, :1], [1, 4, 1]), last[:, ::2]], 1)
    return heads, tf.pad(joined, [[0, 0], [2, 2], [0, 0]], "REFLECT")


@case(FEATURES, (3, 3, 64, 64))
def convolution(x, filters):
    return tf.nn.conv2d(x, filters, 2, "SAME")


@case((8, 28, 28, 64), (3, 3, 64, 1), (2, 2, 32, 64))
def depthwise_and_transposed_convolution(x, depthwise, filters):
    x = tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "SAME")
    return tf.nn.conv2d_transpose(x, filters, [8, 56, 56, 32], 2)


@case(FEATURES)
def pooling(x):
    apart, overlapping = tf.nn.max_pool2d(x, 2, 2, "VALID"), tf.nn.max_pool2d(x, 3, 2, "SAME")
    return apart, overlapping, tf.nn.avg_pool2d(x, 2, 2, "VALID")


@case(FEATURES, (64,), (64,))
def batch_normalization(x, scale, offset):
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset)[0]


@case(TOKENS, (768,), (768,))
def layer_normalization(x, scale, offset):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), offset, scale, 1e-5)


@case((8, 27, 27, 96))
def response_normalization(x):
    return tf.nn.lrn(x, 2, 2.0, 1e-2, 0.75)


@case(*[(4, 12, 128, 64)] * 3)
def causal_attention(queries, keys, values):
    logits = tf.matmul(queries, keys, transpose_b=True) / 8
    return tf.nn.softmax(tf.where(np.tri(128, dtype=bool), logits, -1e9)) @ values


@case((64, WORDS))
def next_word(logits):
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(indices(64, below=WORDS), logits)
    return loss, tf.nn.log_softmax(logits)[:, :100]


@case((256, 1000))
def smoothed_labels(logits):
    labels = tf.one_hot(indices(256, below=1000), 1000, 0.9001, 0.0001)
    binary = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
    return tf.nn.softmax_cross_entropy_with_logits(labels, logits), binary


@case((100, 32, 128), between(-0.1, 0.1, 128, 128))
def recurrence(inputs, weights):
    return tf.scan(lambda state, x: tf.tanh(state @ weights + x), inputs, tf.zeros([32, 128]))


@case(PHOTOS)
def resizing(x):
    methods = "bilinear", "nearest", "bicubic", "lanczos3"
    return [tf.image.resize(x, [299, 160], method) for method in methods]


@case((2, 38, 50, 256))
def regions_of_interest(x):
    """They do not overlap, because the kernel's threads would race for the shared pixels."""
    owners, *cells = np.unravel_index(np.arange(64), (2, 4, 8))
    corners = (np.stack(cells, 1) + uniform(64, 2, low=0, high=0.1)) / [4, 8]
    boxes = np.concatenate([corners, corners + np.divide(0.5, [4, 8])], 1)
    return tf.image.crop_and_resize(x, boxes, owners.astype("int32"), [7, 7])


@case((2, 224, 224, 3))
def patches(x):
    extract = lambda size, step: tf.image.extract_patches(
        x, [1, size, size, 1], [1, step, step, 1], [1] * 4, "SAME"
    )
    return extract(16, 16), extract(7, 4)


@case(kernel_matrix, (512, 8), dtype="float64")
def gaussian_process(matrix, targets):
    whitened = tf.linalg.triangular_solve(tf.linalg.cholesky(matrix), targets)
    return whitened, tf.linalg.solve(matrix, targets), tf.linalg.logdet(matrix)


@case(covariances, dtype="float64")
def whitening(matrices):
    values, vectors = tf.linalg.eigh(matrices)
    root = tf.matmul(vectors * values[:, None] ** -0.5, vectors, transpose_b=True)
    return root, tf.linalg.inv(matrices), tf.linalg.det(matrices)


@case((512, 128), dtype="float64")
def orthogonal_weights(matrix):
    values, left, right = tf.linalg.svd(matrix)
    return values, tf.matmul(left, right, transpose_b=True), tf.linalg.qr(matrix)


@case((8, 16_000))
def spectrogram(audio):
    spectrum = tf.signal.stft(audio, 400, 160, 512)
    return tf.math.log1p(tf.abs(spectrum)), tf.signal.inverse_stft(spectrum, 400, 160, 512)


@case((4, 32, 64, 64))
def fourier_layer(x):
    return tf.signal.irfft2d(tf.signal.rfft2d(x) * uniform(64, 33).astype("complex64"))


@case((EDGES,), (NODES, 32))
def graph_convolution(weights, x):
    matrix = adjacency(weights)
    return tf.sparse.sparse_dense_matmul(matrix, x), tf.sparse.reduce_sum(matrix, 1)


@case((EDGES,), (EDGES,))
def sparse_attention(logits, bias):
    return tf.sparse.softmax(tf.sparse.add(adjacency(logits), adjacency(bias))).values


@case(between(0.5, 20, 256, 200), between(0.5, 20, 256, 200, seed=1))
def special_functions(a, x):
    gammas = tf.math.lgamma(a), tf.math.digamma(a), tf.math.igamma(a, x)
    return gammas, tf.math.erf(x / 10), tf.math.bessel_i0e(x)


@case(between(0.5, 20, 256, 200))
def gamma_samples(concentration):
    return tf.random.stateless_gamma([256, 200], SEED, concentration)


@case(TOKENS)
def dropout(x):
    return tf.nn.experimental.stateless_dropout(x, 0.1, SEED)


def gradients(f, args, upstream, runner):
    """Of each output alone, so that a large one hides no other."""

    def differentiate(args, upstream):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(args)
            outputs = floats_in(f(*args))
        return [
            x for y, g in zip(outputs, upstream, strict=True) for x in tape.gradient(y, args, g)
        ]

    return runner(differentiate)(args, upstream)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_stock_s_eagerly_and_in_a_graph(name):
    f, draw = CASES[name]
    args = draw()
    outputs = enumerate(floats_in(f(*args)))
    upstream = [tf.random.stateless_normal(y.shape, [0, i], dtype=y.dtype) for i, y in outputs]
    rtol = 1e-9 if args[0].dtype == tf.float64 else 2e-5
    for runner in (modes.eager, modes.graph):
        with tfgrads.enabled(False):
            stock = gradients(f, args, upstream, runner)
        for ours, expected in zip(gradients(f, args, upstream, runner), stock, strict=True):
            assert type(ours) is type(expected)
            if expected is not None:
                ours, expected = (tf.convert_to_tensor(x).numpy() for x in (ours, expected))
                assert ours.shape == expected.shape
                assert abs(ours - expected).max() < rtol * abs(expected).max(), runner.__name__
