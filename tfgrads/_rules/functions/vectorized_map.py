"""Custom gradients under pfor, which rewrites each op for a batch and forgets what hung on it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.stack import repeated
from tfgrads._core.primitives.attach import link
from tfgrads._core.rules import hooks
from tfgrads._core.rules.declare import function_rule
from tfgrads._core.rules.passes import backward_pass
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.sparse import densify


@function_rule("tf.vectorized_map")
def vectorized_map(stock: Callable[..., Any], call: Any) -> Any:
    """Keeps custom gradients, which are vectorized in turn when they are needed."""
    if not _internals.loses_its_rule(call.op):
        return stock(call)
    batch = _internals.Batch(call)
    op, tensors, is_batched = call.op, batch.inputs, batch.is_batched
    sizes = [dimensions(x)[0] for x, has in zip(tensors, is_batched, strict=True) if has]
    # The op passes the function's results on, and then its arguments, which nothing reads.
    is_read = lambda i, y: i == 0 or is_batched[i] or y.consumers()
    live = [i for i, y in enumerate(op.outputs) if is_read(i, y)]

    def backward(*upstream: Any) -> list[Any]:
        rule = _traced_rule(op, live)
        captures = list(map(batch.converted, rule.captured_inputs))
        rows = [x for x, has in captures if has]
        if rows and not sizes:
            raise NotImplementedError(
                "a custom gradient in tf.vectorized_map reads a row that its function does not. "
                "Pass that row as an argument"
            )

        def of_row(row: tuple[list[tf.Tensor], list[tf.Tensor]]) -> dict[int, tf.Tensor]:
            own = iter(row[1])
            held = [next(own) if has else x for x, has in captures]
            return _internals.call_with_captures(rule, list(row[0]), held)

        whole = [densify(g) for i, g in zip(live, upstream, strict=True) if _is_number(tensors[i])]
        found = (
            tf.vectorized_map(of_row, (whole, rows), warn=False) if sizes else of_row((whole, []))
        )
        summed = lambda i: tf.reduce_sum(found[i], 0) if sizes and not is_batched[i] else found[i]
        return [summed(i) if i in found else None for i in range(len(tensors))]

    values = [
        repeated(tensors[i], sizes[0]) if sizes and not is_batched[i] else tensors[i] for i in live
    ]
    linked = dict(zip(live, link(values, tensors, backward, None), strict=True))
    return batch.results(
        (linked[i], bool(sizes)) if i in linked else given
        for i, given in enumerate(zip(tensors, is_batched, strict=True))
    )


def _traced_rule(op: tf.Operation, live: list[int]) -> Any:
    """The rule for one row, as a function that has captured all that the rule closes over."""
    places = [i for i in live if _is_number(op.outputs[i])]

    def rule(*given: tf.Tensor) -> dict[int, tf.Tensor]:
        upstream = list(map(dict(zip(places, given, strict=True)).get, range(len(op.outputs))))
        with backward_pass():
            found = hooks.apply(_internals.graph_rule(op), upstream, _internals.Differentiated())
        return {i: densify(g) for i, g in enumerate(found) if g is not None}

    specs = [tf.TensorSpec(op.outputs[i].shape, op.outputs[i].dtype) for i in places]
    with op.graph.as_default():
        return tf.function(rule, autograph=False).get_concrete_function(*specs)


def _is_number(x: tf.Tensor) -> bool:
    return x.dtype.is_floating or x.dtype.is_complex
