"""`check_gradients`, and the assertions that are made of it."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.arguments import without_autograph
from tfgrads._core.subject import Subject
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
    Variables are changed in place and put back, so `f` may also close over them.

    Args:
        order: the highest order to check.
        modes: some of "reverse", "forward", "graph" and "xla". By default all, less any of the
            last two in which `f` or its gradient cannot be built.
        rtol: the relative error allowed beyond the differences' own. By default 1e-7 in float64
            and 3e-4 in float32.
    """
    remaining = _checked_options(order, modes, rtol)
    optional = ("graph", "xla") if modes is None else ()
    problem = _first_problem(Subject("check_gradients", f, args))
    random = np.random.default_rng(0)
    notes: list[str] = []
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
                failures.append(Failure("error", current, message, modes=(mode,)))
        notes += check.notes
        remaining = check.modes
        if failures or current == order:
            break
        try:
            problem = problem.differentiated(random)
        except LookupError as error:
            message = f"order {current + 1} differentiates reverse mode, which raised {error}"
            failures.append(Failure("error", current + 1, message))
            break
    return Report(current, tuple(remaining), failures, notes)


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
    if not isinstance(order, numbers.Integral) or order < 1:
        raise ValueError(f"order must be a positive integer, got {order!r}")
    if rtol is not None and not (isinstance(rtol, int | float) and rtol > 0):
        raise ValueError(f"rtol must be a positive number, got {rtol!r}")
    chosen = MODES if modes is None else list(modes) if _is_collection(modes) else [modes]
    if not chosen or any(mode not in MODES for mode in chosen):
        raise ValueError(f"modes must be some of {MODES}, got {modes!r}")
    return list(dict.fromkeys(chosen))


def _is_collection(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str)


def _first_problem(subject: Subject) -> Problem:
    if not subject.sources:
        raise TypeError("check_gradients needs a float or complex argument to differentiate in")
    for name, source in zip(subject.names, subject.sources, strict=True):
        if not (subject.takes_arguments or isinstance(source, tf.Variable)):
            raise TypeError(f"f has no parameters, so {name} must be a variable for it to change")
    problem = Problem.of(subject)
    again, tolerance = problem.value({}), 2.0 ** (-problem.bits / 2)
    scale = np.abs(problem.y[np.isfinite(problem.y)]).max(initial=0)
    if again.size != problem.y.size or not np.allclose(
        again, problem.y, rtol=0, atol=tolerance * scale, equal_nan=True
    ):
        raise ValueError("f gives different values at the same point; use stateless random ops")
    return problem
