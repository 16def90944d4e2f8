"""Derivatives of the regularized incomplete beta function I(a, b, x), of any order.

They are NaN outside the domain. All arithmetic is float64; float32 only takes fewer terms.

`beta_tail` gives those in a and b alone, `beta_density` the others; each states its error.
"""

import math
from collections.abc import Sequence

import tensorflow as tf

from tfgrads._core.primitives.elementwise import derivatives
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.kernels import compiled_for_single, specialized
from tfgrads._numerics.series.taylor import Orders
from tfgrads._numerics.special import single
from tfgrads._numerics.special.beta_density import density_derivative
from tfgrads._numerics.special.beta_tail import parameter_derivatives

_IN_A, _IN_B, _IN_X = (1, 0, 0), (0, 1, 0), (0, 0, 1)
_single_density = compiled_for_single(single.beta_density)


def betainc_slopes(
    wanted: Sequence[bool], a: tf.Tensor, b: tf.Tensor, x: tf.Tensor
) -> list[tf.Tensor | None]:
    """Those of ∂I/∂a, ∂I/∂b and ∂I/∂x that are wanted, each differentiable to any order."""
    ready: dict[Orders, tf.Tensor] = {}

    @derivatives
    def derivative(orders: Orders, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        if orders == _IN_A and wanted[1]:  # The slope in b comes nearly free with it.
            ready[_IN_A], ready[_IN_B] = _kernel((_IN_A, _IN_B), a, b, x, 1 - x)
        return ready.pop(orders) if orders in ready else betainc_derivative(orders, a, b, x)

    pairs = zip((_IN_A, _IN_B, _IN_X), wanted, strict=True)
    return [derivative(orders, a, b, x) if is_wanted else None for orders, is_wanted in pairs]


def betainc_derivative(orders: Orders, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The value of the mixed partial with these orders in (a, b, x), not all 0."""
    if orders == _IN_X and x.dtype == tf.float32:
        return _single_density(a, b, x)
    in_a, in_b, in_x = orders
    if in_a >= in_b:
        return _kernel((orders,), a, b, x, 1 - x)[0]
    # I(a, b, x) = 1 − I(b, a, 1 − x), so the two parameters share their compiled kernels.
    [mirrored] = _kernel(((in_b, in_a, in_x),), b, a, 1 - x, x)
    return mirrored if in_x % 2 else -mirrored


@specialized
def _kernel(wanted: tuple[Orders, ...], *arguments: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Maps (a, b, x, 1 − x) to these partials, which have one order in x."""
    in_x = wanted[0][2]
    in_parameters = [orders[:2] for orders in wanted]
    dtype = arguments[0].dtype
    a, b, x, y = (in_double(t) for t in arguments)
    x, y = tf.where(x <= y, x, 1 - y), tf.where(x <= y, 1 - x, y)  # The smaller one is exact.
    in_domain = (a > 0) & (b > 0) & (a + b < math.inf) & (x >= 0) & (y >= 0)
    computed = in_domain if in_x else in_domain & (x > 0) & (y > 0)
    a, b, x, y = (keep_where(computed, t, 0.5) for t in (a, b, x, y))
    if in_x:
        results = [density_derivative((*k, in_x - 1), a, b, x, y) for k in in_parameters]
    else:
        inside = parameter_derivatives(in_parameters, a, b, x, y, dtype)
        results = [keep_where(computed, result) for result in inside]
    return tuple(tf.cast(keep_where(in_domain, result, math.nan), dtype) for result in results)
