"""A training step's cost with the rules on, over its cost on stock TensorFlow."""

import argparse
import resource
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable

import tensorflow as tf
from timing import interleaved
from workloads import WORKLOADS, Step

import tfgrads

TRACES = 5


def time_ratio(run: Callable[[], object], seconds: float, calls: int) -> float:
    """The median ratio of neighbouring runs of calls, on over off. Switching is not timed."""
    ratios: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(ratios) < 4 or time.perf_counter() < deadline:
        taken = {}
        for on in (True, False) if len(ratios) % 2 else (False, True):
            # Switching slows the next few calls, so both sides switch.
            with tfgrads.enabled(not on), tfgrads.enabled(on):
                taken[on] = statistics.median(timeit.repeat(run, number=1, repeat=calls))
        ratios.append(taken[True] / taken[False])
    return statistics.median(ratios)


def step_ratio(step: Step, mode: str, seconds: float) -> float:
    if mode == "eager":
        return time_ratio(lambda: step().numpy(), seconds, calls=5)

    def traced(on: bool) -> Callable[[], object]:
        # A new lambda each time, so that the two sides share no traces.
        run = tf.function(lambda: step(), jit_compile=mode == "xla")
        with tfgrads.enabled(on):
            run()
        return lambda: [run().numpy() for _ in range(5)]

    # Two traces of one function can differ by several percent, so this tries a few.
    rivals = {f"{on} {k}": traced(on) for k in range(TRACES) for on in (True, False)}
    taken = list(interleaved(rivals, seconds).values())
    return statistics.median(taken[0::2]) / statistics.median(taken[1::2])


def tracing_ratio(step: Step, seconds: float) -> float:
    trace = lambda: tf.function(lambda: step(), autograph=False).get_concrete_function()
    return time_ratio(trace, seconds, calls=1)


def memory_ratio(name: str) -> float:
    """Peak resident memory of a fresh process that trains eagerly and in a graph."""
    command = [sys.executable, __file__, name, "--peak-memory"]
    on, off = (int(subprocess.check_output([*command, side])) for side in ("on", "off"))
    return on / off


def peak_memory(name: str, on: bool) -> int:
    with tfgrads.enabled(on):
        step = WORKLOADS[name]()
        for run in (step, tf.function(step)):
            for _ in range(10):
                run()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    measures = ["eager", "graph", "xla", "tracing", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--measures", nargs="+", choices=measures, default=measures)
    parser.add_argument("--seconds", type=float, default=6, help="spent on each figure")
    parser.add_argument("--peak-memory", choices=["on", "off"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_memory:
        print(peak_memory(options.workloads[0], options.peak_memory == "on"))
        return

    tf.get_logger().setLevel("ERROR")
    print(f"TensorFlow {tf.__version__}: rules on over rules off\n")
    print("| workload |", " | ".join(options.measures), "|")
    print("| --- " * (len(options.measures) + 1) + "|")
    for name in options.workloads:
        step = WORKLOADS[name]()
        ratios = [
            memory_ratio(name)
            if measure == "memory"
            else tracing_ratio(step, options.seconds)
            if measure == "tracing"
            else step_ratio(step, measure, options.seconds)
            for measure in options.measures
        ]
        print(f"| {name} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
