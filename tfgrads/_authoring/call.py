"""One call of a function that has a user's rule: its arguments, its outputs and their link."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable, packed, unwrapped
from tfgrads._core.primitives.attach import link, localize
from tfgrads._internals import without_weak_type


def name_of(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", type(f).__name__)


def bind(f: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    try:
        return inspect.signature(f).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name_of(f)}(): {error}") from None


def is_receiver(parameter: str, value: Any) -> bool:
    """Whether an argument is the object that a method was called on."""
    return parameter in ("self", "cls") and not tf.is_tensor(value)


def with_leaves(structure: Any, convert: Callable[[Any], Any]) -> Any:
    """The structure with converted leaves: itself, not a copy, if none changes."""
    leaves = tf.nest.flatten(structure)
    converted = list(map(convert, leaves))
    is_same = all(new is old for new, old in zip(converted, leaves, strict=True))
    return structure if is_same else packed(structure, converted)


def read(x: Any) -> Any:
    """A trainable variable's value. Any other stays a variable, which the body may update."""
    x = without_weak_type(x)
    variable = unwrapped(x)
    is_trainable = isinstance(variable, tf.Variable) and variable.trainable
    return tf.convert_to_tensor(variable) if is_trainable else x


def carrier(x: Any) -> tf.Tensor | None:
    """The tensor that carries the derivative of a leaf, if it has one."""
    x = x.flat_values if isinstance(x, tf.RaggedTensor) else unwrapped(x)
    return localize(tf.convert_to_tensor(x)) if is_differentiable(x) else None


def with_carriers(structure: Any, tensors: Iterable[tf.Tensor]) -> Any:
    """The structure with its differentiable leaves taken from `tensors`, in order."""
    remaining = iter(tensors)

    def replace(x: Any) -> Any:
        if isinstance(x, tf.RaggedTensor) and is_differentiable(x.flat_values):
            return x.with_flat_values(next(remaining))
        return next(remaining) if is_differentiable(unwrapped(x)) else x

    return with_leaves(structure, replace)


def carriers(structure: Any) -> list[tf.Tensor]:
    return [x for x in map(carrier, tf.nest.flatten(structure)) if x is not None]


def as_outputs(result: Any) -> Any:
    def convert(y: Any) -> Any:
        return y if y is None or isinstance(y, tf.RaggedTensor) else tf.convert_to_tensor(y)

    return with_leaves(result, convert)


def with_tapes_working(push: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Compute tangents for a ForwardAccumulator, which would silence the tapes that `push` opens.

    The price is that the accumulator follows these ops too. Freeing a tangent that it computes
    makes an outer tape forget the op's output, so they are kept while the results are in use.
    """
    kept: list[Any] = []
    with (
        _internals.forwardprop_util.push_forwardprop_state(),
        _internals.observing_ops(lambda *op: kept.append(op)),
    ):
        tangents = push()
    if not tf.executing_eagerly():
        return tangents
    return link(
        tangents, tangents, lambda *g, kept=kept: g, lambda *t: list(t), name=_internals.Author.COPY
    )


def fitted(derivative: Any, like: tf.Tensor, description: str) -> Any:
    """A gradient or tangent from a user's rule, checked against the tensor that it belongs to."""
    if derivative is None:
        return None
    if isinstance(derivative, tf.RaggedTensor):
        derivative = derivative.flat_values
    if isinstance(derivative, tf.IndexedSlices):
        shape = tf.TensorShape([None]).concatenate(derivative.values.shape[1:])
    else:
        derivative = tf.convert_to_tensor(derivative, dtype_hint=like.dtype)
        shape = derivative.shape
    if derivative.dtype != like.dtype:
        raise TypeError(f"{description} is {derivative.dtype.name}, but must be {like.dtype.name}")
    if not shape.is_compatible_with(like.shape):
        raise ValueError(f"{description} has shape {shape}, but must have shape {like.shape}")
    if isinstance(derivative, tf.Tensor) and not (
        shape.is_fully_defined() and like.shape.is_fully_defined()
    ):
        # Left unchecked, a wrong shape could broadcast into a wrong gradient.
        found, expected = (_shape_and_rank(x) for x in (derivative, like))
        fits = tf.reduce_all(
            tf.equal(tf.concat([found, expected], 0), tf.concat([expected, found], 0))
        )
        details = [f"{description} has shape", found[1:], "but must have shape", expected[1:]]
        with tf.control_dependencies([tf.debugging.Assert(fits, details)]):
            return tf.identity(derivative)
    return derivative


def _shape_and_rank(x: tf.Tensor) -> tf.Tensor:
    return tf.concat([[tf.rank(x)], tf.shape(x)], 0)
