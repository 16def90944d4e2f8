"""The gradient of each example's own loss."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.structures import is_differentiable, packed, paths, unwrapped
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import Size, dimensions
from tfgrads._transforms.matrices import checked_chunk_size
from tfgrads._transforms.products import require_scalar
from tfgrads._transforms.rows.loop import looped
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
        variables: a structure of variables or tensors.
        chunk_size: the most examples to compute at once. The default bounds the memory.
            Eagerly they are computed one by one.
    """
    call, chunk_size = with_autograph(loss, "loss"), checked_chunk_size(chunk_size)
    sources = [unwrapped(x) for x in tf.nest.flatten(variables)]
    for name, x in zip(paths(variables, "variables"), sources, strict=True):
        if not is_differentiable(x):
            raise TypeError(f"{name} must be a float variable or tensor, got {x!r:.60}")
    columns = [tf.convert_to_tensor(x) for x in tf.nest.flatten(batch)]
    count = _count(columns, paths(batch, "batch"))
    if not isinstance(count, int):
        columns = list(map(_never_empty, columns))

    def loss_of(k: Any) -> Any:
        return call(packed(batch, [tf.gather(x, k) for x in columns]))

    def gradients(k: Any) -> list[tf.Tensor]:
        trace = Trace(lambda _: loss_of(k), sources, isolate=False, inside=True)
        require_scalar(trace.output, "loss")
        return trace.pullback(trace.ones())

    if isinstance(count, int) and count == 0:
        return packed(variables, [tf.zeros_like(x)[tf.newaxis][:0] for x in sources])
    # Eager Python may do something else at each call, such as draw NumPy's noise.
    if tf.executing_eagerly() or _writes(loss_of):
        return packed(variables, looped(gradients, count, sources))
    return packed(variables, map_rows(gradients, count, chunk_size))


def _writes(loss_of: Callable[[Any], Any]) -> bool:
    """Asked aside, since a write that is traced into the graph runs, whatever becomes of it."""
    with _internals.scratch_graph() as graph:
        loss_of(tf.constant(0))
    return writes(graph.get_operations())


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
