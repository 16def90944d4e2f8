"""Custom gradients under pfor, which rewrites each op for a batch and forgets what hung on it."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.stack import repeated
from tfgrads._core.primitives.attach import link
from tfgrads._core.rules import hooks
from tfgrads._core.rules.declare import function_rule
from tfgrads._core.rules.flow import is_number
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

    @functools.cache
    def traced() -> tuple[Any, list[tuple[tf.Tensor, bool]]]:
        rule = _traced_rule(op, live)
        return rule, list(map(batch.converted, rule.captured_inputs))

    if _internals.tangents_of(tensors):  # An accumulator at work hides new ops from the others.
        traced()

    def backward(*upstream: Any) -> list[Any]:
        rule, captures = traced()
        if not sizes and any(has for _, has in captures):
            raise NotImplementedError(
                "a custom gradient in tf.vectorized_map reads a row that its function does not. "
                "Pass that row as an argument"
            )
        pairs = zip(live, upstream, strict=True)
        given = [(densify(g), bool(sizes)) for i, g in pairs if is_number(tensors[i])]
        count = dimensions(given[0][0])[0] if sizes else 1
        found = _internals.vectorized(rule.graph, [*given, *captures], count)
        return [
            g if g is None or has else tf.reduce_sum(g, 0)
            for g, has in zip(found, is_batched, strict=True)
        ]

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
    places = [i for i in live if is_number(op.outputs[i])]

    def rule(*given: tf.Tensor) -> list[tf.Tensor | None]:
        upstream = list(map(dict(zip(places, given, strict=True)).get, range(len(op.outputs))))
        with backward_pass():
            found = hooks.apply(_internals.graph_rule(op), upstream, _internals.Differentiated())
        return [g if g is None else densify(g) for g in found]

    specs = [tf.TensorSpec(op.outputs[i].shape, op.outputs[i].dtype) for i in places]
    with op.graph.as_default(), _internals.capturing_without_tangents():
        return tf.function(rule, autograph=False).get_concrete_function(*specs)
