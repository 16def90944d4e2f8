"""A series at a point where a slope is infinite.

A derivative of zero absorbs such a slope, which is right if nothing moves there. These put the NaN
back where something does move, and take it away where a bounded function stops an overflow.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._calls.structures import is_differentiable
from tfgrads._core.ops.steps import Step, post_order
from tfgrads._core.rules.flow import aside, nan_where
from tfgrads._core.rules.provenance import has_pole, known
from tfgrads._core.tensors.inspection import may_be_infinite, may_be_zero
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.selection import replace_where
from tfgrads._transforms.taylor.series import Expansion, Series
from tfgrads._transforms.taylor.terms import Term

Terms = Sequence[Term | None]
Start = Callable[[Step], tf.Tensor | None]


class Guard:
    """Makes expansions that hold at singular points, for the steps of the function itself."""

    def __init__(self, expand: Callable[[Series, Step], Expansion]) -> None:
        self._expand, self._probe = expand, None
        self._marks: dict[tuple[str, int], tf.Tensor | None] = {}

    def __call__(self, series: Series, step: Step) -> Expansion:
        plain, [y, *others] = self._expand(series, step), step.outputs
        if others or step.linear_places or step.record.selects or not series.is_original(y):
            return plain
        if not (is_differentiable(y) and (step.record.elementwise or not step.record.mixes)):
            return plain

        def at(k: int) -> Terms:
            [term] = plain.at(k)
            if term is None:
                return [None]
            return [Term(term.weight, self._mended(series, step, k, term.tensor))]

        return Expansion(plain.needs, at)

    def _mended(self, series: Series, step: Step, k: int, term: tf.Tensor) -> tf.Tensor:
        [y], x, record = step.outputs, step.inputs[-1], step.record
        if _is_steep(step):
            moves = self._moves(series, y)
            with aside():
                is_lost = moves & ~(is_finite(y) | is_nonzero(term))
            term += nan_where(is_lost, y.dtype)
        if record.root and series.varies(s := step.inputs[0]) and _may_be_at_root(step):
            start = self._pinched if k > 1 else self._underflowed
            if (marks := self._marked(series, s, start)) is not None:
                with aside():
                    is_lost = ~(is_finite(marks) | is_nonzero(y) | is_nonzero(term))
                term += nan_where(is_lost, y.dtype)
        is_bounded = record.saturates and series.varies(x) and may_be_infinite(x)
        if is_bounded and (marks := self._marked(series, x, self._overflowed)) is not None:
            with aside():
                is_flat = ~is_finite(marks) & tf.math.is_inf(tf.abs(x)) & is_finite(y)
            term = replace_where(is_flat, term)
        return term

    def _moves(self, series: Series, y: tf.Tensor) -> tf.Tensor:
        """Where a direction of NaN gets through."""
        if self._probe is None:
            self._probe = series.along(lambda v: nan_where(is_nonzero(v), v.dtype), self._expand)
        term = self._probe.term(y, 1)
        return tf.constant(False) if term is None else ~is_finite(term.tensor)

    def _marked(self, series: Series, x: tf.Tensor, start: Callable[..., tf.Tensor | None]):
        """NaN where `start` marks a step's output, carried on through sums and products."""
        key = lambda y: (start.__name__, id(y))

        def operands(y: tf.Tensor) -> list[tf.Tensor]:
            step = None if key(y) in self._marks else series.maker(y)
            is_open = step and (step.linear_places or _is_product(step))
            return [z for z in step.inputs if series.varies(z)] if step and is_open else []

        for y in post_order([x], operands):
            if key(y) not in self._marks:
                found = {id(z): self._marks[key(z)] for z in operands(y)}
                step = series.maker(y)
                own = step and len(step.outputs) == 1 and start(series, step)
                with aside():
                    self._marks[key(y)] = step and _carried(step, y, found, own)
        return self._marks[key(x)]

    @staticmethod
    def _overflowed(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
        if not (step.record.overflows and _is_steep(step)):
            return None
        slope = series.derivative(step.inputs[0], 1)
        return lambda: tf.math.is_inf(tf.abs(step.outputs[0])) & is_finite(slope)

    @staticmethod
    def _underflowed(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
        if not step.record.saturates or step.record.factors:
            return None
        slopes = [series.derivative(z, 1) for z in (step.inputs[0], step.outputs[0])]
        return lambda: is_nonzero(slopes[0]) & ~is_nonzero(slopes[1])

    @staticmethod
    def _pinched(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
        """A zero with a slope of zero, though its operands move: a root of it is not smooth."""
        if step.linear_places or not (step.record.elementwise and step.record.bounds):
            return None
        moving = [x for x in step.inputs if series.varies(x)]
        if step.record.selects or step.record.guards or (step.record.factors and len(moving) < 2):
            return None
        operands, slope = (
            [series.derivative(x, 1) for x in moving],
            series.derivative(step.outputs[0], 1),
        )
        if slope is None or any(x is None for x in operands):
            return None
        return lambda: is_nonzero(math.prod(operands[1:], start=operands[0])) & ~is_nonzero(slope)


def _carried(step: Step, y: tf.Tensor, found: dict, own) -> tf.Tensor | None:
    marks = [nan_where(own(), y.dtype)] if own else []
    if any(mark is not None for mark in found.values()):
        if step.linear_places:
            given = lambda x: tf.zeros_like(x) if found.get(id(x)) is None else found[id(x)]
            inputs = [given(x) if i in step.linear_places else x for i, x in enumerate(step.inputs)]
            marks.append(
                next(z for z, out in zip(step.run(inputs), step.outputs, strict=True) if out is y)
            )
        else:
            marks += [mark + tf.zeros_like(y) for mark in found.values() if mark is not None]
    return tf.add_n(marks) if marks else None


def _is_product(step: Step) -> bool:
    return step.type in ("Mul", "Square")


def _is_steep(step: Step) -> bool:
    [y] = step.outputs
    if tf.executing_eagerly():
        return may_be_infinite(y)
    return not known(y).is_finite and (step.op is None or has_pole(step.op))


def _may_be_at_root(step: Step) -> bool:
    if (
        step.type == "Pow"
        and known(step.inputs[1]).low >= 1
        and known(step.inputs[1]).high % 1 == 0
    ):
        return False
    return (
        may_be_zero(step.outputs[0]) if tf.executing_eagerly() else known(step.inputs[0]).low <= 0
    )
