"""Generated compositions at singular points: dropped is 0, and all else is the limit or loud."""

import itertools
import random

import pytest

from tests.support import singular
from tests.support.singular import BOUNDARIES, REARRANGEMENTS, SELECTIONS, Case

BEHIND = [f"{part} in a {name}" for part in ("inner", "outer") for name in BOUNDARIES]


def faults(count, mode, order, betweens):
    """Half of the cases have a selection."""
    draw = random.Random(f"{mode} {order}").choice
    selections = [*SELECTIONS, *[None] * len(SELECTIONS)]
    cases = [
        Case(*draw(singular.pairs()), order, mode, draw(list(betweens)), draw(selections))
        for _ in range(count)
    ]
    return list(filter(None, map(Case.fault, cases)))


@pytest.mark.parametrize("inner", singular.INNER)
def test_every_pair_in_reverse_mode(inner):
    cases = itertools.product([inner], singular.OUTER, (1, 2, 3), ["reverse"])
    assert not list(filter(None, (Case(*case).fault() for case in cases)))


@pytest.mark.every_release
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("mode", ["reverse", "jvp", "taylor", "reverse graph"])
def test_with_rearrangements_between(mode, order):
    assert not faults(24 // order, mode, order, REARRANGEMENTS)


@pytest.mark.every_release
@pytest.mark.parametrize("mode", ["forward", "graph reverse", "reverse graph", "reverse"])
def test_through_calls_and_control_flow(mode):
    assert not faults(8, mode, 1, BEHIND if "reverse" in mode else REARRANGEMENTS)


@pytest.mark.parametrize(
    "case",
    [
        Case("fourth root", "atan", 2, "graph reverse", "nothing", "where"),
        Case("fourth root", "atan", 2, "reverse graph", "inner in a map", "where"),
        Case("lgamma", "product", 2, "reverse graph", "inner in a loop", "no_nan"),
    ],
    ids=lambda case: case.between,
)
def test_a_selection_reaches_the_second_derivative_behind_a_boundary(case):
    assert case.fault() is None


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("mode", ["reverse xla", "taylor xla", "reverse dynamic", "graph reverse"])
def test_compiled(mode, order):
    assert not faults(18 // order, mode, order, REARRANGEMENTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "betweens"),
    [("forward", REARRANGEMENTS), ("reverse graph", BEHIND), ("reverse", BEHIND)],
    ids=["forward", "graph", "eager"],
)
def test_second_derivatives_in_forward_mode_and_through_control_flow(mode, betweens):
    assert not faults(10, mode, 2, betweens)


@pytest.mark.parametrize("between", ["inner in a call", "outer in a call"])
@pytest.mark.parametrize("mode", ["forward", "forward graph", "jvp", "taylor"])
def test_a_tangent_that_vanished_stays_an_accident_across_a_call(mode, between):
    cases = [Case(inner, "log", 1, mode, between) for inner in ("square", "1 - sigmoid")]
    assert not list(filter(None, map(Case.fault, cases)))
