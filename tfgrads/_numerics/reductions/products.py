"""The derivatives of a product, at zeros and past the range of its dtype.

The slope in an element is the group's product over that element, with an error of size · eps
(Higham, "Accuracy and Stability of Numerical Algorithms", chapter 3). Where that product is out of
range it is taken in float64, and failing that by logarithms, which costs a factor of |log product|.
"""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.masks import masked_product
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._internals import unchecked
from tfgrads._numerics.reductions.chains import Chain, recurrence
from tfgrads._numerics.reductions.groups import Groups


def product_of_others(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """For each element, the product of the rest of its group."""

    def value(x: tf.Tensor) -> Tensors:
        with unchecked():  # An overflow on the way is expected, and mended.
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


def _quotient_or(otherwise: Callable[[], tf.Tensor], x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """Divide each group's product by each element, if no product is 0 or out of range."""
    products = groups.prod(x)
    is_regular = tf.reduce_all(is_finite(products) & tf.not_equal(products, 0))
    return either(is_regular, lambda: groups.spread(products) / x, otherwise)


def _carefully(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    """`product_of_others` in double precision, with zeros, infinities and NaN set apart."""
    is_zero, is_wild = tf.equal(x, 0), ~is_finite(x)
    regular = in_double(replace_where(is_zero | is_wild, x, 1))
    quotients = _quotient_or(lambda: _by_logarithms(regular, groups), regular, groups)
    others = tf.cast(quotients, x.dtype)
    mended = lambda: _times_zeros(_times_wild(others, x, is_wild, groups), x, is_zero, groups)
    return either(tf.reduce_any(is_zero | is_wild), mended, lambda: others)


def _by_logarithms(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    # The whole product can be out of range where a quotient is not, but then its root is in range.
    root = tf.cast(tf.exp(groups.sum(tf.math.log(tf.abs(x))) / 2), x.dtype)
    return groups.spread(root * groups.prod(tf.sign(x))) / x * groups.spread(root)


def _times_wild(others: tf.Tensor, x: tf.Tensor, is_wild: tf.Tensor, groups: Groups) -> tf.Tensor:
    """`others` times the infinities and NaN in the rest of each element's group."""
    wild = replace_where(~is_wild, x, 1)
    count = _sum_of_others(tf.cast(is_wild, tf.float64), groups)
    # An element's own infinity cannot be divided out. A second factor of it cancels its sign.
    return tf.where(count > 0, others * groups.spread(groups.prod(wild)) * wild, others)


def _times_zeros(others: tf.Tensor, x: tf.Tensor, is_zero: tf.Tensor, groups: Groups) -> tf.Tensor:
    """`others` times the zeros in the rest of each element's group."""
    # Σ (1 + x) over those zeros counts them. For a lone zero, that count less 1 is the zero itself,
    # with a derivative, which `tf.vectorized_map` needs: it drops our rule and goes by these ops.
    count = _sum_of_others(keep_where(is_zero, 1 + x), groups)
    zeros = tf.cast(tf.equal(count, 0), x.dtype) + keep_where(tf.equal(count, 1), count - 1)
    return masked_product(zeros, others)


def _sum_of_others(x: tf.Tensor, groups: Groups) -> tf.Tensor:
    return groups.spread(groups.sum(x)) - x
