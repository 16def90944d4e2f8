"""The arguments that every solver takes: a nested state, tolerances and a limit on the steps."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import (
    is_differentiable,
    matching,
    packed,
    paths,
    to_tensors,
    unwrapped,
    with_lists_joined,
)

Tolerances = dict[tf.DType, tuple[float, float]]

# rtol and atol, from the most precise dtype to the least.
TOLERANCES: Tolerances = {
    tf.float64: (1e-8, 1e-10),
    tf.float32: (1e-5, 1e-7),
    tf.float16: (1e-3, 1e-4),
    tf.bfloat16: (1e-2, 1e-3),
}
_MOST_STEPS = 2**28


@dataclasses.dataclass(frozen=True)
class Control:
    rtol: float
    atol: float
    max_steps: int
    max_step: float = math.inf

    def tolerance(self, size: tf.Tensor) -> tf.Tensor:
        return self.atol + self.rtol * size


class State:
    """A structure of float or complex tensors, which a solver sees as one real vector.

    Its Python numbers take the dtype of any tensor `beside` them.
    """

    def __init__(self, structure: Any, name: str, beside: Any = ()) -> None:
        self.name, self.structure = name, _as_floats(structure, name, beside)
        self.leaves = tf.nest.flatten(self.structure)
        dtypes = [d for d in TOLERANCES if any(x.dtype.real_dtype == d for x in self.leaves)]
        self.finest, self.coarsest = dtypes[0], dtypes[-1]
        self.layout = Layout(self.leaves, tf.float64 if tf.float64 in dtypes else tf.float32)
        self.vector = self.layout.join(self.leaves)

    def unpacked(self, vectors: tf.Tensor) -> Any:
        return packed(self.structure, self.layout.split(vectors))

    def flattened(self, values: Any, call: str, noun: str) -> tf.Tensor:
        """What a user's function returned, which must be like this state."""
        leaves = matching(values, self.structure, call, self.name)
        if any(leaf is None for leaf in leaves):
            raise TypeError(
                f"{call} must return a {noun} for each tensor of {self.name}, got {values!r:.60}"
            )
        vector = self.layout.join(leaves)
        vector.set_shape(self.vector.shape)
        return vector


def check_args(args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (k,), got a {type(args).__name__}")


def control_of(
    rtol: Any, atol: Any, defaults: tuple[float, float], max_steps: Any, prefix: str = ""
) -> Control:
    rtol = defaults[0] if rtol is None else number(f"{prefix}rtol", rtol)
    atol = defaults[1] if atol is None else number(f"{prefix}atol", atol)
    if rtol == atol == 0:
        raise ValueError(f"{prefix}rtol and {prefix}atol must not both be 0")
    steps = number("max_steps", max_steps)
    if steps < 1 or steps != int(steps):
        raise ValueError(f"max_steps must be a positive integer, got {max_steps!r}")
    return Control(rtol, atol, min(int(steps), _MOST_STEPS))


def number(name: str, value: Any, may_be_infinite: bool = False) -> float:
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    known = known[()] if isinstance(known, np.ndarray) else known
    if not isinstance(known, numbers.Real):
        raise TypeError(f"{name} must be a number that is known when tracing, got {value!r:.60}")
    if not (0 <= float(known) < math.inf or (may_be_infinite and known == math.inf)):
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(known)


def _as_floats(structure: Any, name: str, beside: Any) -> Any:
    structure = with_lists_joined(structure)
    others = map(unwrapped, tf.nest.flatten(beside))
    typed = [x.dtype.real_dtype for x in others if is_differentiable(x)]
    has_dtype = any(hasattr(x, "dtype") for x in tf.nest.flatten(structure))
    structure = to_tensors(structure, real=typed[0] if typed and not has_dtype else None)
    if not tf.nest.flatten(structure):
        raise ValueError(f"{name} must hold at least one tensor, got {structure!r}")
    for path, leaf in zip(paths(structure, name), tf.nest.flatten(structure), strict=True):
        if not is_differentiable(leaf):
            found = leaf.dtype.name if tf.is_tensor(leaf) else repr(leaf)
            raise TypeError(f"{path} must have a float or complex dtype, but is {found}")
    return tf.nest.map_structure(tf.convert_to_tensor, structure)
