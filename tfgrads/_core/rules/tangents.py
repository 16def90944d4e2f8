"""Flows in forward mode, where the pole comes after the zero and the selection after the pole.

An op's tangent absorbs every zero that it is handed. This puts the NaN back where such a zero was
an accident, and takes it away where a mask or a bounded function is known to stop it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import NONE, Record, record_of
from tfgrads._core.ops.steps import Step, is_list_op, may_vary
from tfgrads._core.rules.flow import (
    KINKED,
    SATURATED,
    VANISHES,
    Flow,
    accidents,
    aside,
    carried,
    carrying,
    flow_of,
    is_marked,
    is_number,
    nan_where,
    whole,
)
from tfgrads._core.rules.masks import one_sided_product
from tfgrads._core.rules.passage import Passage
from tfgrads._core.rules.provenance import has_pole, known
from tfgrads._core.rules.setting import is_absorbing
from tfgrads._core.tensors.inspection import may_be_infinite, may_be_zero
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.selection import replace_where

Tensors = Sequence[Any]
Push = Callable[[Tensors, Tensors, Tensors], Any]
# An eager flow holds the ops before it. Past this many it computes its probes, and lets them go.
_LONGEST_PAST = 256


def pushed(push: Push, record: Record, inputs: Tensors, outputs: Tensors, tangents: Tensors) -> Any:
    """`push(inputs, outputs, tangents)`, as a list of tangents that carry their flows."""
    if not (is_absorbing() and any(map(is_number, outputs))):
        return push(inputs, outputs, tangents)
    masks = [i for i in record.factors if record.elementwise and _is_still(tangents[i])]
    if record.saturates and (flow := carried(tangents[-1])) and flow.facts & KINKED:
        tangents = [*tangents[:-1], _saturated(tangents[-1], flow, inputs[-1])]
    kept = [list(outputs)]
    rule = lambda *t: _masked(push(inputs, kept[0], t), t, inputs, masks)
    passage = Passage(rule, tangents, record)
    results = list(passage.call(tangents))
    if passage.facts & VANISHES and record.linear == NONE and not record.selects:
        results = [_loud(t, y, inputs, passage) for t, y in zip(results, outputs, strict=True)]
    _note(passage, outputs[0], tangents[0])
    passage.give(results)
    if tf.executing_eagerly():
        _forget(results, kept)
    return results


def _is_still(tangent: Any) -> bool:
    """Whether these are the zeros of an input that is not differentiated."""
    return not carried(tangent) and _internals.is_unused(tangent)


def _masked(results: Tensors, tangents: Tensors, inputs: Tensors, masks: Sequence[int]) -> Tensors:
    for i in masks:
        if may_be_infinite(tangents[1 - i]) and not known(inputs[i]).is_ordinary:
            with aside():
                is_stopped = ~(is_nonzero(inputs[i]) | is_finite(results[0]))
            results = [replace_where(is_stopped, results[0])]
    return results


def _saturated(tangent: tf.Tensor, flow: Flow, x: tf.Tensor) -> tf.Tensor:
    with aside():
        has_overflowed = is_marked(flow, KINKED) & tf.math.is_inf(tf.abs(x))
    return carrying(replace_where(has_overflowed, tangent), flow)


def _loud(tangent: Any, y: tf.Tensor, inputs: Tensors, passage: Passage) -> Any:
    """NaN at every order where an accident met a pole. Only an underflow is loud at a root."""
    record = passage.record
    is_underflow = record.root and bool(passage.facts & SATURATED)
    if tf.executing_eagerly():
        is_steep = is_number(y) and (may_be_infinite(y) or (is_underflow and may_be_zero(y)))
    else:
        is_steep = has_pole(y.op) and (is_underflow or not known(y).is_finite)
    if not (is_steep and is_number(tangent) and (record.elementwise or not record.bounds)):
        return tangent
    moving = zip(inputs, passage.upstream, passage.flows, strict=True)
    for x, t, flow in moving:
        if not (flow and flow.facts & VANISHES and is_number(t) and x.dtype == y.dtype):
            continue
        with aside():
            is_lost = accidents(t, flow)
            if not record.elementwise:
                is_lost = tf.reduce_any(is_lost) & ~is_nonzero(tangent)
            is_pole = ~(is_finite(y) & is_nonzero(y)) if is_underflow else ~is_finite(y)
            spoiler = nan_where(is_lost & is_pole, y.dtype)
        tangent += one_sided_product(x if record.elementwise else tf.reduce_sum(x), spoiler)
    return tangent


def _note(passage: Passage, y: tf.Tensor, tangent: Any) -> None:
    """Here KINKED stands for an overflow, and SATURATED for a slope that may have underflowed."""
    record = passage.record
    passage.drop()
    if record.linear == NONE and not (record.selects or record.mixes):
        passage.facts |= VANISHES
        if not record.factors:
            passage.facts &= ~SATURATED & (~0 if record.saturates else ~KINKED)
        if record.saturates and not record.factors:
            passage.facts |= SATURATED
    if record.overflows and (may_be_infinite(y) if tf.executing_eagerly() else has_pole(y.op)):
        with aside():
            overflows = tf.math.is_inf(tf.abs(y)) & is_finite(tangent)
        passage.marks[KINKED].append(lambda: overflows)
        passage.facts |= KINKED


def _forget(results: Tensors, kept: list[list[Any]]) -> None:
    """Forward mode needs no memory of the past, and a flow that held its output would stay."""
    needs_past = False
    for t in filter(is_number, results):
        flow = flow_of(t)
        if not (may_be_zero(t) or flow.facts & KINKED):
            carrying(t, whole(t, flow.facts))
        elif flow.depth > _LONGEST_PAST:
            flow.settle()
        else:
            needs_past = True
    with _internals.stop_recording():
        kept[0] = [tf.identity(y) for y in kept[0]] if needs_past else []


def _of_op(push: Push, op_type: str, attributes: Any, *tensors: Tensors) -> Any:
    if is_list_op(op_type, tensors[0]):  # TensorFlow's transposition cannot make a list of ones.
        named = dict(zip(attributes[::2], attributes[1::2], strict=True))
        push = functools.partial(_of_list_op, op_type, named)
    return pushed(push, record_of(op_type), *tensors)


def _of_list_op(
    op_type: str, attributes: Any, inputs: Tensors, outputs: Tensors, tangents: Tensors
) -> Any:
    moved = [t if may_vary(x) else x for x, t in zip(inputs, tangents, strict=True)]
    return Step(op_type, inputs, outputs, attributes).run(moved)


_internals.patch_tangents(_of_op)
