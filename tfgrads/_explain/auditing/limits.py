"""Points at which even our derivative is not the one that holds all around them.

A zero that absorbed an infinity, or a branch taken at a single point, is harmless if it selects:
then the derivative is the same on some side of the point. At a kink the two sides disagree. It
stood for a limit if every side inside the domain agrees on another value. If the program itself
gives the point a value apart, as for x log x at 0, only a finite limit counts.
"""

from collections.abc import Iterator, Sequence

from tfgrads._explain.auditing import effects, suspects
from tfgrads._explain.auditing.effects import Effect, number
from tfgrads._explain.auditing.neighbours import Neighbours
from tfgrads._explain.auditing.program import Program
from tfgrads._explain.auditing.suspects import Suspect
from tfgrads._explain.auditing.towers import Tower
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Finding

_HEADLINES = {
    "absorbed": "Even our {derivative} for {arguments} is wrong: {op} hides a limit at this point",
    "tied": "Even our {derivative} for {arguments} is wrong: the loss mixes tied values of {op}",
}
# Factors on the usual step, tried in turn. An input of 0 gives no scale, so the usual step may
# drown in rounding, or pass over the whole feature.
_ZOOMS = (1, 16, 1 / 16, 1 / 256)
_MOST_BLAMED = 3


def findings(
    program: Program, backward: Backward, ours: Tower, notes: list[str]
) -> Iterator[Finding]:
    found = suspects.find(backward)
    if not (found and ours.levels):
        return
    eps, order = effects.rounding(backward), len(ours.levels)
    again = program.tower(order).levels
    if any(effects.differences(*pair, eps) for pair in zip(again, ours.levels, strict=False)):
        notes.append("f gives other results at each run, so limits and ties are not examined.")
        return
    sources = list(backward.trace.sources.values())
    reach = [backward.trace.descendants([source]) for source in sources]
    touches = lambda suspect, source: not reach[source].isdisjoint(map(id, suspect.step.inputs))
    moved = [i for i in range(len(sources)) if any(touches(suspect, i) for suspect in found)]
    if fixed := [program.names[i] for i in moved if not program.can_move[i]]:
        notes.append(f"f closes over {fixed[0]}; pass it in, to have limits and ties examined.")
    moved = [i for i in moved if program.can_move[i]]
    guarded = [i for i in moved if any(s.is_guard and touches(s, i) for s in found)]

    def blamed(kind: str, jumps: Iterator[Effect], order: int) -> list[Finding]:
        of_kind = [suspect for suspect in found if suspect.kind == kind]
        seen = list(jumps) if of_kind else []
        own = lambda suspect: [jump for jump in seen if touches(suspect, jump.source)]
        likeliest = _likeliest(list(filter(own, of_kind)))
        return [_finding(suspect, own(suspect), program.names, order) for suspect in likeliest]

    may_cancel = any(s.is_guard or (s.kind, s.rank) == ("absorbed", 0) for s in found)
    for k in range(1, order + 1) if moved else ():
        for zoom in _ZOOMS if may_cancel else _ZOOMS[:1]:
            beside = Neighbours(program, ours, k, moved, eps, zoom)
            if not beside.sides:
                if zoom != 1:
                    continue
                notes.append("f is not finite on either side, so limits and ties are not examined.")
                return
            tied = blamed("tied", beside.jumps(), k) if zoom == 1 else []
            if reported := tied or blamed(
                "absorbed", beside.limits(moved if zoom != 1 else guarded), k
            ):
                yield from reported
                return
            # Beyond first order, rounding can cancel a jump exactly.
            if not (beside.is_unsettled() or (k > 1 and zoom == 1)):
                break


def _likeliest(blamed: Sequence[Suspect]) -> list[Suspect]:
    rank = min((suspect.rank for suspect in blamed), default=0)
    return [suspect for suspect in blamed if suspect.rank == rank][:_MOST_BLAMED]


def _finding(
    suspect: Suspect, jumps: Sequence[Effect], names: Sequence[str], order: int
) -> Finding:
    worst = max(jumps, key=lambda jump: jump.size)
    detail = (
        f"{suspect.detail} We give {number(worst.ours)} for {worst.where(names)}, but right "
        f"beside this point it is about {worst.other + 0.0:.3g}."
    )
    arguments = (names[jump.source] for jump in jumps)
    kind, step = suspect.kind, suspect.step
    finding = Finding.at(step, kind, _HEADLINES[kind], detail, suspect.remedy, *arguments)
    return finding.sized(order, worst.size)
