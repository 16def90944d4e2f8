"""Derivatives of any order along a direction, and the Laplacian."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import checked_integer
from tfgrads._calls.callbacks import calls_user_code
from tfgrads._calls.convention import Target
from tfgrads._calls.structures import as_point, dense, fresh, is_differentiable, matching, packed
from tfgrads._calls.trace import Trace
from tfgrads._core.rules.setting import is_absorbing
from tfgrads._switch import is_enabled
from tfgrads._transforms.axes import BatchAxes, as_real_point
from tfgrads._transforms.independence import if_independent
from tfgrads._transforms.rows.mapping import map_rows
from tfgrads._transforms.separation import are_proved_apart
from tfgrads._transforms.taylor.bodies import expand
from tfgrads._transforms.taylor.nested import nested
from tfgrads._transforms.taylor.series import Opaque, Series
from tfgrads._transforms.taylor.singular import Guard

_HIGHEST_ORDER = 170  # The factorial of the next is past the largest float64.


@calls_user_code
def directional_derivatives(f: Callable[..., Any], x: Any, v: Any, order: int) -> list[Any]:
    """dᵏ/dtᵏ f(x + t v) at t = 0, for k from 0 to `order`. Each is structured like `f(x)`.

    `v` broadcasts to `x`, so one direction serves a batch of points. The cost grows as the square
    of the order, where nested tapes cost exponentially more.
    """
    order = checked_integer(order, "order", most=_HIGHEST_ORDER)
    target = Target(f, as_point(x, "x"))
    tangents = list(map(fresh, matching(v, target.x, "v", "x", broadcast=True)))
    trace = observed(target)
    found = _derivatives(trace, tangents, range(1, order + 1))
    return [trace.output, *(packed(trace.output, leaves) for leaves in found)]


@calls_user_code
def laplacian(f: Callable[..., Any], x: Any, batch_dims: int = 0) -> Any:
    """For each element of `f(x)`, the sum of its second derivatives in the elements of `x`.

    The first `batch_dims` axes of `x` and `f(x)` index examples. It raises if they interact.
    The value, the Jacobian and the Laplacian go forward together (Li et al., "Forward Laplacian",
    2023), and no Hessian is built.
    """
    target = Target(f, as_real_point(x))
    axes = BatchAxes(target.x, batch_dims)
    trace = observed(target)
    axes.check_outputs(trace.output)
    places = [i for i, y in enumerate(trace.outputs) if is_differentiable(y)]

    def second(trace: Trace, tangents: list[Any]) -> list[tf.Tensor]:
        [found] = _derivatives(trace, tangents, [2])
        return [found[i] for i in places]

    def along_axis(index: int, k: Any) -> list[tf.Tensor]:
        return second(trace, axes.units(trace.inputs, index, k))

    def response(trace: Trace, weights: tf.Tensor) -> list[tf.Tensor]:
        found = second(trace, [axes.directions(x, weights) for x in trace.inputs])
        return list(map(axes.by_example, found))

    shares = [
        map_rows(functools.partial(along_axis, index), axes.size(leaf), summed=True)
        for index, leaf in enumerate(trace.inputs)
        if places and not axes.is_empty(leaf)
    ]
    totals = dict(zip(places, map(tf.add_n, zip(*shares, strict=True)), strict=False))
    sums = [dense(totals.get(i), y) for i, y in enumerate(trace.outputs)]
    may_interact = shares and any(axes.may_interact(trace.outputs[i]) for i in places)
    if may_interact and not are_proved_apart(trace, axes.batch):
        ones = tf.ones([axes.count(trace.inputs[0])], tf.float64)
        plain = trace.again(lambda trace: response(trace, ones))
        sums = if_independent(sums, trace, response, plain, degree=2)
    return packed(trace.output, sums)


def observed(target: Target) -> Trace:
    """The trace that Taylor mode reads."""
    return target.trace(persistent=True, observed=True, inside=True)


def pushed_forward(
    trace: Trace, tangents: Sequence[Any], orders: Sequence[int], linear_only: bool = False
) -> list[list[Any]]:
    """For each order, the derivative of each output by Taylor mode. It may raise `Opaque`."""
    with trace.resumed():
        guarded = Guard(expand) if is_enabled() and is_absorbing() else expand
        series = Series(trace, tangents, guarded, linear_only, max(orders, default=0))
        return [
            [
                dense(series.derivative(y, k), y) if is_differentiable(y) else None
                for y in trace.outputs
            ]
            for k in orders
        ]


def _derivatives(trace: Trace, tangents: Sequence[Any], orders: Sequence[int]) -> list[list[Any]]:
    with contextlib.suppress(Opaque, LookupError):  # Nested passes may do without a missing rule.
        return pushed_forward(trace, tangents, orders)
    with trace.resumed():
        found = nested(trace, tangents, orders[-1])
    return [list(map(dense, found[k - 1], trace.outputs)) for k in orders]
