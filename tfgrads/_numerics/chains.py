"""Linear recurrences, whose gradients are linear recurrences again and so are right at zeros.

Tensors here have the shape [outer, length, inner], and chains run along the middle axis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.absorbing import masked_product
from tfgrads._core.control import either, kept_functional
from tfgrads._core.custom import Tensors, attach
from tfgrads._numerics.arithmetics import ABSORBING, PLAIN, Arithmetic, in_double, is_moderate


class Chain(NamedTuple):
    """Runs of linked elements. `starts` marks each run's first, and `step` is its direction."""

    starts: tf.Tensor
    step: int = 1

    @classmethod
    def of_length(cls, length: tf.Tensor, step: int = 1) -> "Chain":
        first = 0 if step == 1 else length - 1
        return cls(tf.equal(tf.range(length), first)[None, :, None], step)

    @classmethod
    def of_runs(cls, labels: tf.Tensor) -> "Chain":
        """A run for each stretch of equal labels."""
        labels = labels[None, :, None]
        first = cls.of_length(tf.size(labels)).starts
        return cls(first | tf.not_equal(labels, rolled(labels, 1)))

    def reversed(self) -> "Chain":
        return Chain(rolled(self.starts, -self.step), -self.step)

    def previous(self, x: tf.Tensor, first: float = 0) -> tf.Tensor:
        """Each element's predecessor, and `first` for those without one."""
        return self.restarted(rolled(x, self.step), first)

    def restarted(self, x: tf.Tensor, first: float = 0) -> tf.Tensor:
        return tf.where(self.starts, tf.constant(first, x.dtype), x)

    def units(self, like: tf.Tensor) -> tf.Tensor:
        """1 where a run starts, and 0 elsewhere."""
        return self.restarted(tf.zeros_like(like), 1)


def along_axis(x: tf.Tensor, axis: tf.Tensor) -> tf.Tensor:
    """x with the axes before `axis` merged into one, and those after it too."""
    shape = tf.shape(x)
    axis = tf.cast(axis, tf.int32) % tf.size(shape)
    outer, inner = tf.reduce_prod(shape[:axis]), tf.reduce_prod(shape[axis + 1 :])
    return tf.reshape(x, [outer, shape[axis], inner])


def rolled(x: tf.Tensor, by: Any) -> tf.Tensor:
    return tf.roll(x, by, 1)


def traced_once(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Trace `function(*tensors, **options)` once for all shapes; it returns the first's shape."""

    @functools.cache
    def traced(*dtypes: tf.DType, **options: Any) -> Callable[..., tf.Tensor]:
        signature = [tf.TensorSpec([None] * 3, dtype) for dtype in dtypes]
        graph = tf.function(lambda *x: function(*x, **options), autograph=False)
        with kept_functional():
            return graph.get_concrete_function(*signature)

    @functools.wraps(function)
    def run(*tensors: tf.Tensor, **options: Any) -> tf.Tensor:
        result = traced(*(x.dtype for x in tensors), **options)(*tensors)
        result.set_shape(tensors[0].shape)
        return result

    return run


def recurrence(a: tf.Tensor, b: tf.Tensor, step: int) -> tf.Tensor:
    """The h with h[i] = a[i] · h[i − step] + b[i]. `a` must be 0 wherever a run starts."""

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        a, b = inputs
        in_b = recurrence(rolled(tf.math.conj(a), -step), tf.convert_to_tensor(upstream[0]), -step)
        return masked_product(tf.math.conj(rolled(recurrence(a, b, step), step)), in_b), in_b

    return attach(lambda a, b: [_solve(a, b, step=step)], [a, b], pullback)[0]


def by_doubling(arithmetic: Arithmetic, a: Any, b: Any, step: int) -> Any:
    """`recurrence`, in log₂(length) rounds that each compose stretches twice as long.

    What a roll wraps around meets a stretch that holds a start, and so a factor of 0.
    """

    def doubled(reach: tf.Tensor, a: Any, b: Any) -> tuple[tf.Tensor, Any, Any]:
        far_a, far_b = tf.nest.map_structure(lambda x: rolled(x, reach * step), (a, b))
        b = arithmetic.add(arithmetic.multiply(a, far_b), b)
        return reach * 2, arithmetic.multiply(a, far_a), b

    length = tf.shape(tf.nest.flatten(a)[0], tf.int64)[1]
    start = tf.constant(1, tf.int64), a, b
    unfinished = lambda reach, a, b: reach < length
    _, _, h = tf.while_loop(unfinished, doubled, start, maximum_iterations=32)
    return h


@traced_once
def _solve(a: tf.Tensor, b: tf.Tensor, *, step: int) -> tf.Tensor:
    def without_division() -> tf.Tensor:
        h = by_doubling(PLAIN, a, b, step)
        has_nan = tf.reduce_any(tf.not_equal(h, h))
        return either(has_nan, lambda: by_doubling(ABSORBING, a, b, step), lambda: h)

    if a.dtype.is_complex:  # Older releases compile a complex product, but no complex scan.
        return without_division()
    factors = Chain.of_length(tf.shape(a)[1], step).restarted(in_double(a), 1)
    products = tf.math.cumprod(factors, 1, reverse=step < 0)

    def by_sums() -> tf.Tensor:
        return tf.cast(products * tf.cumsum(in_double(b) / products, 1, reverse=step < 0), b.dtype)

    return either(tf.reduce_all(is_moderate(tf.abs(products))), by_sums, without_division)
