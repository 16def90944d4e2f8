"""A user's f and Jacobian as functions of a float64 time and a state vector."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.closure import Closure, trace_user_code
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._solvers.arguments import State
from tfgrads._solvers.ode.method import Field
from tfgrads._transforms.matrices import jacobians


@dataclasses.dataclass(frozen=True)
class Equation:
    f: Callable[..., Any]
    jacobian: Callable[..., Any] | None
    state: State
    is_stiff: bool
    time_dtype: tf.DType

    def field(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return self.state.flattened(self._call(self.f, t, y), "f(t, y)", "slope")

    def linearized(self, t: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        """The slope, and its derivatives in the time and in the state. It needs a graph."""
        if self.jacobian is None:
            trace = Trace(lambda point: self.field(*point), (t, y), taped=False)
            in_time, in_state = jacobians(trace, unrolled=True)
            return [trace.output, tf.cast(in_time, y.dtype), in_state]
        trace = Trace(lambda t: self.field(t, y), t, taped=False)
        return [trace.output, *trace.pushforward([tf.ones_like(t)]), self._given_jacobian(t, y)]

    def check(self, t: tf.Tensor) -> tf.Tensor:
        """Call the user's code eagerly, so that its faults are raised as they are."""
        if self.jacobian is not None:
            self._given_jacobian(t, self.state.vector)
        return self.field(t, self.state.vector)

    def traced(self, t: tf.Tensor, need: str = "") -> tuple[Closure, list[tf.Tensor]]:
        """Eagerly, `need` names what an error blames if the code cannot be traced."""

        def functions(convert: Callable[[Any], Any]) -> list[Field]:
            jacobian = self.jacobian and convert(self.jacobian)
            converted = dataclasses.replace(self, f=convert(self.f), jacobian=jacobian)
            return [converted.field, converted.linearized] if self.is_stiff else [converted.field]

        return trace_user_code(functions, t, self.state.vector, need=need)

    def _given_jacobian(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        value = self._call(self.jacobian, t, y)
        if value is None:
            raise TypeError("jacobian(t, y) must return a matrix, got None")
        matrix = tf.convert_to_tensor(value, dtype_hint=self.state.finest)
        if matrix.dtype != self.state.finest:
            raise TypeError(
                f"jacobian(t, y) is {matrix.dtype.name}, but must be {self.state.finest.name}"
            )
        [size], [first, *others] = dimensions(y), self.state.leaves
        shapes = [y.shape + y.shape]
        if not (others or first.dtype.is_complex):
            shapes.append(first.shape + first.shape)
        if not any(map(matrix.shape.is_compatible_with, shapes)):
            raise ValueError(f"jacobian(t, y) has shape {matrix.shape}, but must have {shapes[-1]}")
        return tf.cast(tf.reshape(matrix, [size, size]), y.dtype)

    def _call(self, function: Any, t: tf.Tensor, y: tf.Tensor) -> Any:
        return function(tf.cast(t, self.time_dtype), self.state.unpacked(y), *self.state.args)
