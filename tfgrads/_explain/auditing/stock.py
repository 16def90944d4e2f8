"""The ops at which TensorFlow's own rules give something else than ours.

The whole function's derivatives say whether stock differs. Then each op's, at the inputs and the
upstream gradient that it had, say where.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.setting import absorbing_in_this_thread
from tfgrads._explain.auditing import effects
from tfgrads._explain.auditing.effects import Effect, number
from tfgrads._explain.auditing.program import Program
from tfgrads._explain.auditing.towers import Tower, climb_step
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Finding
from tfgrads._explain.nonfinite import Search, forward_origin
from tfgrads._explain.values import bad, describe_error, epsilon, is_float, largest_finite, values
from tfgrads._internals import Author
from tfgrads._switch import enabled, registered_ops

_HEADLINES = {
    "stock wrong": "Stock's {derivative} for {arguments} is wrong, because of {op}",
    "stock nan": "Stock's {derivative} for {arguments} is not finite, because of {op}",
    "stock none": "Stock's {derivative} for {arguments} misses the path through {op}",
    "stock raises": "Stock raises at {op} when it takes the {derivative} for {arguments}",
}
_REMEDIES = {
    False: "import tfgrads.register.",
    True: "keep the rules on, as they are here, wherever this is differentiated.",
}
# A gradient that f takes itself adds an order to the ops under it.
_MOST_INNER_ORDERS = 3
_BEYOND_ROUNDING = 0.01


class _Difference(NamedTuple):
    """How stock's tower of one step first departs from ours."""

    kind: str
    order: int
    backward: Backward
    step: Step
    stock: Tower
    ours: Tower


def findings(
    program: Program, backward: Backward, stock: Tower, ours: Tower, is_on: bool
) -> list[Finding]:
    """Runs with our rules on. `stock` and `ours` are the whole function's towers."""
    overall = _overall(backward, stock, ours)
    if not overall:
        return []
    located = list(_in_steps(backward, stock, overall, is_on))
    for name, step in backward.trace.functions.items():
        with enabled(exclude=[name]):
            without = program.tower(len(ours.levels))
        located += _in_whole(backward, step, without, _overall(backward, without, ours), is_on)
    calls = [step for step in backward.upstream if step.author is Author.FUNCTION or step.is_ours]
    if located or not calls:
        return located
    # A traced call or a solver keeps its first rules, so only the whole function shows the change.
    order = min(overall)
    beyond = {order: [effect for effect in overall[order] if effect.size > _BEYOND_ROUNDING]}
    return list(_in_whole(backward, calls[-1], stock, beyond, is_on))


def _in_whole(
    backward: Backward, step: Step, stock: Tower, overall: dict[int, list[Effect]], is_on: bool
) -> Iterator[Finding]:
    """Blame one step for the lowest order at which the whole function differs."""
    names, order = list(backward.trace.sources), min(overall, default=0)
    if found := overall.get(order):
        worst = max(found, key=lambda effect: effect.size)
        kind = "stock wrong" if np.isfinite(worst.other) else "stock nan"
        detail = _compared(worst, names, is_none=False) + "."
        if order > len(stock.levels) and stock.error:
            kind, detail = "stock raises", describe_error(stock.error)
        arguments = (names[effect.source] for effect in found)
        finding = Finding.at(step, kind, _HEADLINES[kind], detail, _REMEDIES[is_on], *arguments)
        yield finding.sized(order, worst.size)


def _in_steps(
    backward: Backward, stock: Tower, overall: dict[int, list[Effect]], is_on: bool
) -> Iterator[Finding]:
    trace, eps = backward.trace, effects.rounding(backward)
    names, sources = list(trace.sources), list(trace.sources.values())
    reached = {e.source for found in overall.values() for e in found}
    descendants = {source: trace.descendants([sources[source]]) for source in reached}
    inner = trace.inner()
    extra = min(len(inner), _MOST_INNER_ORDERS)
    groups = collections.defaultdict(list)
    for difference in _differences([backward, *map(Backward, inner)], max(overall) + extra):
        blamed = _blamed(difference)
        groups[difference.kind, difference.order, blamed.name, blamed.place].append(
            (blamed, difference)
        )
    for (kind, order, *_), group in sorted(groups.items(), key=lambda item: item[0][1]):
        blamed, difference = group[0]
        order = min((k for k in overall if k >= order - extra), default=0)
        inputs = {id(x) for _, d in group for x in d.step.inputs}
        found = [e for e in overall.get(order, ()) if not descendants[e.source].isdisjoint(inputs)]
        if found and difference.order == 1 and not inner and kind != "stock raises":
            alone = _alone([d for _, d in group], eps)
            found = [alone[e.source] for e in found if e.source in alone]
        if found:
            worst = max(found, key=lambda effect: effect.size)
            is_none = len(stock.levels) >= order and stock.levels[order - 1][worst.source] is None
            detail = _detail(difference, worst, names, is_none)
            arguments = (names[effect.source] for effect in found)
            finding = Finding.at(
                blamed, kind, _HEADLINES[kind], detail, _REMEDIES[is_on], *arguments
            )
            yield finding.sized(order, np.inf if kind == "stock raises" else worst.size)


def _overall(backward: Backward, stock: Tower, ours: Tower) -> dict[int, list[Effect]]:
    """By order, where the whole function's derivatives differ."""

    def at(order: int, level: Sequence[Any]) -> list[Effect]:
        if order <= len(stock.levels):
            return effects.differences(stock.levels[order - 1], level, effects.rounding(backward))
        return [Effect(source, (), np.nan, 0, np.inf) for source in range(len(level))]

    return {k: found for k, level in enumerate(ours.levels, 1) if (found := at(k, level))}


def _differences(backwards: Sequence[Backward], order: int) -> Iterator[_Difference]:
    # At first order only our ops can differ. Beyond it, any rule may have run one of them.
    replaced = set(registered_ops())
    steps = [
        (backward, step)
        for backward in backwards
        for step in reversed(backward.upstream)
        if step.is_recorded and step.type not in backward.trace.functions
        if (order > 1 or step.type in replaced or _is_foreign(step))
    ]
    with enabled(False):
        stocks = [climb_step(backward, step, order) for backward, step in steps]
    for (backward, step), stock in zip(steps, stocks, strict=True):
        ours = climb_step(backward, step, order)
        for k in range(1, len(ours.levels) + 1):
            if kind := _kind(backward, step, k, stock, ours):
                yield _Difference(kind, k, backward, step, stock, ours)
                break


def _is_foreign(step: Step) -> bool:
    return step.backward is not None and not step.is_ours


def _kind(backward: Backward, step: Step, order: int, stock: Tower, ours: Tower) -> str | None:
    if order > len(stock.levels):
        return "stock raises"
    theirs, eps = stock.levels[order - 1], epsilon(*step.inputs, *step.outputs)
    if not effects.differences(theirs, ours.levels[order - 1], eps):
        return None
    noise = _size_without_cancellation(backward, step, order)
    found = effects.differences(theirs, ours.levels[order - 1], eps, noise)
    if any(theirs[effect.source] is None for effect in found):
        return "stock none"
    if any(not np.isfinite(effect.other) for effect in found):
        return "stock nan"
    return "stock wrong" if found else None


def _size_without_cancellation(backward: Backward, step: Step, order: int) -> float:
    random = np.random.default_rng(0)
    upstream = [
        g * random.choice([-1, 1], g.shape).astype(g.dtype.as_numpy_dtype) if is_float(g) else g
        for g in backward.upstream[step]
    ]
    levels = climb_step(backward, step, order, upstream).levels[order - 1 :]
    return min(
        (size for level in levels for g in level if (size := largest_finite(values(g)))), default=0
    )


def _blamed(difference: _Difference) -> Step:
    """The step that made the infinity, where stock merely fails to absorb one."""
    backward, step = difference.backward, difference.step
    if difference.kind != "stock nan":
        return step
    if any(bad(x).any() for x in step.inputs):
        return forward_origin(backward.trace, step, None)[0]
    return next(Search(backward).behind(step.outputs), (step, None))[0]


def _alone(group: Sequence[_Difference], eps: float) -> dict[int, Effect]:
    """By source, what stock's first-order rules at these steps alone do to the gradient."""
    backward, seeds = group[0].backward, []
    for difference in group:
        inputs = filter(backward.depends, difference.step.inputs)
        levels = difference.stock.levels[0], difference.ours.levels[0]
        for x, theirs, ours in zip(inputs, *levels, strict=False):
            if is_float(ours):
                theirs = tf.zeros_like(ours) if theirs is None else theirs
                seeds.append((x, tf.where(theirs == ours, tf.zeros_like(ours), theirs - ours)))
    with absorbing_in_this_thread(group[0].kind != "stock nan"):
        changed = effects.with_changes(backward, seeds)
    return {e.source: e for e in effects.differences(changed, effects.gradients(backward), eps)}


def _detail(difference: _Difference, effect: Effect, names: Sequence[str], is_none: bool) -> str:
    if difference.kind == "stock raises" and difference.stock.error:
        return describe_error(difference.stock.error)
    text = _compared(effect, names, is_none)
    if (
        blamed := _blamed(difference)
    ) is not difference.step and blamed.name != difference.step.name:
        return f"{text}: the rule of {difference.step.name} multiplies it by 0."
    return f"{text}{effect.share()}."


def _compared(effect: Effect, names: Sequence[str], is_none: bool) -> str:
    theirs = "None" if is_none else number(effect.other)
    return f"Stock gives {theirs} and tfgrads {number(effect.ours)}, for {effect.where(names)}"
