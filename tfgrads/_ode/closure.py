"""A field as a traced function of time, state and everything that it closed over."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.structures import is_differentiable
from tfgrads._ode.dormand_prince import Field
from tfgrads._ode.failures import Cause, Outcome, cause_unless, enforce


class Closure:
    """`field`, traced once for states like `y`.

    Attributes:
        parameters: the float tensors that it closed over, and the values of its float variables.
    """

    def __init__(self, field: Field, y: tf.Tensor) -> None:
        specs = tf.TensorSpec([], y.dtype), tf.TensorSpec(y.shape, y.dtype)
        traced = tf.function(lambda t, y: field(t, y), autograph=False)
        self._function = traced.get_concrete_function(*specs)
        self._captures = list(self._function.captured_inputs)
        variables = {id(v.handle): v for v in self._function.variables}
        owners = [variables.get(id(x), x) for x in self._captures]
        self._owners = {place: x for place, x in enumerate(owners) if is_differentiable(x)}
        self.parameters = [tf.convert_to_tensor(x) for x in self._owners.values()]

    def operands(self, parameters: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What `bind` takes for these parameters: a variable is passed by its handle."""
        return [
            self._captures[place] if isinstance(owner, tf.Variable) else value
            for (place, owner), value in zip(self._owners.items(), parameters, strict=True)
        ]

    def bind(self, operands: Sequence[tf.Tensor]) -> Field:
        stand_ins = dict(zip(self._owners, operands, strict=True))
        captures = [stand_ins.get(place, x) for place, x in enumerate(self._captures)]
        return lambda t, y: _internals.call_with_captures(self._function, [t, y], captures)

    def if_unchanged(
        self, parameters: Sequence[tf.Tensor], time: tf.Tensor, results: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """Derivatives call the field again, so its trainable variables must hold these values."""
        same = [
            tf.reduce_all(tf.equal(owner, value) | tf.not_equal(value, value))
            for owner, value in zip(self._owners.values(), parameters, strict=True)
            if isinstance(owner, tf.Variable) and owner.trainable
        ]
        if not same:
            return list(results)
        outcome = Outcome(cause_unless(tf.reduce_all(same), Cause.VARIABLE_CHANGED), time)
        return enforce(outcome, [Cause.VARIABLE_CHANGED], results)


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
