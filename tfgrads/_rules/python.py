"""`tf.py_function`, whose call records a tape of its own. That tape serves every order."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors, link
from tfgrads._core.rules.declare import rule
from tfgrads._core.rules.flow import is_number
from tfgrads._core.rules.withheld import warn_once
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.sparse import densify

_LATEST = (
    "a tf.py_function in a graph can be differentiated only at its latest call. Give the call a "
    "tfgrads.custom_gradient"
)
_UNCONNECTED = (
    "No gradient passes through EagerPyFunc, whose result was not made by TensorFlow's ops",
    "Use those, or give the call a tfgrads.custom_gradient",
)


@rule("EagerPyFunc")
def py_function(op: tf.Operation, *upstream: Any) -> list[tf.Tensor | None]:
    """Stock drops the path through the inputs past the first order."""
    inputs = list(filter(is_number, op.inputs))
    upstream = tuple(g for g, y in zip(upstream, op.outputs, strict=True) if is_number(y))
    is_traced = not tf.executing_eagerly()  # Then all calls share one place for their tapes.
    latest = _internals.tape_of_py_function(op)

    def gradients(*tensors: tf.Tensor) -> Tensors:
        given, g = tensors[: len(inputs)], tensors[len(inputs) :]
        tape, sources, targets = latest() or (None, [], [])
        sources = list(filter(is_number, sources))
        targets = list(filter(is_number, tf.nest.flatten(targets)))
        is_same = lambda x, y: np.array_equal(x, y, equal_nan=True)
        if tape is None or (is_traced and not all(map(is_same, given, sources))):
            raise RuntimeError(_LATEST)
        return _pulled_back(tape, targets, sources, g, given)

    with tf.control_dependencies(op.outputs):
        given = [*inputs, *map(densify, upstream)]
        found = iter(tf.py_function(gradients, given, [x.dtype for x in inputs]))
    return [shaped_like(next(found), x) if is_number(x) else None for x in op.inputs]


def _pulled_back(
    tape: tf.GradientTape, targets: Tensors, sources: Tensors, upstream: Tensors, given: Tensors
) -> Tensors:
    """The gradients, as functions of `upstream` and of the sources' equals, which are `given`."""

    def pull(g: Tensors) -> Tensors:
        found = tape.gradient(targets, sources, list(g))
        if targets and sources and all(x is None for x in found):
            warn_once(*_UNCONNECTED)
        return [
            tf.zeros_like(x) if d is None else densify(d)
            for d, x in zip(found, sources, strict=True)
        ]

    if not _internals.is_followed([*given, *upstream]):
        return pull(upstream)
    with _internals.stop_recording():
        own = [tf.identity(g) for g in upstream]
    with _internals.recording_again(tape):
        tape.watch(own)
        found = list(map(tf.identity, pull(own)))
    inputs = [*given, *upstream]
    backward = lambda *g: _pulled_back(tape, found, [*sources, *own], g, inputs)
    return link(found, inputs, backward, None)
