"""A function of singular values as one of eigenvalues.

The Hermitian [[0, A], [Aᴴ, 0]] has the eigenvalues ±s, and zeros if A is not square. Extended to an
odd function, f of it holds U f(s) Vᴴ in its corner (Hawkins and Ben-Israel, 1973).
"""

import dataclasses
import math

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import Size, are_known
from tfgrads._numerics.matrices.algebra import dot, inner, like, size
from tfgrads._numerics.matrices.spectral import Frame, Spectrum


class SingularSpectrum(Spectrum):
    def frame(self, along: Tensors) -> Frame:
        """The dilation's eigenvectors, with only those null vectors that the directions reach."""
        u, v, s = self.left, self.right, self.values
        more_u = _beyond(u, [dot(e, v) for e in along])
        more_v = _beyond(v, [inner(e, u) for e in along])
        p, q = size(more_u), size(more_v)
        padded = lambda x, before, after: tf.pad(x, [[0, 0], [0, 0], [before, after]])
        u, v = (x * like(math.sqrt(0.5), x) for x in (u, v))
        left = tf.concat([u, padded(more_u, 0, q), tf.reverse(u, [2])], 2)
        right = tf.concat([-v, padded(more_v, p, 0), tf.reverse(v, [2])], 2)
        nodes = tf.concat([tf.pad(-s, [[0, 0], [0, p + q]]), tf.reverse(s, [1])], 1)
        return _Dilated(nodes, left, right, size(s), p + q)


@dataclasses.dataclass(frozen=True)
class _Dilated(Frame):
    """The frame whose nodes are −s, some zeros, and s.

    f is not sampled at those zeros, so its odd derivatives at the smallest s stand in. They matter
    only if that s is 0 too.
    """

    rank: Size
    zeros: Size

    def at_nodes(self, samples: Tensors) -> Tensors:
        def extended(order: int, x: tf.Tensor) -> tf.Tensor:
            at_zero = tf.tile(x[-1:] if order % 2 else tf.zeros_like(x[-1:]), [self.zeros, 1])
            return tf.concat([x if order % 2 else -x, at_zero, tf.reverse(x, [0])], 0)

        return [extended(order, tf.transpose(x)) for order, x in enumerate(samples)]

    def from_nodes(self, shares: Tensors) -> Tensors:
        def folded(order: int, x: tf.Tensor) -> tf.Tensor:
            below, at_zero, above = tf.split(x, [self.rank, self.zeros, self.rank])
            if not order % 2:
                return tf.reverse(above, [0]) - below
            last = tf.one_hot([self.rank - 1], self.rank, axis=0, dtype=x.dtype)
            return tf.reverse(above, [0]) + below + last * tf.reduce_sum(at_zero, 0)

        # A direction stands in both corners, but the result is read from one.
        return [tf.transpose(folded(order, x)) * like(0.5, x) for order, x in enumerate(shares)]

    def inward(self, e: tf.Tensor) -> tf.Tensor:
        return super().inward(e) * like(2, e)


def _beyond(basis: tf.Tensor, images: Tensors) -> tf.Tensor:
    """Orthonormal columns outside the basis that, with it, span the images."""
    rows, k = size(basis, -2), size(basis)
    if are_known(rows, k) and rows == k:
        return basis[..., :0]
    return tf.linalg.qr(tf.concat([basis, *images], -1))[0][..., k:]
