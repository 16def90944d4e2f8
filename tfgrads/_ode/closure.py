"""A field as a traced function of time, state and everything that it closed over."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.structures import is_differentiable
from tfgrads._ode.dormand_prince import Field


@dataclasses.dataclass(frozen=True)
class Closure:
    """A traced field. Its parameters are the floats among its captures: tensors or variables."""

    function: Any
    captures: list[tf.Tensor]
    parameter_places: list[int]
    trainable_places: list[int]

    def captured_by(self, graph: Any) -> "Closure":
        # A saved gradient can reach a variable only by the handle that the variable itself holds.
        if _internals.in_save_context():
            return dataclasses.replace(self, captures=list(self.function.captured_inputs))
        return dataclasses.replace(self, captures=list(map(graph.capture, self.captures)))

    def operands(self, parameters: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What `bind` takes for these parameters: a variable is passed by its handle."""
        own = [self.captures[place] for place in self.parameter_places]
        return [
            x if x.dtype == tf.resource else value for x, value in zip(own, parameters, strict=True)
        ]

    def bind(self, operands: Sequence[tf.Tensor]) -> Field:
        stand_ins = dict(zip(self.parameter_places, operands, strict=True))
        captures = [stand_ins.get(place, x) for place, x in enumerate(self.captures)]
        return lambda t, y: _internals.call_with_captures(self.function, [t, y], captures)

    def holds(self, parameters: Sequence[tf.Tensor]) -> tf.Tensor:
        """Whether the trainable variables still have these values."""
        same = []
        for place, then in zip(self.parameter_places, parameters, strict=True):
            if place in self.trainable_places:
                now = tf.raw_ops.ReadVariableOp(resource=self.captures[place], dtype=then.dtype)
                same.append(tf.reduce_all(tf.equal(now, then) | tf.not_equal(then, then)))
        return tf.reduce_all(same) if same else tf.constant(True)


def trace(field: Field, y: tf.Tensor) -> tuple[Closure, list[tf.Tensor]]:
    """The closure of `field` for states like y, and the present values of its parameters."""
    specs = tf.TensorSpec([], y.dtype), tf.TensorSpec(y.shape, y.dtype)
    function = tf.function(lambda t, y: field(t, y), autograph=False).get_concrete_function(*specs)
    variables = {id(v.handle): v for v in function.variables}
    owners = [variables.get(id(x), x) for x in function.captured_inputs]
    places = [place for place, x in enumerate(owners) if is_differentiable(x)]
    trainable = [place for place in places if getattr(owners[place], "trainable", False)]
    closure = Closure(function, list(function.captured_inputs), places, trainable)
    return closure, [tf.convert_to_tensor(owners[place]) for place in places]


def pulled_back(
    outputs: Sequence[Any], sources: Sequence[tf.Tensor], cotangents: Sequence[Any]
) -> list[Any]:
    """`tf.gradients`, dense, for outputs and cotangents of which some may be None."""
    pairs = [
        (y, g) for y, g in zip(outputs, cotangents, strict=True) if not (y is None or g is None)
    ]
    if not pairs:
        return [None] * len(sources)
    targets, upstream = map(list, zip(*pairs, strict=True))
    with _internals.resume_recording():  # A custom gradient inside the field may open a tape.
        found = tf.gradients(targets, list(sources), upstream, stop_gradients=list(sources))
    return [None if g is None else tf.convert_to_tensor(g) for g in found]
