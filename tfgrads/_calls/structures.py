"""Nested structures of tensors, variables, arrays and numbers, as the gradient tools take them."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.broadcasting import may_broadcast_to
from tfgrads._core.tensors.dimensions import shaped_like, stretched
from tfgrads._core.tensors.sparse import densify


def is_differentiable(x: Any) -> bool:
    """Whether x is a tensor or variable of a float or complex dtype."""
    return isinstance(x, tf.Tensor | tf.Variable) and (x.dtype.is_floating or x.dtype.is_complex)


def unwrapped(x: Any) -> Any:
    """The `tf.Variable` behind a Keras 3 variable, the tensor behind a weak one, or else x."""
    x = _internals.without_weak_type(x)
    is_keras = hasattr(x, "__tf_tensor__") and hasattr(x, "trainable") and hasattr(x, "path")
    return x.value if is_keras and not isinstance(x, tf.Variable) else x


def is_module(x: Any) -> bool:
    """Whether x is a `tf.Module`, a Keras layer or the like."""
    return hasattr(type(x), "trainable_variables")


def with_variables(x: Any) -> Any:
    """The structure with each module's trainable variables in its place."""
    own = lambda module: tf.nest.map_structure(unwrapped, module.trainable_variables)
    return tf.nest.map_structure(lambda leaf: own(leaf) if is_module(leaf) else leaf, x)


def as_point(x: Any, argument: str) -> Any:
    """A structure at which to differentiate, with a list of numbers read as one tensor."""
    return checked(to_tensors(with_lists_joined(x)), argument)


def checked(x: Any, argument: str) -> Any:
    """Refuse leaves whose gradient would be a misleading None."""
    for index, leaf in enumerate(tf.nest.flatten(x)):
        is_plain = isinstance(leaf, tf.Tensor | tf.Variable | str | bytes | bool | None)
        if not (is_plain or is_module(leaf)):
            raise TypeError(
                f"{paths(x, argument)[index]} must be a tensor, variable, model, array or number, "
                f"but is a {type(leaf).__name__}. Pass its tensors or variables. If f reads them "
                "itself, give f no parameters"
            )
    return x


@contextlib.contextmanager
def already_built(x: Any, argument: str) -> Iterator[None]:
    """Raise if a module of x makes variables in this block, as they would get no derivative."""
    modules = {i: leaf for i, leaf in enumerate(tf.nest.flatten(x)) if is_module(leaf)}
    before = {i: len(module.trainable_variables) for i, module in modules.items()}
    yield
    for i, module in modules.items():
        if len(module.trainable_variables) > before[i]:
            raise ValueError(
                f"{paths(x, argument)[i]} was not built, so its variables were not known. Call "
                "the model once before differentiating it"
            )


def to_tensors(structure: Any, *, keep_integers: bool = False, real: tf.DType | None = None) -> Any:
    """The structure with its numbers and arrays as tensors, and Keras variables unwrapped.

    Python numbers take the dtype `real`, or the first float tensor's or array's, or float32. So
    do integer arrays, and float64 arrays beside a tensor. Other leaves stay as they are.
    """
    leaves = [unwrapped(x) for x in tf.nest.flatten(structure)]
    typed = [x.dtype.real_dtype for x in leaves if is_differentiable(x)]
    typed += [tf.as_dtype(x.dtype).real_dtype for x in leaves if _kind(x) in "fc" and _is_array(x)]
    real = real or (typed[0] if typed else tf.float32)

    def convert(x: Any) -> Any:
        kind = _kind(x)
        if kind == "-" or (kind in "iu" and keep_integers):
            return tf.constant(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biu" else x
        if kind in "fc" and _is_array(x) and x.dtype != np.float64:
            return tf.constant(x)
        if kind == "c":
            return tf.constant(np.asarray(x), tf.complex128 if real == tf.float64 else tf.complex64)
        return tf.constant(np.asarray(x).astype(real.as_numpy_dtype))

    return tf.nest.pack_sequence_as(structure, [convert(x) for x in leaves])


def with_lists_joined(structure: Any) -> Any:
    """The structure with each list of Python numbers as one leaf, which converts to one tensor."""

    def descends(x: Any) -> bool:
        return not _is_number_list(x)

    nest = _internals.nest
    shallow = nest.get_traverse_shallow_structure(descends, structure)
    leaves = nest.flatten_up_to(shallow, structure)
    joined = [_NumberList(x) if _is_number_list(x) else x for x in leaves]
    return tf.nest.pack_sequence_as(shallow, joined)


def fresh(x: Any) -> Any:
    """A new tensor with the value of x, so that a derivative in it sees no other use of x."""
    return tf.identity(tf.convert_to_tensor(x)) if isinstance(x, tf.Tensor | tf.Variable) else x


def dense(gradient: Any, like: Any) -> Any:
    """A gradient as a tensor, with zeros for None. Only what has no derivative keeps None."""
    if gradient is None:
        return tf.zeros_like(like) if is_differentiable(like) else None
    return tf.convert_to_tensor(densify(gradient))


def filled(derivatives: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """`dense` for each, with the static shapes that a loop needs."""
    pairs = zip(map(dense, derivatives, like), like, strict=True)
    return [d if d is None or x.dtype == tf.resource else shaped_like(d, x) for d, x in pairs]


def entries_for(like: Any, values: Any, argument: str, owner: str) -> list[Any]:
    """What `values` holds in the place of each leaf of `like`."""
    try:
        return _internals.nest.flatten_up_to(like, values, check_types=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must have the structure of {owner}: {error}") from None


def matching(
    values: Any, like: Any, argument: str, owner: str, *, broadcast: bool = False
) -> list[Any]:
    """`values` as a flat list with a tensor, or None, for each leaf of `like`."""
    flat = entries_for(like, values, argument, owner)
    matched: list[Any] = []
    for value, leaf, name in zip(flat, tf.nest.flatten(like), paths(like, argument), strict=True):
        if value is None or not is_differentiable(leaf):
            matched.append(None)
            continue
        value = unwrapped(value)
        if tf.is_tensor(value) and value.dtype != leaf.dtype:
            raise TypeError(f"{name} is {value.dtype.name}, but {leaf.dtype.name} in {owner}")
        value = tf.convert_to_tensor(value, leaf.dtype)
        if broadcast and may_broadcast_to(value.shape, leaf.shape):
            value = stretched(value, leaf)
        if not value.shape.is_compatible_with(leaf.shape):
            raise ValueError(f"{name} has shape {value.shape}, but {leaf.shape} in {owner}")
        matched.append(value)
    return matched


def paths(structure: Any, name: str) -> list[str]:
    """A name for each leaf, such as `x['w'][0]`."""
    keys = _internals.nest.yield_flat_paths(structure)
    return [name + "".join(f"[{key!r}]" for key in path) for path in keys]


def packed(structure: Any, leaves: Sequence[Any]) -> Any:
    return tf.nest.pack_sequence_as(structure, list(leaves))


class _NumberList:
    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.values, dtype)


def _is_number_list(x: Any) -> bool:
    leaves = tf.nest.flatten(x) if isinstance(x, list) else []
    return any(isinstance(leaf, float | complex) for leaf in leaves) and all(
        isinstance(leaf, numbers.Number) for leaf in leaves
    )


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def _kind(x: Any) -> str:
    """NumPy's letter for a number or an array of numbers, and "-" for anything else."""
    if not (_is_array(x) or isinstance(x, int | float | complex | _NumberList)):
        return "-"
    dtype = np.asarray(x).dtype
    return "f" if dtype.name == "bfloat16" else dtype.kind if dtype.kind in "fciu" else "-"
