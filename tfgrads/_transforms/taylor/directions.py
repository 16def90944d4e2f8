"""Derivatives of any order along a direction, and the Laplacian."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import checked_integer
from tfgrads._calls.callbacks import calls_user_code
from tfgrads._calls.convention import Target
from tfgrads._calls.structures import as_point, dense, fresh, is_differentiable, matching, packed
from tfgrads._transforms.axes import Axes, as_real_point
from tfgrads._transforms.rows.mapping import map_rows
from tfgrads._transforms.taylor.series import Series
from tfgrads._transforms.taylor.trace import Opaque, Trace


@calls_user_code
def directional_derivatives(f: Callable[..., Any], x: Any, v: Any, order: int) -> list[Any]:
    """dᵏ/dtᵏ f(x + t v) at t = 0, for k from 0 to `order`. Each is structured like `f(x)`.

    The cost grows as the square of the order, where nested tapes cost exponentially more.
    """
    order = checked_integer(order, "order")
    x = as_point(x, "x")
    tangents = list(map(fresh, matching(v, x, "v", "x")))
    trace = Trace(Target(f, x), x)
    found = _derivatives(trace, tangents, range(1, order + 1))
    return [trace.output, *(packed(trace.output, leaves) for leaves in found)]


@calls_user_code
def laplacian(f: Callable[..., Any], x: Any, batch_dims: int = 0) -> Any:
    """For each element of `f(x)`, the sum of its second derivatives in the elements of `x`.

    The first `batch_dims` axes of `x` and `f(x)` index examples that do not affect one another.
    The value, the Jacobian and the Laplacian go forward together (Li et al., "Forward Laplacian",
    2023), and no Hessian is built.
    """
    x = as_real_point(x)
    axes = Axes(x, batch_dims)
    trace = Trace(Target(f, x), x)
    axes.check_outputs(trace.output)
    places = [i for i, y in enumerate(trace.outputs) if is_differentiable(y)]

    def second(index: int, k: Any) -> list[tf.Tensor]:
        [found] = _derivatives(trace, axes.units(trace.inputs, index, k), [2])
        return [found[i] for i in places]

    shares = [
        map_rows(functools.partial(second, index), axes.size(leaf), None, summed=True)
        for index, leaf in enumerate(trace.inputs)
        if places and not axes.is_empty(leaf)
    ]
    totals = dict(zip(places, map(tf.add_n, zip(*shares, strict=True)), strict=False))
    return packed(trace.output, [dense(totals.get(i), y) for i, y in enumerate(trace.outputs)])


def pushed_forward(
    trace: Trace, tangents: Sequence[Any], orders: Sequence[int], linear_only: bool = False
) -> list[list[Any]]:
    """For each order, the derivative of each output by Taylor mode. It may raise `Opaque`."""
    with trace.resumed():
        series = Series(trace, tangents, linear_only)
        return [
            [
                dense(series.derivative(y, k), y) if is_differentiable(y) else None
                for y in trace.outputs
            ]
            for k in orders
        ]


def _derivatives(trace: Trace, tangents: Sequence[Any], orders: Sequence[int]) -> list[list[Any]]:
    try:
        return pushed_forward(trace, tangents, orders)
    except (Opaque, LookupError) as cause:  # Nested passes may do without a missing rule.
        if cause.args == ("EagerPyFunc",) and orders[-1] > 1:
            raise ValueError(
                "f calls tf.py_function, whose second derivative TensorFlow takes for zero. Give "
                "that call a custom gradient made of TensorFlow ops"
            ) from None
    with trace.resumed():
        found = trace.nested(tangents, orders[-1])
    return [list(map(dense, found[k - 1], trace.outputs)) for k in orders]
