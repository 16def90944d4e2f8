"""The gradients of reductions, scans and segment ops in a graph, beside stock's."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from versus_stock import Case, main

RANDOM = np.random.default_rng(0)
Values = Callable[[tuple[int, ...]], np.ndarray]


def near_one(shape: tuple[int, ...]) -> np.ndarray:
    """Every product of these stays in range."""
    return np.exp(RANDOM.normal(0, 0.003, shape))


def normal(shape: tuple[int, ...]) -> np.ndarray:
    """Products of more than a hundred or so of these underflow."""
    return RANDOM.normal(size=shape)


def with_zeros(shape: tuple[int, ...]) -> np.ndarray:
    return RANDOM.uniform(0.9, 1, shape) * (RANDOM.uniform(size=shape) > 0.01)


def whole(f: Callable[..., tf.Tensor], values: Values = normal) -> Case:
    return lambda size: (f, [np.float32(values((size,)))])


def rows(f: Callable[..., tf.Tensor], values: Values = normal) -> Case:
    """Along rows of 100 elements."""
    return lambda size: (functools.partial(f, axis=1), [np.float32(values((size // 100, 100)))])


def segments(f: Callable[..., tf.Tensor], values: Values = normal, width: int = 10) -> Case:
    """Segments of 20 rows; the unsorted ops get them shuffled."""

    def case(size: int) -> tuple[Callable[..., tf.Tensor], list[np.ndarray]]:
        ids = np.arange(size // width, dtype=np.int32) // 20
        data = np.float32(values((size // width, width)))
        if "unsorted" not in f.__name__:
            return f, [data, ids]
        return functools.partial(f, num_segments=ids[-1] + 1), [data, RANDOM.permutation(ids)]

    return case


def sparse_segments(f: Callable[..., tf.Tensor], **options: bool) -> Case:
    def case(size: int) -> tuple[Callable[..., tf.Tensor], list[np.ndarray]]:
        _, (data, ids) = segments(f)(size)
        indices = RANDOM.integers(len(data), size=len(data), dtype=np.int32)
        return functools.partial(f, **options), [data, indices, ids]

    return case


CASES = {
    "reduce_sum, rows": rows(tf.reduce_sum),
    "reduce_mean": whole(tf.reduce_mean),
    "reduce_mean, rows": rows(tf.reduce_mean),
    "reduce_max": whole(tf.reduce_max),
    "reduce_max, rows": rows(tf.reduce_max),
    "reduce_euclidean_norm, rows": rows(tf.math.reduce_euclidean_norm),
    "reduce_prod": whole(tf.reduce_prod, near_one),
    "reduce_prod, rows": rows(tf.reduce_prod, near_one),
    "reduce_prod, underflowing": whole(tf.reduce_prod),
    "reduce_prod, rows, underflowing": rows(tf.reduce_prod),
    "reduce_prod, rows, with zeros": rows(tf.reduce_prod, with_zeros),
    "cumsum": whole(tf.cumsum),
    "cumprod": whole(tf.math.cumprod, near_one),
    "cumprod, rows": rows(tf.math.cumprod),
    "cumprod, underflowing": whole(tf.math.cumprod),
    "cumprod, rows, with zeros": rows(tf.math.cumprod, with_zeros),
    "cumulative_logsumexp": whole(tf.math.cumulative_logsumexp),
    "cumulative_logsumexp, rows": rows(tf.math.cumulative_logsumexp),
    "segment_mean": segments(tf.math.segment_mean),
    "segment_max": segments(tf.math.segment_max),
    "segment_prod": segments(tf.math.segment_prod),
    "segment_prod, with zeros": segments(tf.math.segment_prod, with_zeros),
    "unsorted_segment_sum": segments(tf.math.unsorted_segment_sum),
    "unsorted_segment_sum, vector": segments(tf.math.unsorted_segment_sum, width=1),
    "unsorted_segment_max": segments(tf.math.unsorted_segment_max),
    "unsorted_segment_prod": segments(tf.math.unsorted_segment_prod),
    "sparse.segment_sum": sparse_segments(tf.sparse.segment_sum),
    "sparse.segment_mean, sparse": sparse_segments(tf.sparse.segment_mean, sparse_gradient=True),
}

if __name__ == "__main__":
    main(CASES, __doc__)
