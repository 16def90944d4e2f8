"""Boolean sparse matrices that say which inputs each element of a tensor may depend on."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from tfgrads._core.ops.steps import post_order
from tfgrads._core.ops.wiring import Wiring

Matrix: TypeAlias = sparse.csr_array
MOST_ENTRIES = 2**27


class TooDenseError(ValueError):
    pass


class Term(NamedTuple):
    """The product of `factors` with the patterns `parts`, which are set one above the other."""

    factors: Sequence[Matrix]
    parts: Sequence["Pattern"]


class Pattern:
    """The sum of some terms. It is computed only if a result turns out to depend on it."""

    def __init__(self, height: int, terms: Callable[[], Sequence[Term]]) -> None:
        self.height, self._terms = height, functools.cache(terms)
        self._matrix: Matrix | None = None

    @classmethod
    def of(cls, matrix: Matrix) -> "Pattern":
        known = cls(matrix.shape[0], tuple)
        known._matrix = matrix
        return known

    def matrix(self, width: int) -> Matrix:
        """What it was made from is let go on the way, so few matrices are held at a time."""
        for pattern in post_order([self], Pattern._parts):
            if pattern._matrix is None:
                pattern._matrix = pattern._computed(width)
                pattern._terms = functools.cache(tuple)
        assert self._matrix is not None
        return self._matrix

    def _parts(self) -> list["Pattern"]:
        return [part for term in self._terms() for part in term.parts if part._matrix is None]

    def _computed(self, width: int) -> Matrix:
        found = []
        for factors, parts in self._terms():
            matrices = [part._matrix for part in parts]
            matrix = sparse.vstack(matrices, format="csr") if matrices[1:] else matrices[0]
            found.append(functools.reduce(lambda b, a: product(a, b), factors[::-1], matrix))
        return functools.reduce(operator.add, found) if found else empty(self.height, width)


def empty(height: int, width: int) -> Matrix:
    return Matrix((height, width), dtype=bool)


def identity(size: int) -> Matrix:
    return entries(np.arange(size, dtype=np.int32), np.arange(size, dtype=np.int32), (size, size))


def entries(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Matrix:
    """The matrix with these entries, less those at −1."""
    rows, columns = (x.ravel() for x in np.broadcast_arrays(rows, columns))
    if not (is_kept := (rows >= 0) & (columns >= 0)).all():
        rows, columns = rows[is_kept], columns[is_kept]
    if rows.size == shape[0] and (rows[1:] > rows[:-1]).all():  # One in each row needs no sorting.
        starts = np.arange(rows.size + 1, dtype=columns.dtype)
        return Matrix((np.ones(rows.size, bool), columns, starts), shape)
    return Matrix((np.ones(rows.size, bool), (rows, columns)), shape)


def factors_of(wiring: Wiring, height: int, width: int) -> list[Matrix]:
    """Their product has a row for each result, and a column for each source."""
    results, sources = wiring
    if results.shape == (height, 1) and height == width and np.array_equal(results, sources):
        return []
    if 1 in (results.shape[1], sources.shape[1]):
        return [entries(results, sources, (height, width))]
    count = len(results)
    groups = np.arange(count, dtype=np.int32)[:, None]
    return [entries(results, groups, (height, count)), entries(groups, sources, (count, width))]


def product(a: Matrix, b: Matrix) -> Matrix:
    """A row of it has at least as many entries as the rows of b that it joins have on average."""
    if a.shape[0] * b.shape[1] > MOST_ENTRIES:
        joined = a @ np.diff(b.indptr).astype(float)
        if (count := np.sum(joined / np.maximum(np.diff(a.indptr), 1))) > MOST_ENTRIES:
            raise TooDenseError(
                f"f is not sparse: it has a tensor with {count:.3g} derivatives that may be other "
                f"than 0, and the limit is {MOST_ENTRIES:,}. A sum over all of x can do that, "
                "or an index that depends on data. If most are 0 all the same, give the pattern"
            )
    return a @ b
