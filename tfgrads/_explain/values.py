"""Reading and printing the values that a step took and gave."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import Step
from tfgrads._core.tensors import precision

# An element of a step's output; None where the step does not work element by element.
Index = tuple[int, ...] | None


def is_float(x: Any) -> bool:
    return x is not None and (x.dtype.is_floating or x.dtype.is_complex)


def epsilon(*tensors: Any) -> float:
    """The spacing at 1 of the coarsest float dtype among these."""
    return max((precision.epsilon(x.dtype) for x in tensors if is_float(x)), default=2.0**-52)


def values(x: Any) -> np.ndarray:
    """A float or complex tensor in double precision; anything else counts as 0."""
    if not is_float(x):
        return np.zeros(())
    return np.asarray(x.numpy()).astype(complex if x.dtype.is_complex else float)


def bad(x: tf.Tensor | None) -> np.ndarray:
    return ~np.isfinite(values(x))


def has_nan(x: tf.Tensor | None) -> bool:
    return bool(np.isnan(values(x)).any())


def largest_finite(x: np.ndarray) -> float:
    return float(np.max(abs(x), initial=0, where=np.isfinite(x)))


def first(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element, or of the largest number."""
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def at(x: tf.Tensor | None, step: Step, index: Index) -> np.ndarray:
    if index is None:
        return values(x)
    return np.asarray(np.broadcast_to(values(x), step.outputs[0].shape)[index])


def in_words(step: Step, index: Index, upstream: tf.Tensor | None = None) -> str:
    """The step's values at an element, or their ranges."""
    call = ", ".join(_show(x, step, index) for x in step.inputs[:4])
    text = f"{step.type or step.function}({call}) = {_show(step.outputs[0], step, index)}"
    if index:
        text += f" at element {list(index)}"
    if upstream is not None:
        text += f", with upstream gradient {_show(upstream, step, index)}"
    return text + "."


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {_internals.reason_of(error):.200}"


def _show(x: tf.Tensor, step: Step, index: Index) -> str:
    if not is_float(x):
        return "..."
    found = at(x, step, index)
    if found.size <= 4:
        listed = ", ".join(f"{value:.6g}" for value in found.ravel())
        return f"[{listed}]" if found.ndim else listed
    finite = found[np.isfinite(found)]
    parts = [f"{finite.min():.6g} to {finite.max():.6g}"] if finite.size else []
    parts += [f"{value:g}" for value in np.unique(found[~np.isfinite(found)])]
    return f"<shape {x.shape}: {', '.join(parts)}>"
