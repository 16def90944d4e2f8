"""Products of Jacobians and Hessians with vectors, which never build the matrix."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.convention import Target
from tfgrads._calls.structures import as_point, is_differentiable, matching, packed
from tfgrads._calls.trace import Trace

_NO_BATCH = tf.TensorShape([])


@calls_user_code
def jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`.

    `primals` and `tangents` are matching lists or tuples with an entry per argument of `f`;
    anything else is the only argument. An `f` with no parameters closes over `primals`.
    """
    if not isinstance(primals, list | tuple):
        primals, tangents = (primals,), (tangents,)
    target = _of_primals(f, tuple(primals))
    directions = matching(tangents, target.x, "tangents", "primals")
    trace = target.trace(inside=True)
    return trace.output, packed(trace.output, trace.pushforward(directions))


@calls_user_code
def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of it to a tuple with one for each primal.

    An `f` with no parameters closes over `primals`.
    """
    target = _of_primals(f, primals)
    trace = target.trace(persistent=True)

    @calls_user_code
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        cotangents = matching(cotangent, trace.output, "cotangent", "the output of f")
        return packed(target.x, trace.pullback(cotangents))

    return trace.output, pullback


@calls_user_code
def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """The Hessian of a scalar `f` at `x` times `v`. `v` and the result are shaped like `x`."""
    target = Target(f, as_point(x, "x"))
    directions = matching(v, target.x, "v", "x")
    return packed(target.x, traced_gradient(target).pullback(directions))


@calls_user_code
def gauss_newton_product(f: Callable[..., Any], loss: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """Jᵀ H J v, for J the Jacobian of `f` at `x` and H the Hessian of the scalar `loss` at `f(x)`.

    `v` and the result are shaped like `x`. It calls `f` once, and builds no matrix.
    """
    target, call = Target(f, as_point(x, "x")), with_autograph(loss, "loss")
    directions = matching(v, target.x, "v", "x")
    trace = target.trace(persistent=True, inside=True)
    curvature = traced_gradient(Target(lambda y: call(y), trace.output), name="loss")
    return packed(target.x, trace.pullback(curvature.pullback(trace.pushforward(directions))))


def traced_gradient(
    target: Target,
    *,
    batch: tf.TensorShape = _NO_BATCH,
    persistent: bool = False,
    name: str = "f",
) -> Trace:
    """The gradient of a scalar function on a tape, as a flat list with None where nothing connects.

    With a `batch` shape, `f` may give a scalar for each example, and they are summed.
    """

    def gradient(x: Any) -> list[Any]:
        trace = Trace(target, x, isolate=target.isolate, inside=True)
        require_scalar(trace.output, name, batch)
        return trace.pull(trace.ones())

    return Trace(gradient, target.x, isolate=target.isolate, persistent=persistent)


def require_scalar(y: Any, name: str, batch: tf.TensorShape = _NO_BATCH) -> None:
    shapes = [_NO_BATCH, batch, batch.concatenate([1])] if batch.rank else [_NO_BATCH]
    is_real = is_differentiable(y) and y.dtype.is_floating
    if not (is_real and any(map(y.shape.is_compatible_with, shapes))):
        found = f"{y.dtype.name} of shape {y.shape}" if tf.is_tensor(y) else type(y).__name__
        each = f" for each example of a batch of shape {batch}" if batch.rank else ""
        raise ValueError(f"{name} must return a real scalar{each}, but returned {found}")


def _of_primals(f: Callable[..., Any], primals: tuple[Any, ...]) -> Target:
    return Target(f, as_point(primals, "primals"), "primals", lambda f, x: f(*x))
