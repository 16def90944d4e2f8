"""The audited function, which runs any number of times as if each were the first."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import has_parameters, require_callable
from tfgrads._calls.convention import is_whole
from tfgrads._calls.structures import unwrapped
from tfgrads._calls.subject import Subject
from tfgrads._explain.auditing.towers import Tower, climb
from tfgrads._explain.examination import Examination, named, running_eagerly
from tfgrads._explain.state import all_preserved


class Program:
    """`f(*args, **kwargs)` as `value_and_gradient` calls it.

    Attributes:
        sources, names: the tensors and variables to differentiate in, and what to call them.
        can_move: for each source, whether `f` can be run at another value of it.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        has_aux: bool,
        output_gradients: Any,
        unpack: bool,
    ) -> None:
        require_callable(f)
        is_list = len(args) == 1 and not kwargs and isinstance(args[0], list | tuple)
        if unpack and is_list and has_parameters(f) and not is_whole(f, args[0]):
            args = tuple(args[0])
        self._subject = subject = Subject("audit", f, args, kwargs=kwargs)
        self._has_aux, self._weights = has_aux, output_gradients
        self._draws: list[tf.Tensor] = []
        self.sources, self.names = subject.sources, subject.names
        if not (args or kwargs):
            with self._running(), tf.GradientTape() as tape:
                self._outputs([])
            found = named(tape.watched_variables())
            self.sources, self.names = list(found.values()), list(found)
        if not self.sources:
            raise subject.nothing_to_differentiate()
        self.can_move = [
            subject.takes_arguments or isinstance(x, tf.Variable) for x in self.sources
        ]

    def trace(self) -> Examination:
        sources = dict(zip(self.names, self.sources, strict=True))
        with self._running():
            return Examination(lambda: self._outputs(self.sources), sources)

    def tower(self, order: int, point: Sequence[tf.Tensor | None] | None = None) -> Tower:
        """The derivatives, with the sources at their own values or at those given."""
        with self._running():
            sources = list(self.sources)
            for index, value in enumerate(point or ()):
                if value is not None and isinstance(sources[index], tf.Variable):
                    sources[index].assign(value)
                elif value is not None:
                    sources[index] = value
            return climb(lambda: self._tensors(sources), sources, order)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with all_preserved(), _internals.repeating_draws(self._draws), running_eagerly():
            yield

    def _tensors(self, sources: Sequence[Any]) -> list[tf.Tensor]:
        return list(map(tf.convert_to_tensor, self._outputs(sources)))

    def _outputs(self, sources: Sequence[Any]) -> list[Any]:
        result = self._subject(sources)
        if self._has_aux:
            if not isinstance(result, list | tuple) or len(result) != 2:
                raise TypeError(f"with has_aux, f must return a pair (y, aux), got {result!r:.80}")
            result = result[0]
        leaves = tf.nest.flatten(result, expand_composites=True)
        outputs = [unwrapped(y) for y in leaves if y is not None]
        if self._weights is None:
            return outputs
        weights = [self._weights] if len(outputs) == 1 else tf.nest.flatten(self._weights)
        if len(weights) != len(outputs):
            raise ValueError(
                f"output_gradients has {len(weights)} entries for {len(outputs)} outputs of f"
            )
        return [
            y if g is None else y * tf.math.conj(tf.convert_to_tensor(g, y.dtype))
            for y, g in zip(outputs, weights, strict=True)
        ]
