"""The gradient of each example's own loss, and the sum of those after clipping."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import float_tensors
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.layout import finest
from tfgrads._calls.structures import (
    already_built,
    filled,
    is_differentiable,
    packed,
    paths,
    unwrapped,
    with_variables,
)
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import Size, dimensions, shaped_like
from tfgrads._core.tensors.precision import cast, widen
from tfgrads._core.tensors.selection import keep_where
from tfgrads._core.tensors.sparse import densify
from tfgrads._transforms.factors import Factored
from tfgrads._transforms.matrices import checked_chunk_size
from tfgrads._transforms.products import require_scalar
from tfgrads._transforms.rows.loop import Row, looped
from tfgrads._transforms.rows.mapping import map_rows
from tfgrads._transforms.rows.plan import writes


@calls_user_code
def per_example_gradients(
    loss: Callable[[Any], Any], variables: Any, batch: Any, *, chunk_size: int | None = None
) -> Any:
    """The gradients of `loss(example)` in `variables`, each with a leading axis of examples.

    Args:
        loss: gives a scalar for one example, which is structured like `batch` and lacks its first
            axis. It reads the variables through its closure.
        variables: a structure of variables, tensors or models.
        chunk_size: the most examples to compute at once. The default bounds the memory.
            Eagerly they are computed one by one.
    """
    examples = _Examples(loss, variables, batch, chunk_size)
    sources = examples.sources
    if examples.is_empty:
        return packed(examples.variables, [tf.zeros_like(x)[tf.newaxis][:0] for x in sources])
    row = lambda k: filled(examples.gradients(k), sources)
    return packed(examples.variables, examples.map(row, lambda: sources))


@calls_user_code
def clipped_gradient(
    loss: Callable[[Any], Any],
    variables: Any,
    batch: Any,
    max_norm: Any,
    *,
    chunk_size: int | None = None,
) -> tuple[Any, tf.Tensor]:
    """The sum of the examples' gradients, each clipped to `max_norm`, and their norms before that.

    A norm is Euclidean, over all the variables. The arguments are those of `per_example_gradients`,
    but a large variable's gradient is never formed for each example.
    """
    examples = _Examples(loss, variables, batch, chunk_size)
    count, limit = examples.count, _checked_limit(max_norm)
    places = {id(x): i for i, x in enumerate(examples.sources)}  # A tied weight counts once.
    sources = [examples.sources[i] for i in places.values()]
    if not sources:
        raise ValueError("variables must hold a variable or tensor. If it is a model, build it")
    dtype = tf.float64 if finest(sources) == tf.float64 else tf.float32

    def row(k: Any) -> list[tf.Tensor]:
        index = tf.minimum(k, tf.maximum(count - 1, 0))
        found = examples.gradients(index)
        gradients = [Factored(found[i], examples.sources[i]) for i in places.values()]
        norm = tf.sqrt(tf.maximum(tf.add_n([g.squared_norm() for g in gradients]), 0))
        is_example = tf.cast(tf.less(k, count), tf.float64)  # A last chunk may run past the end.
        weight = is_example / tf.maximum(norm / limit, 1)
        own = tf.reshape(tf.cast(norm * is_example, dtype), [1])
        norms = tf.math.unsorted_segment_sum(own, tf.reshape(index, [1]), slots)
        return [*(g.times(weight) for g in gradients), norms]

    slots = max(count, 1) if isinstance(count, int) else tf.maximum(count, 1)
    zeros = lambda: [*(widen(tf.zeros_like(x)) for x in sources), tf.zeros([slots], dtype)]
    *sums, norms = zeros() if examples.is_empty else examples.map(row, zeros, summed=True)
    if not isinstance(count, int):
        sums = [shaped_like(keep_where(count > 0, x), x) for x in sums]
    by_source = {id(x): cast(total, x.dtype) for x, total in zip(sources, sums, strict=True)}
    return packed(examples.variables, [by_source[id(x)] for x in examples.sources]), norms[:count]


class _Examples:
    """The checked arguments of either function."""

    def __init__(
        self, loss: Callable[..., Any], variables: Any, batch: Any, chunk_size: Any
    ) -> None:
        self._loss, self._chunk_size = with_autograph(loss, "loss"), checked_chunk_size(chunk_size)
        self._given, self._batch = variables, batch
        self.variables = with_variables(variables)
        self.sources = [unwrapped(x) for x in tf.nest.flatten(self.variables)]
        for name, x in zip(paths(self.variables, "variables"), self.sources, strict=True):
            if not is_differentiable(x):
                raise TypeError(f"{name} must be a float variable, tensor or model, got {x!r:.60}")
        self._columns = [tf.convert_to_tensor(x) for x in tf.nest.flatten(batch)]
        self.count = _count(self._columns, paths(batch, "batch"))
        self.is_empty = isinstance(self.count, int) and self.count == 0
        if not isinstance(self.count, int):
            self._columns = list(map(_never_empty, self._columns))

    def gradients(self, k: Any) -> list[Any]:
        """Those of example k, as a tape gives them."""
        trace = Trace(lambda _: self._loss_of(k), self.sources, isolate=False, inside=True)
        require_scalar(trace.output, "loss")
        return trace.pull(trace.ones())

    def map(self, row: Row, like: Callable[[], Any], *, summed: bool = False) -> list[tf.Tensor]:
        # Eager Python may do something else at each call, such as draw NumPy's noise.
        if tf.executing_eagerly() or self._writes():
            return looped(row, self.count, like(), summed=summed)
        dense_row = lambda k: list(map(densify, row(k)))
        return map_rows(dense_row, self.count, self._chunk_size, summed=summed)

    def _loss_of(self, k: Any) -> Any:
        with already_built(self._given, "variables"):
            return self._loss(packed(self._batch, [tf.gather(x, k) for x in self._columns]))

    def _writes(self) -> bool:
        """Asked aside, since a write that is traced into the graph runs, whatever becomes of it."""
        with _internals.scratch_graph() as graph:
            self._loss_of(tf.constant(0))
        return writes(graph.get_operations())


def _checked_limit(max_norm: Any) -> tf.Tensor:
    """In float64. One that only a graph knows gives NaN if it is not positive."""
    is_typed = tf.is_tensor(unwrapped(max_norm))
    [limit] = float_tensors(None if is_typed else tf.float64, max_norm=max_norm)
    known = tf.get_static_value(limit)
    if limit.shape.rank or (known is not None and not known > 0):
        raise ValueError(f"max_norm must be a positive scalar, got {max_norm!r:.60}")
    return keep_where(limit > 0, tf.cast(limit, tf.float64), math.nan)


def _never_empty(x: tf.Tensor) -> tf.Tensor:
    """A graph learns the results' shapes from a first example, so an empty batch gets zeros."""
    sizes = tf.shape(x, tf.int32)
    spare = tf.zeros(tf.concat([1 - tf.minimum(sizes[:1], 1), sizes[1:]], 0), x.dtype)
    padded = tf.concat([x, spare], 0)
    padded.set_shape(x.shape)
    return padded


def _count(columns: list[tf.Tensor], names: list[str]) -> Size:
    """The number of examples, on which all the leaves must agree."""
    if not columns:
        raise ValueError("batch must hold at least one tensor")
    for x, name in zip(columns, names, strict=True):
        if x.shape.rank == 0:
            raise ValueError(f"{name} needs a leading axis of examples, but is a scalar")
        if not x.shape[:1].is_compatible_with(columns[0].shape[:1]):
            raise ValueError(
                f"{name} has {x.shape[0]} examples, but {names[0]} has {columns[0].shape[0]}"
            )
    counts = [dimensions(x)[0] for x in columns]
    if all(isinstance(count, int) for count in counts):
        return counts[0]
    return tf.reduce_max(counts)  # If they differ, gathering from a shorter leaf raises.
