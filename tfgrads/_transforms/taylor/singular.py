"""A series at a point where a slope is infinite.

A derivative of zero absorbs such a slope, which is right if nothing moves there. These put the NaN
back where something does move, and take it away where a bounded function stops an overflow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.structures import dense, is_differentiable
from tfgrads._core.ops.records import Kinks
from tfgrads._core.ops.steps import Step, post_order, runs_functions
from tfgrads._core.rules.absorbing import may_have_pole
from tfgrads._core.rules.flow import aside, nan_where
from tfgrads._core.rules.provenance import has_pole, known
from tfgrads._core.tensors.inspection import may_be_infinite, may_be_zero
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.selection import replace_where
from tfgrads._internals import Author
from tfgrads._transforms.taylor.series import Expansion, Series
from tfgrads._transforms.taylor.terms import Term

Expand = Callable[[Series, Step], Expansion]
# Where something begins in a step's output, if it can. It is computed apart from the trace.
Start = Callable[[Series, Step], Callable[[], tf.Tensor] | None]


class Guard:
    """`expand`, mended at singular points for the steps of the function itself.

    Args:
        probes: in the body of control flow, what `moving` gave for each input, if anything.
    """

    def __init__(self, expand: Expand, probes: Sequence[Any] | None = None) -> None:
        self._expand, self._probes = expand, probes
        self._probe: Series | None = None
        self._marks: dict[tuple[Start, int], tf.Tensor | None] = {}

    def __call__(self, series: Series, step: Step) -> Expansion:
        plain, [y, *others] = self._expand(series, step), step.outputs
        is_linear = _linear_places(series, step) or step.record.selects or step.record.mixes
        if (
            others
            or is_linear
            or _is_border(step)
            or not (series.is_original(y) and is_differentiable(y))
        ):
            return plain

        def at(k: int) -> Sequence[Term | None]:
            [term] = plain.at(k)
            return [term and Term(term.weight, self._mended(series, step, k, term.tensor))]

        return Expansion(plain.needs, at)

    def _mended(self, series: Series, step: Step, k: int, term: tf.Tensor) -> tf.Tensor:
        [y], x, record = step.outputs, step.inputs[-1], step.record
        if _is_steep(step):
            term = _spoiled(term, self.moving(series, y), lambda: ~is_finite(y))
        if record.root and _may_be_at_root(step):
            marks = self._marked(series, step.inputs[0], _pinched if k > 1 else _underflowed)
            term = _spoiled(term, marks, lambda: ~is_nonzero(y))
        if record.guards and may_have_pole(x):  # Its slope of 0 there has acted as a mask.
            is_pole = lambda: tf.math.is_inf(tf.abs(x)) & is_nonzero(step.inputs[0])
            term = _spoiled(term, self.moving(series, x), is_pole)
        is_bounded = record.saturates and may_be_infinite(x)
        if is_bounded and (marks := self._marked(series, x, _overflowed)) is not None:
            with aside():
                is_flat = ~is_finite(marks) & tf.math.is_inf(tf.abs(x)) & is_finite(y)
            term = replace_where(is_flat, term)
        return term

    def moving(self, series: Series, y: tf.Tensor) -> tf.Tensor | None:
        """NaN wherever a direction of NaN gets through to y."""
        if self._probe is None:
            spoiled = lambda v: v if v is None else nan_where(is_nonzero(v), v.dtype)
            probes = self._probes or list(map(spoiled, series.tangents))
            self._probe = series.along(probes, self._expand)
        return self._probe.derivative(y, 1)

    def _marked(self, series: Series, x: tf.Tensor, start: Start) -> tf.Tensor | None:
        """NaN where `start` holds of a step's output, carried on through sums and products."""

        def operands(y: tf.Tensor) -> list[tf.Tensor]:
            step = None if (start, id(y)) in self._marks else series.maker(y)
            if not (step and (_linear_places(series, step) or step.type in ("Mul", "Square"))):
                return []
            return [z for z in step.inputs if series.varies(z)]

        for y in post_order([x] * series.varies(x), operands):
            if (start, id(y)) in self._marks:
                continue
            step = series.maker(y)
            if _is_border(step) if step else self._probes:
                self._marks[start, id(y)] = (
                    self._at_border(series, y) if start is _pinched else None
                )
            elif step:
                found = {id(z): self._marks.get((start, id(z))) for z in operands(y)}
                own = start(series, step) if len(step.outputs) == 1 else None
                with aside():
                    marks = [nan_where(own(), y.dtype)] if own else []
                    marks += _carried(step, y, found, _linear_places(series, step))
                    self._marks[start, id(y)] = tf.add_n(marks) if marks else None
        return self._marks.get((start, id(x)))

    def _at_border(self, series: Series, y: tf.Tensor) -> tf.Tensor | None:
        """Marks do not cross control flow, so whatever moves without a slope may be pinched."""
        if (probe := self.moving(series, y)) is None:
            return None
        slope = dense(series.derivative(y, 1), y)
        with aside():
            return nan_where(~(is_finite(probe) | is_nonzero(slope)), y.dtype)


def _is_border(step: Step) -> bool:
    has_lists = any(x.dtype == tf.variant for x in step.inputs)
    return (
        has_lists
        or step.author is Author.FUNCTION
        or (not step.author and runs_functions(step.type))
    )


def _overflowed(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
    if not (step.record.overflows and _is_steep(step)):
        return None
    slope = dense(series.derivative(step.inputs[0], 1), step.inputs[0])
    return lambda: tf.math.is_inf(tf.abs(step.outputs[0])) & is_finite(slope)


def _underflowed(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
    is_bounded = step.record.saturates and not step.record.factors
    return _stationary(series, step) if is_bounded else None


def _pinched(series: Series, step: Step) -> Callable[[], tf.Tensor] | None:
    """A root of this has a subgradient, and no higher derivative that its own can tell."""
    is_smooth = step.record.kinks is Kinks.NOWHERE or step.record.root
    return _stationary(series, step) if is_smooth and not _linear_places(series, step) else None


def _stationary(series: Series, step: Step) -> Callable[[], tf.Tensor]:
    """Where the operands move and the result, to first order, does not."""
    moving = [*filter(series.varies, step.inputs), step.outputs[0]]
    *slopes, slope = (dense(series.derivative(x, 1), x) for x in moving)
    return lambda: functools.reduce(tf.logical_and, map(is_nonzero, slopes), ~is_nonzero(slope))


def _spoiled(
    term: tf.Tensor, marks: tf.Tensor | None, is_pole: Callable[[], tf.Tensor]
) -> tf.Tensor:
    if marks is None:
        return term
    with aside():
        spoiler = nan_where(is_pole() & ~(is_finite(marks) | is_nonzero(term)), term.dtype)
    return term + spoiler


def _carried(
    step: Step, y: tf.Tensor, marks: dict[int, tf.Tensor | None], places: Sequence[int]
) -> list[tf.Tensor]:
    found = [mark for mark in marks.values() if mark is not None]
    if not (found and places):
        return [mark + tf.zeros_like(y) for mark in found]
    inputs = [dense(marks.get(id(x)), x) if i in places else x for i, x in enumerate(step.inputs)]
    return [z for z, out in zip(step.run(inputs), step.outputs, strict=True) if out is y]


def _linear_places(series: Series, step: Step) -> Sequence[int]:
    """A product is linear in its one operand that varies."""
    moving = [i for i, x in enumerate(step.inputs) if series.varies(x)]
    is_scaling = len(moving) == 1 and moving[0] in step.record.factors
    return moving if is_scaling else step.linear_places


def _is_steep(step: Step) -> bool:
    [y] = step.outputs
    if tf.executing_eagerly():
        return may_be_infinite(y)
    return not known(y).is_finite and (step.op is None or has_pole(step.op))


def _may_be_at_root(step: Step) -> bool:
    exponent = known(step.inputs[-1])
    if step.type == "Pow" and exponent.low == exponent.high and exponent.low % 1 == 0:
        return False
    return may_be_zero(step.outputs[0]) if step.op is None else has_pole(step.op)
