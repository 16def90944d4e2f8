"""Stacking products and solves, so that all the rows make one large call to the kernel."""

import string
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import dimensions, folded, product, reshape
from tfgrads._core.tensors.placement import is_on_cpu
from tfgrads._core.tensors.xla import is_compiling
from tfgrads._transforms.rows.stack import Stack, constant, count_of, repeated, stacks
from tfgrads._transforms.steps import Step

_MOST_KERNELS = 256
_LARGE_PRODUCT = 2**22  # From so many multiplications on, a batched kernel is the slower one.


@stacks("MatMul", "BatchMatMulV2")
def matmul(step: Step, a: Any, b: Any) -> tf.Tensor | None:
    names = ("transpose_a", "transpose_b") if step.type == "MatMul" else ("adj_x", "adj_y")
    flip_a, flip_b = (step.attributes[name] for name in names)
    if None in (a.shape.rank, b.shape.rank):
        return None
    is_adjoint = step.type != "MatMul" and step.outputs[0].dtype.is_complex
    if not is_adjoint and not isinstance(b, Stack) and b.shape.rank == 2:
        return _times_matrix(a, flip_a, b, flip_b)
    if not is_adjoint and not isinstance(a, Stack) and a.shape.rank == 2:
        # One tall product, even with two transposes, beats a wide one and a batch of small ones.
        return _flipped(_times_matrix(b, not flip_b, a, not flip_a))
    work = (step.outputs[0].shape.num_elements() or 0) * (a.shape[-2 if flip_a else -1] or 0)
    if step.type == "MatMul" and work >= _LARGE_PRODUCT and _suits_one_by_one(a):
        return _one_by_one(step, a, b)
    rank = step.outputs[0].shape.rank
    a, b = (x.of_rank(rank, compact=False) if isinstance(x, Stack) else x for x in (a, b))
    if is_adjoint:
        return tf.matmul(a, b, adjoint_a=flip_a, adjoint_b=flip_b)
    if a.shape[-2 if flip_a else -1] == 1:  # Outer products.
        return tf.multiply(_flipped(a) if flip_a else a, _flipped(b) if flip_b else b)
    return tf.matmul(a, b, transpose_a=flip_a, transpose_b=flip_b)


def _times_matrix(a: Stack, flip_a: bool, matrix: tf.Tensor, flip: bool) -> tf.Tensor:
    inner = -2 if flip_a else -1
    is_compact = a.compact.shape[inner] == a.shape[inner]
    values = a.compact if is_compact else a.values
    values = _flipped(values) if flip_a else values
    *outer, size = dimensions(values)
    if a.pick and is_compact and values.shape[1:-1].num_elements() == 1:
        result = a.pick(tf.transpose(matrix) if flip else matrix)
    else:
        result = tf.matmul(reshape(values, [product(outer), size]), matrix, transpose_b=flip)
    return reshape(result, [*outer, dimensions(matrix)[0 if flip else 1]])


def _flipped(x: tf.Tensor) -> tf.Tensor:
    """The transposed matrices, without a copy if they are vectors."""
    if 1 not in x.shape[-2:].as_list():
        return tf.linalg.matrix_transpose(x)
    *batch, rows, columns = dimensions(x)
    return reshape(x, [*batch, columns, rows])


@stacks("Einsum")
def einsum(step: Step, *operands: Any) -> tf.Tensor:
    equation = step.attributes["equation"].decode()
    row = next(letter for letter in string.ascii_letters if letter not in equation)
    given, result = equation.split("->")
    pairs = list(zip(given.split(","), operands, strict=True))
    given = ",".join(row * isinstance(x, Stack) + axes for axes, x in pairs)
    values = [x.values if isinstance(x, Stack) else x for x in operands]
    return step.run(values, equation=f"{given}->{row}{result}")[0]


@stacks("MatrixTriangularSolve", "MatrixSolve")
def solve(step: Step, matrix: Any, right: Any) -> tf.Tensor | None:
    """The rows become more columns, so that the matrix is neither copied nor factored again."""
    if matrix.shape.rank != right.shape.rank:
        return None
    if isinstance(matrix, Stack) or matrix.shape.rank != 2:
        return step.run([repeated(x, count_of([matrix, right])) for x in (matrix, right)])[0]
    count, size, columns = dimensions(right.values)
    wide = reshape(tf.transpose(right.values, [1, 0, 2]), [size, count * columns])
    return tf.transpose(reshape(step.run([matrix, wide])[0], [size, count, columns]), [1, 0, 2])


@stacks("Conv2DBackpropFilter")
def convolution_in_kernel(step: Step, images: Any, sizes: Any, g: Any) -> tf.Tensor | None:
    """Each row's patches times its gradient, or on a CPU, a kernel for each row."""
    shape, padding = constant(sizes), step.attributes["padding"].decode()
    if not (isinstance(images, Stack) and isinstance(g, Stack) and shape):
        return None
    if _suits_one_by_one(g):
        return _one_by_one(step, images, sizes, g)
    is_plain = step.attributes["data_format"] == b"NHWC" and images.shape[-1] == shape[2]
    if not is_plain or padding == "EXPLICIT":
        return None
    window, strides, rates = [1, *shape[:2], 1], *map(step.attributes.get, ("strides", "dilations"))
    patches = tf.image.extract_patches(folded(images.values), window, strides, rates, padding)
    count, *places, channels = dimensions(g.values)
    patches = reshape(patches, [count, product(places), product(shape[:3])])
    flat = reshape(g.values, [count, product(places), channels])
    return reshape(tf.matmul(patches, flat, transpose_a=True), [count, *shape])


def _suits_one_by_one(x: Stack) -> bool:
    is_short = isinstance(x.count, int) and x.count <= _MOST_KERNELS
    return is_short and is_on_cpu(x.compact) and not is_compiling()


def _one_by_one(step: Step, *operands: Any) -> tf.Tensor:
    count = count_of(operands)
    columns = [tf.unstack(x.values) if isinstance(x, Stack) else [x] * count for x in operands]
    return tf.stack([step.run(row)[0] for row in zip(*columns, strict=True)])
