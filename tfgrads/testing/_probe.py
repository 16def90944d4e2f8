"""One direction in one source: what each mode claims along it, and what differences find."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.sparse
import tensorflow as tf

from tfgrads.testing._differences import Differences, Estimate
from tfgrads.testing._problem import Changes, Problem, mantissa_bits

_NUDGES = 4


class Cotangents:
    """Rows of weights for a problem's outputs, and their pullbacks."""

    def __init__(self, problem: Problem, rows: scipy.sparse.csr_array) -> None:
        self.problem, self.rows = problem, rows
        self._pulled: dict[str, list[list[np.ndarray | None]]] = {}
        # Scaled first, because the squares of large outputs would overflow.
        sizes = np.where(np.isfinite(problem.y), abs(problem.y), 0)
        terms = (rows.data[a:b] * sizes[rows.indices[a:b]] for a, b in self._spans())
        self.rounding = 2.0**-problem.bits * np.array([scipy.linalg.norm(t) for t in terms])

    @classmethod
    def of(cls, problem: Problem, *rows: np.ndarray) -> "Cotangents":
        return cls(problem, scipy.sparse.csr_array(np.array(rows)))

    def row(self, index: int) -> np.ndarray:
        return self.rows[[index]].toarray()[0]

    def pulled(self, mode: str) -> list[list[np.ndarray | None]]:
        if mode not in self._pulled:
            count = self.rows.shape[0]
            self._pulled[mode] = [self.problem.pull(mode, self.row(k), {}) for k in range(count)]
        return self._pulled[mode]

    def _spans(self) -> "zip[tuple[int, int]]":
        return zip(self.rows.indptr[:-1], self.rows.indptr[1:], strict=True)


@dataclasses.dataclass(frozen=True)
class Dispute:
    """A row on which some modes disagree with the differences, or none if those find no slope."""

    row: int
    modes: tuple[str, ...]


class Probe:
    """The derivatives of weighted sums of the outputs along `direction`, in source `index`."""

    def __init__(self, cotangents: Cotangents, index: int, direction: np.ndarray) -> None:
        self.cotangents, self.index, self.direction = cotangents, index, direction
        self.problem = cotangents.problem
        self.is_unresolved = False
        self.unconfirmed = np.zeros(cotangents.rounding.shape, bool)
        self._claims: dict[str, np.ndarray | None] = {}
        self.differences = self.differences_of(cotangents.rows, cotangents.rounding)

    def differences_of(self, rows: scipy.sparse.csr_array, rounding: np.ndarray) -> Differences:
        x, source = self.problem.x[self.index], self.problem.sources[self.index]

        def change(step: float) -> np.ndarray:
            try:
                y = self.problem.value({self.index: x + step * self.direction})
            except (tf.errors.OpError, ValueError):  # The step left the domain of f.
                return np.full(rounding.shape, np.nan)
            same_size = y.size == self.problem.y.size
            return rows @ (y - self.problem.y) if same_size else np.full(rounding.shape, np.nan)

        exponent = int(np.frexp(abs(self.direction).max())[1]) - 1
        smallest = {52: -1022, 10: -14}.get(mantissa_bits(source), -126)
        return Differences(
            change, rounding, self.problem.bits, max(0, -exponent), smallest - exponent
        )

    @functools.cached_property
    def estimate(self) -> Estimate:
        return self.differences.estimate()

    def claim(self, mode: str) -> np.ndarray | None:
        """The mode's derivative for each row, or None where its gradient is None."""
        if mode not in self._claims:
            if mode == "forward":
                self._claims[mode] = self._pushed(self.cotangents.rows, {})
            else:
                gradients = [pulled[self.index] for pulled in self.cotangents.pulled(mode)]
                is_none = all(g is None for g in gradients)
                self._claims[mode] = (
                    None if is_none else np.array(list(map(self._along, gradients)))
                )
        return self._claims[mode]

    def claims(self, modes: Sequence[str]) -> np.ndarray:
        zeros = np.zeros_like(self.cotangents.rounding)
        return np.array([zeros if c is None else c for c in map(self.claim, modes)])

    def disputes(self, modes: Sequence[str], rtol: float) -> list[Dispute]:
        claims = self.claims(modes)
        confirmed = self.differences.confirm_quickly(claims, rtol)
        if confirmed.all():
            return []
        found = self.estimate
        tolerance = found.error + rtol * abs(found.slope)
        has_no_slope = found.broken | (abs(found.kink) > rtol * abs(found.slope))
        excess = np.nan_to_num(abs(claims - found.slope) - tolerance, nan=np.inf)
        disputed = ~confirmed & (has_no_slope | (excess > 0))
        if (disputed | (~confirmed & ~(found.error <= abs(claims) / 4) & (claims != 0))).any():
            confirmed |= self.differences.confirm(claims, rtol)
        # A large error in the differences leaves a slope unresolved only if the slope is above
        # rounding.
        is_large = abs(claims) > 64 * np.maximum(self.cotangents.rounding, 2.0**-self.problem.bits)
        self.is_unresolved = bool((~confirmed & is_large & (found.error > abs(claims) / 4)).any())
        self.unconfirmed = (~confirmed & ~disputed).any(axis=0)
        disputes = []
        for row in map(int, np.flatnonzero((disputed & ~confirmed).any(axis=0))):
            if has_no_slope[row] and not confirmed[:, row].any():
                disputes.append(Dispute(row, ()))
                continue
            suspects = map(int, np.flatnonzero((disputed & ~confirmed)[:, row]))
            wrong = tuple(
                modes[k] for k in suspects if not excess[k, row] <= self._wobble(modes[k], row)
            )
            disputes += [Dispute(row, wrong)] if wrong else []
        return disputes

    def _wobble(self, mode: str, row: int) -> float:
        """How much rounding moves a claim, seen at points that are a few last places away."""
        random, claims = np.random.default_rng(0), []
        for _ in range(_NUDGES):
            scale = 2.0 ** (3 - self.problem.bits)
            nudged = [x * (1 + scale * random.uniform(-1, 1, x.size)) for x in self.problem.x]
            changes = dict(enumerate(nudged))
            if mode == "forward":
                pushed = self._pushed(self.cotangents.rows[[row]], changes)
                claims.append(0.0 if pushed is None else pushed[0])
            else:
                pulled = self.problem.pull(mode, self.cotangents.row(row), changes)
                claims.append(self._along(pulled[self.index]))
        return 4 * float(np.ptp(claims))

    def _pushed(self, rows: scipy.sparse.csr_array, changes: Changes) -> np.ndarray | None:
        tangent = self.problem.push(self.index, self.direction, changes)
        return None if tangent is None else rows @ tangent

    def _along(self, gradient: np.ndarray | None) -> float:
        moved = self.direction != 0
        return 0.0 if gradient is None else float(gradient[moved] @ self.direction[moved])


def scales(x: np.ndarray) -> np.ndarray:
    """The power of two below each element's size, or 1: steps along these do not round."""
    return np.where((x == 0) | ~np.isfinite(x), 1, np.ldexp(0.5, np.frexp(x)[1]))


def unit(size: int, position: int, length: float = 1.0) -> np.ndarray:
    vector = np.zeros(size)
    vector[position] = length
    return vector
