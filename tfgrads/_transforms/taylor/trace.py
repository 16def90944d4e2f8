"""A recording that can also tell how each tensor was made."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.convention import Target
from tfgrads._calls.recording import Recording
from tfgrads._calls.structures import dense, fresh, is_differentiable
from tfgrads._internals import (
    NEEDLESS_RECORDS,
    observing_records,
    recording_again,
    serial_number,
)
from tfgrads._transforms.steps import Step


class Opaque(Exception):
    """A step that no series passes through: a call, control flow, or Python code."""


@dataclasses.dataclass(eq=False)
class TapedRule:
    """A step that Python put on the tape: a custom rule, a primitive or a function call."""

    type: str
    outputs: Sequence[tf.Tensor]
    inputs: Sequence[tf.Tensor]
    backward: Callable[..., Any]
    forward: Callable[..., Any] | None = None


class Trace(Recording):
    """`f(x)` on a persistent tape. It runs once, as it always does, eagerly or into the graph."""

    def __init__(self, f: Target, x: Any) -> None:
        self._made: dict[int, Step | TapedRule] = {}
        self._start = serial_number(tf.constant(0))
        with self._observing():
            super().__init__(f, x, isolate=f.isolate, persistent=True)

    def maker(self, x: tf.Tensor) -> Step | TapedRule | None:
        """The step that made x; None if it is older than the trace."""
        if id(x) not in self._made and serial_number(x) > self._start:
            if tf.is_symbolic_tensor(x):
                step = Step.of(x.op)
                for y in step.outputs:
                    self._made.setdefault(id(y), step)
            elif is_differentiable(x) and _internals.is_taped(x) and not self._is_input(x):
                raise Opaque("an op that is hidden from callbacks")
        return self._made.get(id(x))

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A block whose ops join the trace, so that derivatives can be differentiated again."""
        with self._observing(), recording_again(self._tape):
            yield

    def nested(self, tangents: Sequence[Any], order: int) -> list[list[Any]]:
        """The outputs' derivatives of orders 1 to `order`, by backward passes through each other.

        With φ = ⟨u, f⟩ for a dummy u, each pass turns ∇φ⁽ᵏ⁾ into ∇φ⁽ᵏ⁺¹⁾ and into ∂φ⁽ᵏ⁺¹⁾/∂u,
        which is f⁽ᵏ⁺¹⁾.
        """
        dummies = list(map(fresh, self.ones()))
        self._tape.watch([u for u in dummies if u is not None])
        kinds = [(u.shape.num_elements(), u.dtype.is_floating) for u in dummies if u is not None]
        is_complex = any(is_differentiable(x) and x.dtype.is_complex for x in self.inputs)
        is_scalar = kinds == [(1, True)] and not is_complex
        gradient, found = self.pull(dummies), []
        for k in range(1, order + 1):
            slope = [fresh(g if g is None else dense(g, None)) for g in gradient]
            if is_scalar:  # This saves a pass, for which some op may have no rule.
                pairs = zip(slope, tangents, strict=True)
                terms = [tf.reduce_sum(g * v) for g, v in pairs if not (g is None or v is None)]
                found.append([u if u is None else _added(terms, u) for u in dummies])
            else:
                found.append(self.pull_between(slope, dummies, tangents))
            gradient = self.pull_between(slope, self.inputs, tangents) if k < order else []
        return found

    def _is_input(self, x: tf.Tensor) -> bool:
        return any(x is y for y in self.inputs)

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        def note(step: Step | TapedRule) -> None:
            self._made.update(dict.fromkeys(map(id, step.outputs), step))

        def note_op(op_type: str, inputs: Any, attributes: Any, outputs: Any) -> None:
            if outputs and any(map(_internals.is_taped, inputs)):
                named = dict(zip(attributes[::2], attributes[1::2], strict=True))
                note(Step(op_type, list(inputs), list(outputs), named))

        def note_rule(name: Any, outputs: Any, inputs: Any, *maps: Any) -> None:
            if tf.compat.as_str(name) not in NEEDLESS_RECORDS:
                note(TapedRule(tf.compat.as_str(name), list(outputs), list(inputs), *maps))

        is_eager = tf.executing_eagerly()
        ops = _internals.observing_ops(note_op) if is_eager else contextlib.nullcontext()
        with ops, observing_records(note_rule):
            yield


def _added(terms: list[tf.Tensor], like: tf.Tensor) -> tf.Tensor | None:
    return (
        tf.reshape(tf.add_n([tf.cast(x, like.dtype) for x in terms]), like.shape) if terms else None
    )
