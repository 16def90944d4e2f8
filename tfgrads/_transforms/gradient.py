"""`value_and_gradient`, with TensorFlow Probability's calling conventions."""

from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code, require_callable
from tfgrads._calls.convention import Target, is_whole
from tfgrads._calls.structures import checked, packed, to_tensors, with_lists_joined
from tfgrads._calls.trace import Trace


@calls_user_code
def value_and_gradient(
    f: Callable[..., Any],
    *args: Any,
    output_gradients: Any = None,
    use_gradient_tape: bool = False,
    auto_unpack_single_arg: bool = True,
    has_aux: bool = False,
    name: str | None = None,
    unconnected: str = "none",
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`f(*args, **kwargs)` and the gradient of the sum of its outputs in each argument.

    An `f` with parameters is differentiated in them alone, each apart from the others. An `f`
    with none is called as `f()`, and differentiated in the given tensors and variables that it
    closes over. A module or Keras layer among the arguments stands for its trainable variables.

    Args:
        output_gradients: weights for the sum, structured like the output.
        use_gradient_tape: use a tape in a TensorFlow 1 graph too, in place of `tf.gradients`.
        auto_unpack_single_arg: read a lone list or tuple as the arguments, if `f` can take them.
        has_aux: `f` returns `(y, aux)`, and only `y` is differentiated.
        name: the name scope.
        unconnected: "none" or "zero", the gradient of an argument that `y` does not depend on.

    Returns:
        The value, then the gradients in `args` if there are any (a lone argument's is not
        wrapped in a tuple), then a dict of the gradients in `kwargs` if there are any.
    """
    require_callable(f)
    unconnected = getattr(unconnected, "value", unconnected)
    if unconnected not in ("none", "zero"):
        raise ValueError(f"unconnected must be 'none' or 'zero', got {unconnected!r}")
    if not (args or kwargs):
        raise ValueError("value_and_gradient needs at least one argument to differentiate in")
    is_lone = len(args) == 1
    if auto_unpack_single_arg and is_lone and not kwargs and isinstance(args[0], list | tuple):
        is_lone = is_whole(f, args[0])
        args = with_lists_joined(args) if is_lone else cast(Any, args[0])
    aux: list[Any] = []

    def differentiated(point: Any) -> Any:
        result = target(point)
        if not has_aux:
            return result
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise TypeError(f"with has_aux, f must return a pair (y, aux), got {result!r:.80}")
        aux.append(result[1])
        return result[0]

    with tf.name_scope(name or "value_and_gradient"):
        positional, named = to_tensors((args, kwargs))
        given = checked(positional, "args"), checked(named, "kwargs")
        target = Target(f, given, "(args, kwargs)", lambda f, x: f(*x[0], **x[1]))
        # Tapes cannot follow the control flow of TensorFlow 1 graphs.
        taped = use_gradient_tape or tf.executing_eagerly() or tf.inside_function()
        trace = Trace(differentiated, target.x, isolate=target.isolate, taped=taped)
        gradients = trace.pull(_cotangents(trace, output_gradients))
        if unconnected == "zero":
            gradients = [
                _zeros(leaf) if g is None else g
                for g, leaf in zip(gradients, trace.inputs, strict=True)
            ]
    in_args, in_kwargs = packed(target.x, gradients)
    return (
        (trace.output, aux[0]) if has_aux else trace.output,
        *([in_args[0] if is_lone else in_args] if args else []),
        *([in_kwargs] if kwargs else []),
    )


def _zeros(x: Any) -> tf.Tensor | None:
    return tf.zeros_like(x) if tf.is_tensor(x) else None


def _cotangents(trace: Trace, given: Any) -> list[Any]:
    """The weights of the outputs: ones where none is given, and broadcast where they are small."""
    ones = trace.ones()
    if given is None:
        return ones
    flat = tf.nest.flatten(given)
    if len(ones) == 1 and len(flat) > 1:  # A list of numbers for a single output.
        flat = [given]
    if len(flat) != len(ones):
        raise ValueError(f"output_gradients has {len(flat)} entries for {len(ones)} outputs of f")
    return [
        one if g is None or one is None else _spread(g, one)
        for g, one in zip(flat, ones, strict=True)
    ]


def _spread(weight: Any, like: tf.Tensor) -> tf.Tensor:
    if tf.is_tensor(weight) and weight.dtype != like.dtype:
        raise TypeError(f"output_gradients is {weight.dtype.name}, but f gives {like.dtype.name}")
    weight = tf.convert_to_tensor(weight, like.dtype)
    if weight.shape.is_fully_defined() and weight.shape == like.shape:
        return weight
    try:
        return tf.broadcast_to(weight, tf.shape(like))
    except (ValueError, tf.errors.InvalidArgumentError):
        raise ValueError(
            f"output_gradients has shape {weight.shape}, but f gives shape {like.shape}"
        ) from None
