"""A row's loss and its gradients of any order.

The loss is Re⟨w, y⟩ + Σ c |y|² / 2 over the outputs y, so even a linear op has a second derivative.
Order k + 1 is the gradient of order k's inner product with a fixed direction. Both enter as
upstream gradients, which keeps the graphs, and so tracing and compiling, small.
"""

import functools

import numpy as np
import tensorflow as tf

from tests.support.modes import dense
from tests.support.row import uniform


def weights(like, seed):
    """Fixed values in the static shape and dtype of an eager tensor."""
    real, imaginary = (uniform(*like.shape, low=-1, high=1, seed=seed + k) for k in (0, 50))
    values = real + 1j * imaginary if like.dtype.is_complex else real
    return np.asarray(values).astype(like.dtype.as_numpy_dtype)


def products(left, right):
    """The terms of the real inner product of two lists of values, in double precision."""
    pairs = zip(left, right, strict=True)
    return np.concatenate([np.ravel((wide(a) * np.conj(wide(b))).real) for a, b in pairs])


def wide(x):
    x = np.asarray(x.numpy() if tf.is_tensor(x) else x)
    return x.astype(complex if x.dtype.kind == "c" else float)


def on_tape(f, args):
    """Pull back: `f(*args)` gives outputs, their upstream gradients, and something to pass on."""
    with tf.GradientTape() as tape:
        tape.watch(args)
        outputs, upstream, extra = f(*args)
    upstream = list(map(tf.convert_to_tensor, upstream))
    return list(map(dense, tape.gradient(outputs, list(args), upstream), args)), extra


def in_graph(f, args):
    outputs, upstream, extra = f(*args)
    upstream = list(map(tf.convert_to_tensor, upstream))
    return list(map(dense, tf.compat.v1.gradients(outputs, list(args), upstream), args)), extra


class Problem:
    def __init__(self, row):
        self.row, self.args = row, row.tensors()
        self.values = row.outputs(*self.args)
        self.weights = [weights(y, seed=1 + 7 * i) for i, y in enumerate(self.values)]
        self.curvatures = [(abs(w) / 2).astype(w.dtype) for w in self.weights]
        self.directions = [weights(x, seed=2 + i) for i, x in enumerate(self.args)]
        self.is_double = all(x.dtype.real_dtype == tf.float64 for x in self.args + self.values)
        self.eps = np.finfo("float64" if self.is_double else "float32").eps

    def upstream(self, outputs):
        """The loss's gradient in the outputs."""
        return [y * c + w for y, c, w in zip(outputs, self.curvatures, self.weights, strict=True)]

    def orders(self, count, differentiate=on_tape):
        """A function of the arguments, then maybe the integers, that gives orders 1 to `count`."""

        def gradients(*tensors):
            def pulled_back(*args):
                if count > 1:
                    lower = self.orders(count - 1, differentiate)(*args, *integers)
                    return lower[-1], self.directions, lower
                outputs = self.row.outputs(*args, *integers)
                return outputs, self.upstream(outputs), []

            args, integers = tensors[: len(self.args)], tensors[len(self.args) :]
            highest, lower = differentiate(pulled_back, args)
            return [*lower, highest]

        return gradients

    def pullback(self, upstream, args=None):
        """The gradients for a fixed upstream gradient."""
        return on_tape(lambda *x: (self.row.outputs(*x), upstream, None), args or self.args)[0]

    def moved(self, step, directions=None):
        pairs = zip(self.args, directions or self.directions, strict=True)
        return [tf.constant(x.numpy() + step * v, x.dtype) for x, v in pairs]

    @functools.cached_property
    def expected(self):
        """Orders 1 and 2 in eager reverse mode, which the other modes must match."""
        return self.orders(1 if self.row.corner else 2)(*self.args)
