"""Functions of eigenvalues or singular values, and their derivatives to third order at ties.

In the eigenbasis, the k-th derivative of f(A) along E₁, …, Eₖ is (Daleckii and Krein, 1965)

    Σ f[w_i₀, …, w_iₖ] E₁[i₀, i₁] ⋯ Eₖ[iₖ₋₁, iₖ],   over the inner indices and the orders of the E,

which never divides by a gap. It is linear in the samples of f and its derivatives at the
eigenvalues, and gradients reach what f closes over through them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import LinearMap, Tensors, link, localize
from tfgrads._core.primitives.batched import relinked_in_batches, without_gradient
from tfgrads._core.rules.absorbing import times
from tfgrads._core.tensors.dimensions import dimensions, folded, reshape
from tfgrads._numerics.matrices import algebra, differences
from tfgrads._numerics.matrices.algebra import as_column, as_row, dot, like, outer, size
from tfgrads._numerics.matrices.differences import HIGHEST_ORDER, DividedDifferences

_RULE_DROPPED = (
    "tfgrads.linalg cannot be differentiated where TensorFlow has dropped its rule, as in a loaded "
    "SavedModel past the first order"
)


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """Constants: A = left · diag(values) · rightᴴ, and f's samples at the values, for a batch.

    `health` is 1 for each member, or NaN if an identity stood in for it.
    """

    values: tf.Tensor
    left: tf.Tensor
    right: tf.Tensor
    reference: Tensors
    health: tf.Tensor

    @property
    def fields(self) -> list[Any]:
        return list(vars(self).values())

    def localized(self) -> "Spectrum":
        return type(self)(*tf.nest.map_structure(localize, self.fields))

    def frame(self, along: Tensors) -> "Frame":
        """The Hermitian problem whose derivatives along these directions are the ones wanted."""
        return Frame(self.values, self.left, self.right)

    def derivative(self, samples: Tensors, along: Tensors) -> tf.Tensor:
        if not along:
            return outer(self.left * as_row(like(samples[0] * self.health, self.left)), self.right)
        frame = self.frame(along)
        nodes, reference = self._known(frame, len(along))
        table = differences.table(nodes, *reference, *frame.at_nodes(samples), order=len(along))
        paths = frame.paths(along)
        table = tf.reshape(like(tf.transpose(table) * self.health, paths), tf.shape(paths))
        terms = times(table, paths)
        total = terms if len(along) == 1 else tf.reduce_sum(terms, 2)
        return algebra.from_bases(frame.left, total, frame.right)

    def in_samples(self, g: tf.Tensor, along: Tensors) -> Tensors:
        """The transpose of `derivative`, as a map of the samples."""
        count, real = len(self.reference), tf.math.real
        if not along:
            weights = real(tf.reduce_sum(tf.math.conj(self.left) * dot(g, self.right), -2))
            return [times(self.health, weights), *[tf.zeros_like(weights)] * (count - 1)]
        frame = self.frame(along)
        paths, closing = frame.paths(along), tf.math.conj(frame.inward(g))
        loops = real(paths * (closing if len(along) == 1 else tf.expand_dims(closing, 2)))
        loops = tf.reshape(loops, [size(loops, 0), size(frame.nodes) ** (len(along) + 1)])
        table = DividedDifferences(*self._known(frame, len(along)), len(along))
        shares = table.transposed(tf.transpose(loops), count)
        return [times(self.health, x) for x in frame.from_nodes(shares)]

    def _known(self, frame: "Frame", order: int) -> tuple[tf.Tensor, Tensors]:
        """The nodes and the reference samples, which must reach to this order."""
        if order >= len(self.reference):
            highest = len(self.reference) - 1
            cause = "" if highest == HIGHEST_ORDER else f", as f had only {highest} at the call"
            raise NotImplementedError(
                f"a matrix function has no derivative of order {order} in the matrix{cause}"
            )
        return tf.transpose(frame.nodes), frame.at_nodes(self.reference)


@dataclasses.dataclass(frozen=True)
class Frame:
    """The eigenvalues and eigenvectors of a Hermitian matrix, and the way into their basis."""

    nodes: tf.Tensor
    left: tf.Tensor
    right: tf.Tensor

    def at_nodes(self, samples: Tensors) -> Tensors:
        return [tf.transpose(x) for x in samples]

    def from_nodes(self, shares: Tensors) -> Tensors:
        """The transpose of `at_nodes`."""
        return [tf.transpose(x) for x in shares]

    def inward(self, e: tf.Tensor) -> tf.Tensor:
        return algebra.hermitian_part(algebra.into_bases(self.left, e, self.right))

    def paths(self, along: Tensors) -> tf.Tensor:
        """Σ E₁[i₀, i₁] ⋯ Eₖ[iₖ₋₁, iₖ] over the orders, with the inner indices in one axis."""
        steps = list(map(self.inward, along))
        if len(steps) == 1:
            return steps[0]
        batch, n = size(self.nodes, 0), size(self.nodes)

        def chained(order: Sequence[tf.Tensor]) -> tf.Tensor:
            path = order[0]
            for k, step in enumerate(order[1:], 2):
                path = tf.reshape(as_column(path) * tf.expand_dims(step, 1), [batch, n**k, n])
            return path

        total = functools.reduce(tf.add, map(chained, itertools.permutations(steps)))
        return tf.reshape(total, [batch, n, n ** (len(steps) - 1), n])


def derivative(
    spectrum: Spectrum, a: tf.Tensor, samples: Tensors, along: Tensors = (), known: Tensors = ()
) -> tf.Tensor:
    """Dᵏf(A)[E₁, …, Eₖ], which is computed unless it is `known`.

    f(A) is the gradient of a potential, so ⟨G, Dᵏf(A)[E₁, …, Eₖ]⟩ is symmetric in G and the E.
    """
    spectrum = spectrum.localized()
    a, samples, along = tf.nest.map_structure(localize, (a, samples, along))

    def moving(kept: Tensors) -> tuple[LinearMap, LinearMap]:
        either_way = lambda e: [derivative(spectrum, a, samples, [*kept, e])]
        return either_way, either_way

    backward = lambda g: _in_samples(spectrum, a, g, along)
    forward = lambda *changes: [derivative(spectrum, a, changes, along)]
    routes = [*_matrix_routes(moving, a, along), (samples, backward, forward)]
    compute = lambda: known or [spectrum.derivative(samples, along)]
    again = lambda *arguments: [derivative(*arguments)]
    return _linked(compute, routes, again, spectrum, a, samples, along)[0]


def _in_samples(
    spectrum: Spectrum, a: tf.Tensor, g: tf.Tensor, along: Tensors, known: Tensors = ()
) -> Tensors:
    spectrum = spectrum.localized()
    a, every = tf.nest.map_structure(localize, (a, [*along, g]))

    def moving(kept: Tensors) -> tuple[LinearMap, LinearMap]:
        backward = lambda *samples: [derivative(spectrum, a, samples, kept)]
        return backward, lambda e: _in_samples(spectrum, a, e, kept)

    *along, g = every
    compute = lambda: known or spectrum.in_samples(g, along)
    return _linked(compute, _matrix_routes(moving, a, every), _in_samples, spectrum, a, g, along)


def _matrix_routes(moving: Callable[[Tensors], Any], a: tf.Tensor, along: Tensors) -> list[Any]:
    """A change in A is one more direction, and a change in a direction takes its place."""
    replacing = (([e], *moving([*along[:i], *along[i + 1 :]])) for i, e in enumerate(along))
    return [([a], *moving(along)), *replacing]


def _linked(
    compute: Callable[[], Tensors],
    routes: Sequence[Any],
    again: Callable[..., Tensors],
    spectrum: Spectrum,
    a: tf.Tensor,
    *others: Any,
) -> Tensors:
    """`compute()`, linked to its inputs by each route: (inputs, pullback, pushforward).

    With separate links, only the routes that are differentiated run, so no higher order is needed.
    `again(spectrum, a, *others, values)` makes the same links for a larger batch.
    """
    sources = [spectrum.fields, a, *others]

    def in_one_batch(values: Tensors, batches: Tensors) -> Tensors:
        fields, *rest = tf.nest.pack_sequence_as(sources, list(map(folded, batches)))
        linked = again(type(spectrum)(*fields), *rest, list(map(folded, values)))
        return [reshape(y, dimensions(x)) for x, y in zip(values, linked, strict=True)]

    with _internals.stop_recording():
        guarded = only_by_rule(compute(), a)
        values = relinked_in_batches(guarded, tf.nest.flatten(sources), in_one_batch)
    shares = [y for route in routes for y in link(values, *route)]
    count = len(values)
    gathered = lambda *tangents: [tf.add_n(tangents[i::count]) for i in range(count)]
    return link(values, shares, lambda *upstream: upstream * len(routes), gathered)


def only_by_rule(values: Tensors, a: tf.Tensor) -> list[tf.Tensor]:
    """Values made from A by ops whose own gradient is wrong at ties, and must raise if reached."""
    if tf.executing_eagerly():
        return list(values)
    return tf.identity_n([*values, without_gradient(a, _RULE_DROPPED)])[:-1]
