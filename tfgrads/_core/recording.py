"""One taped call of a function, which every transform starts from."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.structures import dense, fresh, is_differentiable, packed


class Recording:
    """`f(x)` on a tape, for a structure x.

    Args:
        isolate: for each leaf, whether `f` gets a copy, so that no other use of it is
            differentiated. By default it does.
        persistent: allow `pull` more than once.
    """

    def __init__(
        self,
        f: Callable[[Any], Any],
        x: Any,
        *,
        isolate: Sequence[bool] = (),
        persistent: bool = False,
    ) -> None:
        leaves = enumerate(tf.nest.flatten(x))
        self.inputs = [leaf if isolate and not isolate[i] else fresh(leaf) for i, leaf in leaves]
        with tf.GradientTape(persistent, watch_accessed_variables=False) as self._tape:
            self._tape.watch([leaf for leaf in self.inputs if is_differentiable(leaf)])
            self.output = _as_output(f(packed(x, self.inputs)))
            # A tape miscounts targets that repeat, or that are also its sources.
            self.outputs = [fresh(leaf) for leaf in tf.nest.flatten(self.output)]

    def pull(self, cotangents: Sequence[Any], *, symbolic: bool = False) -> list[Any]:
        """A gradient or None for each input, given a cotangent or None for each output."""
        pairs = [
            (y, g)
            for y, g in zip(self.outputs, cotangents, strict=True)
            if y is not None and g is not None
        ]
        sources = [x for x in self.inputs if is_differentiable(x)]
        if not (pairs and sources):
            return [None] * len(self.inputs)
        targets, upstream = map(list, zip(*pairs, strict=True))
        if symbolic:
            found = iter(tf.gradients(targets, sources, upstream))
        else:
            found = iter(self._tape.gradient(targets, sources, upstream))
        return [next(found) if is_differentiable(x) else None for x in self.inputs]

    def ones(self) -> list[Any]:
        """The cotangents that differentiate the sum of the outputs."""
        return [tf.ones_like(y) if is_differentiable(y) else None for y in self.outputs]


def transpose(
    linear: Callable[[list[Any]], Sequence[Any]], like: Sequence[Any], at: Sequence[Any], name: str
) -> list[Any]:
    """Apply the transpose of a linear map, whose arguments are shaped like `like`, to `at`."""
    ones = [tf.ones_like(x) if is_differentiable(x) else None for x in like]
    recording = Recording(lambda x: list(linear(x)), ones)
    pulled = recording.pull(at)
    if all(g is None for g in pulled) and tf.executing_eagerly():
        # Only a map that is zero may be unconnected to its argument.
        for y, g in zip(recording.outputs, at, strict=True):
            if y is not None and g is not None and (abs(y.numpy()) > 0).any():
                raise ValueError(
                    f"{name} cannot be transposed: it must be linear in the tangent or upstream "
                    "gradient, through TensorFlow ops that have gradients"
                )
    return list(map(dense, pulled, like))


def _as_output(y: Any) -> Any:
    """What `f` returned, with variables read while the tape can see it."""

    def convert(leaf: Any) -> Any:
        return leaf if leaf is None or isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, y)
