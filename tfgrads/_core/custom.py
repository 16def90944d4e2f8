"""Attaching a gradient to a computation, so that it holds in every mode and in SavedModels."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core import registry

Tensors = Sequence[tf.Tensor]
LinearMap = Callable[..., Sequence[Any]]


class _Saving(threading.local):
    active = False


_saving = _Saving()


def attach(
    compute: Callable[..., Tensors],
    inputs: Tensors,
    pullback: Callable[[Tensors, Tensors], Sequence[Any]],
    pushforward: Callable[[Tensors, Tensors], Tensors] | None = None,
) -> list[tf.Tensor]:
    """Return `compute(*inputs)`, with derivatives that come from the rules given.

    `pullback(inputs, upstream)` gives a gradient per input, and `pushforward(inputs, tangents)`
    a tangent per output; without the latter, forward mode transposes the former. Higher orders
    differentiate these rules, so they may read the inputs but no tensor made inside `compute`.
    """
    inputs = [localize(x) for x in inputs]

    def backward(*upstream: Any) -> Sequence[Any]:
        return pullback(inputs, upstream)

    def forward(*tangents: tf.Tensor) -> Tensors:
        assert pushforward is not None
        return pushforward(inputs, tangents)

    outputs = run_unrecorded(compute, inputs, backward)
    _internals.record_operation("Tfgrads", outputs, inputs, backward, pushforward and forward)
    return outputs


def run_unrecorded(
    compute: Callable[..., Tensors], inputs: Tensors, backward: LinearMap
) -> list[tf.Tensor]:
    """Compute new tensors that no tape has seen, and that a graph differentiates by `backward`."""
    with _internals.stop_recording():
        outputs = compute(*inputs)
        if tf.executing_eagerly() or _saving.active:
            return [tf.identity(y) for y in outputs]
        return _with_graph_gradient(outputs, inputs, backward)


def localize(x: tf.Tensor) -> tf.Tensor:
    """Bring a tensor into the graph being built, while tapes can still see that happen."""
    if tf.executing_eagerly():
        return x
    is_local = tf.is_symbolic_tensor(x) and x.graph is tf.compat.v1.get_default_graph()
    return x if is_local else tf.identity(x)


def _with_graph_gradient(outputs: Tensors, inputs: Tensors, backward: LinearMap) -> list[tf.Tensor]:
    count = len(outputs)

    @tf.custom_gradient
    def passthrough(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], LinearMap]:
        return list(tensors[:count]), lambda *upstream: [None] * count + list(backward(*upstream))

    results = passthrough(*outputs, *inputs)
    op = results[0].op
    name = op.get_attr("_gradient_op_type").decode()
    registered = registry.lookup(name)
    assert registered is not None

    def gradient(op: tf.Operation | None, *upstream: Any) -> Any:
        # A SavedModel traces the rule without an op, and stores no rule that is nested in it.
        with _nested_rules_omitted() if op is None else contextlib.nullcontext():
            return registered(op, *upstream)

    # The graph owns the rule, and the registry forgets it when the graph goes.
    _internals.set_graph_gradient(op, gradient)
    registry.register_while_alive(name, gradient)
    return results


@contextlib.contextmanager
def _nested_rules_omitted() -> Iterator[None]:
    before, _saving.active = _saving.active, True
    try:
        yield
    finally:
        _saving.active = before
