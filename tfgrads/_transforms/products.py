"""Products of Jacobians and Hessians with vectors, which never build the matrix."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code, with_autograph
from tfgrads._calls.convention import Target
from tfgrads._calls.recording import Recording, transpose
from tfgrads._calls.structures import as_point, dense, is_differentiable, matching, packed

_NO_BATCH = tf.TensorShape([])


@calls_user_code
def jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`.

    `primals` and `tangents` are matching lists or tuples with an entry per argument of `f`;
    anything else is the only argument. An `f` with no parameters closes over `primals`.
    """
    if not isinstance(primals, list | tuple):
        primals, tangents = (primals,), (tangents,)
    x = as_point(tuple(primals), "primals")
    directions = matching(tangents, x, "tangents", "primals")
    target = Target(f, x, "primals", spread=True)
    recording = Recording(target, x, isolate=target.isolate)
    return recording.output, packed(recording.output, _pushed(recording, directions))


@calls_user_code
def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of it to a tuple with one for each primal.

    An `f` with no parameters closes over `primals`.
    """
    x = as_point(primals, "primals")
    target = Target(f, x, "primals", spread=True)
    recording = Recording(target, x, isolate=target.isolate, persistent=True)

    @calls_user_code
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        cotangents = matching(cotangent, recording.output, "cotangent", "the output of f")
        return packed(x, _pulled(recording, cotangents))

    return recording.output, pullback


@calls_user_code
def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """The Hessian of a scalar `f` at `x` times `v`. `v` and the result are shaped like `x`."""
    x = as_point(x, "x")
    directions = matching(v, x, "v", "x")
    return packed(x, _pulled(recorded_gradient(f, x), directions))


@calls_user_code
def gauss_newton_product(f: Callable[..., Any], loss: Callable[[Any], Any], x: Any, v: Any) -> Any:
    """Jᵀ H J v, for J the Jacobian of `f` at `x` and H the Hessian of the scalar `loss` at `f(x)`.

    `v` and the result are shaped like `x`. It calls `f` once, and builds no matrix.
    """
    x, call = as_point(x, "x"), with_autograph(loss, "loss")
    directions = matching(v, x, "v", "x")
    target = Target(f, x)
    recording = Recording(target, x, isolate=target.isolate, persistent=True)
    curvature = recorded_gradient(lambda y: call(y), recording.output, name="loss")
    return packed(x, _pulled(recording, _pulled(curvature, _pushed(recording, directions))))


def recorded_gradient(
    f: Callable[..., Any],
    x: Any,
    *,
    batch: tf.TensorShape = _NO_BATCH,
    persistent: bool = False,
    name: str = "f",
) -> Recording:
    """The gradient of a scalar function on a tape, as a flat list with None where nothing connects.

    With a `batch` shape, `f` may give a scalar for each example, and they are summed.
    """
    target = Target(f, x)

    def gradient(x: Any) -> list[Any]:
        recording = Recording(target, x, isolate=target.isolate)
        require_scalar(recording.output, name, batch)
        return recording.pull(recording.ones())

    return Recording(gradient, x, isolate=target.isolate, persistent=persistent)


def require_scalar(y: Any, name: str, batch: tf.TensorShape = _NO_BATCH) -> None:
    shapes = [_NO_BATCH, batch, batch.concatenate([1])] if batch.rank else [_NO_BATCH]
    is_real = is_differentiable(y) and y.dtype.is_floating
    if not (is_real and any(map(y.shape.is_compatible_with, shapes))):
        found = f"{y.dtype.name} of shape {y.shape}" if tf.is_tensor(y) else type(y).__name__
        each = f" for each example of a batch of shape {batch}" if batch.rank else ""
        raise ValueError(f"{name} must return a real scalar{each}, but returned {found}")


def _pushed(recording: Recording, directions: list[Any]) -> list[Any]:
    # Unlike a ForwardAccumulator, this follows `tf.custom_gradient`, and traces no function for
    # each eager op.
    return transpose(recording.pull, recording.outputs, directions, "the gradient of f")


def _pulled(recording: Recording, cotangents: list[Any]) -> list[Any]:
    return list(map(dense, recording.pull(cotangents), recording.inputs))
