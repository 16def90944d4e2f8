"""Derivatives of a matrix function along a line, by tapes and by mpmath."""

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support import modes


def noise(*shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return (real + 1j * imaginary if "complex" in str(dtype) else real).astype(dtype)


def unitary(n, dtype="float64", seed=0):
    return np.linalg.qr(noise(n, n, dtype=dtype, seed=seed + 10))[0]


def hermitian(values, dtype="float64"):
    q = unitary(len(values), "complex128" if "complex" in dtype else "float64")
    a = q * values @ q.conj().T
    return ((a + a.conj().T) / 2).astype(dtype)


def with_singular_values(values, m, n, dtype="float64"):
    wide, k = "complex128" if "complex" in dtype else "float64", len(values)
    return (unitary(m, wide)[:, :k] * values @ unitary(n, wide, seed=1)[:k]).astype(dtype)


def score(y):
    """A real loss that weighs every entry differently."""
    weights = noise(*y.shape, dtype=y.dtype.name, seed=5)
    return tf.reduce_sum(tf.math.real(y * np.conj(weights)))


def gradient(f, a):
    return modes.reverse(lambda a: score(f(a)))(tf.constant(a)).numpy()


def slopes(loss, t, count):
    """Derivatives 1 to `count` of a function of one number."""

    def with_value(count):
        if not count:
            return [loss(t)]
        with tf.GradientTape() as tape:
            tape.watch(t)
            lower = with_value(count - 1)
        return [*lower, modes.dense(tape.gradient(lower[-1], t), t)]

    return with_value(count)[1:]


def exact_slopes(f, a, e, count, dtype):
    """Those of the score of f(a + t e), by differences at 90 digits. `dtype` is that of f."""
    a, e = (mp.matrix(x.tolist()) for x in (a, e))

    def loss(t):
        y = f(a + t * e)
        y = np.array(y.tolist() if isinstance(y, mp.matrix) else y, object)
        weights = noise(*y.shape, dtype=dtype, seed=5)
        return sum(
            mp.re(x * w.conjugate().item()) for x, w in zip(y.flat, weights.flat, strict=True)
        )

    with mp.workdps(90):
        h = mp.mpf(10) ** -18
        at = {k: loss(k * h) for k in range(-2, 3)}
        stencils = [0, -1, 0, 1, 0], [0, 2, -4, 2, 0], [-1, 2, 0, -2, 1], [2, -8, 12, -8, 2]
        sums = (sum(c * at[k] for k, c in enumerate(row, -2)) for row in stencils[:count])
        return np.array([float(total / (2 * h**k)) for k, total in enumerate(sums, 1)])


class Line:
    """The score of f(a + t e), for a direction e of the size of `scale`."""

    def __init__(self, f, a, scale=1.0, e=None):
        self.f, self.a = f, np.asarray(a)
        self.e = noise(*self.a.shape, dtype=self.a.dtype, seed=3) * scale if e is None else e
        self.t = tf.zeros([], tf.as_dtype(self.a.dtype).real_dtype)

    def __call__(self, t):
        y = self.f(self.a + tf.cast(t, self.a.dtype) * self.e)
        self.dtype = y.dtype.name
        return score(y)

    def in_two_rows(self, t):
        """Shares that sum to the score, so that a Jacobian has something to vectorize."""
        return self(t) * np.array([0.25, 0.75])

    def check(self, exact, tolerances, run=lambda f: f):
        """One order for each relative tolerance."""
        found = run(lambda t: slopes(self, t, len(tolerances)))(self.t)
        expected = exact_slopes(exact, self.a, self.e, len(tolerances), self.dtype)
        sizes = np.maximum(abs(expected), abs(expected).max() * 1e-3) + 1e-300
        errors = abs(np.array(found) - expected) / sizes
        assert (errors <= tolerances).all(), f"errors {errors} in {expected}"


def of_eigenvalues(f):
    def exact(a):
        w, v = mp.eigh((a + a.H) / 2)
        return v * mp.diag([f(x) for x in w]) * v.H

    return exact


def of_singular_values(f):
    def exact(a):
        u, s, v = mp.svd(a)
        return u * mp.diag([f(x) for x in s]) * v

    return exact
