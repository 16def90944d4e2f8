"""A training step's cost with the rules on, over its cost on stock TensorFlow."""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import tensorflow as tf
from workloads import WORKLOADS, Step

import tfgrads


def time_ratio(rivals: dict[bool, Callable[[], object]], seconds: float) -> float:
    """The median ratio of neighbouring calls, on over off. Switching is not timed."""
    ratios: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(ratios) < 7 or time.perf_counter() < deadline:
        taken = {}
        for on in (True, False) if len(ratios) % 2 else (False, True):
            with tfgrads.enabled(on):
                rivals[on]()  # Switching leaves the caches cold.
                start = time.perf_counter()
                rivals[on]()
                taken[on] = time.perf_counter() - start
        ratios.append(taken[True] / taken[False])
    return statistics.median(ratios)


def step_ratio(step: Step, mode: str, seconds: float) -> float:
    def rival() -> Callable[[], object]:
        # A new lambda each time, so that the two sides share no traces.
        run = step if mode == "eager" else tf.function(lambda: step(), jit_compile=mode == "xla")
        return lambda: run().numpy()

    return time_ratio({True: rival(), False: rival()}, seconds)


def tracing_ratio(step: Step, seconds: float) -> float:
    trace = lambda: tf.function(lambda: step(), autograph=False).get_concrete_function()
    return time_ratio({True: trace, False: trace}, seconds)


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
    parser.add_argument("--seconds", type=float, default=5, help="spent on each figure")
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
