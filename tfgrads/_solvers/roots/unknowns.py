"""A user's function and bracket in terms of the one vector that a root finder sees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import float_tensors
from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import is_differentiable, packed, to_tensors
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._solvers.arguments import State


def value_of(state: State, args: Sequence[Any], f: Callable[..., Any], x: tf.Tensor) -> tf.Tensor:
    """For an f whose result is like its argument."""
    return state.flattened(f(state.unpacked(x), *args), "f(x)", "value")


def residual_of(
    state: State, args: Sequence[Any], call: str, f: Callable[..., Any], x: tf.Tensor
) -> tf.Tensor:
    """For an f whose result has any structure, with an equation for each unknown."""
    result = f(state.unpacked(x), *args)
    leaves = [_densified(y) for y in tf.nest.flatten(to_tensors(result, real=state.finest))]
    if not (leaves and all(map(is_differentiable, leaves))):
        raise TypeError(f"{call} must return float or complex tensors, got {result!r:.60}")
    vector = Layout(leaves, x.dtype).join(leaves)
    if not vector.shape.is_compatible_with(x.shape):
        raise ValueError(
            f"{call} must have as many real numbers as {state.name}, {x.shape[0]}, "
            f"but has {vector.shape[0]}"
        )
    return tf.reshape(vector, dimensions(x))


def bracketed(
    state: State, bracket: Any, f: Callable[[Any], Any]
) -> tuple[State, tf.Tensor, tf.Tensor]:
    """The start and the two bounds, with the shapes that they and f's result broadcast to."""
    if not (isinstance(bracket, tuple | list) and len(bracket) == 2):
        raise TypeError(f"bracket must be a pair (low, high), got {bracket!r:.60}")
    if any(x.dtype.is_complex for x in state.leaves):
        raise TypeError("bracket needs a real x0, as complex numbers have no sign")
    groups = [state.leaves, *(_bound(state, f"bracket[{i}]", x) for i, x in enumerate(bracket))]
    starts = [_broadcast(*same) for same in zip(*groups, strict=True)]
    values = tf.nest.flatten(f(packed(state.structure, starts)))
    if len(values) == len(starts) and all(map(tf.is_tensor, values)):
        starts = list(map(_broadcast, starts, values))
    state = State(packed(state.structure, starts), state.name)
    low, high = (state.layout.join(list(map(_broadcast, x, starts))) for x in groups[1:])
    return state, tf.stop_gradient(low), tf.stop_gradient(high)


def _bound(state: State, name: str, bound: Any) -> list[tf.Tensor]:
    """One bound for all the state's tensors, or a structure with one for each."""
    bounds = [bound] * len(state.leaves)
    if tf.nest.is_nested(state.structure) and tf.nest.is_nested(bound):
        try:
            bounds = _internals.nest.flatten_up_to(state.structure, bound, check_types=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must have the structure of {state.name}: {error}") from None
    pairs = zip(state.leaves, bounds, strict=True)
    return [float_tensors(**{state.name: x, name: y})[1] for x, y in pairs]


def _broadcast(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    shapes = [y.shape for y in (x, *others)]
    try:
        known = functools.reduce(tf.broadcast_static_shape, shapes)
    except ValueError:
        found = ", ".join(map(str, shapes))
        raise ValueError(f"x0, bracket and f(x) must broadcast, but have shapes {found}") from None
    if known.is_fully_defined():
        return tf.broadcast_to(x, known)
    x = tf.broadcast_to(
        x, functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, (x, *others)))
    )
    x.set_shape(known)
    return x


def _densified(y: Any) -> Any:
    """A gradient, as the residual of an optimum, may be sparse."""
    return tf.convert_to_tensor(y) if isinstance(y, tf.IndexedSlices | tf.Variable) else y
