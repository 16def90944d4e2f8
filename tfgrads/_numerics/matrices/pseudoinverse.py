"""The pseudoinverse, with its derivatives at constant rank (Golub and Pereyra, 1973)."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.primitives.batched import attach_batched
from tfgrads._core.tensors.sparse import densify
from tfgrads._numerics.matrices.algebra import adjoint, as_row, dot, inner, is_wide, like, outer
from tfgrads._numerics.matrices.members import sparing
from tfgrads._numerics.matrices.singular_vectors import svd_pullback
from tfgrads._numerics.matrices.ties import reciprocal_unless


def pseudoinverse(a: tf.Tensor, value: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """X = `value(a)`, which decides the rank. Its derivatives are products of A and X alone."""
    pullback = lambda known, upstream: [_pullback(known[0], known[1], upstream[0])]
    return attach_batched(lambda a: [value(a)], [a], pullback, reads_outputs=True)[0]


@dataclasses.dataclass(frozen=True)
class Truncation:
    """A = U diag(s) Vᴴ, less the singular values that are dropped, which need not be small.

    That is A (I − P), where P projects on their right vectors. P is smooth at ties on either side
    of the cutoff. The factors must be the differentiable results of the decomposition.
    """

    s: tf.Tensor
    u: tf.Tensor
    v: tf.Tensor
    is_dropped: Callable[[], tf.Tensor]

    def inverse(self, a: tf.Tensor, known: tf.Tensor | None = None) -> tf.Tensor:
        """The pseudoinverse, which is computed unless it is `known`."""

        def compute(_: tf.Tensor) -> Tensors:
            inverted = lambda: like(reciprocal_unless(self.is_dropped(), self.s), self.v)
            return [outer(self.v * as_row(inverted()), self.u) if known is None else known]

        pullback = lambda ends, g: [self.pullback(ends[0], ends[1], densify(g[0]))]
        return attach(compute, [a], pullback, reads_outputs=True)[0]

    def pullback(self, a: tf.Tensor, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
        is_dropped = self.is_dropped()
        if tf.executing_eagerly() and not tf.reduce_any(is_dropped):
            return _pullback(a, x, g)
        dropped = self.v * as_row(like(is_dropped, self.v))
        image = dot(a, dropped)
        g_kept = _pullback(a - outer(image, dropped), x, g)
        g_image = dot(g_kept, dropped)
        g_v = -inner(a, g_image) - inner(g_kept, image)
        g_v -= dot(dropped, inner(dropped, g_v))  # P does not see them turn among themselves.
        upstream = tf.zeros_like(self.s), (tf.zeros_like(self.u), g_v)
        turned = svd_pullback(a, self.s, (self.u, self.v), *upstream)
        return g_kept - outer(g_image, dropped) + turned


def _pullback(a: tf.Tensor, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    if is_wide(a):
        pull = lambda a, x: adjoint(_tall_pullback(adjoint(a), adjoint(x), adjoint(g)))
    else:
        pull = lambda a, x: _tall_pullback(a, x, g)
    return sparing(pull, [a, x], [g])


def _tall_pullback(a: tf.Tensor, x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """(I − A X) Gᴴ X Xᴴ + Xᴴ X Gᴴ (I − X A) − Xᴴ G Xᴴ, with no product larger than A."""
    shared = outer(x, g)
    # Each projection comes first, so that no product holds X three times and overflows.
    left, right = adjoint(g) - dot(a, shared), shared - dot(shared, dot(x, a))
    return dot(left, outer(x, x)) + inner(x, right - outer(g, x))
