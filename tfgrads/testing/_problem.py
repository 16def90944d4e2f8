"""A function, or one of its gradients, as a map between vectors of real numbers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import calls_user_code
from tfgrads._calls.structures import dense, is_differentiable, paths
from tfgrads._calls.subject import Subject
from tfgrads._calls.trace import Trace
from tfgrads._explain.examination import Examination
from tfgrads._explain.state import all_preserved
from tfgrads._explain.values import epsilon, largest_finite, values

MODES = ("reverse", "forward", "graph", "xla")

# New values for some sources, by their index.
Changes = Mapping[int, np.ndarray]


def traced(f: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`tf.function`, without the warning about retracing that a few checks in a row would bring."""
    function = tf.function(f, **options)
    return lambda *args: function.get_concrete_function(*args)(*args)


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
        with all_preserved():
            self.outputs = f(sources)
        self.x, self.y = list(map(_vector, sources)), _joined(self.outputs)
        self.bits = min(map(mantissa_bits, [*sources, *self.outputs]))
        self._ends = np.cumsum([_vector(y).size for y in self.outputs])

        @calls_user_code
        def pull(x: Sequence[Any], cotangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            trace = Trace(f, list(x), isolate=False)
            return trace.outputs, trace.pull(cotangents)

        self._pulls = {
            "reverse": pull,
            "graph": traced(pull),
            "xla": traced(pull, jit_compile=True),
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
            return Trace(self._f, list(sources[:count]), isolate=False).pullback(sources[count:])

        return Problem(
            gradient,
            [*self.sources, *self.like_outputs(weights * np.isfinite(self.y))],
            [*self.names, *(f"the upstream gradient of {name}" for name in self._output_names)],
            [f"the gradient in {name}" for name in self.names],
        )

    def value(self, changes: Changes) -> np.ndarray:
        with self._at(changes) as sources:
            return _joined(self._f(sources))

    def trace(self, changes: Changes) -> Examination:
        with self._at(changes) as sources:
            return Examination(
                lambda: self._f(sources), dict(zip(self.names, sources, strict=True))
            )

    @functools.cached_property
    def coarsest_rounding(self) -> float:
        """The rounding error of the largest value that f computes from its sources."""
        trace = self.trace({})
        dependent = trace.descendants(list(trace.sources.values()))
        made = [y for step in trace.leading_to_output() for y in step.outputs if id(y) in dependent]
        return max((epsilon(y) * largest_finite(values(y)) for y in made), default=0)

    def pull(self, mode: str, cotangent: np.ndarray, changes: Changes) -> list[np.ndarray | None]:
        """The cotangent times the Jacobian, for each source."""
        # Any factor but 1 shows a rule that ignores its upstream gradient.
        factor = 0.5
        with self._at(changes) as sources:
            outputs, gradients = self._pulls[mode](sources, self.like_outputs(factor * cotangent))
        if (
            mode == "xla"
            and not changes
            and not self.is_near(_joined(outputs))
            and self._draws_noise
        ):
            raise ValueError("f draws other random numbers under XLA")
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

    def is_near(self, y: np.ndarray) -> bool:
        """Whether these are the outputs, but for rounding."""
        tolerance = 2.0 ** (-self.bits / 2) * largest_finite(self.y)
        return y.size == self.y.size and np.allclose(y, self.y, 0, tolerance, equal_nan=True)

    @functools.cached_property
    def _draws_noise(self) -> bool:
        return any(_internals.is_seeded(step.type) for step in self.trace({}).steps)

    def output_name(self, position: int) -> str:
        index = int(np.searchsorted(self._ends, position, side="right"))
        start = self._ends[index - 1] if index else 0
        return self._output_names[index] + element_name(self.outputs[index], position - start)

    def like_outputs(self, vector: np.ndarray) -> list[tf.Tensor]:
        return list(map(_tensor, np.split(vector, self._ends[:-1]), self.outputs))

    @contextlib.contextmanager
    def _at(self, changes: Changes) -> Iterator[list[Any]]:
        """The sources with new values. Variables change in place, since f may close over them.

        Whatever else f changes is put back too, so that each call starts from the same state.
        """
        sources = list(self.sources)
        with all_preserved():
            for index, vector in changes.items():
                source, value = sources[index], _tensor(vector, sources[index])
                if isinstance(source, tf.Variable):
                    source.assign(value)
                else:
                    sources[index] = value
            yield sources


def mantissa_bits(x: Any) -> int:
    return -round(np.log2(epsilon(x)))


def element_of(x: Any, position: int) -> tuple[int, ...]:
    """The index in x of a position in its vector."""
    return tuple(map(int, np.unravel_index(position // (1 + x.dtype.is_complex), x.shape)))


def element_name(x: Any, position: int) -> str:
    index = element_of(x, position)
    part = (", real part", ", imaginary part")[position % 2] if x.dtype.is_complex else ""
    return (f", element {list(index)}" if index else "") + part


def _as_tensor(y: Any) -> tf.Tensor:
    if isinstance(y, tf.SparseTensor):
        return y.values
    return y.flat_values if isinstance(y, tf.RaggedTensor) else tf.convert_to_tensor(y)


def _vector(x: Any) -> np.ndarray:
    return np.asarray(x.numpy(), complex if x.dtype.is_complex else float).ravel().view(float)


def _joined(tensors: Sequence[tf.Tensor]) -> np.ndarray:
    return np.concatenate(list(map(_vector, tensors))) if len(tensors) > 1 else _vector(tensors[0])


def _tensor(vector: np.ndarray, like: Any) -> tf.Tensor:
    numbers = np.ascontiguousarray(vector).view(complex if like.dtype.is_complex else float)
    return tf.constant(numbers.astype(like.dtype.as_numpy_dtype).reshape(like.shape))
