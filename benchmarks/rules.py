"""Every replaced rule's first gradient beside stock's, from the op table.

In a graph, on about a million float32 elements, the time is the backward pass with as much of the
forward pass as it reads. The upstream gradient is read from a variable, so that the graph knows it
to be finite, as it does in a smooth model. Eagerly, on about a dozen elements, the time is the op
on a tape and its gradient. Only the slopes that stock also gives are asked for.
The ratios are ours over stock's.
"""

import argparse
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from timing import interleaved

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import tfgrads
from tests.support.growth import DOZEN, MILLION, sized
from tests.support.row import Row, floats_in
from tests.table import ROWS
from tfgrads import _internals

Times = dict[str, float]
SIDES = {"stock": False, "ours": True}
EAGER_CALLS, EAGER_TURNS = 4, 10


def replaced_ops() -> set[str]:
    """The ops that have both a rule of ours and one of stock's."""
    with tfgrads.enabled(False):
        entries = _internals.gradient_entries().items()
        stock = {op for op, entry in entries if _internals.registered_function(entry)}
    return stock.intersection(tfgrads.registered_ops())


def cases(ops: set[str]) -> Iterator[tuple[Row, Row]]:
    """Pairs of a small and a large row. Of an op's elementwise rows, the first is enough."""
    seen: set[str] = set()
    for row in ROWS:
        wanted = ops.intersection(row.ops)
        if not wanted or (row.grow is None and wanted <= seen):
            continue
        for small, large in zip(sized(row, DOZEN), sized(row, MILLION), strict=True):
            if ops.intersection(small.ops):
                seen.update(small.ops)
                yield small, large


def gradient_of(
    row: Row, chosen: Sequence[int] | None = None, is_finite: bool = False
) -> tuple[Callable, list[tf.Tensor]]:
    """A function that gives the gradients of the chosen arguments, and what to call it on."""
    args = row.tensors("float32" if {"float32", "complex64"} & set(row.dtypes) else None)
    args += map(tf.constant, row.integers)
    upstream = [
        tf.cast(tf.random.stateless_normal(y.shape, [0, 1]), y.dtype)
        for y in floats_in(row.f(*args))
    ]
    if is_finite:
        upstream = list(map(tf.Variable, upstream))
    watched = range(len(row.args)) if chosen is None else chosen

    def gradient(*tensors: tf.Tensor) -> list:
        inputs, upstream = tensors[: len(args)], map(tf.convert_to_tensor, tensors[len(args) :])
        sources = [inputs[i] for i in watched]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = row.f(*inputs)
        outputs = [y] if isinstance(y, tf.Tensor) else floats_in(y)
        return tape.gradient(outputs, sources or tape.watched_variables(), list(upstream))

    return gradient, args + upstream


def slopes_of_stock(row: Row) -> list[int] | None:
    """The arguments that stock differentiates, or None if it gives no gradient at all."""
    gradient, tensors = gradient_of(row)
    try:
        with tfgrads.enabled(False):
            found = gradient(*tensors)
    except (LookupError, NotImplementedError, TypeError, ValueError, tf.errors.OpError):
        return None
    if all(g is None for g in found):
        return None
    return [i for i in range(len(row.args)) if found[i] is not None]


def in_a_graph(gradient: Callable, tensors: Sequence[tf.Tensor], seconds: float) -> Times:
    def traced(on: bool) -> Callable[[], object]:
        with tfgrads.enabled(on):
            function = tf.function(lambda *x: gradient(*x), autograph=False)
            concrete = function.get_concrete_function(*tensors)
        return lambda: concrete(*tensors)

    return interleaved({side: traced(on) for side, on in SIDES.items()}, seconds, min_rounds=3)


def eagerly(gradient: Callable, tensors: Sequence[tf.Tensor]) -> Times:
    """The sides take turns in blocks of calls, so that the switch itself is not timed."""
    samples: dict[str, list[float]] = {side: [] for side in SIDES}
    while len(samples["ours"]) < EAGER_TURNS * EAGER_CALLS:
        for side, on in SIDES.items():
            with tfgrads.enabled(on):
                gradient(*tensors)
                for _ in range(EAGER_CALLS):
                    start = time.perf_counter()
                    gradient(*tensors)
                    samples[side].append(time.perf_counter() - start)
    return {side: statistics.median(times) for side, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="only these ops, such as Tanh; by default, all")
    parser.add_argument("--seconds", type=float, default=0.15, help="of timing, for each graph")
    parser.add_argument("--any-upstream", action="store_true", help="which may be infinite")
    options = parser.parse_args()
    replaced = replaced_ops()
    if unknown := set(options.ops) - replaced:
        parser.error(f"no rule of stock's is replaced for {', '.join(sorted(unknown))}")
    ops, timed, ratios = set(options.ops) or replaced, set(), []
    print("| op | graph: stock, ms | ratio | eager: stock, µs | ratio |")
    print("| --- | --: | --: | --: | --: |")
    for small, large in cases(ops):
        if (chosen := slopes_of_stock(small)) is None:
            continue
        graph = in_a_graph(*gradient_of(large, chosen, not options.any_upstream), options.seconds)
        eager = eagerly(*gradient_of(small, chosen))
        ratios.append([times["ours"] / times["stock"] for times in (graph, eager)])
        timed.update(small.ops)
        name = ", ".join(filter(None, [*small.ops, small.label]))
        print(
            f"| {name} | {graph['stock'] * 1e3:.2f} | {ratios[-1][0]:.2f} "
            f"| {eager['stock'] * 1e6:.0f} | {ratios[-1][1]:.2f} |",
            flush=True,
        )
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    print(f"| geometric mean of {len(ratios)} | | {' | | '.join(means)} |")
    if ops - timed:
        print(f"\nStock gives no slope, or no row grows, for {', '.join(sorted(ops - timed))}.")


if __name__ == "__main__":
    main()
