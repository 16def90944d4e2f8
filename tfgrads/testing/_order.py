"""Checking the derivatives of one order."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy.sparse

from tfgrads._explain.values import describe_error
from tfgrads.testing._blame import blame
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
# By mantissa length: a derivative that rounding hides is a failure only if it could exceed this.
_NEGLIGIBLE = {52: 1e-6, 23: 1e-2, 10: 1e-1, 7: 1.0}


class OrderCheck:
    """Compare a problem's first derivatives in each mode with finite differences.

    Attributes:
        modes: those that could run.
        errors: why each of the others could not.
        is_partial: whether rounding hid a small derivative.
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
        self.is_partial = False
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
            self.errors[mode] = describe_error(error)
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
        name, is_none, hidden = self._problem.names[index], False, 0.0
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
            for row, is_large in self._unresolved(probe):
                if is_large and not disputes:
                    yield self._inconclusive(probe, row)
                    break
                hidden = max(hidden, probe.estimate.error[row] / abs(direction).max())
            for dispute in disputes:
                if terms == 1:
                    yield from self._describe(probe, dispute)
                elif located := self._narrowed(probe, dispute):
                    yield from located
                    return
        if is_none and self._order == 1:
            self.notes.append(f"the gradient in {name} is None, not zero; its derivative is 0.")
        if hidden:
            self.is_partial = True
            self.notes.append(
                f"at order {self._order}, rounding hides derivatives under {hidden:.1g} in {name}."
            )

    def _unresolved(self, probe: Probe) -> Iterator[tuple[int, bool]]:
        """The rows whose claim could be far off unseen, and whether a large value is why."""
        for row in map(int, np.flatnonzero(probe.unconfirmed)):
            claim, error = abs(probe.claims(self.modes)[:, row]).min(), probe.estimate.error[row]
            # One wrong element is a small part of a projection along many.
            if not error <= claim / (4 * math.sqrt(np.count_nonzero(probe.direction))):
                # What the output may change by, unseen, as the input moves by its size or by 1.
                unseen = error / min(1, abs(probe.direction).max())
                negligible = _NEGLIGIBLE[self._problem.bits]
                if not unseen <= negligible and self._problem.coarsest_rounding > negligible:
                    yield row, True
                elif claim or not (unseen <= negligible or probe.differences.is_flat_nearby()[row]):
                    yield row, False

    def _inconclusive(self, probe: Probe, row: int) -> Failure:
        argument, element, length, where, of = self._entry(probe, row)
        claim = float(probe.claims(self.modes)[0, row] / length)
        slope, error = (x[row] / length for x in (probe.estimate.slope, probe.estimate.error))
        advice = "use float64" if self._problem.bits < 52 else "remove large constants from f"
        message = (
            f"{where}: the derivative of {of} is {claim + 0.0:.6g}, but finite differences give "
            f"{slope + 0.0:.3g} ± {error:.1g}, which could hide a fault; "
            f"{advice}, or check elsewhere"
        )
        modes = tuple(self.modes)
        return Failure(
            "unresolved", self._order, message, argument, element, modes, claim, float(slope)
        )

    def _narrowed(self, probe: Probe, dispute: Dispute) -> list[Failure]:
        """The failures of the entry behind a disputed projection, if that entry can decide."""
        entry = locate(probe, dispute)
        disputes = entry.disputes(self.modes, self._rtol)
        if disputes or not dispute.modes:
            return [failure for d in disputes for failure in self._describe(entry, d)]
        is_undecided = entry.is_unresolved or not entry.claims(dispute.modes).any()
        is_undecided = is_undecided or any(is_large for _, is_large in self._unresolved(entry))
        if is_undecided and dispute in probe.disputes(self.modes, self._rtol):
            return list(self._describe(probe, dispute))
        return []

    def _entry(self, probe: Probe, row: int) -> tuple[str, tuple[int, ...] | None, float, str, str]:
        """The argument, its element, the direction's length, and words for input and output."""
        problem = self._problem
        source, argument = problem.sources[probe.index], problem.names[probe.index]
        moved, weighted = np.flatnonzero(probe.direction), probe.cotangents.rows[[row]].indices
        if moved.size == 1:
            length, element = probe.direction[moved[0]], element_of(source, int(moved[0]))
            where = argument + element_name(source, int(moved[0]))
        else:
            length, element, where = 1.0, None, f"{argument}, along a random direction"
        where += f", order {self._order}"
        of = problem.output_name(int(weighted[0])) if weighted.size == 1 else "a sum of outputs"
        return argument, element, length, where, of

    def _describe(self, probe: Probe, dispute: Dispute) -> Iterator[Failure]:
        problem, row, found = self._problem, dispute.row, probe.estimate
        argument, element, length, where, of = self._entry(probe, row)
        culprit = blame(probe, dispute)
        slope, error, kink = (x[row] / length for x in (found.slope, found.error, found.kink))
        if not dispute.modes:
            why = "jumps, has a pole, is infinitely steep or ends at this point"
            if not found.broken[row]:
                left, right = (
                    0.0 if abs(s) < error else s for s in (slope - kink / 2, slope + kink / 2)
                )
                why = f"has a kink, with slope {left:.6g} on the left and {right:.6g} on the right"
            message = f"{where}: not differentiable here: {of} {why}"
            yield Failure("not differentiable", self._order, message, argument, element).blaming(
                culprit
            )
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
            yield Failure(
                kind, self._order, message, argument, element, modes, value, float(slope)
            ).blaming(culprit)
