"""The entries of a pattern, from a few products of the Jacobian with vectors of zeros and ones."""

import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.placement import is_compiling, stored
from tfgrads._core.tensors.selection import keep_where
from tfgrads._transforms.rows.mapping import map_rows
from tfgrads._transforms.sparsity import colouring, patterns
from tfgrads._transforms.sparsity.patterns import Matrix

_MOST_HELD = 2**26  # Of the products' numbers. Past this, each gives up its entries at once.
# So many seeds are a constant, whose slices and shifts XLA computes only once.
_MOST_FOLDED = 2**20


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Passes in one mode. Each seeds the inputs, or in reverse the outputs, of one colour.

    Attributes:
        entries: whether it gives each,
        passes, places: and the product and the element that hold those.
    """

    is_forward: bool
    colours: np.ndarray
    entries: np.ndarray
    passes: np.ndarray
    places: np.ndarray

    @property
    def count(self) -> int:
        return colouring.count(self.colours)

    def values(self, trace: Trace, shape: tuple[int, int], unrolled: bool) -> tf.Tensor:
        [seeded] = trace.inputs if self.is_forward else trace.outputs
        colours, size = outside(self.colours), shape[not self.is_forward]

        seeds = None
        if is_compiling() and self.count * len(self.colours) <= _MOST_FOLDED:
            seeds = tf.constant(self.colours == np.arange(self.count)[:, None], seeded.dtype)

        def product(k: Any) -> tf.Tensor:
            seed = (
                tf.cast(tf.equal(colours, k), seeded.dtype)
                if seeds is None
                else tf.gather(seeds, k)
            )
            [found] = (trace.pushforward if self.is_forward else trace.pullback)([seed])
            return tf.reshape(found, [size])

        if self.count * size <= max(_MOST_HELD, 4 * len(self.places)):
            [products] = map_rows(lambda k: [product(k)], self.count, unrolled=unrolled)
            return tf.gather(
                stored(tf.reshape(products, [-1])), outside(self.passes * size + self.places)
            )
        passes, places = outside(self.passes), outside(self.places)
        own = lambda k: [keep_where(tf.equal(passes, k), tf.gather(product(k), places))]
        return map_rows(own, self.count, summed=True, unrolled=unrolled)[0]


@dataclasses.dataclass(frozen=True)
class Compression:
    """A pattern, and the fewest passes that were found for it. Equal patterns compare equal.

    Attributes:
        is_symmetric: whether the values are, as a Hessian's.
        may_go_forward: whether the gradient can be transposed.
    """

    pattern: Matrix = dataclasses.field(compare=False)
    digest: bytes
    is_symmetric: bool
    may_go_forward: bool

    @classmethod
    def of(cls, pattern: Matrix, is_symmetric: bool, may_go_forward: bool) -> "Compression":
        pattern = pattern.sorted_indices()
        digest = hashlib.sha256(pattern.indptr)
        digest.update(pattern.indices)
        return cls(pattern, digest.digest(), is_symmetric, may_go_forward)

    @property
    def coordinates(self) -> np.ndarray:
        return np.stack(_coordinates(self.pattern), 1, dtype=np.int64)

    @functools.cached_property
    def indices(self) -> tf.Tensor:
        """As a `tf.SparseTensor` holds them."""
        return outside(self.coordinates)

    @functools.cached_property
    def sweeps(self) -> list[Sweep]:
        pattern = self.pattern
        if not pattern.nnz:
            return []
        if self.is_symmetric:
            return [_symmetric(pattern)]
        ways = _ways(pattern) if self.may_go_forward else [(0, np.zeros(pattern.nnz, bool))]
        best: list[Sweep] = []
        for least, goes_forward in sorted(ways, key=lambda way: way[0]):
            if not best or least < _total(best):
                shares = {mode: goes_forward == mode for mode in (True, False)}
                found = [_sweep(pattern, mode, own) for mode, own in shares.items() if own.any()]
                best = min(best or found, found, key=_total)
        return best

    @property
    def passes(self) -> int:
        return _total(self.sweeps)

    def values(self, trace: Trace, *, unrolled: bool = False) -> tf.Tensor:
        """The entries of the Jacobian of a trace from one vector to another, in row-major order.

        `unrolled` is as in `map_rows`.
        """
        try:
            found = [sweep.values(trace, self.pattern.shape, unrolled) for sweep in self.sweeps]
        except LookupError:  # Forward mode differentiates the gradient, which reverse need not.
            if not any(sweep.is_forward for sweep in self.sweeps):
                raise
            return dataclasses.replace(self, may_go_forward=False).values(trace, unrolled=unrolled)
        if len(found) < 2:
            return found[0] if found else trace.outputs[0][:0]
        order = np.argsort(np.concatenate([np.flatnonzero(sweep.entries) for sweep in self.sweeps]))
        return tf.gather(tf.concat(found, 0), outside(order))


def outside(array: np.ndarray) -> tf.Tensor:
    """A constant that graphs capture, and so do not copy."""
    with tf.init_scope():
        return tf.constant(array)


def _coordinates(pattern: Matrix) -> tuple[np.ndarray, np.ndarray]:
    rows = np.repeat(np.arange(pattern.shape[0], dtype=np.int32), np.diff(pattern.indptr))
    return rows, pattern.indices.astype(np.int32, copy=False)


def _total(sweeps: list[Sweep]) -> int:
    return sum(sweep.count for sweep in sweeps)


def _ways(pattern: Matrix) -> list[tuple[int, np.ndarray]]:
    """Which entries might go forward, each after the fewest passes that this could take.

    That is all or none, or all but those of a few long rows, or those of a few long columns.
    """
    rows, columns = _coordinates(pattern)
    lengths, heights = np.diff(pattern.indptr), np.bincount(columns)
    ways = [(lengths.max(), np.ones(pattern.nnz, bool))]
    if pattern.shape[0] != pattern.shape[1] or (pattern != pattern.T).nnz:
        ways.append((heights.max(), np.zeros(pattern.nnz, bool)))
    for sizes, lines, is_forward in ((lengths, rows, False), (heights, columns, True)):
        longest = np.sort(sizes)[::-1]
        apart = int(np.argmin(np.arange(len(longest)) + longest))
        if 4 * (least := apart + longest[apart]) < min(lengths.max(), heights.max()):
            ways.append((least, (sizes[lines] > longest[apart]) == is_forward))
    return ways


def _sweep(pattern: Matrix, is_forward: bool, is_own: np.ndarray) -> Sweep:
    """For the entries of whole rows or whole columns, or for all the others."""
    places, seeded = _coordinates(pattern)[:: 1 if is_forward else -1]
    matrix = pattern if is_forward else pattern.T.tocsr()
    if not is_own.all():  # An entry counts too if its row is read and its column is seeded.
        counts = np.isin(places, places[is_own]) & np.isin(seeded, seeded[is_own])
        matrix = patterns.entries(places[counts], seeded[counts], matrix.shape)
        places, seeded = places[is_own], seeded[is_own]
    colours = colouring.of_columns(matrix)
    return Sweep(is_forward, colours, is_own, colours[seeded], places)


def _symmetric(pattern: Matrix) -> Sweep:
    """An entry is read in its own row or in its mirror image's, where its colour stands alone."""
    rows, columns = _coordinates(pattern)
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)

    def read(colours: np.ndarray) -> Sweep:
        shape = len(colours), colouring.count(colours)
        tally = Matrix((np.ones(len(rows), np.int32), (rows, colours[columns])), shape)
        in_low, in_high = tally[low, colours[high]] == 1, tally[high, colours[low]] == 1
        is_needed = np.zeros(shape[1], bool)
        is_needed[colours[high[~in_high]]] = is_needed[colours[low[~in_low | (low == high)]]] = True
        in_low &= (
            ~in_high
            | is_needed[colours[high]]
            | ~is_needed[colours[low]] & (colours[high] < colours[low])
        )
        seeded, places = np.where(in_low, high, low), np.where(in_low, low, high)
        is_used = np.bincount(colours[seeded], minlength=shape[1] + 1) > 0
        colours = np.where(is_used, np.cumsum(is_used, dtype=np.int32) - 1, -1)[colours]
        return Sweep(False, colours, np.ones(len(rows), bool), colours[seeded], places)

    ways = colouring.of_ranked_stars, colouring.of_stars
    return min((read(way(pattern)) for way in ways), key=lambda sweep: sweep.count)
