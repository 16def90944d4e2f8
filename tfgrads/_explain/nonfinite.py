"""Where a NaN or an infinity began, and where a zero absorbed one."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.setting import absorbing_in_this_thread
from tfgrads._explain import remedies
from tfgrads._explain.backward import Backward
from tfgrads._explain.examination import Examination
from tfgrads._explain.findings import Finding
from tfgrads._explain.values import Index, at, bad, first, has_nan, in_words, values
from tfgrads._explain.zeros import flattener
from tfgrads._switch import is_enabled, registered_ops

# A step, and the element at which it made something that is not finite.
Fault = tuple[Step, Index]

_HEADLINES = {
    "nan": "NaN gradient for {arguments}: it began in {op}",
    "inf": "Infinite gradient for {arguments}: it began in {op}",
    "loss": "The loss is not finite: that began in {op}",
    "absorbed": "A zero absorbed an infinity or NaN in {op}, so the gradient is a convention there",
}


class Search:
    """The faults behind what is not finite in one backward pass."""

    def __init__(self, backward: Backward) -> None:
        self._backward = backward
        self.own_gradients = functools.cache(self._own_gradients)
        self._element = functools.cache(self._find_element)

    def findings(self) -> Iterator[Finding]:
        for kind, name, fault in self.in_gradients():
            yield self.finding(fault, kind, name)

    def in_gradients(self) -> Iterator[tuple[str, str, Fault]]:
        """For each source whose gradient is not finite: the kind, its name, and each fault."""
        for name, source in self._backward.trace.sources.items():
            kind = "nan" if has_nan(self._backward.gradient(source)) else "inf"
            yield from ((kind, name, fault) for fault in self.behind([source]))

    def in_outputs(self) -> Iterator[Fault]:
        trace = self._backward.trace
        for y in trace.outputs:
            if bad(y).any() and (step := trace.maker(y)):
                yield forward_origin(
                    trace, step, first(bad(y)) if step.record.elementwise else None
                )

    def behind(self, tensors: Sequence[tf.Tensor]) -> Iterator[Fault]:
        """Follow the gradients of these tensors that are not finite to where they became so."""
        backward, seen = self._backward, set()
        pending = [x for x in tensors if bad(backward.gradient(x)).any()]
        while pending:
            shares = backward.shares[id(pending.pop())]
            faulty = [(s, i) for s, i in shares if bad(backward.downstream[s][i]).any()]
            if not faulty:  # Each share is finite, and their sum overflowed.
                yield from (forward_origin(backward.trace, s, None) for s, _ in shares[:1])
            for step, position in faulty:
                own = bad(self.own_gradients(step)[position])
                if own.any():
                    yield self._element(step, position)
                if (bad(backward.downstream[step][position]) & ~own).any() and step not in seen:
                    seen.add(step)
                    pending += [y for y in step.outputs if bad(backward.gradient(y)).any()]

    def finding(self, fault: Fault, kind: str, *arguments: str) -> Finding:
        step, index = fault
        upstream = self._backward.gradient(step.outputs[0])
        inputs = np.concatenate([[], *(at(x, step, index).ravel() for x in step.inputs)])
        output, detail = at(step.outputs[0], step, index), in_words(step, index, upstream)
        is_zero = kind != "loss" and upstream is not None and not at(upstream, step, index).any()
        is_limit = kind == "nan" and not (np.isnan(inputs).any() or np.isnan(output).any())
        if is_limit and (other := flattener(self._backward, step, is_zero)):
            where = f" on line {other.place.lineno}" * (other.place[:2] != step.place[:2])
            detail += f" The slope of {other.name}{where} is 0 there, and 0 · ∞ has no value."
            remedy = remedies.for_limit(*((step, other) if is_zero else (other, step)))
        else:
            remedy = remedies.for_step(step, inputs, output, is_unused=is_zero)
        return Finding.at(step, kind, _HEADLINES[kind], detail, remedy, *arguments)

    def _own_gradients(self, step: Step) -> list[Any]:
        """The step's gradients, had its upstream gradient been finite."""
        upstream = self._backward.upstream[step]
        if not any(bad(g).any() for g in upstream):
            return self._backward.downstream[step]
        if not step.is_ours and (step.backward or "PyFunc" in step.type):
            return [None] * len(step.inputs)  # A user's rule may not be able to run twice.
        return self._backward.pull(step, _made_finite(upstream))

    def _find_element(self, step: Step, position: int) -> Fault:
        faulty = bad(self.own_gradients(step)[position])
        upstream = _made_finite(self._backward.upstream[step])
        index = element(self._backward, step, upstream, position, faulty)
        return forward_origin(self._backward.trace, step, index)


def absorbed(backward: Backward) -> Iterator[Finding]:
    """The steps whose rules give NaN if zeros do not absorb."""
    ours = set(registered_ops()) - {"EagerPyFunc"}  # Its rule needs the tape of its own run.
    for step, gradients in backward.downstream.items():
        is_ours = step.is_ours or step.type in ours
        if not is_ours or all(g is None for g in gradients):
            continue
        upstream = backward.upstream[step]
        with absorbing_in_this_thread(False):
            plain, remedy = backward.pull(step, upstream), remedies.ABSORBED
            if _internals.kernel_absorbs(step.type) and not is_enabled():
                plain = [upstream[0] * backward.pull(step, [tf.ones_like(upstream[0])])[0]]
                remedy = remedies.ABSORBED_BY_KERNEL
            for position, (g, without) in enumerate(zip(gradients, plain, strict=True)):
                saved = bad(without) & ~bad(g)
                if g is not None and saved.any():
                    index = element(backward, step, upstream, position, saved)
                    detail = in_words(step, index, upstream[0])
                    yield Finding.at(step, "absorbed", _HEADLINES["absorbed"], detail, remedy)


def _made_finite(gradients: Sequence[Any]) -> list[Any]:
    return [tf.where(bad(g), tf.ones_like(g), g) if bad(g).any() else g for g in gradients]


def element(
    backward: Backward, step: Step, upstream: Sequence[Any], position: int, faulty: np.ndarray
) -> Index:
    """The element of the output behind the first fault in an input's gradient."""
    if not step.record.elementwise:
        return None
    shape = step.outputs[0].shape
    if faulty.shape != shape:  # The input was broadcast, and its gradient summed.
        inputs = [tf.broadcast_to(x, shape) for x in step.inputs]
        faulty = bad(backward.pull(step, upstream, inputs)[position])
    return first(faulty)


def forward_origin(trace: Examination, step: Step, index: Index) -> Fault:
    """The step that made the values that are not finite among this one's inputs.

    An infinite constant, such as a mask, is no fault: then it is the step that made NaN of it.
    """
    blamed = step, index
    while True:
        faults = [x for x in _used(step, index) if not np.isfinite(at(x, step, index)).all()]
        if not faults:
            return step, index
        x = max(faults, key=lambda x: np.isnan(at(x, step, index)).any())
        is_nan = np.isnan(at(x, step, index)).any()
        if (maker := trace.maker(x)) is None:
            return blamed
        if index is None or x.shape != step.outputs[0].shape:
            index = first(np.isnan(values(x)) if is_nan else bad(x))
        step = maker
        if any(y.dtype == tf.resource for y in step.inputs):  # The fault is in a variable.
            return blamed
        index = index if step.record.elementwise else None
        blamed = (step, index) if is_nan else blamed


def _used(step: Step, index: Index) -> Sequence[tf.Tensor]:
    """The inputs that an element of the output is made of."""
    if step.type != "SelectV2" or index is None:
        return step.inputs
    condition, then, otherwise = step.inputs
    return [then if np.broadcast_to(condition, step.outputs[0].shape)[index] else otherwise]
