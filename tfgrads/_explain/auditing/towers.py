"""Derivatives up to some order, of a whole function or of one step, as real tapes give them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.withheld import LostGradient, collected
from tfgrads._explain.backward import Backward, copies, recorded_again
from tfgrads._explain.values import is_float


@dataclasses.dataclass
class Tower:
    """The gradient, and at each further order the gradient of a fixed weighted sum of the last.

    Attributes:
        levels: for each order that could be computed, a tensor or None for each source.
        error: what the next order raised.
        withheld: by order, the warning of a rule from which the tape withheld a tensor.
    """

    outputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    levels: list[list[Any]] = dataclasses.field(default_factory=list)
    error: Exception | None = None
    withheld: dict[int, LostGradient] = dataclasses.field(default_factory=dict)


def climb(
    run: Callable[[], list[tf.Tensor]], sources: Sequence[Any], order: int, upstream: Any = None
) -> Tower:
    tower = Tower()

    def level(k: int) -> list[Any]:
        trace = Trace(lambda _: run() if k == 1 else level(k - 1), list(sources), isolate=False)
        if k == 1:
            tower.outputs, given = trace.output, upstream or trace.ones()
        else:
            given = [_weights(g, i) if is_float(g) else None for i, g in enumerate(trace.outputs)]
        tower.levels.append([dense(g, None) for g in trace.pull(given)])
        for warning in caught:
            if isinstance(warning.message, LostGradient):
                tower.withheld.setdefault(k, warning.message)
        caught.clear()
        return tower.levels[-1]

    # Eagerly no tape sees a `tf.numpy_function`, whose rule would say what is lost.
    with collected() as caught, _internals.observing_numpy_functions(_internals.record_op):
        try:
            level(order)
        except Exception as error:  # A rule may raise anything, and that is a finding.
            tower.error = error
    return tower


def climb_step(backward: Backward, step: Step, order: int, upstream: Any = None) -> Tower:
    """The tower of one step, in its inputs that depend on a source and in its upstream gradient."""
    # A function's own rule closes over the very tensors that it was given.
    inputs = step.inputs if step.backward else copies(step.inputs)
    upstream = copies(upstream or backward.upstream[step])
    sources = [x for x, old in zip(inputs, step.inputs, strict=True) if backward.depends(old)]
    sources += filter(is_float, upstream)
    return climb(lambda: recorded_again(step, inputs), sources, order, upstream)


def _weights(like: tf.Tensor, seed: int) -> tf.Tensor:
    """1 for a single number, whose higher derivatives then are the plain ones."""
    if like.shape.num_elements() == 1 and seed == 0:
        return tf.ones_like(like)
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, like.shape)
    return tf.constant(weights.astype(like.dtype.as_numpy_dtype))
