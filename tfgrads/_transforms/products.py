"""Products of Jacobians and Hessians with vectors, which never build the matrix."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.callbacks import calls_user_code, has_parameters, with_autograph
from tfgrads._core.recording import Recording, transpose
from tfgrads._core.structures import as_point, dense, is_differentiable, matching, packed


@calls_user_code
def jvp(f: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`.

    `primals` and `tangents` are matching lists or tuples with an entry per argument of `f`;
    anything else is the only argument.
    """
    call = with_autograph(f)
    if not isinstance(primals, list | tuple):
        primals, tangents = (primals,), (tangents,)
    x = as_point(tuple(primals), "primals")
    directions = matching(tangents, x, "tangents", "primals")
    recording = Recording(lambda x: call(*x), x)

    # Unlike a ForwardAccumulator, this follows `tf.custom_gradient`, and traces no function for
    # each eager op.
    tangent = transpose(recording.pull, recording.outputs, directions, "the gradient of f")
    return recording.output, packed(recording.output, tangent)


@calls_user_code
def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of it to a tuple with one for each primal."""
    call = with_autograph(f)
    x = as_point(primals, "primals")
    recording = Recording(lambda x: call(*x), x, persistent=True)

    @calls_user_code
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        cotangents = matching(cotangent, recording.output, "cotangent", "the output of f")
        return packed(x, list(map(dense, recording.pull(cotangents), recording.inputs)))

    return recording.output, pullback


@calls_user_code
def hvp(f: Callable[..., Any], x: Any, v: Any) -> Any:
    """The Hessian of a scalar `f` at `x` times `v`. `v` and the result are shaped like `x`."""
    x = as_point(x, "x")
    directions = matching(v, x, "v", "x")
    recording = recorded_gradient(f, x)
    pulled = recording.pull(directions)
    return packed(x, list(map(dense, pulled, recording.inputs)))


def recorded_gradient(f: Callable[..., Any], x: Any, *, persistent: bool = False) -> Recording:
    """The gradient of a scalar function on a tape, as a flat list with None where nothing connects.

    An `f` with no parameters is differentiated through its closure.
    """
    call, takes_x = with_autograph(f), has_parameters(f)
    isolate = [takes_x] * len(tf.nest.flatten(x))

    def gradient(x: Any) -> list[Any]:
        recording = Recording(call if takes_x else lambda _: call(), x, isolate=isolate)
        y = recording.output
        if not is_differentiable(y) or y.dtype.is_complex or y.shape.rank not in (0, None):
            found = f"{y.dtype.name} of shape {y.shape}" if tf.is_tensor(y) else type(y).__name__
            raise ValueError(f"f must return a real scalar, but returned {found}")
        return recording.pull(recording.ones())

    return Recording(gradient, x, isolate=isolate, persistent=persistent)
