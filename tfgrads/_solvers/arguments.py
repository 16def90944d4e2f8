"""The arguments that every solver takes: a nested state, tolerances and a limit on the steps."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls import structures
from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import is_differentiable, packed, to_tensors
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._numerics.systems.sparse import require_python

Tolerances = tuple[Any, Any]  # rtol and atol.

# From the most precise dtype to the least.
TOLERANCES = {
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
    max_step: float
    follows_scale: bool  # Whether `atol` is in units of each entry's own scale, as by default.

    def tolerance(self, size: Any, unit: Any) -> tf.Tensor:
        """For an entry of this size, whose scale is `unit`."""
        return self.atol * (unit if self.follows_scale else 1) + self.rtol * size


class State:
    """A structure of float or complex tensors, which a solver sees as one real vector.

    Its Python numbers take the dtype of any tensor in the function's further `args`, or `beside`.
    """

    def __init__(self, structure: Any, name: str, args: Sequence[Any], *beside: Any) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as (k,), got a {type(args).__name__}")
        self.name, self.args = name, args
        self.structure = _as_floats(structure, name, (args, beside))
        self.leaves = tf.nest.flatten(self.structure)
        dtypes = [d for d in TOLERANCES if any(x.dtype.real_dtype == d for x in self.leaves)]
        self.finest, self.coarsest = dtypes[0], dtypes[-1]
        self.layout = Layout(self.leaves, tf.float64 if tf.float64 in dtypes else tf.float32)
        self.vector = self.layout.join(self.leaves)

    def unpacked(self, vectors: tf.Tensor) -> Any:
        return packed(self.structure, self.layout.split(vectors))

    def flattened(self, values: Any, call: str, noun: str) -> tf.Tensor:
        """What a user's function returned, which must be like this state."""
        leaves = structures.matching(values, self.structure, call, self.name)
        if any(leaf is None for leaf in leaves):
            raise TypeError(
                f"{call} must return a {noun} for each tensor of {self.name}, got {values!r:.60}"
            )
        vector = self.layout.join(leaves)
        vector.set_shape(self.vector.shape)
        return vector

    def image(self, f: Callable[..., Any], x: tf.Tensor) -> tf.Tensor:
        """For an f whose result is like its argument."""
        return self.flattened(f(self.unpacked(x), *self.args), "f(x)", "value")

    def residual(self, f: Callable[..., Any], x: tf.Tensor, call: str = "f(x)") -> tf.Tensor:
        """For an f whose result has any structure, with an equation for each unknown."""
        result = f(self.unpacked(x), *self.args)
        # A gradient, as the residual of an optimum, may be sparse.
        leaves = [
            tf.convert_to_tensor(y) if isinstance(y, tf.IndexedSlices | tf.Variable) else y
            for y in tf.nest.flatten(to_tensors(result, real=self.finest))
        ]
        if not (leaves and all(map(is_differentiable, leaves))):
            raise TypeError(f"{call} must return float or complex tensors, got {result!r:.60}")
        vector = Layout(leaves, x.dtype).join(leaves)
        if not vector.shape.is_compatible_with(x.shape):
            raise ValueError(
                f"{call} must have as many real numbers as {self.name}, {x.shape[0]}, "
                f"but has {vector.shape[0]}"
            )
        return tf.reshape(vector, dimensions(x))


def control_of(
    given: Tolerances, defaults: Tolerances, max_steps: Any, max_step: Any = None, prefix: str = ""
) -> Control:
    rtol = defaults[0] if given[0] is None else _number(f"{prefix}rtol", given[0])
    atol = defaults[1] if given[1] is None else _number(f"{prefix}atol", given[1])
    if rtol == atol == 0:
        raise ValueError(f"{prefix}rtol and {prefix}atol must not both be 0")
    steps = _number("max_steps", max_steps)
    if steps < 1 or steps != int(steps):
        raise ValueError(f"max_steps must be a positive integer, got {max_steps!r}")
    size = math.inf if max_step is None else _number("max_step", max_step, may_be_infinite=True)
    if size == 0:
        raise ValueError("max_step must be positive, got 0")
    return Control(rtol, atol, min(int(steps), _MOST_STEPS), size, given[1] is None)


def is_sparse(sparse: Any, name: str, x: tf.Tensor) -> bool:
    """The option of the solver with this name, whose state is x. An empty one needs no matrix."""
    if not isinstance(sparse, bool):
        raise TypeError(f"sparse must be True or False, got {sparse!r:.60}")
    if sparse:
        require_python(f"{name} with sparse=True")
        if not x.shape.is_fully_defined():
            raise ValueError(f"{name} with sparse=True needs a state whose shapes are known")
    return sparse and x.shape[0] > 0


def _number(name: str, value: Any, may_be_infinite: bool = False) -> float:
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    known = known[()] if isinstance(known, np.ndarray) else known
    if not isinstance(known, numbers.Real):
        raise TypeError(f"{name} must be a number that is known when tracing, got {value!r:.60}")
    if not (0 <= float(known) < math.inf or (may_be_infinite and known == math.inf)):
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(known)


def _as_floats(structure: Any, name: str, beside: Any) -> Any:
    structure = structures.with_lists_joined(structure)
    others = map(structures.unwrapped, tf.nest.flatten(beside))
    typed = [x.dtype.real_dtype for x in others if is_differentiable(x)]
    has_dtype = any(hasattr(x, "dtype") for x in tf.nest.flatten(structure))
    structure = to_tensors(structure, real=typed[0] if typed and not has_dtype else None)
    leaves = tf.nest.flatten(structure)
    if not leaves:
        raise ValueError(f"{name} must hold at least one tensor, got {structure!r}")
    for path, leaf in zip(structures.paths(structure, name), leaves, strict=True):
        if not is_differentiable(leaf):
            found = leaf.dtype.name if tf.is_tensor(leaf) else repr(leaf)
            raise TypeError(f"{path} must have a float or complex dtype, but is {found}")
    return tf.nest.map_structure(tf.convert_to_tensor, structure)
