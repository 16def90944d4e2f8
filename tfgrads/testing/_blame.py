"""Finding the op behind a derivative that finite differences dispute.

The function is traced a step to either side. Each op's rule claims that the change in its outputs,
weighted by their gradients, equals that in its inputs. What these claims miss adds up to the whole
dispute, so the op that misses most is at fault.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls.structures import dense
from tfgrads._core.ops.steps import Step
from tfgrads._explain.backward import Backward, has_rule
from tfgrads._explain.state import all_preserved
from tfgrads._explain.values import is_float, values
from tfgrads.testing._probe import Dispute, Probe
from tfgrads.testing._problem import Problem

# Each op is traced or compiled apart, for a dispute that only those modes have.
_MOST_TRACED = 40


def blame(probe: Probe, dispute: Dispute) -> Step | None:
    """None if no single op accounts for the dispute."""
    problem, x = probe.problem, probe.problem.x[probe.index]
    length = math.ldexp(1, int(probe.estimate.level[dispute.row]))
    try:
        sides = [problem.trace({probe.index: x + s * probe.direction}) for s in (length, -length)]
    except (tf.errors.OpError, ValueError):  # The step left the domain of f.
        return None
    trace = problem.trace({})
    trace.weights = problem.like_outputs(probe.cotangents.row(dispute.row))
    twins = [_twins(trace.steps, side.steps) for side in sides]
    mode = dispute.modes[0] if dispute.modes and "reverse" not in dispute.modes else "reverse"

    # A kink shows in the sum of the two sides' changes, a wrong slope in their difference, and a
    # jump or a pole in either.
    signs = [-1] if dispute.modes else [1, -1] if probe.estimate.broken[dispute.row] else [1]

    def changes(step: Step, side: str, sign: int) -> list[Any]:
        found = zip(
            *(getattr(s, side) for s in (step, *(twin[step] for twin in twins))), strict=True
        )
        if sign < 0:
            return [values(right) - values(left) for _, right, left in found]
        return [values(right) + values(left) - 2 * values(here) for here, right, left in found]

    def missed(step: Step) -> float:
        claims, upstream = backward.downstream[step], backward.upstream[step]
        if mode != "reverse" and any(map(is_float, claims)):
            claims = _CLAIMS[mode](backward, step)
        return sum(
            abs(
                _inner(upstream, changes(step, "outputs", s))
                - _inner(claims, changes(step, "inputs", s))
            )
            for s in signs
        )

    with all_preserved():
        backward = Backward(trace)
        steps = [
            step
            for step in reversed(backward.upstream)
            if all(step in twin for twin in twins) and any(map(is_float, step.inputs))
        ]
        if mode in ("graph", "xla"):  # A function's own rule is the likeliest to differ there.
            steps = sorted(steps, key=lambda step: step.backward is None)[:_MOST_TRACED]
        misses = np.nan_to_num([missed(step) for step in steps], nan=np.inf)
    if dispute.modes:
        whole = abs(probe.claims([mode])[0, dispute.row] - probe.estimate.slope[dispute.row]) * 2
    else:
        whole = abs(np.nan_to_num(probe.estimate.kink[dispute.row]))
    least = np.nan_to_num(whole * length / 4, nan=np.inf)
    if not (misses.size and misses.max() >= least and misses.max() > 0):
        return None
    worst = [step for step, miss in zip(steps, misses, strict=True) if miss == misses.max()]
    # What is not finite spreads forwards in values, and backwards in gradients.
    return worst[-1 if dispute.modes else 0]


def first_raising(problem: Problem) -> Step | None:
    """The op that has no rule, or whose rule raises."""
    try:
        with all_preserved():
            backward = Backward(problem.trace({}))
    except LookupError:  # A gradient that f takes itself.
        return None
    raising = (
        s for s in backward.upstream if s in backward.errors or (s.is_recorded and not has_rule(s))
    )
    return next(raising, None)


def _twins(steps: Sequence[Step], others: Sequence[Step]) -> dict[Step, Step]:
    """Each step's counterpart in another run: the one of the same rank among its like."""

    def keyed(steps: Sequence[Step]) -> dict[Any, Step]:
        found: dict[Any, Step] = {}
        counts: dict[Any, int] = {}
        for step in steps:
            key = (
                step.type,
                step.function,
                step.name,
                tuple(tuple(x.shape) for x in (*step.inputs, *step.outputs)),
            )
            counts[key] = counts.get(key, 0) + 1
            found[key, counts[key]] = step
        return found

    theirs = keyed(others)
    return {step: theirs[key] for key, step in keyed(steps).items() if key in theirs}


def _inner(gradients: Sequence[Any], changes: Sequence[np.ndarray]) -> float:
    pairs = [(values(g), d) for g, d in zip(gradients, changes, strict=True) if is_float(g)]
    return sum(np.sum(np.where((g == 0) | (d == 0), 0, g.conj() * d)).real for g, d in pairs)


def _in_forward_mode(backward: Backward, step: Step) -> list[Any]:
    """Forward mode has a rule only as far as that is differentiable in its upstream gradient."""
    upstream = backward.upstream[step]
    with tf.autodiff.ForwardAccumulator(
        at := [tf.ones_like(g) for g in upstream if is_float(g)], list(filter(is_float, upstream))
    ) as accumulator:
        remaining = iter(at)
        pulled = backward.pull(step, [next(remaining) if is_float(g) else g for g in upstream])
    return [g if g is None else dense(accumulator.jvp(g), g) for g in pulled]


def _traced(jit_compile: bool) -> Callable[[Backward, Step], list[Any]]:
    def claims(backward: Backward, step: Step) -> list[Any]:
        pull = tf.function(
            functools.partial(backward.pull, step),
            autograph=False,
            jit_compile=jit_compile,
        )
        return pull(backward.upstream[step])

    return claims


_CLAIMS = {"forward": _in_forward_mode, "graph": _traced(False), "xla": _traced(True)}
