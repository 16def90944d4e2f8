"""The derivatives of a product, at zeros and past the range of its dtype."""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.absorbing import is_finite, keep_where, masked_product, times
from tfgrads._core.custom import Tensors, attach
from tfgrads._numerics.chains import Chain, recurrence
from tfgrads._numerics.groups import Groups


def product_of_others(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """For each element, the product of the rest of its group."""

    def value(x: tf.Tensor) -> Tensors:
        return [_quotient_or(lambda: _carefully(x, groups), x, groups)]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        chain, arrange, restore = groups.lined_up(inputs[0])
        x = arrange(tf.math.conj(inputs[0]))
        # A product is the last of the running products.
        last = chain.reversed().units(x)
        gradient = restore(curvature(x, last, arrange(tf.convert_to_tensor(upstream[0])), chain))
        gradient.set_shape(inputs[0].shape)
        return [gradient]

    return attach(value, [x], pullback)[0]


def curvature(x: tf.Tensor, g: tf.Tensor, direction: tf.Tensor, chain: Chain) -> tf.Tensor:
    """The Hessian of Σ g · cumprod(x), times a direction.

    The gradient is `before · after`: the product of the elements before each one, and the sum
    of the weighted products that follow it. This applies the product rule to those two.
    """
    dtype = x.dtype
    x, g, direction = map(in_double, (x, g, direction))

    def with_slope(chain: Chain, b: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        a = chain.previous(x)
        h = recurrence(a, b, chain.step)
        return h, recurrence(a, chain.previous(masked_product(h, direction)), chain.step)

    before, d_before = with_slope(chain, chain.units(x))
    after, d_after = with_slope(chain.reversed(), g)
    return tf.cast(masked_product(d_before, after) + masked_product(before, d_after), dtype)


def in_double(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.complex128 if x.dtype.is_complex else tf.float64)


def _quotient_or(otherwise: Callable[[], tf.Tensor], x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """The product over each element. A zero, or a partial product out of range, shows in it."""
    quotient = groups.spread(groups.prod(x)) / x
    return tf.cond(tf.reduce_all(_is_regular(quotient)), lambda: quotient, otherwise)


def _carefully(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    is_regular = _is_regular(x)
    regular = in_double(_one_unless(is_regular, x))
    others = _quotient_or(lambda: _by_logarithms(regular, groups), regular, groups)
    others = tf.cast(others, x.dtype)
    return tf.cond(
        tf.reduce_all(is_regular), lambda: others, lambda: _times_singular(others, x, groups)
    )


def _by_logarithms(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    size, sign = tf.abs(x), tf.sign(x)
    # The whole product can be out of range where a quotient is not, but then its root is in range.
    root = groups.spread(tf.exp(groups.sum(tf.math.log(size)) / 2))
    signs = groups.spread(groups.prod(sign)) * tf.math.conj(sign)
    return signs * tf.cast(root / size * root, x.dtype)


def _times_singular(others: tf.Tensor, x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """Multiply in the other elements that are zero or not finite."""

    def sum_of_others(x: tf.Tensor) -> tf.Tensor:
        return groups.spread(groups.sum(x)) - x

    is_zero, is_wild = tf.equal(x, 0), ~is_finite(x)
    zero_count, wild_count = (sum_of_others(tf.cast(m, tf.int32)) for m in (is_zero, is_wild))
    wild = _one_unless(is_wild, x)
    others = tf.where(wild_count > 0, others * groups.spread(groups.prod(wild)) * wild, others)
    # A lone zero stays a factor, which keeps a Hessian right if it comes from these very ops.
    lone_zero = keep_where(zero_count < 2, sum_of_others(keep_where(is_zero, x)))
    return times(_one_unless(zero_count > 0, lone_zero), others)


def _is_regular(x: tf.Tensor) -> tf.Tensor:
    return is_finite(x) & tf.not_equal(x, 0)


def _one_unless(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, x, tf.constant(1, x.dtype))
