"""The CPU time of `audit` on healthy Keras models: python -m benchmarks.audit [model ...]"""

import sys
import time

import keras
import numpy as np

import tfgrads

layers = keras.layers
BATCH, CLASSES = 32, 10


def mlp(random: np.random.Generator) -> tuple[np.ndarray, keras.Model]:
    hidden = [layers.Dense(256, "relu"), layers.Dropout(0.2), layers.Dense(256, "relu")]
    x = random.normal(size=(BATCH, 784)).astype("float32")
    return x, keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)])


def cnn(random: np.random.Generator) -> tuple[np.ndarray, keras.Model]:
    x = inputs = keras.Input((32, 32, 3))
    for channels in (16, 32, 64):
        x = layers.BatchNormalization()(layers.Conv2D(channels, 3, padding="same")(x))
        x = layers.MaxPool2D()(layers.ReLU()(x))
    images = random.uniform(size=(BATCH, 32, 32, 3)).astype("float32")
    return images, keras.Model(inputs, layers.Dense(CLASSES)(layers.Flatten()(x)))


def transformer(random: np.random.Generator) -> tuple[np.ndarray, keras.Model]:
    inputs = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 64)(inputs)
    for _ in range(4):
        attended = layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    outputs = layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x))
    return random.integers(1000, size=(BATCH, 32)), keras.Model(inputs, outputs)


MODELS = {make.__name__: make for make in (mlp, cnn, transformer)}


def row(name: str) -> str:
    keras.utils.set_random_seed(0)
    x, model = MODELS[name](np.random.default_rng(0))
    entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = lambda: entropy(np.arange(BATCH) % CLASSES, model(x, training=True))
    cells = [name, f"{model.count_params():,}"]
    for order in (1, 2):
        start = time.process_time()
        report = tfgrads.audit(loss, model, order=order)
        cells += [f"{time.process_time() - start:.1f}", str(len(report.findings))]
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    print("| model | parameters | order 1, s | findings | order 2, s | findings |")
    print("| --- " * 6 + "|")
    for name in sys.argv[1:] or MODELS:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
