"""Checking the derivatives of one order."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from tfgrads.testing._locate import locate
from tfgrads.testing._probe import Cotangents, Dispute, Probe, scales, unit
from tfgrads.testing._problem import Problem, element_name, element_of
from tfgrads.testing._report import Failure

# Up to this many inputs or outputs are checked one by one, and more by random projections.
_MOST_ENTRIES = 64
_MOST_JACOBIAN_ENTRIES = 10**6
_PROJECTIONS = 2
_MOST_FAILURES_PER_SOURCE = 4
_RTOL = {52: 1e-7, 23: 3e-4, 10: 2e-2, 7: 1e-1}


class OrderCheck:
    """Compare a problem's first derivatives in each mode with finite differences.

    Attributes:
        modes: those that could run.
        errors: why each of the others could not.
    """

    def __init__(
        self,
        problem: Problem,
        order: int,
        modes: Sequence[str],
        rtol: float | None,
        random: np.random.Generator,
    ) -> None:
        self._problem, self._order, self._random = problem, order, random
        self._rtol = _RTOL[problem.bits] if rtol is None else rtol
        self._input_count = sum(x.size for x in problem.x)
        self.notes: list[str] = []
        self.errors: dict[str, str] = {}
        self._cotangents = self._choose_cotangents()
        self.modes = [mode for mode in modes if self._runs(mode)]

    def failures(self) -> Iterator[Failure]:
        y = self._problem.y
        # An infinite output beside finite ones is a mask, and has no weight.
        for position in np.flatnonzero(np.isnan(y) | (not np.isfinite(y).any()))[:1]:
            name = self._problem.output_name(int(position))
            message = f"order {self._order}: not differentiable here: {name} is {y[position]}"
            yield Failure("not differentiable", self._order, message)
            return
        for index in range(len(self._problem.x) if self.modes and y.size else 0):
            yield from itertools.islice(self._in_source(index), _MOST_FAILURES_PER_SOURCE)

    def _runs(self, mode: str) -> bool:
        try:
            if mode == "forward":
                for index, x in enumerate(self._problem.x):
                    self._problem.push(index, np.ones_like(x), {})
            else:
                self._cotangents.pulled(mode)
        except Exception as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            reason = lines[-1] if lines and lines[0].startswith("in user code") else " ".join(lines)
            self.errors[mode] = f"{type(error).__name__}: {reason:.200}"
        return mode not in self.errors

    def _choose_cotangents(self) -> Cotangents:
        finite = np.isfinite(self._problem.y)
        size = finite.size
        if size <= _MOST_ENTRIES and size * self._input_count <= _MOST_JACOBIAN_ENTRIES:
            return Cotangents(self._problem, scipy.sparse.csr_array(np.eye(size)[finite]))
        rows = [self._signs(size) * finite for _ in range(_PROJECTIONS)]
        return Cotangents.of(self._problem, *rows)

    def _signs(self, size: int) -> np.ndarray:
        """Random weights with short mantissas, which every dtype holds exactly."""
        return self._random.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], size)

    def _directions(self, x: np.ndarray) -> list[np.ndarray]:
        lengths = scales(x) * np.isfinite(x)
        if self._input_count <= _MOST_ENTRIES or x.size <= _PROJECTIONS:
            directions = [unit(x.size, k, lengths[k]) for k in range(x.size)]
        else:
            directions = [self._signs(x.size) * lengths for _ in range(_PROJECTIONS)]
        return [direction for direction in directions if direction.any()]

    def _in_source(self, index: int) -> Iterator[Failure]:
        name, is_none, is_unresolved = self._problem.names[index], False, False
        for direction in self._directions(self._problem.x[index]):
            probe = Probe(self._cotangents, index, direction)
            terms = max(
                int(np.count_nonzero(direction)), int(np.diff(probe.cotangents.rows.indptr).max())
            )
            # One wrong element is a small part of a projection, so that is held to more digits.
            strict = max(
                self._rtol / math.sqrt(terms), min(self._rtol, 2.0 ** (6 - self._problem.bits))
            )
            disputes = probe.disputes(self.modes, strict)
            is_none = not disputes and probe.claim(self.modes[0]) is None
            is_unresolved |= probe.is_unresolved
            for dispute in disputes:
                if terms == 1:
                    yield from self._describe(probe, dispute)
                elif located := self._narrowed(probe, dispute):
                    yield from located
                    return
        if is_none and self._order == 1:
            self.notes.append(f"the gradient in {name} is None, not zero; its derivative is 0.")
        if is_unresolved:
            self.notes.append(f"at order {self._order}, rounding hides some derivatives in {name}.")

    def _narrowed(self, probe: Probe, dispute: Dispute) -> list[Failure]:
        """The failures of the entry behind a disputed projection, if that entry can decide."""
        entry = locate(probe, dispute)
        disputes = entry.disputes(self.modes, self._rtol)
        if disputes or not dispute.modes:
            return [failure for d in disputes for failure in self._describe(entry, d)]
        is_undecided = entry.is_unresolved or not entry.claims(dispute.modes).any()
        if is_undecided and dispute in probe.disputes(self.modes, self._rtol):
            return list(self._describe(probe, dispute))
        return []

    def _describe(self, probe: Probe, dispute: Dispute) -> Iterator[Failure]:
        problem, row, found = self._problem, dispute.row, probe.estimate
        source, argument = problem.sources[probe.index], problem.names[probe.index]
        moved, weighted = np.flatnonzero(probe.direction), probe.cotangents.rows[[row]].indices
        if moved.size == 1:
            length, element = probe.direction[moved[0]], element_of(source, int(moved[0]))
            where = argument + element_name(source, int(moved[0]))
        else:
            length, element, where = 1.0, None, f"{argument}, along a random direction"
        where += f", order {self._order}"
        of = problem.output_name(int(weighted[0])) if weighted.size == 1 else "a sum of outputs"
        slope, error, kink = (x[row] / length for x in (found.slope, found.error, found.kink))
        if not dispute.modes:
            why = "jumps, is infinitely steep or ends at this point"
            if not found.broken[row]:
                left, right = (
                    0.0 if abs(s) < error else s for s in (slope - kink / 2, slope + kink / 2)
                )
                why = f"has a kink, with slope {left:.6g} on the left and {right:.6g} on the right"
            message = f"{where}: not differentiable here: {of} {why}"
            yield Failure("not differentiable", self._order, message, argument, element)
            return

        def computed(mode: str) -> float | None:
            claim = probe.claim(mode)
            return None if claim is None else float(claim[row] / length)

        digits = 9 if problem.bits > 23 else 6
        show = lambda value: "None" if value is None else f"{value + 0.0:.{digits}g}"
        for shown, group in itertools.groupby(dispute.modes, lambda mode: show(computed(mode))):
            modes = tuple(group)
            message = (
                f"{where}, mode {' and '.join(modes)}: the derivative of {of} is {shown}, "
                f"but finite differences give {show(slope)} ± {error:.1g}"
            )
            value = computed(modes[0])
            kind = "none" if value is None else "wrong"
            yield Failure(kind, self._order, message, argument, element, modes, value, float(slope))
