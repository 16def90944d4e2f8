"""Narrowing a failed random projection down to one entry of the Jacobian, by bisection."""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from tfgrads.testing._probe import Cotangents, Dispute, Probe, scales, unit


def locate(probe: Probe, dispute: Dispute) -> Probe:
    """A probe of the one input element and one output element that add most to a dispute."""
    problem, index = probe.problem, probe.index
    weights = probe.cotangents.row(dispute.row)
    cotangent = Cotangents.of(problem, weights)
    found, modes = probe.estimate, dispute.modes[:1]
    level = int(found.level[dispute.row])

    def unevenness(slopes: np.ndarray, gaps: np.ndarray) -> float:
        # Only the slope shows a jump that is the same on both sides, as in sign(x).
        return float(abs(gaps).sum() + found.broken[dispute.row] * abs(slopes).sum())

    def in_inputs(direction: np.ndarray) -> float:
        part = Probe(cotangent, index, direction)
        slope, gap = part.differences.at(level)
        return float(part.claims(modes)[0, 0] - slope[0]) if modes else unevenness(slope, gap)

    position = _largest_share(probe.direction, in_inputs)
    size = probe.direction.size
    direction = unit(size, position, scales(problem.x[index])[position])

    everything = scipy.sparse.csr_array(scipy.sparse.identity(weights.size))
    column = Probe(cotangent, index, direction).differences_of(everything, np.zeros(weights.size))
    slopes, gaps = column.at(level)

    def in_outputs(row: np.ndarray) -> float:
        used = row != 0
        if not modes:
            return unevenness(slopes[used], gaps[used])
        claim = Probe(Cotangents.of(problem, row), index, direction).claims(modes)[0, 0]
        return float(claim - row[used] @ slopes[used])

    output = _largest_share(weights, in_outputs)
    return Probe(Cotangents.of(problem, unit(weights.size, output)), index, direction)


def _largest_share(vector: np.ndarray, measure: Callable[[np.ndarray], float]) -> int:
    """Follow the half of a vector that has the larger share of an additive measure."""

    def of(positions: np.ndarray) -> float:
        part = np.zeros_like(vector)
        part[positions] = vector[positions]
        return measure(part)

    support = np.flatnonzero(vector)
    total = of(support) if support.size > 1 else 0.0
    while support.size > 1:
        first, second = np.array_split(support, 2)
        share = of(first)
        if not np.isfinite(share) or abs(share) >= abs(total - share):
            support, total = first, share
        else:
            support, total = second, total - share
    return int(support[0])
