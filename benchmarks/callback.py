"""What `ExplainNonFinite` adds to a healthy `fit`: python -m benchmarks.callback [model ...]

It counts the CPU time of all threads, which other load on the machine hardly changes.
"""

import statistics
import sys
import time

import keras
import numpy as np

from tfgrads.callbacks import ExplainNonFinite

layers = keras.layers
ROUNDS = 6
MODES = {
    "eager": {"run_eagerly": True},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}
# The shape of a batch, the steps in an epoch, and the hidden layers.
MODELS = {
    "small": ((32, 20), 40, lambda: [layers.Dense(64, "relu"), layers.Dense(64, "relu")]),
    "wide": ((32, 784), 15, lambda: [layers.Dense(512, "relu"), layers.Dense(512, "relu")]),
    "cnn": (
        (32, 16, 16, 3),
        15,
        lambda: [
            layers.Conv2D(16, 3),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
        ],
    ),
}
MODELS["wide-own-step"] = MODELS["wide"]


class OwnStep(keras.Sequential):
    """The callback cannot know how many updates this makes, so it holds the old weights."""

    def train_step(self, data: object) -> object:
        return super().train_step(data)


class Clock(keras.callbacks.Callback):
    """The times from the start of one step to that of the next, other callbacks included."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        self._last = 0.0

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        now = time.process_time()
        if batch > 1:  # The first step may trace.
            self.times.append(now - self._last)
        self._last = now


def ratio(name: str, mode: str) -> tuple[float, float]:
    """The median seconds per step without the callback, and the ratio with it to without."""
    (size, *shape), steps, hidden = MODELS[name]
    steps = 6 if mode == "eager" else steps
    x = np.random.default_rng(0).normal(size=(size * steps, *shape)).astype("float32")
    kind = OwnStep if name == "wide-own-step" else keras.Sequential
    model = kind([keras.Input(shape), *hidden(), layers.Dense(1)])
    model.compile("adam", "mse", **MODES[mode])
    y = x.reshape(len(x), -1)[:, 0]
    plain, guarded = Clock(), Clock()
    for callbacks in ([plain], [guarded, ExplainNonFinite()]) * ROUNDS:
        model.fit(x, y, batch_size=size, verbose=0, callbacks=callbacks)
    seconds = statistics.median(plain.times)
    return seconds, statistics.median(guarded.times) / seconds


def main() -> None:
    print("| model | " + " | ".join(MODES) + " |\n| --- " + "| --- " * len(MODES) + "|")
    for name in sys.argv[1:] or MODELS:
        cells = (ratio(name, mode) for mode in MODES)
        row = " | ".join(f"{r:.2f} ({1000 * seconds:.1f} ms)" for seconds, r in cells)
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
