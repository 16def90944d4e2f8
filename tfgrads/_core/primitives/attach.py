"""Attaching a gradient to a computation, so that it holds in every mode and in SavedModels."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import Record
from tfgrads._core.rules import passes, registry, tangents

Tensors = Sequence[tf.Tensor]
LinearMap = Callable[..., Sequence[Any]]
Derivative = Callable[[Tensors, Tensors], Sequence[Any]]


class _Saving(threading.local):
    active = False


_saving = _Saving()


def attach(
    compute: Callable[..., Tensors],
    inputs: Tensors,
    pullback: Derivative,
    pushforward: Derivative | None = None,
    *,
    reads_outputs: bool = False,
    record: Record | None = None,
) -> list[tf.Tensor]:
    """Return `compute(*inputs)`, with derivatives that come from the rules given.

    `pullback(known, upstream)` gives a gradient per input, and `pushforward(known, tangents)` a
    tangent per output; without the latter, forward mode transposes the former. `known` holds the
    inputs, and with `reads_outputs` the outputs after them, which are never computed again.
    Higher orders differentiate these rules, so they may read no other tensor made by `compute`.
    A `record` says that they may run twice, and what they do to zeros.
    """
    if tf.executing_eagerly() and not _internals.could_possibly_record():
        return list(compute(*inputs))
    inputs = [localize(x) for x in inputs]
    with _internals.stop_recording():
        values = compute(*inputs)
    return _attached(values, inputs, pullback, pushforward, reads_outputs, record)


def _attached(
    values: Tensors,
    inputs: list[tf.Tensor],
    pullback: Derivative,
    pushforward: Derivative | None,
    reads_outputs: bool,
    record: Record | None,
) -> list[tf.Tensor]:
    """A tape whose rule held the outputs would never be freed, so its rule attaches copies."""
    kept = values if reads_outputs else ()

    def known() -> list[tf.Tensor]:
        if not reads_outputs:
            return inputs
        local = [localize(x) for x in inputs]
        return local + _attached(kept, local, pullback, pushforward, reads_outputs, record)

    def in_graph(outputs: Tensors, upstream: Tensors) -> Sequence[Any]:
        # A SavedModel keeps the rule of these outputs, but not that of copies.
        return pullback([*inputs, *outputs] if reads_outputs else inputs, upstream)

    backward = lambda *upstream: pullback(known(), upstream)
    forward = pushforward and (lambda *tangents: pushforward(known(), tangents))
    return link(values, inputs, backward, forward, in_graph=in_graph, record=record)


def link(
    values: Tensors,
    inputs: Tensors,
    backward: LinearMap,
    forward: LinearMap | None,
    *,
    name: str = _internals.Author.TFGRADS,
    in_graph: Derivative | None = None,
    record: Record | None = None,
) -> list[tf.Tensor]:
    """Copies of `values` that depend on `inputs` through these maps and in no other way.

    Tapes and accumulators call the maps. A graph's own differentiation calls `backward` too,
    unless `in_graph(copies, upstream)` is given.
    """
    run = passes.describing(record)
    with _internals.stop_recording():
        if not (inputs and values):
            return [tf.stop_gradient(y) for y in values]
        if tf.executing_eagerly() or _saving.active:
            outputs = [tf.identity(y) for y in values]
        else:
            rule = in_graph or (lambda _, g: backward(*g))
            described = lambda y, g: run(lambda *g: rule(y, g), g)
            outputs = _with_graph_gradient(values, inputs, described)
            outputs[0].op._tfgrads_author = name
    if forward and record:
        forward = functools.partial(_pushed, forward, record, inputs, values)
    _internals.record_operation(name, outputs, inputs, lambda *g: run(backward, g), forward)
    return outputs


def author_of_link(op: tf.Operation) -> str:
    """The name under which the custom gradient of a graph's op went on the tapes."""
    return getattr(op, "_tfgrads_author", _internals.Author.USER)


def _pushed(forward: LinearMap, record: Record, x: Tensors, y: Tensors, *given: Any) -> Any:
    return tangents.pushed(lambda _, __, t: forward(*t), record, x, y, given)


def localize(x: Any) -> Any:
    """Bring a tensor into the graph being built, while tapes can still see that happen.

    A rule may close over local tensors only. Anything but a tensor passes as it is.
    """
    if tf.executing_eagerly() or not tf.is_tensor(x):
        return x
    is_local = tf.is_symbolic_tensor(x) and x.graph is tf.compat.v1.get_default_graph()
    return x if is_local else tf.identity(x)


def _with_graph_gradient(
    outputs: Tensors, inputs: Tensors, pullback: Derivative
) -> list[tf.Tensor]:
    count = len(outputs)

    def backward(*upstream: Any) -> list[Any]:
        return [None] * count + list(pullback(results, upstream))

    @tf.custom_gradient
    def passthrough(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], LinearMap]:
        return list(tensors[:count]), backward

    results = passthrough(*outputs, *inputs)
    op = results[0].op
    name = _internals.custom_rule_name(op)
    registered = registry.lookup(name)
    assert registered is not None

    def gradient(op: tf.Operation | None, *upstream: Any) -> Any:
        # A SavedModel traces the rule without an op, and stores no rule that is nested in it.
        with _nested_rules_omitted() if op is None else contextlib.nullcontext():
            return registered(op, *upstream)

    # The graph owns the rule, and the registry forgets it when the graph goes.
    _internals.set_graph_gradient(op, gradient)
    registry.register_while_alive(name, gradient)
    return list(results)


@contextlib.contextmanager
def _nested_rules_omitted() -> Iterator[None]:
    before, _saving.active = _saving.active, True
    try:
        yield
    finally:
        _saving.active = before
