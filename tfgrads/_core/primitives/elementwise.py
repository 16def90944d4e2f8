"""Elementwise functions that carry their own derivatives, with the rules on or off."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import ALL, Record
from tfgrads._core.primitives.attach import link, localize
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Formula, Partial, apply_partials

Function = Callable[..., tf.Tensor]
Orders = tuple[int, ...]
_SMOOTH, _SUM = Record(elementwise=True), Record(elementwise=True, linear=ALL)


def elementwise_primitive(value: Function, formula: Formula) -> Function:
    """An elementwise function of real tensors that computes `value`, and has `formula`'s slopes.

    `formula(*inputs)` returns partials, as for `declare.elementwise`. Forward mode applies them
    to a tangent as reverse mode does to a gradient, which is right for no other kind of function:
    those need `attach`. Two things still differentiate the ops of `value`: `tf.vectorized_map`,
    and a loaded SavedModel past the one order whose rule it stores. So `value` should hold no
    `stop_gradient` or hidden NaN.
    """

    def function(*arguments: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly() and not _internals.could_possibly_record():
            return _checked(value(*arguments), arguments)
        inputs = [localize(x) for x in arguments]
        with _internals.stop_recording():
            result = _checked(value(*inputs), inputs)

        def gradients(g: tf.Tensor, wanted: Callable[[int], bool]) -> list[Any]:
            return apply_partials(formula(*inputs), inputs, [tf.convert_to_tensor(g)], wanted)

        def along(index: int) -> tf.Tensor:
            """The result as a function of one input."""

            def forward(tangent: tf.Tensor) -> list[tf.Tensor]:
                partials = formula(*inputs)
                partial = partials if callable(partials) else partials[index]
                if partial is None:
                    return [tf.zeros_like(result)]
                return [partial(tangent if len(inputs) == 1 else tangent + tf.zeros_like(result))]

            backward = lambda g: [gradients(g, lambda i: i == index)[index]]
            return link([result], [inputs[index]], backward, forward, record=_SMOOTH)[0]

        if len(inputs) == 1:
            return along(0)
        # A link per input, so that only the partials of what is watched are computed.
        shares = [along(index) for index in range(len(inputs))]
        backward, forward = lambda g: [g] * len(shares), lambda *t: [tf.add_n(t)]
        return link([result], shares, backward, forward, record=_SUM)[0]

    return function


def _checked(result: tf.Tensor, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    if any(x.dtype.is_complex for x in (result, *inputs)):
        raise TypeError("elementwise_primitive takes and returns real tensors; use attach")
    shape = _internals.static_shape(result)
    if len(inputs) > 1 or shape != _internals.static_shape(inputs[0]):
        expected = functools.reduce(tf.broadcast_static_shape, (x.shape for x in inputs))
        if not expected.is_compatible_with(shape):
            raise ValueError(
                f"elementwise_primitive's value has shape {result.shape}, but its inputs "
                f"broadcast to {expected}; use attach"
            )
    return result


def derivatives(evaluate: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Link the mixed partials of one function, each as the gradient of the one before.

    `evaluate(orders, *inputs)` computes the derivative that has order `orders[i]` in input i.
    The result takes the same arguments, and is differentiable any number of times.
    """

    def derivative(orders: Orders, *inputs: tf.Tensor) -> tf.Tensor:
        def formula(*inputs: tf.Tensor) -> list[Partial]:
            def partial(index: int, g: tf.Tensor) -> tf.Tensor:
                raised = tuple(order + (i == index) for i, order in enumerate(orders))
                return times(derivative(raised, *inputs), g)

            return [functools.partial(partial, index) for index in range(len(inputs))]

        return elementwise_primitive(functools.partial(evaluate, orders), formula)(*inputs)

    return derivative
