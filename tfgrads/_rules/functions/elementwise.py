"""Smooth functions that are written with kinks, each of which takes its convention at 0."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times, times_saturating, times_value
from tfgrads._core.rules.declare import Partial, Partials, function_rule
from tfgrads._core.tensors.precision import cast, narrow, widen
from tfgrads._core.tensors.selection import filled_like, keep_where, replace_where
from tfgrads._numerics.series.taylor import polynomial
from tfgrads._numerics.special import logistic

Stock = Callable[..., Any]

# sinc′(x) / x in powers of x², to double precision and third order for |x| < ¼.
_SINC_SLOPE = [(-(math.pi**2)) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 11)]


def _both(name: str) -> tuple[str, str]:
    return f"tf.experimental.numpy.{name}", f"keras.ops.{name}"


@function_rule("tf.nn.weighted_cross_entropy_with_logits")
def weighted_cross_entropy(stock: Stock, y: Any, z: Any, weight: Any, *rest: Any) -> Any:
    """Right at a logit of 0."""

    def slopes(_: tf.Tensor, y: tf.Tensor, z: tf.Tensor, weight: tf.Tensor) -> Partials:
        miss = lambda: tf.nn.softplus(-z)
        return (
            lambda g: times_value((weight - 1) * miss() - z, g),
            lambda g: times_saturating(_sigmoid(z, 1 - y) - weight * _sigmoid(-z, y), g),
            lambda g: times_value(y * miss(), g),
        )

    return sloped(stock, slopes, [y, z, weight], rest)


@function_rule("keras.ops.celu")
def celu(stock: Stock, x: Any, alpha: Any, *rest: Any) -> Any:
    """The slope at 0 is 1, not 2; also for `keras.activations.celu`."""

    def slopes(_: tf.Tensor, x: tf.Tensor, alpha: tf.Tensor) -> Partials:
        u = tf.minimum(tf.constant(0, x.dtype), x) / alpha  # A tie goes to the constant.
        in_alpha = lambda: tf.math.expm1(u) - tf.math.multiply_no_nan(u, tf.exp(u))
        return lambda g: times_saturating(tf.exp(u), g), _by(in_alpha)

    return sloped(stock, slopes, [x, alpha], rest)


@function_rule(*_both("logaddexp"))
def log_add_exp(stock: Stock, x: Any, y: Any, *rest: Any) -> Any:
    """Right at a tie."""
    return sloped(stock, functools.partial(_shares, 1), [x, y], rest)


@function_rule(*_both("logaddexp2"))
def log_add_exp2(stock: Stock, x: Any, y: Any, *rest: Any) -> Any:
    """Right at a tie."""
    return sloped(stock, functools.partial(_shares, math.log(2)), [x, y], rest)


@function_rule(*_both("hypot"))
def hypot(stock: Stock, x: Any, y: Any, *rest: Any) -> Any:
    """Right for legs of one length, and beside a leg of 0."""

    slopes = lambda h, x, y: (_by(lambda: _cosine(x, y, h)), _by(lambda: _cosine(y, x, h)))
    return sloped(stock, slopes, [x, y], rest)


@function_rule(*_both("sinc"))
def sinc(stock: Stock, x: Any, *rest: Any) -> Any:
    """Right at 0 and near it."""

    def slope(_: tf.Tensor, x: tf.Tensor) -> Partials:
        is_small = tf.abs(x) < 0.25
        near, far = keep_where(is_small, x), replace_where(is_small, x, 1)
        angle = far * math.pi
        closed = (tf.cos(angle) - tf.sin(angle) / angle) / far
        terms = _SINC_SLOPE[: None if x.dtype == tf.float64 else 6]
        return [_by(lambda: tf.where(is_small, near * polynomial(terms, near * near), closed))]

    return sloped(stock, slope, [x], rest)


@function_rule("keras.ops.fmod")
def remainder(stock: Stock, x: Any, y: Any, *rest: Any) -> Any:
    """The slope at a dividend of 0 is 1, not 0."""

    def slopes(rest: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> Partials:
        return lambda g: g, lambda g: times_value(tf.round(tf.stop_gradient((rest - x) / y)), g)

    return sloped(stock, slopes, [x, y], rest)


@function_rule("tf.tanh")
def tanh(stock: Stock, x: Any, name: str | None) -> Any:
    """In float64, the third derivative at 0 is −2 on every release."""
    x = tf.convert_to_tensor(x, name="x") if _internals.TANH_HAS_A_RULE else x
    if not (_internals.TANH_HAS_A_RULE and x.dtype == tf.float64):
        return stock(x, name)

    @_internals.as_its_body
    def accurate_in_the_tails(x: tf.Tensor) -> tuple[tf.Tensor, Partial]:
        return tf.raw_ops.Tanh(x=x, name=name), lambda g: g * logistic.tanh(1, x)

    return accurate_in_the_tails(x)


def sloped(
    stock: Stock, slopes: Callable[..., Partials], operands: Sequence[Any], rest: Sequence[Any]
) -> Any:
    """Stock's result, with the partials that `slopes(fixed result, *operands)` gives.

    A result that is not a dense tensor of real floats keeps stock's gradient.
    """
    if not _internals.may_be_differentiated(*operands):
        return stock(*operands, *rest)
    with _internals.stop_recording():
        result = stock(*operands, *rest)
    value = _internals.without_weak_type(result)
    if not (isinstance(value, tf.Tensor) and value.dtype.is_floating):
        return stock(*operands, *rest)
    dtype = value.dtype
    tensors = [cast(tf.convert_to_tensor(x, dtype_hint=dtype), dtype) for x in operands]
    moving = [i for i, x in enumerate(operands) if _internals.may_be_differentiated(x)]
    if all(tensors[i].shape != value.shape for i in moving):
        moving = list(range(len(tensors)))  # Only all of them tell how the others are broadcast.

    def formula(*inputs: tf.Tensor) -> Partials:
        given = dict(enumerate(tensors)) | dict(zip(moving, inputs, strict=True))
        partials = slopes(widen(tf.stop_gradient(value)), *map(widen, given.values()))
        return [lambda g, i=i: narrow(partials[i](widen(g)), dtype) for i in moving]  # type: ignore[misc]

    linked = elementwise_primitive(lambda *_: value, formula)(*(tensors[i] for i in moving))
    return tf.nest.pack_sequence_as(result, [linked], expand_composites=True)


def _over_length(x: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    return replace_where(tf.equal(h, 0) | tf.math.is_inf(h), x / h)


def _turning(x: tf.Tensor, y: tf.Tensor, h: tf.Tensor) -> Partials:
    """The slopes of x / h as products alone, since 1 − cos² cancels beside a short leg."""
    rate = _cosine(y, x, h) * _inverse(x, y, h)
    return _by(lambda: rate * _cosine(y, x, h)), _by(lambda: -rate * _cosine(x, y, h)), None


def _shrinking(x: tf.Tensor, y: tf.Tensor, h: tf.Tensor) -> Partials:
    rate = -tf.square(_inverse(x, y, h))
    return _by(lambda: rate * _cosine(x, y, h)), _by(lambda: rate * _cosine(y, x, h)), None


# x / h and 1 / h as functions of the legs, whose hypotenuse h is given. Both are 0 at 0 and at ∞.
_cosine = elementwise_primitive(lambda x, _, h: _over_length(x, h), _turning)
_inverse = elementwise_primitive(lambda _, __, h: _over_length(tf.ones([], h.dtype), h), _shrinking)


def _shares(rate: float, _: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> Partials:
    """Of x and y in the sum of their exponentials. Equal infinities share alike."""
    lead = replace_where(tf.math.is_inf(x) & tf.equal(x, y), x - y)
    lead = lead if rate == 1 else lead * rate
    share = lambda sign: lambda g: times_saturating(_sigmoid(lead if sign > 0 else -lead), g)
    return share(1), share(-1)


def _sigmoid(x: tf.Tensor, factor: tf.Tensor | None = None) -> tf.Tensor:
    """From this kernel, whose derivatives are accurate in both tails."""
    factor = filled_like(x, 1) if factor is None else factor
    return tf.raw_ops.SoftplusGrad(gradients=factor, features=x)


def _by(slope: Callable[[], tf.Tensor]) -> Partial:
    return lambda g: times(slope(), g)
