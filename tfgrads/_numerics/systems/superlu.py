"""SciPy's sparse LU factorization, kept for as long as the matrix stays the same.

Rows and columns are first scaled by powers of two, so that the pivots do not follow their units.
The error is about the condition number times the rounding unit of float64.
"""

import contextlib
import functools
import math
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import scipy.sparse.linalg
from scipy.sparse import csgraph


class Factors:
    """Of one matrix. Repeated indices add up."""

    def __init__(self, indices: np.ndarray, values: np.ndarray, size: int) -> None:
        self._given, self._lu = (indices.copy(), values.copy(), size), None
        values = values.astype(np.result_type(values, np.float64))
        matrix = scipy.sparse.csc_array((values, tuple(indices.T.astype(np.int32))), (size, size))
        if not np.isfinite(matrix.data).all():
            return
        columns = np.repeat(np.arange(size), np.diff(matrix.indptr))
        self._rows = _scaled(matrix.data, matrix.indices, size)
        self._columns = _scaled(matrix.data, columns, size)
        self._matrix = matrix
        # SuperLU may crash on a matrix that no values could make regular.
        if matrix.diagonal().all() or csgraph.structural_rank(matrix.T != 0) == size:
            with contextlib.suppress(RuntimeError):  # It is exactly singular.
                self._lu = scipy.sparse.linalg.splu(matrix)

    def are_of(self, *given: Any) -> bool:
        return all(map(np.array_equal, given, self._given))

    def solve(self, b: np.ndarray, adjoint: bool) -> np.ndarray:
        """A⁻¹ b or A⁻ᴴ b for a matrix b. It is NaN if a pivot was 0."""
        if self._lu is None:
            return np.full_like(b, math.nan)
        before, after = (self._columns, self._rows) if adjoint else (self._rows, self._columns)
        return after[:, None] * self._lu.solve(before[:, None] * b, "H" if adjoint else "N")

    @functools.cached_property
    def condition(self) -> float:
        """From below, the spectral radius of |A⁻¹| |A|. It is sharp where A is nearly singular.

        Then v and z are the null vectors, and this is |z|ᵀ |A| |v| / |zᴴ A v|.
        """
        if self._lu is None:
            return math.inf
        v = self._lu.solve(np.random.default_rng(0).uniform(0.5, 1.5, len(self._rows)))
        z = self._lu.solve(np.exp(1j * np.angle(v)) if np.iscomplexobj(v) else np.sign(v), "H")
        found = np.abs(z) @ (abs(self._matrix) @ (np.abs(v) / np.sum(np.abs(v))))
        return float(found) if np.isfinite(found) else math.inf


class Latest:
    """The factors of the last matrix that it was given."""

    def __init__(self) -> None:
        self._kept: list[Factors] = []
        weakref.finalize(self, _jobs().put, self._kept.clear).atexit = False

    def used(self, use: Callable[[Factors], Any], *matrix: Any) -> Any:
        kept, result = self._kept, Future[Any]()

        def job() -> None:
            try:
                with np.errstate(all="ignore"):
                    if not (kept and kept[0].are_of(*matrix)):
                        kept.clear()
                        kept.append(Factors(*matrix))
                    result.set_result(use(kept[0]))
            except Exception as error:  # It is raised in the caller's thread.
                result.set_exception(error)

        _jobs().put(job)
        return result.result()


def _scaled(values: np.ndarray, lines: np.ndarray, size: int) -> np.ndarray:
    """Scale the values in place, so that each line's largest is near 1. This gives the factors."""
    largest = np.zeros(size)
    np.maximum.at(largest, lines, np.abs(values))
    factors = np.ldexp(1.0, np.minimum(-np.frexp(largest)[1], 1023))
    values *= factors[lines]
    return factors


@functools.cache
def _jobs() -> "queue.SimpleQueue[Callable[[], None]]":
    """SciPy frees factors only in the thread that made them, and a graph runs in many threads.

    A finalizer may add a job at any moment, for which the lock of an executor is not safe.
    """
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=work, name="tfgrads-lu", daemon=True).start()
    return jobs
