"""Timing a gradient in a graph with the rules on, beside the same gradient with them off."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf
from timing import interleaved

import tfgrads

# Maps a number of elements to a function and its arguments. Float arguments are differentiated.
Case = Callable[[int], tuple[Callable[..., tf.Tensor], Sequence[tf.Tensor]]]


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds per call. `stock` is None where stock TensorFlow has no gradient."""

    ours: float
    stock: float | None


def compare(case: Case, size: int, seconds: float = 0.5) -> Timing:
    """Time the backward pass, with as much of the forward pass as it reads."""
    f, args = case(size)
    args = [tf.convert_to_tensor(x) for x in args]
    y = f(*args)
    upstream = tf.cast(tf.random.stateless_normal(y.shape, [0, 1]), y.dtype)
    rivals = {"ours": _traced_gradient(f, args, upstream, rules_on=True)}
    try:
        rivals["stock"] = _traced_gradient(f, args, upstream, rules_on=False)
    except LookupError:
        return Timing(interleaved(rivals, seconds)["ours"], None)
    return Timing(**interleaved(rivals, seconds))


def main(cases: Mapping[str, Case], description: str | None = None) -> None:
    """Print a Markdown table of the cases that the command line selects."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="only the cases whose name holds one of these")
    parser.add_argument("--sizes", nargs="+", type=float, default=[1e5, 1e6])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each case and size")
    options = parser.parse_args()
    print("| gradient | elements | stock, ms | tfgrads, ms | tfgrads / stock |")
    print("| --- | --: | --: | --: | --: |")
    for name, case in cases.items():
        if options.names and not any(part in name for part in options.names):
            continue
        for size in map(int, options.sizes):
            timing = compare(case, size, options.seconds)
            stock = f"{timing.stock * 1e3:.2f}" if timing.stock else "none"
            ratio = f"{timing.ours / timing.stock:.2f}" if timing.stock else ""
            print(
                f"| {name} | {size:,} | {stock} | {timing.ours * 1e3:.2f} | {ratio} |", flush=True
            )


def _traced_gradient(
    f: Callable[..., tf.Tensor], args: Sequence[tf.Tensor], upstream: tf.Tensor, rules_on: bool
) -> Callable[[], object]:
    @tf.function(autograph=False)
    def gradient(upstream: tf.Tensor, *args: tf.Tensor) -> list[tf.Tensor | tf.IndexedSlices]:
        sources = [x for x in args if x.dtype.is_floating or x.dtype.is_complex]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = f(*args)
        found = [g for g in tape.gradient(y, sources, upstream) if g is not None]
        if not found:
            raise LookupError("no argument has a gradient")
        return found

    with tfgrads.enabled(rules_on):
        traced = gradient.get_concrete_function(upstream, *args)
    return lambda: traced(upstream, *args)
