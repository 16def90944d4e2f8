"""One taped call of a function, which every transform starts from."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.structures import dense, fresh, is_differentiable, packed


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
        return self.pull_between(self.outputs, self.inputs, cotangents, symbolic=symbolic)

    def pull_between(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        cotangents: Sequence[Any],
        *,
        symbolic: bool = False,
    ) -> list[Any]:
        """`pull`, between any tensors on the tape."""
        pairs = [
            (y, g)
            for y, g in zip(outputs, cotangents, strict=True)
            if y is not None and g is not None
        ]
        sources = [x for x in inputs if is_differentiable(x)]
        if not (pairs and sources):
            return [None] * len(inputs)
        targets, upstream = map(list, zip(*pairs, strict=True))
        if symbolic:
            found = iter(tf.gradients(targets, sources, upstream))
        else:
            found = iter(self._tape.gradient(targets, sources, upstream))
        return [next(found) if is_differentiable(x) else None for x in inputs]

    def ones(self) -> list[Any]:
        """The cotangents that differentiate the sum of the outputs."""
        return [tf.ones_like(y) if is_differentiable(y) else None for y in self.outputs]


class Transposed(Recording):
    """The transpose of a linear map whose arguments are shaped like `like`, to be called once."""

    def __init__(
        self, linear: Callable[[list[Any]], Sequence[Any]], like: Sequence[Any], name: str
    ) -> None:
        ones = [tf.ones_like(x) if is_differentiable(x) else None for x in like]
        super().__init__(lambda x: list(linear(x)), ones)
        self._name = name

    def __call__(self, at: Sequence[Any]) -> list[Any]:
        pulled = self.pull(at)
        if all(g is None for g in pulled) and tf.executing_eagerly():
            # Only a map that is zero may be unconnected to its argument.
            for y, g in zip(self.outputs, at, strict=True):
                if y is not None and g is not None and (abs(y.numpy()) > 0).any():
                    raise ValueError(
                        f"{self._name} cannot be transposed: it must be linear in the tangent or "
                        "upstream gradient, through TensorFlow ops that have gradients"
                    )
        return pulled


def transpose(
    linear: Callable[[list[Any]], Sequence[Any]], like: Sequence[Any], at: Sequence[Any], name: str
) -> list[Any]:
    """Apply the transpose of a linear map, whose arguments are shaped like `like`, to `at`."""
    return list(map(dense, Transposed(linear, like, name)(at), like))


def _as_output(y: Any) -> Any:
    """What `f` returned, with variables read while the tape can see it."""

    def convert(leaf: Any) -> Any:
        return leaf if leaf is None or isinstance(leaf, tf.Tensor) else tf.convert_to_tensor(leaf)

    return tf.nest.map_structure(convert, y)
