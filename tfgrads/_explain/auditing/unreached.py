"""Where our derivative misses a path, is not finite, or cannot be taken."""

from collections.abc import Iterator

from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.flow import KINKED, carried, facts_of
from tfgrads._explain import cuts, remedies
from tfgrads._explain.auditing.towers import Tower, climb_step
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Finding
from tfgrads._explain.nonfinite import Search
from tfgrads._explain.values import (
    bad,
    describe_error,
    has_nan,
    in_words,
    is_float,
    largest_finite,
    values,
)

_CUT = "Even our {derivative} for {arguments} misses the path through {op}"
_RAISES = "Even our {derivative} for {arguments} cannot be taken through {op}"
_NOT_FINITE = "Even our {derivative} for {arguments} is not finite, because of {op}"


def findings(backward: Backward, ours: Tower) -> Iterator[Finding]:
    yield from Search(backward).findings()
    is_spoiled = [any(bad(g).any() for g in level) for level in ours.levels]
    spoiled_order = is_spoiled.index(True) + 1 if any(is_spoiled) else 0
    if ours.withheld or spoiled_order > 1 or (ours.error and ours.levels):
        order = len(ours.levels) + bool(ours.error)
        for step in reversed(backward.upstream):
            if step.is_recorded:
                tower = climb_step(backward, step, order)
                yield from _in_tower(backward, step, tower, ours, spoiled_order)
    yield from cuts.cuts(backward)
    yield from _partial_cuts(backward)


def _in_tower(
    backward: Backward, step: Step, tower: Tower, whole: Tower, spoiled_order: int
) -> Iterator[Finding]:
    for order, warning in tower.withheld.items() if whole.withheld else ():
        cause, way_out = warning.args
        remedy = f"{way_out[:1].lower()}{way_out[1:]}."
        arguments = _arguments(backward, step)
        yield Finding.at(step, "none", _CUT, f"{cause}.", remedy, *arguments).sized(order)
    if whole.error and tower.error and len(tower.levels) == len(whole.levels):
        detail, arguments = describe_error(tower.error), _arguments(backward, step)
        finding = Finding.at(step, "none", _RAISES, detail, remedies.NO_RULE, *arguments)
        yield finding.sized(len(tower.levels) + 1)
    is_spoiled = [any(bad(g).any() for g in level) for level in tower.levels]
    if spoiled_order > 1 and True in is_spoiled[:spoiled_order]:
        is_first_here = not any(bad(x).any() for x in (*step.inputs, *backward.upstream[step]))
        if is_first_here and not facts_of(map(carried, backward.upstream[step])) & KINKED:
            kind = "nan" if any(map(has_nan, whole.levels[spoiled_order - 1])) else "inf"
            detail, arguments = in_words(step, None), _arguments(backward, step)
            finding = Finding.at(step, kind, _NOT_FINITE, detail, remedies.CURVED, *arguments)
            yield finding.sized(spoiled_order)


def _partial_cuts(backward: Backward) -> Iterator[Finding]:
    """Paths that are dropped while others still give the source a gradient."""
    for step, upstream in backward.upstream.items():
        size = max(largest_finite(values(g)) for g in upstream)
        if step.backward or step.record.flat or not (size and step.is_recorded):
            continue
        for position, x in enumerate(step.inputs):
            is_whole = position in range(len(step.inputs))[step.record.whole]
            is_dropped = is_float(x) and backward.depends(x) and not is_whole
            reason = is_dropped and cuts.why_cut(backward, step, position)
            if reason and (arguments := _arguments(backward, step)):
                detail = f"{reason[0]} An upstream gradient of up to {size:.3g} is lost."
                yield Finding.at(step, "none", _CUT, detail, reason[1], *arguments)


def _arguments(backward: Backward, step: Step) -> list[str]:
    """The sources from which a gradient's path leads to this step."""
    trace, pending, found = backward.trace, list(step.inputs), set()
    while pending:
        x = pending.pop()
        if id(x) not in found and backward.depends(x):
            found.add(id(x))
            producer = trace.maker(x)
            if producer and producer.is_recorded and not producer.record.flat:
                pending += producer.inputs
    return [name for name, source in trace.sources.items() if id(source) in found]
