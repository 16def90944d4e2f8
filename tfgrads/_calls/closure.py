"""A user's functions, traced, with everything that they closed over as further arguments.

A solver's derivatives call the functions again, long after Python's names may have moved on.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls import sharing
from tfgrads._calls.structures import is_differentiable

Function = Callable[..., Any]
# What code raises when it is traced, if it needs the values of its tensors.
NEEDS_VALUES = (AssertionError, AttributeError, RuntimeError, TypeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Closure:
    """Traced functions. Its parameters are the float tensors and variables that they capture."""

    functions: list[Any]
    captures: list[tf.Tensor]
    parameter_places: list[int]
    parameter_dtypes: list[tf.DType]
    trainable_places: list[int]
    fingerprint: Hashable

    def in_graph(self, job: Hashable, function: Function, everywhere: bool = False) -> Function:
        """`sharing.in_graph`, for a function that reads no parameter but from its arguments."""
        return sharing.in_graph(function, self.fingerprint, job, everywhere)

    def localized(self) -> "Closure":
        """With its tensors in the graph being built, the only one that its gradient may read."""
        # A saved gradient can reach a variable only by the handle that the variable itself holds.
        if _internals.in_save_context():
            return dataclasses.replace(self, captures=_captures_of(self.functions))
        return dataclasses.replace(self, captures=captured(self.captures))

    def operands(self, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Values that begin with the parameters', but with each variable's handle in its place."""
        own = [self.captures[place] for place in self.parameter_places]
        leading = [x if x.dtype == tf.resource else values[i] for i, x in enumerate(own)]
        return [*leading, *values[len(own) :]]

    def values(self, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Undo `operands`, by reading the variables."""
        leading = [
            tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) if x.dtype == tf.resource else x
            for x, dtype in zip(operands, self.parameter_dtypes, strict=False)
        ]
        return [*leading, *operands[len(leading) :]]

    def bind(self, operands: Sequence[tf.Tensor]) -> list[Function]:
        """The functions, with these operands standing in for the parameters."""

        def call(function: Any, *arguments: tf.Tensor) -> Any:
            captures = self.captures_for(function, operands)
            return _internals.call_with_captures(function, list(arguments), captures)

        return [functools.partial(call, function) for function in self.functions]

    def captures_for(self, function: Any, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """What one of the functions reads, if the operands begin with the parameters' stand-ins."""
        stand_ins = dict(zip(self.parameter_places, operands, strict=False))
        by_original = {
            id(original): stand_ins.get(place, self.captures[place])
            for place, original in enumerate(_captures_of(self.functions))
        }
        return [by_original[id(x)] for x in function.captured_inputs]

    def holds(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """Whether the trainable variables still have the values that these begin with."""
        same = []
        for place, then in zip(self.parameter_places, values, strict=False):
            if place in self.trainable_places:
                now = tf.raw_ops.ReadVariableOp(resource=self.captures[place], dtype=then.dtype)
                same.append(tf.reduce_all(tf.equal(now, then) | tf.not_equal(then, then)))
        return tf.reduce_all(same) if same else tf.constant(True)


def trace(functions: Sequence[Function], *like: tf.Tensor) -> tuple[Closure, list[tf.Tensor]]:
    """The closure for arguments like these, and the present values of its parameters."""
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in like]
    is_eager = tf.executing_eagerly()

    def concrete(f: Function) -> Any:
        def run(*x: tf.Tensor) -> Any:
            with _internals.hiding_captured_floats() if is_eager else contextlib.nullcontext():
                return f(*x)

        return tf.function(run, autograph=False).get_concrete_function(*specs)

    traced = list(map(concrete, functions))
    variables = {id(v.handle): v for function in traced for v in function.variables}
    captures = _captures_of(traced)
    owners = [variables.get(id(x), x) for x in captures]
    places = [place for place, x in enumerate(owners) if is_differentiable(x)]
    trainable = [place for place in places if getattr(owners[place], "trainable", False)]
    parameters = [tf.convert_to_tensor(owners[place]) for place in places]
    mark = sharing.fingerprint(traced, captures, places)
    dtypes = [x.dtype for x in parameters]
    return Closure(traced, captures, places, dtypes, trainable, mark), parameters


def trace_user_code(
    wrapped: Callable[[Callable[[Function], Function]], Sequence[Function]],
    *like: tf.Tensor,
    need: str,
) -> tuple[Closure, list[tf.Tensor]]:
    """`trace` of `wrapped(convert)`, where `convert` applies AutoGraph if the code needs it.

    That is only eagerly. Call the code first then, so that a fault of its own is raised as it is.
    """
    if not tf.executing_eagerly():
        return trace(wrapped(lambda f: f), *like)
    autograph = _internals.autograph
    for convert in (lambda f: f, lambda f: autograph.tf_convert(f, autograph.control_status_ctx())):
        try:
            return trace(wrapped(convert), *like)
        except NEEDS_VALUES as error:
            cause = error
    raise NotTraceableError(f"{need} needs a function that tf.function can trace") from cause


class NotTraceableError(TypeError):
    pass


def captured(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The tensors as the function being built, if there is one, holds them."""
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not graph.building_function:
        return list(tensors)
    return list(map(graph.capture, tensors))


def _captures_of(functions: Sequence[Any]) -> list[tf.Tensor]:
    return list({id(x): x for function in functions for x in function.captured_inputs}.values())
