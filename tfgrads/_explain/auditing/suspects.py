"""The steps that sit on a pole, a branch point or a tie, where a derivative is a convention."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfgrads._core.ops.records import Kinks
from tfgrads._core.ops.steps import Step
from tfgrads._explain.backward import Backward
from tfgrads._explain.nonfinite import forward_origin
from tfgrads._explain.values import bad, epsilon, first, in_words, is_float, values

# Values this close count as tied, so that x = 0 sits on the branch of maximum(x, 1e-36).
_NEGLIGIBLE = 1e-12

_SERIES = "near this point, use a series under tf.where, or a form that is smooth."
_MATRIX_FUNCTION = (
    "use a matrix function of tfgrads.linalg, which is right at ties, or keep the values apart."
)


class Suspect(NamedTuple):
    """A step, the kind of finding that it would be, and its rank: the lowest is blamed."""

    kind: str
    rank: int
    step: Step
    detail: str
    remedy: str

    @property
    def is_guard(self) -> bool:
        """Whether it gives this point a value apart, on purpose."""
        return self.step.record.guards


def find(backward: Backward) -> list[Suspect]:
    steps = [s for s in backward.trace.leading_to_output() if any(map(backward.depends, s.inputs))]
    found = {
        (s.step.name, s.step.place, s.rank): s for step in steps[::-1] for s in _of(backward, step)
    }
    return list(found.values())[::-1]


def _of(backward: Backward, step: Step) -> Iterator[Suspect]:
    if step.record.kinks is Kinks.AT_TIED_SPECTRA:
        yield from _tie(step)
        return
    if (mask := _pole(backward, step)).any():
        index = first(mask) if step.record.elementwise else None
        origin, index = forward_origin(backward.trace, step, index)
        # Only a pole on the domain's edge can hide a limit. Further out, a `where` drops it on
        # every side.
        is_edge = (mask & np.any(_zeros(step), axis=0)).any() if step.record.elementwise else False
        yield Suspect("absorbed", 0 if is_edge else 2, origin, in_words(origin, index), _SERIES)
    elif step.record.kinks is Kinks.AT_TIES:
        x, *bounds = map(values, step.inputs)
        if any((abs(x - bound) <= _NEGLIGIBLE).any() for bound in bounds):
            yield Suspect("absorbed", 1, step, "It chooses a branch at this very point.", _SERIES)
    elif _may_kink_at_zero(step) and any(
        backward.depends(x) and is_float(x) and (values(x) == 0).any() for x in step.inputs
    ):
        yield Suspect("absorbed", 1, step, "Its input holds an exact 0.", _SERIES)


def _may_kink_at_zero(step: Step) -> bool:
    if step.type == "Pow":  # A whole power is smooth.
        return (
            bool((values(step.inputs[1]) % 1).any()) if step.inputs[1].dtype.is_floating else True
        )
    return step.record.kinks is Kinks.AT_ZERO or bool(step.backward and not step.is_ours)


def _pole(backward: Backward, step: Step) -> np.ndarray:
    """Where the step makes a value, or has a slope, that is not finite, from finite inputs."""
    if not step.record.elementwise:
        is_made = not any(bad(x).any() for x in step.inputs)
        return np.asarray(is_made and any(bad(y).any() for y in step.outputs))
    [y] = step.outputs
    mask = bad(y)
    if step in backward.upstream and step not in backward.errors and step.is_recorded:
        for slope in backward.pull(step, [np.ones(y.shape, y.dtype.as_numpy_dtype)]):
            mask = mask | bad(slope)
    for x in step.inputs:
        mask = mask & ~bad(x)
    return mask


def _zeros(step: Step) -> list[np.ndarray]:
    """Poles and the edges of domains lie at 0 and ±1."""
    shape = step.outputs[0].shape
    return [np.broadcast_to(np.isin(values(x), (0, 1, -1)), shape) for x in step.inputs]


def _tie(step: Step) -> Iterator[Suspect]:
    spectrum = values(step.outputs[0])
    gaps = abs(spectrum[..., None] - spectrum[..., None, :])
    scale = abs(spectrum).max(-1, initial=0)[..., None, None]
    # Rounding spoils a quotient by a gap well before the gap is 0.
    is_tied = np.triu(gaps <= epsilon(step.outputs[0]) ** 0.6 * scale, 1)
    if is_tied.any():
        *batch, i, j = first(is_tied)
        what = "Singular values" if step.type == "Svd" else "Eigenvalues"
        of = f" of matrix {batch}" if batch else ""
        detail = f"{what} {i} and {j}{of} are both {spectrum[(*batch, i)]:.6g}."
        yield Suspect("tied", 0, step, detail, _MATRIX_FUNCTION)
