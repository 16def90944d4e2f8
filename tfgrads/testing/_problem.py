"""A function, or one of its gradients, as a map between vectors of real numbers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.callbacks import calls_user_code
from tfgrads._core.recording import Recording
from tfgrads._core.structures import dense, is_differentiable, paths
from tfgrads._core.subject import Subject

MODES = ("reverse", "forward", "graph", "xla")

_MANTISSA_BITS = {tf.float64: 52, tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}

# New values for some sources, by their index.
Changes = Mapping[int, np.ndarray]


class Problem:
    """`f(sources)`, which returns a list of tensors. A complex number counts as two real ones.

    Attributes:
        x: a float64 vector for each source.
        y: all outputs, in one float64 vector.
        bits: the length of the shortest mantissa among sources and outputs.
    """

    def __init__(
        self,
        f: Callable[[Sequence[Any]], list[tf.Tensor]],
        sources: Sequence[Any],
        names: Sequence[str],
        output_names: Sequence[str],
    ) -> None:
        self._f, self.sources, self.names, self._output_names = f, sources, names, output_names
        self.outputs = f(sources)
        self.x, self.y = list(map(_vector, sources)), _joined(self.outputs)
        self.bits = min(map(mantissa_bits, [*sources, *self.outputs]))
        self._ends = np.cumsum([_vector(y).size for y in self.outputs])
        pull = calls_user_code(lambda x, w: _pull(f, x, w))
        self._pulls = {
            "reverse": pull,
            "graph": tf.function(pull),
            "xla": tf.function(pull, jit_compile=True),
        }

    @classmethod
    def of(cls, subject: Subject) -> "Problem":
        names: list[str] = []

        def f(sources: Sequence[Any]) -> list[tf.Tensor]:
            result = subject(sources)
            named = zip(paths(result, "output"), tf.nest.flatten(result), strict=True)
            tensors = {name: _as_tensor(y) for name, y in named if y is not None}
            names[:] = [name for name, y in tensors.items() if is_differentiable(y)]
            if not names:
                raise TypeError(f"f must return a float or complex tensor, got {result!r:.80}")
            return [tensors[name] for name in names]

        return cls(f, subject.sources, subject.names, names)

    def differentiated(self, random: np.random.Generator) -> "Problem":
        """The gradient of a weighted sum of the outputs, in which the weights are sources too."""
        weights = np.ones(1) if self.y.size == 1 else random.uniform(0.5, 1.5, self.y.size)
        count = len(self.sources)

        def gradient(sources: Sequence[Any]) -> list[tf.Tensor]:
            return list(map(dense, _pull(self._f, sources[:count], sources[count:]), sources))

        return Problem(
            gradient,
            [*self.sources, *self._like_outputs(weights * np.isfinite(self.y))],
            [*self.names, *(f"the upstream gradient of {name}" for name in self._output_names)],
            [f"the gradient in {name}" for name in self.names],
        )

    def value(self, changes: Changes) -> np.ndarray:
        with self._at(changes) as sources:
            return _joined(self._f(sources))

    def pull(self, mode: str, cotangent: np.ndarray, changes: Changes) -> list[np.ndarray | None]:
        """The cotangent times the Jacobian, for each source."""
        # Any factor but 1 shows a rule that ignores its upstream gradient.
        factor = 0.5
        with self._at(changes) as sources:
            gradients = self._pulls[mode](sources, self._like_outputs(factor * cotangent))
        return [g if g is None else _vector(dense(g, None)) / factor for g in gradients]

    def push(self, index: int, direction: np.ndarray, changes: Changes) -> np.ndarray | None:
        """The Jacobian in one source times a direction, by forward mode."""
        with self._at(changes) as sources:
            tangent = _tensor(direction, sources[index])
            with tf.autodiff.ForwardAccumulator(sources[index], tangent) as accumulator:
                outputs = self._f(sources)
        tangents = accumulator.jvp(outputs)
        if all(tangent is None for tangent in tangents):
            return None
        return _joined(list(map(dense, tangents, outputs)))

    def output_name(self, position: int) -> str:
        index = int(np.searchsorted(self._ends, position, side="right"))
        start = self._ends[index - 1] if index else 0
        return self._output_names[index] + element_name(self.outputs[index], position - start)

    def _like_outputs(self, vector: np.ndarray) -> list[tf.Tensor]:
        return list(map(_tensor, np.split(vector, self._ends[:-1]), self.outputs))

    @contextlib.contextmanager
    def _at(self, changes: Changes) -> Iterator[list[Any]]:
        """The sources with new values. Variables change in place, since f may close over them."""
        sources = list(self.sources)
        with contextlib.ExitStack() as undo:
            for index, vector in changes.items():
                source, value = sources[index], _tensor(vector, sources[index])
                if isinstance(source, tf.Variable):
                    undo.callback(source.assign, _tensor(self.x[index], source))
                    source.assign(value)
                else:
                    sources[index] = value
            yield sources


def mantissa_bits(x: Any) -> int:
    return _MANTISSA_BITS[x.dtype.real_dtype]


def element_of(x: Any, position: int) -> tuple[int, ...]:
    """The index in x of a position in its vector."""
    return tuple(map(int, np.unravel_index(position // (1 + x.dtype.is_complex), x.shape)))


def element_name(x: Any, position: int) -> str:
    index = element_of(x, position)
    part = (", real part", ", imaginary part")[position % 2] if x.dtype.is_complex else ""
    return (f", element {list(index)}" if index else "") + part


def _pull(f: Callable[..., Any], sources: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    return Recording(f, list(sources), isolate=[False] * len(sources)).pull(cotangents)


def _as_tensor(y: Any) -> tf.Tensor:
    return y.flat_values if isinstance(y, tf.RaggedTensor) else tf.convert_to_tensor(y)


def _vector(x: Any) -> np.ndarray:
    return np.asarray(x.numpy(), complex if x.dtype.is_complex else float).ravel().view(float)


def _joined(tensors: Sequence[tf.Tensor]) -> np.ndarray:
    return np.concatenate(list(map(_vector, tensors))) if len(tensors) > 1 else _vector(tensors[0])


def _tensor(vector: np.ndarray, like: Any) -> tf.Tensor:
    values = np.ascontiguousarray(vector).view(complex if like.dtype.is_complex else float)
    return tf.constant(values.astype(like.dtype.as_numpy_dtype).reshape(like.shape))
