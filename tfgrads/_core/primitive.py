"""Elementwise functions that carry their own derivatives, with the rules on or off."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.absorbing import times
from tfgrads._core.custom import localize, run_unrecorded
from tfgrads._core.declare import Formula, Partial, apply_partials

Function = Callable[..., tf.Tensor]
Orders = tuple[int, ...]


def primitive(value: Function, formula: Formula) -> Function:
    """A function of real tensors that computes `value` and differentiates by `formula`.

    `formula(*inputs)` returns partials, as for `declare.elementwise`. Two things still
    differentiate the ops of `value`: `tf.vectorized_map`, and a loaded SavedModel past the one
    order whose rule it stores. So `value` should hold no `stop_gradient` or hidden NaN.
    """

    def function(*arguments: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly() and not _internals.could_possibly_record():
            return value(*arguments)
        inputs = [localize(x) for x in arguments]

        def gradients(g: tf.Tensor, wanted: Callable[[int], bool]) -> list[tf.Tensor | None]:
            return apply_partials(formula(*inputs), inputs, tf.convert_to_tensor(g), wanted)

        [y] = run_unrecorded(lambda *x: [value(*x)], inputs, lambda g: gradients(g, lambda _: True))
        if not _internals.could_possibly_record():
            return y

        def record(index: int, output: tf.Tensor) -> None:
            def backward(g: tf.Tensor) -> list[tf.Tensor | None]:
                return [gradients(g, lambda i: i == index)[index]]

            def forward(tangent: tf.Tensor) -> list[tf.Tensor]:
                partials = formula(*inputs)
                partial = partials if callable(partials) else partials[index]
                if partial is None:
                    return [tf.zeros_like(like)]
                return [partial(tangent if len(inputs) == 1 else tangent + tf.zeros_like(like))]

            _internals.record_operation("Tfgrads", [output], [inputs[index]], backward, forward)

        with _internals.stop_recording():
            # Closures must not hold the recorded output: the tape would keep itself alive.
            like, *shares = (tf.identity(y) for _ in range(len(inputs) + 1))
        if len(inputs) == 1:
            record(0, y)
            return y
        # A tape entry per input, so that tapes compute only the partials of what they watch.
        for index, share in enumerate(shares):
            record(index, share)
        _internals.record_operation(
            "Tfgrads", [y], shares, lambda g: [g] * len(shares), lambda *t: [tf.add_n(t)]
        )
        return y

    return function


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

        return primitive(functools.partial(evaluate, orders), formula)(*inputs)

    return derivative
