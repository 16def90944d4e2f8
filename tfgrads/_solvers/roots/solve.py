"""`implicit`, `find_root` and `fixed_point`: their arguments, and the choice of a method."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.closure import Function, trace_user_code
from tfgrads._core.tensors.precision import epsilon
from tfgrads._solvers.arguments import TOLERANCES, State, control_of
from tfgrads._solvers.failures import Outcome, Reporter
from tfgrads._solvers.roots import bracketing, iteration, jacobian, newton, rule
from tfgrads._solvers.roots.residual import Residual

# Up to so many unknowns the Jacobian is built. A fixed point's is well conditioned, so an iterative
# solver pays sooner.
_MOST_DENSE, _MOST_DENSE_AT_FIXED_POINT = 512, 64
# rtol and atol for a solution found elsewhere. Optimizers stop well short of full precision.
_GIVEN = {
    tf.float64: (3e-4, 1e-6),
    tf.float32: (1e-3, 1e-5),
    tf.float16: (1e-2, 1e-3),
    tf.bfloat16: (5e-2, 1e-2),
}


@calls_user_code
def implicit(
    residual: Function,
    solution: Any,
    *,
    args: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    matrix_free: bool | None = None,
    sparse: bool = False,
) -> Any:
    """`solution`, with the derivatives that `residual(solution, *args) = 0` implies.

    Gradients reach `args`, and the tensors and variables that `residual` closes over. None flows
    through whatever computed `solution`.

    Args:
        residual: returns as many numbers as `solution` has. For an optimum, it is the gradient.
        solution: a float or complex tensor or array, or a nested structure of them.
        args: further arguments for `residual`, of any kind.
        rtol, atol: a Newton step may move no entry by over `atol + rtol * max(abs(solution))`.
        matrix_free: whether to solve with the Jacobian iteratively. By default, if it is large.
        sparse: find the Jacobian's pattern, and solve by SciPy's sparse LU. XLA cannot compile it.

    Raises:
        tf.errors.InvalidArgumentError: if the residual is not small or the Jacobian is singular.
            Under XLA the result and its derivatives are NaN instead.
    """
    residual = with_autograph(residual, "residual")
    state = State(solution, "solution", args)
    control = control_of((rtol, atol), _GIVEN[state.coarsest], 1)
    choice = jacobian.chosen("implicit", matrix_free, sparse, state.vector, _MOST_DENSE)
    equation = functools.partial(state.residual, call="residual(solution)")

    find = lambda f, x: choice(x, functools.partial(newton.checked, f, x, control))
    return _solve("implicit", residual, equation, state, choice, find, keeps_value=True)


@calls_user_code
def find_root(
    f: Function,
    x0: Any,
    *,
    args: Sequence[Any] = (),
    bracket: tuple[Any, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 200,
    matrix_free: bool | None = None,
    sparse: bool = False,
) -> Any:
    """Solve `f(x, *args) = 0` from `x0` by a damped Newton method, with `implicit`'s derivatives.

    Args:
        f: a deterministic function that returns as many numbers as `x0` has.
        x0: a float or complex tensor, or a nested structure of them.
        args: further arguments for `f`, of any kind.
        bracket: `(low, high)`, if `f` is elementwise and changes sign between them. That always
            converges. The bounds, `x0` and `f`'s result broadcast.
        rtol, atol: each entry's estimated error is below `atol + rtol * abs(x)`. By default
            `atol` follows each entry's own scale.
        max_steps: the most iterations.
        matrix_free: whether to solve with the Jacobian iteratively. By default, if it is large.
        sparse: find the Jacobian's pattern, and solve by SciPy's sparse LU. XLA cannot compile it.

    Raises:
        tf.errors.InvalidArgumentError: for no convergence, no sign change or a singular Jacobian.
            Under XLA the result and its derivatives are NaN instead.
    """
    f = with_autograph(f)
    state = State(x0, "x0", args, bracket)
    choice = jacobian.chosen("find_root", matrix_free, sparse, state.vector, _MOST_DENSE)
    control = control_of((rtol, atol), TOLERANCES[state.coarsest], max_steps)
    if bracket is None:
        find = lambda f, x: choice(x, functools.partial(newton.solve, f, x, control))
        return _solve("find_root", f, state.residual, state, choice, find)
    state, low, high = bracketing.bracketed(state, bracket, f)
    find = lambda f, x: bracketing.solve(f, x, low, high, control)
    choice = lambda _, use: use(jacobian.Diagonal)
    return _solve("find_root", f, state.image, state, choice, find)


@calls_user_code
def fixed_point(
    f: Function,
    x0: Any,
    *,
    args: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int = 1000,
    matrix_free: bool | None = None,
    sparse: bool = False,
) -> Any:
    """Solve `x = f(x, *args)` from `x0` with `implicit`'s derivatives.

    Where plain iteration converges, this is its limit. `f` returns the structure, shapes and dtypes
    of `x0`. The other arguments and the failures are those of `find_root`.
    """
    f = with_autograph(f)
    state = State(x0, "x0", args)
    control = control_of((rtol, atol), TOLERANCES[state.coarsest], max_steps)
    choice = jacobian.chosen(
        "fixed_point", matrix_free, sparse, state.vector, _MOST_DENSE_AT_FIXED_POINT
    )
    equation = lambda f, x: state.image(f, x) - x
    find = lambda f, x: f.traced(iteration.solve, control)(x)
    return _solve("fixed_point", f, equation, state, choice, find, grain=epsilon(state.finest) / 2)


def _solve(
    name: str,
    f: Function,
    equation: Callable[[Function, tf.Tensor], tf.Tensor],
    state: State,
    choice: jacobian.Choice,
    find: Callable[[Residual, tf.Tensor], tuple[tf.Tensor, Outcome]],
    keeps_value: bool = False,
    grain: float = 0,
) -> Any:
    """`equation(f, vector)` is the residual, and `find` goes from the state to its root.

    With `keeps_value` the result is the state itself, with the derivatives of that root.
    """
    with tf.name_scope(name):
        start = tf.stop_gradient(state.vector)
        if tf.executing_eagerly():
            equation(f, start)
        wrapped = lambda convert: [functools.partial(equation, convert(f))]
        closure, parameters = trace_user_code(wrapped, start, need=name)

        def found(residual: Residual) -> tf.Tensor:
            x, outcome = find(residual, start)
            x.set_shape(start.shape)
            return Reporter(name, "The residual is").enforce(outcome, [x])[0]

        equations = rule.Equations(name, closure, epsilon(state.coarsest), choice, grain)
        x = rule.root(equations, parameters, found)
        return state.unpacked(start + (x - tf.stop_gradient(x)) if keeps_value else x)
