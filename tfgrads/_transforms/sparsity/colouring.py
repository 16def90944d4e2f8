"""Greedy colourings (Gebremedhin, Manne and Pothen, "What color is your Jacobian?", 2005).

A set of colours is the bits of one Python integer. So each entry of the pattern is visited twice,
and the graph of the columns that conflict, which one dense row would make complete, is never built.
"""

import numpy as np

from tfgrads._transforms.sparsity.patterns import Matrix

# The orders that are tried together visit about so many entries, and each at least once.
_MOST_VISITS = 2**22
_MOST_ORDERS = 4
_MOST_PAIRS = 2**25  # Counting the columns that each one meets takes a step for each pair in a row.


def of_columns(pattern: Matrix) -> np.ndarray:
    """A colour for each column, such that no row holds one twice. An empty column gets −1."""
    columns, lengths = pattern.T.tocsr(), np.diff(pattern.indptr)
    rows_of = _Lists(columns)
    if np.sum(lengths.astype(float) ** 2) <= _MOST_PAIRS:
        met = np.diff((columns @ pattern).indptr)
    else:
        met = columns @ lengths.astype(float)
    orders = [np.argsort(-met, kind="stable"), np.arange(len(met))]
    best = _greedy(rows_of, orders[0], len(lengths))
    for attempt in range(1, min(_MOST_ORDERS, _MOST_VISITS // max(pattern.nnz, 1))):
        if count(best) <= lengths.max(initial=0):
            break
        # Taking the columns colour by colour never needs more colours (Culberson, 1992).
        order = orders[attempt] if attempt < len(orders) else np.argsort(-best, kind="stable")
        best = min(_greedy(rows_of, order, len(lengths)), best, key=count)
    return best


def of_stars(pattern: Matrix) -> np.ndarray:
    """For a symmetric pattern: neighbours differ, and no path of four has only two colours.

    Any two colours then form stars. A star's entries can be read in the rows of its spokes.
    """
    size, neighbours_of = pattern.shape[0], _Lists(pattern)
    own = [0] * size
    # For each vertex: its neighbours' colours, those that it sees twice, and those of its hubs.
    seen, twice, hubs = [0] * size, [0] * size, [0] * size
    first: dict[tuple[int, int], int] = {}  # A vertex's first neighbour with a colour.
    for v in _by_degree(pattern):
        neighbours = [w for w in neighbours_of(v) if w != v]
        spokes = [w for w in neighbours if own[w] & twice[v]]
        taken = seen[v]
        for w in neighbours:
            taken |= hubs[w]
        for w in spokes:
            taken |= seen[w]
        own[v] = colour = _first_free(taken)
        for w in spokes:
            hubs[w] |= colour
        for w in neighbours:
            if not seen[w] & colour:
                seen[w] |= colour
                first[w, colour] = v
                continue
            twice[w] |= colour
            hubs[v] |= own[w]
            hubs[first[w, colour]] |= own[w]
    return _numbers(own)


def of_ranked_stars(pattern: Matrix) -> np.ndarray:
    """Stars whose hubs have lower colours than their spokes (Powell and Toint, 1979).

    That suits a few large rows, which `of_stars` would give one colour at great cost to the rest.
    """
    size, neighbours_of = pattern.shape[0], _Lists(pattern)
    own, seen = [0] * size, [0] * size
    for v in _by_degree(pattern):
        neighbours, taken = neighbours_of(v), seen[v]
        for w in neighbours:
            taken |= seen[w] & (own[w] - 1)  # Its lower colours, or all if it has none yet.
        own[v] = colour = _first_free(taken)
        for w in neighbours:
            seen[w] |= colour
    return _numbers(own)


def count(colours: np.ndarray) -> int:
    return int(colours.max(initial=-1)) + 1


class _Lists:
    """The columns in each row of a matrix, as Python's integers."""

    def __init__(self, matrix: Matrix) -> None:
        self._starts, self._indices = matrix.indptr.tolist(), matrix.indices

    def __call__(self, row: int) -> list[int]:
        return self._indices[self._starts[row] : self._starts[row + 1]].tolist()


def _greedy(rows_of: _Lists, order: np.ndarray, height: int) -> np.ndarray:
    held, colours = [0] * height, [0] * len(order)
    for column in order.tolist():
        rows, taken = rows_of(column), 0
        for row in rows:
            taken |= held[row]
        colour = _first_free(taken)
        for row in rows:
            held[row] |= colour
        colours[column] = colour if rows else 0
    return _numbers(colours)


def _by_degree(pattern: Matrix) -> list[int]:
    return np.argsort(pattern.diagonal() - np.diff(pattern.indptr), kind="stable").tolist()


def _numbers(colours: list[int]) -> np.ndarray:
    return np.array([x.bit_length() - 1 for x in colours], np.int32)


def _first_free(taken: int) -> int:
    return ~taken & (taken + 1)
