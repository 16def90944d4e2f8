"""The other half of a zero times infinity: the step whose slope was the zero."""

from typing import Any

import numpy as np

from tfgrads._core.ops.records import Kinks
from tfgrads._core.ops.steps import Step, post_order
from tfgrads._explain.backward import Backward
from tfgrads._explain.values import values


def flattener(backward: Backward, step: Step, is_after: bool) -> Step | None:
    """The nearest smooth step, after this one or before it, that gave its infinity a zero."""

    def neighbours(here: Step) -> list[Any]:
        if not is_after:
            return [x for x in map(backward.trace.maker, here.inputs) if x in backward.upstream]
        has_zeros = not values(backward.upstream[here][0]).all()
        return [user for y in here.outputs for user, _ in backward.shares[id(y)]] * has_zeros

    def has_met(given: np.ndarray, found: np.ndarray) -> bool:
        was, now = (given != 0, found == 0) if is_after else (np.isinf(given), np.isnan(found))
        return bool((was & now).any() if was.shape == now.shape else was.any() and now.any())

    *others, _ = post_order([step], neighbours) if step in backward.upstream else [step]
    for other in filter(lambda other: _is_smooth(backward, other), reversed(others)):
        given = values(backward.upstream[other][0])
        if any(has_met(given, values(g)) for g in backward.downstream[other] if g is not None):
            return other
    return None


def _is_smooth(backward: Backward, step: Step) -> bool:
    """Whether a zero slope of this step is arithmetic's, and not a selection's."""
    record = step.record
    if step.type == "Mul":
        return all(map(backward.depends, step.inputs))
    is_curved = record.saturates or record.root or record.kinks is Kinks.NOWHERE
    is_curved = is_curved or (record.uses_all and bool(record.bounds) and not record.factors)
    return is_curved and not (record.selects or step.linear_places)
