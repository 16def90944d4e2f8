"""`check_gradients`, and the assertions that are made of it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls.arguments import HIGHEST_NESTED_ORDER, checked_integer, without_autograph
from tfgrads._calls.subject import Subject
from tfgrads._explain.state import all_preserved
from tfgrads.testing._blame import first_raising
from tfgrads.testing._order import OrderCheck
from tfgrads.testing._problem import MODES, Problem
from tfgrads.testing._report import Failure, Report


@without_autograph
def check_gradients(
    f: Callable[..., Any],
    *args: Any,
    order: int = 2,
    modes: Iterable[str] | None = None,
    rtol: float | None = None,
) -> Report:
    """Compare the derivatives of `f` at `args` with adaptive finite differences.

    The report has `.ok`, and prints what disagrees. It stops at the first order that fails.
    An `f` with no parameters is checked in the variables given, or else in the trainable ones
    that it reads. All variables and random state are as before afterwards.

    Args:
        order: the highest order to check.
        modes: some of "reverse", "forward", "graph" and "xla". By default all, less any of the
            last two in which `f` or its gradient cannot be built.
        rtol: the relative error allowed beyond the differences' own. By default 1e-7 in float64
            and 3e-4 in float32.
    """
    remaining = _checked_options(order, modes, rtol)
    optional = ("graph", "xla") if modes is None else ()
    problem = _first_problem(Subject("check_gradients", f, args or _variables_read_by(f)))
    random = np.random.default_rng(0)
    notes: list[str] = []
    is_partial = False
    for current in range(1, order + 1):
        with np.errstate(all="ignore"):
            check = OrderCheck(problem, current, remaining, rtol, random)
            failures = list(check.failures())
        for mode, error in check.errors.items():
            if mode in optional:
                notes.append(
                    f"mode {mode} is skipped from order {current}, since it raised {error}"
                )
            else:
                message = f"order {current}, mode {mode}: raised {error}"
                failure = Failure("error", current, message, modes=(mode,))
                failures.append(failure.blaming(first_raising(problem)))
        notes += check.notes
        remaining, is_partial = check.modes, is_partial or check.is_partial
        if failures or current == order:
            break
        try:
            problem = problem.differentiated(random)
        except LookupError as error:
            message = f"order {current + 1} differentiates reverse mode, which raised {error}"
            failures.append(Failure("error", current + 1, message).blaming(first_raising(problem)))
            break
    return Report(current, tuple(remaining), failures, notes, is_partial)


def assert_gradients(f: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Raise AssertionError with the text of `check_gradients`' report, unless that is ok."""
    report = check_gradients(f, *args, **options)
    if not report.ok:
        raise AssertionError(str(report))


class TestCase(tf.test.TestCase):
    """A `tf.test.TestCase` that can check gradients."""

    def assertGradientsCorrect(self, f: Callable[..., Any], *args: Any, **options: Any) -> None:
        """Fail unless `check_gradients(f, *args, **options)` is ok."""
        assert_gradients(f, *args, **options)


def _checked_options(order: Any, modes: Any, rtol: Any) -> list[str]:
    checked_integer(order, "order", least=1, most=HIGHEST_NESTED_ORDER)
    if rtol is not None and not (isinstance(rtol, int | float) and rtol > 0):
        raise ValueError(f"rtol must be a positive number, got {rtol!r}")
    is_collection = isinstance(modes, Iterable) and not isinstance(modes, str)
    chosen = MODES if modes is None else list(modes) if is_collection else [modes]
    if not chosen or any(mode not in MODES for mode in chosen):
        raise ValueError(f"modes must be some of {MODES}, got {modes!r}")
    return list(dict.fromkeys(chosen))


def _variables_read_by(f: Callable[[], Any]) -> tuple[tf.Variable, ...]:
    if not (callable(f) and tf.executing_eagerly()):
        return ()
    with all_preserved(), tf.GradientTape() as tape:
        f()
    return tape.watched_variables()


def _first_problem(subject: Subject) -> Problem:
    if not subject.sources:
        raise subject.nothing_to_differentiate()
    for name, source in zip(subject.names, subject.sources, strict=True):
        if not (subject.takes_arguments or isinstance(source, tf.Variable)):
            raise TypeError(f"f has no parameters, so {name} must be a variable for it to change")
    problem = Problem.of(subject)
    if not problem.is_near(problem.value({})):
        raise ValueError("f gives different values at the same point; use stateless random ops")
    return problem
