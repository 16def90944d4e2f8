"""Gradient checkpointing: a function's inner tensors are computed again in the backward pass."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import effects
from tfgrads._core.rules.declare import function_rule
from tfgrads._core.rules.flow import Flow, carried, carrying, flow_of, is_number
from tfgrads._core.rules.recomputation import checkpoint
from tfgrads._core.tensors.precision import epsilon

_SAMPLES = 64
_with_effects: "weakref.WeakKeyDictionary[tf.Graph, bool]" = weakref.WeakKeyDictionary()


@function_rule("tf.recompute_grad")
def recompute_grad(stock: Callable[..., Any], wrapped: Any, args: Any, kwargs: Any) -> Any:
    """Repeats its noise, updates state once, and holds in every mode; also for `keras.remat`."""
    f = _internals.checkpointed_function(wrapped)
    if f is None:
        return stock(wrapped, args, kwargs)
    if not tf.executing_eagerly():
        graph, args = tf.compat.v1.get_default_graph(), _each(tf.convert_to_tensor, args)
        first = len(graph.get_operations())
        result = _each(tf.convert_to_tensor, f(*args, **kwargs))
        checkpoint(graph.get_operations()[first:], tf.nest.flatten(result, expand_composites=True))
        return result
    args, kwargs = tf.nest.map_structure(lambda x: x, (args, kwargs))  # Lists may change later.
    run = lambda: _each(tf.convert_to_tensor, f(*args, **kwargs))
    return run() if _internals.is_observed() else _eagerly(run)


def _eagerly(run: Callable[[], Any]) -> Any:
    recording, scope = _internals.Recording(_has_effects), tf.compat.v1.get_variable_scope()
    with recording.first():
        result = _each(tf.identity, run())  # A source may be returned as it is.
    with _internals.stop_recording():
        result = _each(tf.identity, result)
    sources, outputs = list(recording.sources.values()), _numbers(result)
    fingerprints, strays = list(map(_fingerprint, outputs)), recording.survivors()

    def recomputed() -> tuple[tf.GradientTape, list[tf.Tensor]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources + strays)
            with recording.again(), tf.compat.v1.variable_scope(scope, auxiliary_name_scope=False):
                again = _numbers(run())
        _check_same(again, fingerprints)
        return tape, again

    def pulled_back(upstream: Sequence[Any]) -> list[Any]:
        tape, again = _internals.eagerly(recomputed)
        gradients, lost = tape.gradient(again, [sources, strays], list(upstream))
        if any(g is not None for g in lost):  # The function has cached it.
            _refuse_stray()
        return [_zeros_for(x) if g is None else g for g, x in zip(gradients, sources, strict=True)]

    def backward(*upstream: Any) -> list[Any]:
        """A flow would hold all that was recomputed, so one that is probed recomputes once more."""
        gradients = pulled_back(upstream)
        again = functools.cache(_internals.resume_recording()(lambda: pulled_back(upstream)))
        for i, g in enumerate(gradients):
            if (flow := carried(g)) and not any(g is given for given in upstream):
                probe = lambda fact, i=i: flow_of(again()[i]).probe(fact)
                carrying(g, Flow(g, flow.facts, probe, list(map(flow_of, upstream))))
        return gradients

    _internals.record_operation("recompute_grad", outputs, sources, backward)
    for y in strays:
        _internals.record_operation("recompute_grad", [y], sources, _refuse_stray)
    return result


def _has_effects(graph: tf.Graph) -> bool:
    if graph not in _with_effects:
        _with_effects[graph] = bool(effects(graph.get_operations()))
    return _with_effects[graph]


def _each(convert: Callable[[Any], Any], structure: Any) -> Any:
    leaves = lambda x: x if x is None else convert(x)
    read = lambda x: convert(x) if isinstance(x, tf.Variable) else x
    return tf.nest.map_structure(
        leaves, tf.nest.map_structure(read, structure), expand_composites=True
    )


def _numbers(result: Any) -> list[tf.Tensor]:
    return list(filter(is_number, tf.nest.flatten(result, expand_composites=True)))


def _zeros_for(source: tf.Tensor) -> tf.Tensor:
    if source.dtype != tf.resource:
        return tf.zeros_like(source)
    return tf.zeros(_internals.variable_shape(source), _internals.variable_dtype(source))


def _fingerprint(y: tf.Tensor) -> np.ndarray:
    values = _internals.host_array(y)
    flat = tf.reshape(y, [-1]) if values is None else np.ravel(values)
    return np.array(flat[:: len(flat) // _SAMPLES | 1], complex)


def _check_same(results: list[tf.Tensor], fingerprints: list[np.ndarray]) -> None:
    """Kernels may round differently each time, but not by half of the digits."""

    def is_same(y: tf.Tensor, old: np.ndarray) -> bool:
        new, slack = _fingerprint(y), epsilon(y.dtype) ** 0.5
        slack *= np.abs(old[np.isfinite(old)]).max(initial=0)
        return new.shape == old.shape and np.allclose(new, old, 0, slack, equal_nan=True)

    if len(results) != len(fingerprints) or not all(map(is_same, results, fingerprints)):
        raise RuntimeError(
            "the function of tf.recompute_grad gave other values when it was recomputed. Draw its "
            "noise with TensorFlow or Keras, and pass it whatever changes as an argument"
        )


def _refuse_stray(*_: Any) -> Any:
    raise RuntimeError(
        "a tensor left the function of tf.recompute_grad by a side effect, such as add_loss, and "
        "cannot be differentiated eagerly. Return it, or run the step in a tf.function"
    )
