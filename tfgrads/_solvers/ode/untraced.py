"""A function that cannot be traced, as an op that calls it. Its derivatives call it on a tape."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import filled, is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode.adaptive import REPORTER
from tfgrads._solvers.ode.method import Field

_COMPARISONS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_OPENING_CALLS = 8  # A solve begins with a few calls that threads may make in any order.


class Untraced:
    """A function of a time and a state. Until `settle`, its calls note the tensors that they read.

    Attributes:
        errors: those that its calls raised, which the graph around them would hide.
    """

    def __init__(self, function: Field) -> None:
        self._function = function
        self._times: list[float] = []
        self._thresholds = collections.Counter[float]()
        self._read: dict[int, Any] = {}
        self._variables: dict[int, tf.Variable] = {}
        self._opening: dict[tuple[float, bytes], Any] = {}
        self._parameters: list[Any] | None = None
        self._count_read = 0
        self.errors: list[Exception] = []

    def __call__(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        sources = self._parameters or []
        values = [_value_of(x) for x in sources]
        return self._op(lambda t, y: [self._checked(t, y)], [t, y], [y], values)[0]

    def settle(self) -> None:
        """Take what it has read and a tape follows for its parameters."""
        for variable in self._variables.values():
            tf.convert_to_tensor(variable)  # A tape watches the variables that are read.
        followed = [x for x in self._read.values() if _internals.is_followed([x])]
        self._parameters = [self._variables.get(id(x), x) for x in followed]
        self._count_read = len(self._read)

    def require_no_skipped_pulse(self, jumps: tf.Tensor) -> None:
        """It must have been called between any two fixed times that it compared the time with."""
        times = np.unique(self._times)
        edges = np.sort([x for x, count in self._thresholds.items() if count > 2])
        edges = edges[(edges >= times.min(initial=np.inf)) & (edges <= times.max(initial=-np.inf))]
        calls = np.searchsorted(times, edges[1:]) - np.searchsorted(times, edges[:-1], "right")
        for edge in edges[:-1][(calls == 0) & ~np.isin(edges[:-1], jumps)][:1]:
            REPORTER.enforce(Outcome(Cause.HIDDEN_JUMP.code, tf.constant(edge)), [])

    def _checked(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """A derivative begins with an opening call again, which shows if Python has moved on."""
        point = float(t), y.numpy().tobytes()
        if self._parameters is not None and point not in self._opening:
            return self._function(t, y)
        self._times.append(float(t))
        note = functools.partial(self._note, [t], y, _internals.serial_number(tf.constant(0)))
        with (
            tf.GradientTape() as tape,
            _internals.observing_ops(note),
            _internals.reading_variables_apart(),
        ):
            result = self._function(t, y)
        self._variables.update((id(x.handle), x) for x in tape.watched_variables())
        if self._parameters is None:
            if len(self._opening) < _OPENING_CALLS:
                self._opening[point] = result.numpy()
        elif len(self._read) > self._count_read or not np.array_equal(
            result, self._opening[point], equal_nan=True
        ):
            raise RuntimeError(
                "odeint's function has changed since the solve. It cannot be traced, so its "
                "gradient calls it again: pass what changes in args, or take the gradient sooner"
            )
        return result

    def _note(self, clocks: list[Any], y: tf.Tensor, age: int, op_type: str, *op: Any) -> None:
        """Of one op in a call. `clocks` are the time in any dtype, and `age` the call's start."""
        inputs = [x for x in tf.nest.flatten(op[0]) if x is not y]
        others = [x for x in inputs if not any(x is t for t in clocks)]
        if len(others) < len(inputs) and op_type == "Cast":
            clocks += op[2] or ()
        elif len(others) < len(inputs) and op_type in _COMPARISONS:
            self._thresholds.update({float(z) for x in others for z in np.ravel(x)})
        for x in others:
            is_older = isinstance(x, _internals.EagerTensor) and _internals.serial_number(x) < age
            if is_older and (is_differentiable(x) or x.dtype == tf.resource):
                self._read[id(x)] = x

    def _op(
        self, function: Callable[..., Tensors], given: Tensors, like: Tensors, values: Tensors
    ) -> Tensors:
        """`function(*given)`, whose results are `like` these. It reads the parameters by itself."""
        count, sources = len(given), self._parameters or []

        def run(*arrays: Any) -> list[Any]:
            with self._noting_errors():
                return [x.numpy() for x in function(*map(tf.constant, arrays))]

        def compute(*tensors: tf.Tensor) -> Tensors:
            results = tf.numpy_function(
                run, tensors[:count], [x.dtype for x in like], stateful=False
            )
            return list(map(shaped_like, tf.nest.flatten(results), like))

        def pulled(*both: tf.Tensor) -> Tensors:
            inputs = [*both[:count], *sources]
            isolate = [i < count for i in range(len(inputs))]
            trace = Trace(lambda x: function(*x[:count]), inputs, isolate=isolate)
            return filled(trace.pull(both[count:]), [*both[:count], *map(_value_of, sources)])

        def pullback(known: Tensors, upstream: Sequence[Any]) -> Tensors:
            return self._op(pulled, [*known[:count], *filled(upstream, like)], known, known[count:])

        return attach(compute, [*given, *values], pullback)

    @contextlib.contextmanager
    def _noting_errors(self) -> Any:
        try:
            yield
        except Exception as error:
            self.errors.append(error)
            raise


def _value_of(x: Any) -> tf.Tensor:
    if x.dtype == tf.resource:
        return tf.raw_ops.ReadVariableOp(resource=x, dtype=_internals.variable_dtype(x))
    return tf.convert_to_tensor(x)
