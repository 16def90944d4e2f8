"""Telling who wrote a rule that is on a tape or in a graph."""

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._internals import passes
from tfgrads._internals.gradients import is_stock_rule
from tfgrads._internals.modules import concrete_function, custom_gradient, math_ops, nn_impl, ops


class Author(str, enum.Enum):
    """Who put a rule on a tape. The first three are also the names under which ours go there."""

    TFGRADS = "Tfgrads"
    COPY = "Identity"  # It only passes a gradient on.
    FUNCTION = "Function"  # The backward pass of a `tf.function`.
    BODY = "Body"  # A custom gradient that is only the derivative of its body.
    USER = "User"


# By module, TensorFlow's functions that have such a gradient.
_AS_THEIR_BODY = ((nn_impl, "swish_impl"), (math_ops, "_tanh_float64"))


def as_its_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient`, for a rule that only rounds better than the body's derivative does."""

    def marked(*arguments: Any) -> Any:
        result, rule = function(*arguments)
        rule.is_as_its_body = True
        return result, rule

    return tf.custom_gradient(marked)


def author_of(name: Any, backward: Callable[..., Any]) -> Author:
    """Told from the objects, since a user's function is recorded under whatever name it has."""
    if isinstance(name, Author):
        return name
    backward = inspect.unwrap(backward, stop=lambda rule: not _is_defined_in(rule, passes))
    if _is_defined_in(backward, custom_gradient):
        return Author.BODY if _is_as_its_body(backward) else Author.USER
    if not is_stock_rule(backward):
        return Author.USER
    if name in ("captured_value", "ReadVariableOp"):
        return Author.COPY
    return Author.FUNCTION if _is_defined_in(backward, concrete_function) else Author.USER


def is_custom_gradient(op: tf.Operation) -> bool:
    """Whether this is the op on which `tf.custom_gradient` hangs its rule in a graph."""
    return op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr


def has_custom_rule(op: tf.Operation) -> bool:
    """Whether a graph op carries a custom gradient that may differ from its body's derivative."""
    return is_custom_gradient(op) and not _is_as_its_body(ops.get_gradient_function(op))


def _is_as_its_body(rule: Any) -> bool:
    """`tf.custom_gradient` wraps the rule once for tapes, and twice for a graph."""
    while _is_defined_in(rule, custom_gradient):
        closure = inspect.getclosurevars(rule).nonlocals
        rule = closure.get("tape_grad_fn") or closure.get("grad_fn")
    return hasattr(rule, "is_as_its_body") or any(
        _is_defined_in(rule, module) and name in rule.__qualname__.split(".")
        for module, name in _AS_THEIR_BODY
    )


def _is_defined_in(function: Any, module: types.ModuleType) -> bool:
    return getattr(function, "__globals__", None) is vars(module)
