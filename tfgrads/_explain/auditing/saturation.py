"""Slopes that rounding took away, where the gradient would have needed them."""

import collections
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfgrads._core.ops.steps import Step
from tfgrads._explain.auditing import effects
from tfgrads._explain.auditing.effects import number
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Finding
from tfgrads._explain.values import first, in_words, largest_finite, values

_logistic_slope = lambda x: np.exp(-abs(x)) / (1 + np.exp(-abs(x))) ** 2
_SLOPES = {"Sigmoid": _logistic_slope, "Tanh": lambda x: 4 * _logistic_slope(2 * x)}
_REMEDIES = {
    "Sigmoid": "use tfgrads.sigmoid, or stay with logits: log(1 − sigmoid(x)) is −softplus(x).",
    "Tanh": "use tfgrads.tanh, and avoid subtracting the result from ±1.",
}
_SATURATED = "Even our {derivative} for {arguments} is wrong: {op} is saturated and lost its slope"
# A lost slope is reported if it changes its source's largest gradient by more than this share.
_SIGNIFICANT = 0.01


def saturated(backward: Backward) -> Iterator[Finding]:
    """A tape keeps only the output of these ops, which has rounded to its limit."""
    groups = collections.defaultdict(list)
    for step in backward.upstream:
        is_real = step.type in _SLOPES and step.inputs[0].dtype.is_floating
        if is_real and step.is_recorded and (lost := _lost_gradient(backward, step)).any():
            groups[step.type, step.place].append((step, lost))
    names, ours = list(backward.trace.sources), effects.gradients(backward)
    least = effects.rounding(backward) * max(map(largest_finite, ours))
    for group in groups.values():
        seeds = [(s.inputs[0], tf.cast(tf.constant(lost), s.inputs[0].dtype)) for s, lost in group]
        changed = effects.with_changes(backward, seeds)
        found = [
            effect
            for effect in effects.differences(changed, ours, effects.rounding(backward))
            if effect.size > _SIGNIFICANT and not abs(effect.other - effect.ours) <= least
        ]
        if found:
            (step, lost), worst = group[0], max(found, key=lambda effect: effect.size)
            size = f", where the slope would make it {worst.other:.3g}" * bool(worst.size < np.inf)
            detail = (
                f"{in_words(step, first(abs(lost)), backward.upstream[step][0])} "
                f"We give {number(worst.ours)} for {worst.where(names)}{size}."
            )
            arguments = (names[effect.source] for effect in found)
            finding = Finding.at(
                step, "saturated", _SATURATED, detail, _REMEDIES[step.type], *arguments
            )
            yield finding.sized(1, worst.size)


def _lost_gradient(backward: Backward, step: Step) -> np.ndarray:
    [x], [y], [upstream] = step.inputs, step.outputs, backward.upstream[step]
    exact, used = _SLOPES[step.type](values(x)), values(backward.pull(step, [tf.ones_like(y)])[0])
    is_lost = abs(exact - used) > 0.5 * np.maximum(exact, used)
    return np.where(is_lost & (values(upstream) != 0), (exact - used) * values(upstream), 0)
