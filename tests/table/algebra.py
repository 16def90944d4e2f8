"""Matrix products, selections, casts and the fused derivative ops of TensorFlow's math module."""

import numpy as np
import tensorflow as tf

from tests.support.growth import DOZEN, normal, use
from tests.support.row import COMPLEX, REAL, Row, complex_uniform, uniform

ops = tf.raw_ops

FLAGS = [(False, False), (False, True), (True, False), (True, True)]
MASK = np.array([[True, False, True], [False, False, True]])
FUSED = ("TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad")


def with_every_flag(product):
    """The products of x [..., 1, 2] and y [..., 2, 3], transposed first where a flag says so."""

    def f(x, y):
        flipped = lambda m, flag: tf.einsum("...ij->...ji", m) if flag else m
        return tf.stack([product(flipped(x, a), flipped(y, b), a, b) for a, b in FLAGS])

    return f


@with_every_flag
def matmul(x, y, flip_x, flip_y):
    return ops.MatMul(a=x, b=y, transpose_a=flip_x, transpose_b=flip_y)


@with_every_flag
def sparse_matmul(x, y, flip_x, flip_y):
    return ops.SparseMatMul(a=x, b=y, transpose_a=flip_x, transpose_b=flip_y, a_is_sparse=True)


def batch_matmul(op, x_batch, y_batch):
    @with_every_flag
    def f(x, y, flip_x, flip_y):
        options = {"Tout": x.dtype} if op == "BatchMatMulV3" else {}
        return getattr(ops, op)(x=x, y=y, adj_x=flip_x, adj_y=flip_y, **options)

    def grow(count):
        side = 32 if count > DOZEN else 2
        options = {"Tout": tf.float32} if op == "BatchMatMulV3" else {}
        yield use(op, [normal(count // side**2, side, side), normal(1, side, side)], **options)

    args = [complex_uniform(*x_batch, 1, 2), complex_uniform(*y_batch, 2, 3)]
    return Row(op, f, args, dtypes=COMPLEX, grow=grow)


def select(x, y):
    rows = ops.Select(condition=MASK[:, 0], x=x, y=x * y)
    return ops.Select(condition=MASK, x=rows, y=x)


def large_select(count):
    yield use(
        "SelectV2", [normal(count), normal(count, seed=1)], condition=tf.constant(normal(count) > 0)
    )


def parts(z):
    return tf.math.real(tf.math.conj(z)) + 2 * tf.math.imag(ops.AddN(inputs=[z, -(z * z), z]))


def casts(x):
    z = ops.Cast(x=x, DstT=tf.complex128) * (0.5 + 2j)
    return ops.Cast(x=z * z, DstT=tf.float64)


def fused(names):
    return lambda y, dy: tf.stack([getattr(ops, name)(y=y, dy=dy) for name in names])


ROWS = [
    Row("MatMul", matmul, [complex_uniform(1, 2), complex_uniform(2, 3)], dtypes=COMPLEX),
    Row("SparseMatMul", sparse_matmul, [uniform(1, 2), uniform(2, 3)], dtypes=["float32"]),
    batch_matmul("BatchMatMul", [2], [2]),
    batch_matmul("BatchMatMulV2", [2, 1], [2]),
    batch_matmul("BatchMatMulV3", [], [2]),
    Row("Cross", tf.linalg.cross, [uniform(2, 3), uniform(2, 3, seed=1)], dtypes=REAL),
    Row("Select", select, [uniform(2, 3), uniform(3)], dtypes=REAL),
    Row(
        "SelectV2",
        lambda x, y: tf.where(MASK, x, y),
        [uniform(2, 1, 1), uniform(3)],
        dtypes=REAL,
        grow=large_select,
    ),
    Row(("Real", "Imag", "Conj", "Neg", "AddN"), parts, [complex_uniform(3)], dtypes=COMPLEX),
    Row("Cast", casts, [uniform(3)], dtypes=REAL),
    Row(FUSED, fused(FUSED), [uniform(3), uniform(3, seed=1)], "real", REAL),
    Row(
        (*FUSED, "InvGrad"),
        fused((*FUSED, "InvGrad")),
        [complex_uniform(2), complex_uniform(2, seed=1)],
        "complex",
        COMPLEX,
        skip={"xla": "XLA has no InvGrad, and its other kernels conjugate unlike the CPU's"},
    ),
]

WITHOUT_GRADIENT = {
    **dict.fromkeys(
        ("Floor", "Ceil", "Round", "Rint", "FloorDiv", "TruncateDiv"), "is piecewise constant"
    ),
    **dict.fromkeys(
        (
            *("Less", "LessEqual", "Greater", "GreaterEqual"),
            *("Equal", "NotEqual", "ApproximateEqual", "LogicalAnd", "LogicalOr", "LogicalNot"),
        ),
        "returns booleans",
    ),
}
