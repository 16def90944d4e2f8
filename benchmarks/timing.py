"""Timing that is fair on a noisy machine: rivals take turns within one run."""

import statistics
import time
from collections.abc import Callable, Mapping


def interleaved(
    rivals: Mapping[str, Callable[[], object]],
    seconds: float = 2.0,
    min_rounds: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each rival's median seconds per call, after a warm-up call. A call must block until done."""
    for call in rivals.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    order = list(rivals)
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < min_rounds or time.perf_counter() < deadline:
        for name in order:
            start = clock()
            rivals[name]()
            samples[name].append(clock() - start)
        order.reverse()
    return {name: statistics.median(times) for name, times in samples.items()}
