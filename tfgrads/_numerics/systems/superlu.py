"""SciPy's sparse LU factorization, kept for as long as the matrix stays the same.

Rows and columns are first scaled by powers of two, so that the pivots do not follow their units.
The error is about the condition number times the rounding unit of float64.
"""

import atexit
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

# A graph's loop overlaps its turns, so a few matrices take turns. A large one is kept alone.
_MOST_KEPT, _MOST_ENTRIES_OF_EACH = 4, 2**22


class Factors:
    """Of one matrix. Repeated indices add up."""

    def __init__(self, indices: np.ndarray, values: np.ndarray, size: int) -> None:
        indices, dtype = indices.astype(np.int32), complex if np.iscomplexobj(values) else float
        self._given, self._lu = [indices, values.copy(), np.array(size)], None
        matrix = scipy.sparse.csc_array((np.asarray(values, dtype), tuple(indices.T)), (size, size))
        if not np.isfinite(matrix.data).all():
            return
        ordering, columns = (
            _ordering(matrix),
            np.repeat(np.arange(size, dtype=np.int32), np.diff(matrix.indptr)),
        )
        self._rows = _scaled(matrix.data, matrix.indices, size)
        self._columns = _scaled(matrix.data, columns, size)
        self._matrix = matrix
        # SuperLU may crash on a matrix that no values could make regular.
        if matrix.diagonal().all() or csgraph.structural_rank(matrix.T != 0) == size:
            with contextlib.suppress(RuntimeError):  # It is exactly singular.
                self._lu = scipy.sparse.linalg.splu(matrix, **ordering)

    @property
    def count(self) -> int:
        return 0 if self._lu is None else self._lu.nnz

    def are_of(self, *given: Any) -> bool:
        return all(np.array_equal(x, y) for x, y in zip(given, self._given, strict=True))

    def solve(self, b: np.ndarray, adjoint: bool) -> np.ndarray:
        """A⁻¹ b or A⁻ᴴ b for a matrix b. It is NaN if a pivot was 0."""
        if self._lu is None:
            return np.full_like(b, math.nan)
        before, after = (self._columns, self._rows) if adjoint else (self._rows, self._columns)
        scaled = before[:, None] * b.astype(self._matrix.dtype)
        return after[:, None] * self._lu.solve(scaled, "H" if adjoint else "N")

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


Use = Callable[[Factors, np.ndarray], Any]


class Latest:
    """The factors of the last matrices that it was given."""

    def __init__(self) -> None:
        self._kept: list[Factors] = []
        weakref.finalize(self, _jobs().put, self._kept.clear).atexit = False

    def used(self, use: Use, indices: np.ndarray, values: np.ndarray, b: np.ndarray) -> np.ndarray:
        """`use(factors, b)`, in the dtype of b, which has as many rows as the matrix."""
        kept, result, matrix = self._kept, Future[np.ndarray](), (indices, values, len(b))

        def job() -> None:
            try:
                with np.errstate(all="ignore"):
                    result.set_result(np.asarray(use(_found(kept, *matrix), b), b.dtype, "C"))
            except Exception as error:  # For the caller, with no frame that holds the factors.
                result.set_exception(error.with_traceback(None))

        if not len(b):
            return b
        _jobs().put(job)
        return result.result()


def _ordering(matrix: scipy.sparse.csc_array) -> dict[str, Any]:
    """Where the pivots can stay on the diagonal of a symmetric pattern, the factors are halved.

    That ordering is many times slower if the pivots do leave it, or if a column is dense.
    """
    rows, sizes = matrix.tocsr(), abs(matrix)
    is_symmetric = np.array_equal(rows.indptr, matrix.indptr) and np.array_equal(
        rows.indices, matrix.indices
    )
    is_dominant = any((2.02 * sizes.diagonal() >= sizes.sum(axis)).all() for axis in (0, 1))
    has_dense_column = np.diff(matrix.indptr).max() > 10 * math.sqrt(matrix.shape[0])
    if has_dense_column or not (is_symmetric and is_dominant):
        return {}
    return {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0.01,
        "panel_size": 8,  # Less workspace than the default takes, and no slower.
        "options": {"SymmetricMode": True},
    }


def _found(kept: list[Factors], *matrix: Any) -> Factors:
    """It ends up first among those that are kept."""
    if (found := next((x for x in kept if x.are_of(*matrix)), None)) is None:
        del kept[(_MOST_KEPT - 1) * all(x.count <= _MOST_ENTRIES_OF_EACH for x in kept) :]
        found = Factors(*matrix)
    kept[:] = [found, *(x for x in kept if x is not found)]
    return found


def _scaled(values: np.ndarray, lines: np.ndarray, size: int) -> np.ndarray:
    """Scale the values in place, so that each line's largest is near 1. This gives the factors."""
    largest = np.zeros(size)
    np.maximum.at(largest, lines, np.abs(values))
    factors = np.ldexp(1.0, np.minimum(-np.frexp(largest)[1], 1023))
    values *= factors[lines]
    return factors


@functools.cache
def _jobs() -> queue.SimpleQueue[Any]:
    """SciPy frees factors only in the thread that made them, and a graph runs in many threads.

    A finalizer may add a job at any moment, for which the lock of an executor is not safe.
    """
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work() -> None:
        for job in iter(jobs.get, None):
            job()
            del job

    worker = threading.Thread(target=work, name="tfgrads-lu", daemon=True)
    worker.start()
    # If Python's exit ended the thread, SciPy would print an error.
    atexit.register(worker.join)
    atexit.register(jobs.put, None)
    return jobs
