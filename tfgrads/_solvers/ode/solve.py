"""`odeint`: its arguments, and the equation that they make."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.closure import Closure, Function, NotTraceableError, trace_user_code
from tfgrads._core.primitives.attach import Tensors
from tfgrads._solvers.arguments import TOLERANCES, State, control_of, is_sparse
from tfgrads._solvers.failures import Cause, Outcome
from tfgrads._solvers.ode import clock
from tfgrads._solvers.ode.adaptive import REPORTER
from tfgrads._solvers.ode.derivatives import Solution
from tfgrads._solvers.ode.equation import Equation, Given, Programs, UserCode
from tfgrads._solvers.ode.resolvent import Dense, Sparse
from tfgrads._solvers.ode.system import System
from tfgrads._solvers.ode.untraced import Untraced
from tfgrads._transforms.sparsity import constants, search
from tfgrads._transforms.sparsity.compression import Compression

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
    impulses: tuple[Any, Callable[..., Any]] | None = None,
    sparse: bool = False,
) -> Any:
    """Solve y′ = f(t, y, *args) from `y0` at `times[0]`, by adaptive steps of order 5.

    Gradients reach `y0`, `times`, `args`, the impulses, and the tensors and variables that `f`
    closes over. They are held to the tolerances too. Switches in `f` are found and located.

    Args:
        f: a deterministic function that returns the structure, shapes and dtypes of `y0`.
        y0: a float or complex tensor, or a nested structure of them.
        times: a vector that only rises or only falls.
        args: further arguments for `f`, of any kind.
        rtol, atol: each step keeps each entry's error below `atol + rtol * abs(y)`. By default
            `atol` follows each entry's own scale.
        max_steps: the most steps to accept, from the start or from an impulse on.
        adjoint: "direct" differentiates the steps, forwards or backwards. "backsolve" solves the
            adjoint equation, in memory that does not grow with their number.
        adjoint_rtol, adjoint_atol: the tolerances of "backsolve", if not the forward ones.
        method: "explicit" (Dormand–Prince), or "stiff" (Rodas5P, which is L-stable).
        jacobian: for "stiff", `jacobian(t, y, *args)` may give the matrix ∂f/∂y.
        jumps: times to land on, in any order, for an `f` that does not show where it jumps.
        max_step: the longest step to take.
        impulses: `(at, apply)`. At each time `at[i]`, the state becomes `apply(i, y)`.
        sparse: for "stiff", find the pattern of ∂f/∂y, and solve by SciPy's sparse LU. XLA cannot
            compile it.

    Returns:
        The structure of `y0`, with a leading axis on each tensor for the times.

    Raises:
        tf.errors.InvalidArgumentError: for blow-up, NaN, too many steps, unsorted times or a
            switch that cannot be located. Under XLA the result and its derivatives are NaN instead.
    """
    _check_choices(adjoint, method, jacobian, sparse)
    at, apply = _checked_impulses(impulses)
    state = State(y0, "y0", args, times, jumps, at)
    sparse = is_sparse(sparse, "odeint", state.vector)
    control = control_of((rtol, atol), TOLERANCES[state.coarsest], max_steps, max_step)
    given, tolerances = (adjoint_rtol, adjoint_atol), (control.rtol, control.atol)
    backward = control_of(given, tolerances, max_steps, max_step, "adjoint_")
    backward = dataclasses.replace(backward, follows_scale=atol is None and adjoint_atol is None)
    originals = Given(times, y0, jumps, at)

    with tf.name_scope("odeint"):
        times = clock.as_times(times)
        at = clock.snapped(clock.as_instants("impulses[0]", at), times)
        jumps = tf.cast(clock.as_instants("jumps", jumps), tf.float64)
        is_fine, times = times.dtype == tf.float64, tf.cast(times, tf.float64)
        start, usual = tf.stop_gradient(times[0]), TOLERANCES[state.finest][0]
        functions = {"f": with_autograph(f)}
        if jacobian is not None:
            functions["jacobian"] = with_autograph(jacobian, "jacobian")
        if at.shape[0] != 0:
            functions["apply"] = with_autograph(apply, "impulses[1]")
        need = 'method="stiff"' if method == "stiff" else ""
        if adjoint == "backsolve" and _internals.could_possibly_record():
            need = 'adjoint="backsolve", unlike "direct",'
        code, dtype = clock.with_time_dtype(
            lambda dtype: _Code(functions, UserCode(state, dtype), start, need),
            times,
            is_fine,
            state.finest,
            usual,
        )

        def solve(closure: Closure, parameters: Tensors) -> tf.Tensor:
            programs = Programs(closure, list(functions))
            matrices, parameters = _sparse(closure, parameters) if sparse else (Dense(), parameters)
            equation = Equation(
                closure, programs, control, dtype, method == "stiff", jumps.shape[0] != 0, matrices
            )
            pairs = zip(equation.places, originals, strict=True)
            fixed = tuple(i for i, x in pairs if not clock.holds_tensors(x))
            solution = Solution(
                System(equation), fixed, backward if adjoint == "backsolve" else None
            )
            return solution.states([*parameters, times, state.vector, jumps, at])[:, 0]

        states = code.solved(solve, jumps)
        if is_fine and dtype != tf.float64:
            cause = Cause.BLURRED.unless(~clock.is_blurred(times, dtype, _MOST_BLUR * usual))
            [states] = REPORTER.enforce(Outcome(cause, start), [states])
        return state.unpacked(states)


class _Code:
    """The user's functions, by name. Eagerly, `need` names what asks that they can be traced."""

    def __init__(
        self, functions: dict[str, Function], user: UserCode, t: tf.Tensor, need: str
    ) -> None:
        self._functions, self._user, self._like = functions, user, (t, user.state.vector)
        self._need, self._untraced = need, dict[str, Untraced]()
        if tf.executing_eagerly():  # A fault of their own is raised as it is.
            for name, function in functions.items():
                getattr(user, name)(function, 0 * t if name == "apply" else t, user.state.vector)
        else:
            self._traced = self._trace(list(functions))

    def solved(self, solve: Callable[[Closure, Tensors], tf.Tensor], jumps: tf.Tensor) -> tf.Tensor:
        names = list(self._functions)
        if not tf.executing_eagerly():
            return solve(*self._traced)
        with contextlib.suppress(NotTraceableError):
            return solve(*self._trace(names))
        for name in names:
            try:
                self._trace([name])
            except NotTraceableError:
                if self._need and name != "apply":
                    raise
                self._untraced[name] = Untraced(self._bound(name, lambda f: f))
        try:
            with _internals.stop_recording():  # This solve shows what the functions read.
                states = solve(*self._trace(names))
            if "f" in self._untraced:
                self._untraced["f"].require_no_skipped_pulse(jumps)
            if not _internals.could_possibly_record():
                return states
            for function in self._untraced.values():
                function.settle()
            return solve(*self._trace(names))
        except tf.errors.OpError as error:
            raise next((e for x in self._untraced.values() for e in x.errors), error) from None

    def _bound(self, name: str, convert: Callable[[Function], Function]) -> Function:
        return functools.partial(getattr(self._user, name), convert(self._functions[name]))

    def _trace(self, names: list[str]) -> tuple[Closure, list[tf.Tensor]]:
        wrapped = lambda convert: [self._untraced.get(x) or self._bound(x, convert) for x in names]
        return trace_user_code(wrapped, *self._like, need=self._need)


def _sparse(closure: Closure, parameters: Tensors) -> tuple[Any, Tensors]:
    """The Jacobian's pattern, and the parameters with which to solve. Steps differentiate it."""
    f = closure.functions[0]
    found = search.searched(f, [], constants.followed(f.captured_inputs), place=1)
    captures = [closure.captures[place] for place in closure.parameter_places]
    matrices = Sparse(Compression.of(found.pattern, False, found.is_transposable))
    return matrices, constants.guarded(parameters, captures, found.relied)


def _checked_impulses(impulses: Any) -> tuple[Any, Any]:
    if impulses is None:
        return None, None
    if not (isinstance(impulses, tuple | list) and len(impulses) == 2 and callable(impulses[1])):
        raise TypeError(
            f"impulses must be a pair (at, apply) of times and a function, got {impulses!r:.60}"
        )
    return impulses[0], impulses[1]


def _check_choices(adjoint: str, method: str, jacobian: Any, sparse: Any) -> None:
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
    if sparse and method != "stiff":
        raise ValueError('sparse is of use only with method="stiff"')
    if sparse and jacobian is not None:
        raise ValueError("sparse=True computes the Jacobian itself, so jacobian must be None")
