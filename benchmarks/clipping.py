"""`clipped_gradient` beside a plain gradient: python -m benchmarks.clipping [model ...]

Each peak of memory is that of a process of its own, less what it held before the first call.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable

import keras
import tensorflow as tf

import tfgrads
from benchmarks.timing import interleaved

layers = keras.layers
WORDS, WIDTH, TOKENS, BATCH = 30_000, 128, 64, 32
MODES = {"eager": lambda f: f, "graph": tf.function, "xla": tf.function(jit_compile=True)}
# What predicts, and the rate of dropout.
MODELS = {
    "tied": ("embedding", 0.0),
    "untied": ("dense", 0.0),
    "classifier": ("classes", 0.0),
    "tied-dropout": ("embedding", 0.1),
    "classifier-dropout": ("classes", 0.1),
}


def transformer(head: str, dropout: float) -> keras.Model:
    tokens, embedding = keras.Input([TOKENS], dtype="int32"), layers.Embedding(WORDS, WIDTH)
    x = embedding(tokens)
    for _ in range(2):
        attention = layers.MultiHeadAttention(4, WIDTH // 4, dropout=dropout)
        x = layers.LayerNormalization()(x + attention(x, x, use_causal_mask=True))
        hidden = layers.Dense(4 * WIDTH, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(hidden))
    if head == "classes":
        return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
    tied = layers.Lambda(lambda x: x @ tf.transpose(embedding.embeddings), (TOKENS, WORDS))
    return keras.Model(tokens, (tied if head == "embedding" else layers.Dense(WORDS))(x))


def steps(name: str, mode: str) -> dict[str, Callable[[], object]]:
    tfgrads.enable()
    model = transformer(*MODELS[name])
    x = tf.random.uniform([BATCH, TOKENS], 0, WORDS, tf.int32)
    y = x[:, 0] % 2 if MODELS[name][0] == "classes" else tf.roll(x, -1, 1)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        logits = model(x, training=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))

    one = lambda example: loss(example[0][None], example[1][None])
    plain = MODES[mode](lambda x, y: tfgrads.value_and_gradient(lambda: loss(x, y), model))
    clipped = MODES[mode](lambda x, y: tfgrads.clipped_gradient(one, model, (x, y), 1.0))
    return {"plain": lambda: plain(x, y), "clipped": lambda: clipped(x, y)}


def peak_mebibytes(name: str, mode: str, rival: str) -> float:
    step, peak = steps(name, mode)[rival], lambda: resource.getrusage(resource.RUSAGE_SELF)
    before = peak().ru_maxrss
    step(), step()
    return (peak().ru_maxrss - before) / 1024


def main() -> None:
    rows = [(name, mode) for name in sys.argv[1:] or MODELS for mode in MODES]
    # First, as a process starts with the peak of the one that spawned it.
    jobs = [(*row, rival) for row in rows for rival in ("clipped", "plain")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = iter(pool.starmap(peak_mebibytes, jobs, chunksize=1))
    for name, mode in rows:
        times, ours, plain = interleaved(steps(name, mode), min_rounds=3), next(peaks), next(peaks)
        time = f"{times['clipped'] / times['plain']:.1f} ({times['plain'] * 1e3:.0f} ms)"
        print(f"{name:20}{mode:7}time {time:16}memory {ours / plain:.1f} ({plain:.0f} MiB)")


if __name__ == "__main__":
    main()
