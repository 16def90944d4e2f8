"""`odeint`: its arguments, and the choice of a way to differentiate it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.closure import Closure, NotTraceableError
from tfgrads._core.tensors.precision import epsilon
from tfgrads._solvers.arguments import TOLERANCES, Control, State, control_of
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode import clock, derivatives, forward
from tfgrads._solvers.ode.backsolve import backsolve
from tfgrads._solvers.ode.equation import Equation
from tfgrads._solvers.ode.system import REPORTER, ROOM_FOR_DERIVATIVES, Inputs, System, Tensors
from tfgrads._solvers.ode.taped import TapedTrials

# Past this many steps, tracing an eager solve costs less than taping it.
_MOST_TAPED_STEPS = 64
# Rounding the time to f's dtype may move it by at most this many default rtols of the span.
_MOST_BLUR = 100


@calls_user_code
def odeint(
    f: Callable[..., Any],
    y0: Any,
    times: Any,
    *,
    args: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 10_000,
    adjoint: str = "direct",
    adjoint_rtol: float | None = None,
    adjoint_atol: float | None = None,
    method: str = "explicit",
    jacobian: Callable[..., Any] | None = None,
    jumps: Any = None,
    max_step: float | None = None,
) -> Any:
    """Solve y′ = f(t, y, *args) from `y0` at `times[0]`, by adaptive steps of order 5.

    Gradients reach `y0`, `times`, `jumps`, `args`, and the tensors and variables that `f` closes
    over. They are held to the tolerances too.

    Args:
        f: a deterministic function that returns the structure, shapes and dtypes of `y0`.
        y0: a float or complex tensor, or a nested structure of them.
        times: a vector that only rises or only falls.
        args: further arguments for `f`, of any kind.
        rtol, atol: each step keeps each entry's error below `atol + rtol * abs(y)`.
        max_steps: the most steps to accept.
        adjoint: "direct" differentiates the accepted steps. "backsolve" solves the adjoint
            equation, in memory that does not grow with their number.
        adjoint_rtol, adjoint_atol: the tolerances of "backsolve", if not the forward ones.
        method: "explicit" (Dormand–Prince), or "stiff" (Rodas5P, which is L-stable).
        jacobian: for "stiff", `jacobian(t, y, *args)` may give the matrix ∂f/∂y.
        jumps: the times at which `f` is discontinuous, in any order.
        max_step: the longest step to take.

    Returns:
        The structure of `y0`, with a leading axis on each tensor for the times.

    Raises:
        tf.errors.InvalidArgumentError: for blow-up, NaN, too many steps or unsorted times.
            Under XLA the result and its derivatives are NaN instead.
    """
    f = with_autograph(f)
    jacobian = None if jacobian is None else with_autograph(jacobian, "jacobian")
    _check_choices(adjoint, method, jacobian)
    state = State(y0, "y0", args, times, jumps)
    control = control_of((rtol, atol), TOLERANCES[state.coarsest], max_steps, max_step)
    given, tolerances = (adjoint_rtol, adjoint_atol), (control.rtol, control.atol)
    backward = control_of(given, tolerances, max_steps, max_step, "adjoint_")

    with tf.name_scope("odeint"):
        (times, is_fine), jumps = clock.as_times(times), clock.as_jumps(jumps)
        is_stiff, start = method == "stiff", tf.stop_gradient(times[0])
        equation_in = functools.partial(Equation, f, jacobian, state, is_stiff)
        call = Equation.check if tf.executing_eagerly() else Equation.traced
        usual = TOLERANCES[state.finest][0]
        found, dtype = clock.with_time_dtype(
            lambda dtype: call(equation_in(dtype), start), times, is_fine, state.finest, usual
        )
        lands = is_stiff or (adjoint == "backsolve" and jumps is not None)
        stops, places = clock.stops_of(times, jumps, lands)
        inputs = Inputs([stops if lands else times], [state.vector], [stops], [])
        equation = equation_in(dtype)
        margin = 0 if jumps is None else 2 * epsilon(dtype)
        system = System(equation.field, control, is_stiff, lands, margin)
        adjoint_control = backward if adjoint == "backsolve" else None
        if tf.executing_eagerly():
            states = _solve_eagerly(system, inputs, adjoint_control, equation, found)
        else:
            states = _solve_traced(system, inputs, adjoint_control, *found)
        if is_fine and dtype != tf.float64:
            cause = Cause.BLURRED.unless(~clock.is_blurred(times, dtype, _MOST_BLUR * usual))
            [states] = REPORTER.enforce(Outcome(cause, start), [Cause.BLURRED], [states])
        return state.unpacked(states if places is None else tf.gather(states, places))


def _solve_traced(
    system: System, inputs: Inputs, adjoint: Control | None, closure: Closure, parameters: Tensors
) -> tf.Tensor:
    """With an adjoint's control, the first derivative in reverse mode comes from `backsolve`."""
    system = dataclasses.replace(system, equation=closure)
    inputs = inputs._replace(parameters=parameters)
    solve = functools.partial(forward.solve, system) if adjoint else system.in_graph(forward.solve)
    with _internals.stop_recording():
        states, path = solve(inputs)
        states = path.enforce(system, states)
        backward = None
        if adjoint:
            backward = functools.partial(backsolve, tf.stop_gradient(states[0]), adjoint)
    integration = derivatives.Integration(system, path, backward)
    return derivatives.solution(integration, inputs.flat(), states)[0]


def _solve_eagerly(
    system: System, inputs: Inputs, adjoint: Control | None, equation: Equation, slope: tf.Tensor
) -> tf.Tensor:
    """A short explicit solve is left to the tape. Only a trace serves the rest, if f allows one."""

    def traced(need: str) -> tf.Tensor:
        return _solve_traced(system, inputs, adjoint, *equation.traced(inputs.stops[0][0], need))

    def taped(max_steps: int) -> tuple[list[tf.Tensor], forward.Path]:
        control = dataclasses.replace(system.control, max_steps=max_steps)
        limited = dataclasses.replace(system, control=control)
        return forward.solve(limited, inputs, TapedTrials(system))

    if system.is_stiff:
        return traced('method="stiff"')
    if not _internals.could_possibly_record():
        states, path = forward.solve(system, inputs)
    elif adjoint:
        return traced('adjoint="backsolve", unlike "direct",')
    else:
        if _internals.possible_gradient_order([*inputs.flat(), slope]) < 2:
            states, path = taped(min(system.max_steps, _MOST_TAPED_STEPS))
            if path.cause != system.too_many_steps.code:
                return path.enforce(system, states)[0]
        try:
            return traced("odeint")
        except NotTraceableError:
            states, path = taped(ROOM_FOR_DERIVATIVES * system.max_steps)
    return path.enforce(system, states)[0]


def _check_choices(adjoint: str, method: str, jacobian: Any) -> None:
    if adjoint not in ("direct", "backsolve"):
        raise ValueError(f'adjoint must be "direct" or "backsolve", got {adjoint!r}')
    if method not in ("explicit", "stiff"):
        raise ValueError(f'method must be "explicit" or "stiff", got {method!r}')
    if method == "stiff" and adjoint == "backsolve":
        raise ValueError(
            'method="stiff" needs adjoint="direct": a stiff equation is unstable backwards'
        )
    if method != "stiff" and jacobian is not None:
        raise ValueError('jacobian is of use only with method="stiff"')
