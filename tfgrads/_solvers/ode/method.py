"""What a method of integration gives its callers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

# Maps a float64 time and a state to the slope there.
Field = Callable[[tf.Tensor, tf.Tensor], Any]


class Trial(NamedTuple):
    """One step."""

    y: tf.Tensor
    error: tf.Tensor  # An estimate that shrinks as the fifth power of the step size.
    slope: Any  # At the end, if the next step can use it, and else ().
    piece: Any  # What the states inside the step are read from.
    damping: Any = ()  # If stiff, (I − γ h ∂f/∂y)⁻¹ and γ h f.


def combine(weights: Sequence[float], vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    terms = [
        k if w == 1 else tf.raw_ops.Mul(x=k, y=tf.constant(w, k.dtype))
        for w, k in zip(weights, vectors, strict=True)
        if w
    ]
    return terms[0] if len(terms) == 1 else tf.raw_ops.AddN(inputs=terms)


def time_at(share: float, t: tf.Tensor, t_next: tf.Tensor) -> tf.Tensor:
    """Rounding must not carry the field past the last time that it is defined for."""
    return t_next if share == 1 else t + share * (t_next - t)
