"""`odeint`: its arguments, and the choice of a way to differentiate it."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.arguments import float_tensors
from tfgrads._core.callbacks import calls_user_code, with_autograph
from tfgrads._core.structures import (
    is_differentiable,
    matching,
    packed,
    paths,
    to_tensors,
    with_lists_joined,
)
from tfgrads._ode import derivatives, forward
from tfgrads._ode.adaptive import Control
from tfgrads._ode.backsolve import backsolve
from tfgrads._ode.closure import Closure, trace
from tfgrads._ode.dormand_prince import Field
from tfgrads._ode.layout import Layout
from tfgrads._ode.replay import Replay

# rtol and atol, from the most precise dtype to the least.
_TOLERANCES = {
    tf.float64: (1e-8, 1e-10),
    tf.float32: (1e-5, 1e-7),
    tf.float16: (1e-3, 1e-4),
    tf.bfloat16: (1e-2, 1e-3),
}
_MOST_STEPS = 2**30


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
) -> Any:
    """Solve y′ = f(t, y, *args) from `y0` at `times[0]`, by adaptive Dormand–Prince steps.

    Gradients reach `y0`, `times`, `args`, and the tensors and variables that `f` closes over.
    The method is explicit, so it does not suit stiff equations.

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

    Returns:
        The structure of `y0`, with a leading axis on each tensor for the times.

    Raises:
        tf.errors.InvalidArgumentError: for blow-up, NaN, too many steps or unsorted times.
            Under XLA the result and its derivatives are NaN instead.
    """
    f = with_autograph(f)
    if adjoint not in ("direct", "backsolve"):
        raise ValueError(f'adjoint must be "direct" or "backsolve", got {adjoint!r}')
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (k,), got a {type(args).__name__}")
    y0 = _as_state(y0, beside=(args, times))
    leaves = tf.nest.flatten(y0)
    dtypes = [d for d in _TOLERANCES if any(x.dtype.real_dtype == d for x in leaves)]
    control = _control("", rtol, atol, _TOLERANCES[dtypes[-1]], max_steps)
    backward = _control(
        "adjoint_", adjoint_rtol, adjoint_atol, (control.rtol, control.atol), max_steps
    )
    layout = Layout(leaves, tf.float64 if tf.float64 in dtypes else tf.float32)

    def field_of(f: Callable[..., Any]) -> Field:
        def field(t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            t = t if t.dtype == dtypes[0] else tf.cast(t, dtypes[0])
            return layout.join(_as_slopes(f(t, packed(y0, layout.split(y)), *args), y0))

        return field

    with tf.name_scope("odeint"):
        y, times = layout.join(leaves), _as_times(times, layout.dtype)
        if not tf.executing_eagerly():
            traced = trace(field_of(f), y)
        elif adjoint == "backsolve" and _internals.could_possibly_record():
            traced = _traced_eagerly(field_of, f, times[0], y)
        else:  # Any tapes see each op, and so differentiate the accepted steps themselves.
            return packed(y0, layout.split(forward.solve(field_of(f), y, times, control)[0]))
        controls = (control, backward) if adjoint == "backsolve" else (control,)
        return packed(y0, layout.split(_solve_traced(*traced, y, times, controls)))


def _solve_traced(
    closure: Closure,
    parameters: list[tf.Tensor],
    y0: tf.Tensor,
    times: tf.Tensor,
    controls: Sequence[Control],
) -> tf.Tensor:
    """With a second control, the first derivative in reverse mode comes from `backsolve`."""
    inputs = [times, y0, times[0], times[-1], *parameters]
    backward = None
    with _internals.stop_recording():
        field = closure.bind(closure.operands(parameters))
        states, path = forward.solve(field, y0, times, controls[0])
        if len(controls) == 2:
            backward = functools.partial(backsolve, tf.stop_gradient(states), controls)
    replay = Replay(closure, path, controls[0].max_steps)
    return derivatives.solution(replay, inputs, [states], backward)[0]


def _traced_eagerly(
    field_of: Callable[[Any], Field], f: Callable[..., Any], t: tf.Tensor, y: tf.Tensor
) -> tuple[Closure, list[tf.Tensor]]:
    """Only a trace shows what `f` closes over, and keeps it for the backward pass."""
    field_of(f)(t, y)  # Any fault that does not come from tracing is raised here, as it is.
    autograph = tf.__internal__.autograph
    for version in (f, autograph.tf_convert(f, autograph.control_status_ctx())):
        try:
            return trace(field_of(version), y)
        except (AttributeError, NotImplementedError, TypeError) as error:
            cause = error
    raise TypeError(
        'adjoint="backsolve" needs an f that tf.function can trace. Use adjoint="direct"'
    ) from cause


def _as_state(y0: Any, beside: Any) -> Any:
    """`y0` as tensors. Its Python numbers take the dtype of any tensor beside them."""
    y0 = with_lists_joined(y0)
    typed = [x.dtype.real_dtype for x in tf.nest.flatten(beside) if is_differentiable(x)]
    has_dtype = any(hasattr(x, "dtype") for x in tf.nest.flatten(y0))
    y0 = to_tensors(y0, real=typed[0] if typed and not has_dtype else None)
    if not tf.nest.flatten(y0):
        raise ValueError(f"y0 must hold at least one tensor, got {y0!r}")
    for name, leaf in zip(paths(y0, "y0"), tf.nest.flatten(y0), strict=True):
        if not is_differentiable(leaf):
            found = leaf.dtype.name if tf.is_tensor(leaf) else repr(leaf)
            raise TypeError(f"{name} must have a float or complex dtype, but is {found}")
    return tf.nest.map_structure(tf.convert_to_tensor, y0)


def _as_times(times: Any, dtype: tf.DType) -> tf.Tensor:
    if tf.is_tensor(times) and times.dtype.is_integer:
        times = tf.cast(times, dtype)
    is_typed = any(tf.is_tensor(x) or hasattr(x, "__tf_tensor__") for x in tf.nest.flatten(times))
    [times] = float_tensors(None if is_typed else dtype, times=times)
    if times.shape.rank not in (1, None) or times.shape.num_elements() == 0:
        raise ValueError(
            f"times must be a vector that begins with the start, got shape {times.shape}"
        )
    return tf.cast(times if times.shape.rank else tf.reshape(times, [-1]), dtype)


def _as_slopes(values: Any, y0: Any) -> list[tf.Tensor]:
    slopes = matching(values, y0, "f(t, y)", "y0")
    if any(slope is None for slope in slopes):
        raise TypeError(f"f(t, y) must return a slope for each tensor of y0, got {values!r:.60}")
    return slopes


def _control(
    prefix: str, rtol: Any, atol: Any, defaults: tuple[float, float], max_steps: Any
) -> Control:
    rtol = defaults[0] if rtol is None else _number(f"{prefix}rtol", rtol)
    atol = defaults[1] if atol is None else _number(f"{prefix}atol", atol)
    if rtol == atol == 0:
        raise ValueError(f"{prefix}rtol and {prefix}atol must not both be 0")
    steps = _number("max_steps", max_steps)
    if steps < 1 or steps != int(steps):
        raise ValueError(f"max_steps must be a positive integer, got {max_steps!r}")
    return Control(rtol, atol, min(int(steps), _MOST_STEPS))


def _number(name: str, value: Any) -> float:
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    known = known[()] if isinstance(known, np.ndarray) else known
    if not isinstance(known, numbers.Real):
        raise TypeError(f"{name} must be a number that is known when tracing, got {value!r:.60}")
    if not 0 <= float(known) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}")
    return float(known)
