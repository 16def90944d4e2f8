"""`tf.linalg`. Ties, singular matrices and extreme scales are in tests/rules/linalg."""

import functools

import numpy as np
import tensorflow as tf

from tests.support.row import (
    COMPLEX,
    Constrained,
    Row,
    Tolerance,
    complex_uniform,
    positive_definite,
    uniform,
)

la = tf.linalg
NO_XLA = {"xla": "the forward op does not compile"}
ITERATIVE = Tolerance(1e-4, "XLA's solver stops at a residual of 1e-6", ["xla"])
MANY = (4096, 16, 16)


def dominant(*shape, draw=uniform):
    """Well-conditioned matrices, with eigenvalues in the right half plane."""
    spread = np.eye(*shape[-2:]) * np.linspace(1, 2, shape[-1]) * shape[-1]
    return Constrained(
        draw(*shape) - 1 + spread, lambda x: x, functools.partial(dominant, draw=draw)
    )


def bands(*shape, main, draw=uniform):
    value = draw(*shape)
    value[..., main, :] += 4
    return Constrained(value, lambda x: x, functools.partial(bands, main=main, draw=draw))


def projectors(vectors):
    return vectors[..., :, None, :] * tf.math.conj(vectors[..., None, :, :])


def paired(s, u, v):
    return s, u[..., :, None, :] * tf.math.conj(v[..., None, :, :])


def complete(s, u, v):
    rest = u[..., 2:]
    return *paired(s, u[..., :2], v), tf.matmul(rest, rest, adjoint_b=True)


def values_and_projectors(w, v):
    return w, projectors(v)


def least_squares(fast):
    return lambda a, b, weight: tf.raw_ops.MatrixSolveLs(
        matrix=a, rhs=b, l2_regularizer=tf.cast(weight, tf.float64), fast=fast
    )


def raw_solve(op, **attributes):
    return lambda a, b: op(matrix=a, rhs=b, **attributes)


def tridiagonal(a, b):
    return tf.raw_ops.TridiagonalSolve(diagonals=a, rhs=b, partial_pivoting=False)


z = functools.partial(dominant, draw=complex_uniform)
complex_row = functools.partial(Row, dtypes=COMPLEX, skip=NO_XLA)
complex_corner = functools.partial(complex_row, label="complex", corner=True)
triangular = functools.partial(raw_solve, tf.raw_ops.MatrixTriangularSolve)
banded = functools.partial(raw_solve, tf.raw_ops.BandedTriangularSolve)
full_qr = functools.partial(la.qr, full_matrices=True)

ROWS = [
    complex_row("MatrixDeterminant", la.det, [z(2, 2, 2)], grow=[MANY]),
    complex_row("LogMatrixDeterminant", la.slogdet, [z(2, 2, 2)], grow=[MANY]),
    Row("Cholesky", la.cholesky, [positive_definite(2, 2, 2)], grow=[MANY]),
    Row("MatrixInverse", la.inv, [dominant(2, 2, 2)], grow=[MANY]),
    complex_corner("MatrixInverse", lambda a: la.inv(a, adjoint=True), [z(2, 2)]),
    complex_row(
        "MatrixSolve",
        raw_solve(tf.raw_ops.MatrixSolve, adjoint=True),
        [z(2, 2), complex_uniform(2, 1)],
        grow=[MANY, MANY],
    ),
    Row(
        "MatrixTriangularSolve",
        triangular(),
        [dominant(1, 2, 2), uniform(2, 2, 1)],
        grow=[MANY, MANY],
    ),
    complex_corner(
        "MatrixTriangularSolve",
        triangular(lower=False, adjoint=True),
        [z(2, 3, 3), complex_uniform(3, 2)],
    ),
    Row(
        "BandedTriangularSolve",
        banded(),
        [bands(2, 3, main=0), uniform(2, 3, 1)],
        skip=NO_XLA,
        grow=[(256, 4, 256), (256, 256, 4)],
    ),
    complex_corner(
        "BandedTriangularSolve",
        banded(lower=False, adjoint=True),
        [bands(2, 3, 4, main=2, draw=complex_uniform), complex_uniform(2, 4, 2)],
    ),
    complex_row(
        "TridiagonalSolve",
        tridiagonal,
        [bands(3, 3, main=1, draw=complex_uniform), complex_uniform(3, 1)],
        grow=[(256, 3, 1024), (256, 1024, 2)],
    ),
    complex_corner(
        "TridiagonalMatMul",
        lambda a, b: la.tridiagonal_matmul(a, b),
        [complex_uniform(3, 4), complex_uniform(4, 2)],
        skip=NO_XLA | {"unranked": "the forward function needs the rank"},
    ),
    Row(
        "MatrixSolveLs",
        least_squares(fast=True),
        [dominant(3, 2), uniform(3, 1), 0.5],
        skip=NO_XLA,
        grow=[(2048, 32, 16), (2048, 32, 4), ()],
    ),
    complex_corner(
        "MatrixSolveLs", least_squares(fast=True), [z(2, 2, 3), complex_uniform(2, 2, 2), 0.5]
    ),
    complex_corner(
        "MatrixSolveLs",
        least_squares(fast=False),
        [z(2, 3), complex_uniform(2, 2), 0.5],
        label="minimum-norm",
    ),
    Row("Qr", la.qr, [dominant(3, 2)], grow=[MANY]),
    complex_corner("Qr", full_qr, [z(2, 4, 2)], label="full"),
    complex_corner("Qr", la.qr, [z(2, 3)], label="wide"),
    complex_row("Lu", la.lu, [complex_uniform(2, 3, 3)], grow=[MANY]),
    Row(
        "SelfAdjointEigV2",
        la.eigh,
        [positive_definite(3, 3)],
        gauge_free=values_and_projectors,
        tolerance=ITERATIVE,
        grow=[MANY],
    ),
    complex_corner("SelfAdjointEigV2", la.eigh, [z(2, 3, 3)], gauge_free=values_and_projectors),
    complex_row("Eig", la.eig, [z(2, 2)], gauge_free=values_and_projectors, grow=[MANY]),
    complex_row("Svd", la.svd, [z(3, 2)], gauge_free=paired, grow=[MANY]),
    Row(
        "Svd",
        functools.partial(la.svd, full_matrices=True),
        [dominant(2, 4, 2)],
        "full",
        gauge_free=complete,
        skip={"xla": "it takes seconds to compile; the polar factor's test does that once"},
        corner=True,
    ),
    complex_row("MatrixSquareRoot", la.sqrtm, [z(2, 2)], grow=[(1024, 8, 8)]),
    complex_row("MatrixLogarithm", la.logm, [z(2, 2)], grow=[(1024, 8, 8)]),
]
