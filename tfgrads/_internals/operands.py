"""Making a tape keep all the tensors of an op. What it keeps by itself is compiled into it.

It does keep the op's attributes, so the tensors travel with those.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.functions import intercept, may_be_differentiated
from tfgrads._internals.modules import context, execute
from tfgrads._internals.patches import Patch

_KEPT: set[str] = set()


class _Attributes(tuple[Any, ...]):
    operands: tuple[Sequence[Any], Sequence[Any]]


def keep_operands(op_type: str, *, eagerly: bool = True) -> None:
    """With the rules on, tapes keep this op's inputs and outputs in graphs and in forward mode.

    Doing so `eagerly` too takes the op off TensorFlow's fast path, if it is differentiated.
    """
    _KEPT.add(op_type)
    if eagerly and (raw := getattr(tf.raw_ops, op_type, None)):
        raw = inspect.unwrap(raw)
        for function in (raw, raw.__globals__.get(raw.__name__)):
            intercept(function, _recorded_in_python, op_type)


def kept_operands(attributes: Any) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """The inputs and the outputs that came with a taped op's attributes."""
    return attributes.operands if type(attributes) is _Attributes else None


def without_operands(attributes: Any) -> Any:
    return tuple(attributes) if type(attributes) is _Attributes else attributes


def _recorded_in_python(stock: Any, *arguments: Any) -> Any:
    slow = stock.__globals__.get(f"{stock.__name__}_eager_fallback")
    if slow and tf.executing_eagerly() and may_be_differentiated(*filter(_is_dense, arguments)):
        return slow(*arguments, context.context())
    return stock(*arguments)


def _is_dense(x: Any) -> bool:
    return isinstance(x, tf.Variable) or not isinstance(x, tf.__internal__.CompositeTensor)


def _keeping(record: Callable[..., None]) -> Callable[..., None]:
    def record_gradient(op_name: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if op_name in _KEPT:
            attrs = _Attributes(attrs or ())
            attrs.operands = tuple(inputs), tuple(outputs)
        record(op_name, inputs, attrs, outputs)

    return record_gradient


Patch(execute, "record_gradient", _keeping)
