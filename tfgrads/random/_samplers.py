"""The samplers. They draw and differentiate in float64, and round only the result."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import without_autograph
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.primitives.pathwise import pathwise
from tfgrads._core.rules.absorbing import times
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import keep_where
from tfgrads._functions.elementary import sigmoid
from tfgrads._internals import unchecked
from tfgrads._numerics.special.domain import nonnegative_or_nan, positive_or_nan
from tfgrads._numerics.special.gamma_sample import log_sample_slope
from tfgrads._numerics.special.truncated_normal import slopes as truncated_normal_slopes
from tfgrads._numerics.special.von_mises import sample_slope
from tfgrads.random import _draws
from tfgrads.random._arguments import prepared
from tfgrads.random._noise import Source

# From here on a Student's t sample equals a normal one in float64.
_NORMAL_DF = 1e40
# The smallest positive number that survives arithmetic, which flushes all but float16's denormals.
_SMALLEST = {tf.float16: 2**-24, tf.bfloat16: 2**-126, tf.float32: 2**-126, tf.float64: 2**-1022}


@without_autograph
def gamma(
    shape: Any,
    seed: Any,
    alpha: Any,
    beta: Any = 1,
    *,
    dtype: tf.DType | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Gamma samples with shape `alpha` and rate `beta`. None rounds to 0."""
    with tf.name_scope(name or "gamma"):
        source, dtype, (alpha, beta) = prepared(shape, seed, dtype, alpha=alpha, beta=beta)
        samples = tf.exp(_log_gamma(source, alpha, beta))
        return _rounded(samples, dtype, _SMALLEST[dtype], math.inf)


@without_autograph
def log_gamma(
    shape: Any,
    seed: Any,
    alpha: Any,
    beta: Any = 1,
    *,
    dtype: tf.DType | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The logarithms of the samples of `gamma`, which are right even where those underflow."""
    with tf.name_scope(name or "log_gamma"):
        source, dtype, (alpha, beta) = prepared(shape, seed, dtype, alpha=alpha, beta=beta)
        return tf.cast(_log_gamma(source, alpha, beta), dtype)


@without_autograph
def beta(
    shape: Any, seed: Any, a: Any, b: Any, *, dtype: tf.DType | None = None, name: str | None = None
) -> tf.Tensor:
    """Beta samples with mean a / (a + b). None rounds to 0 or 1."""
    with tf.name_scope(name or "beta"):
        source, dtype, (a, b) = prepared(shape, seed, dtype, a=a, b=b)
        samples = sigmoid(_log_gamma(source, a) - _log_gamma(source.next_stream(), b))
        return _rounded(samples, dtype, _SMALLEST[dtype], _last_below(1, dtype))


@without_autograph
def dirichlet(
    shape: Any, seed: Any, alpha: Any, *, dtype: tf.DType | None = None, name: str | None = None
) -> tf.Tensor:
    """Dirichlet samples, which sum to 1 over the last axis of `shape`. None rounds to 0."""
    with tf.name_scope(name or "dirichlet"):
        source, dtype, [alpha] = prepared(shape, seed, dtype, alpha=alpha)
        if source.static_shape.rank == 0:
            raise ValueError("shape must end in the axis that sums to 1, but is empty")
        logits = _log_gamma(source, alpha)
        weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True)))
        samples = weights / tf.reduce_sum(weights, -1, keepdims=True)
        return _rounded(samples, dtype, _SMALLEST[dtype], 1)


@without_autograph
def student_t(
    shape: Any, seed: Any, df: Any, *, dtype: tf.DType | None = None, name: str | None = None
) -> tf.Tensor:
    """Student's t samples with `df` degrees of freedom. Infinitely many give normal samples."""
    with tf.name_scope(name or "student_t"):
        source, dtype, [df] = prepared(shape, seed, dtype, df=df)
        half = keep_where(~(df > _NORMAL_DF), df, _NORMAL_DF) / 2
        log_precision = _log_gamma(source, half, half)
        return tf.cast(_draws.normal(source.next_stream()) * tf.exp(log_precision / -2), dtype)


@without_autograph
def truncated_normal(
    shape: Any,
    seed: Any,
    mean: Any,
    stddev: Any,
    low: Any,
    high: Any,
    *,
    dtype: tf.DType | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Normal samples given that they lie between `low` and `high`, which may be infinite."""
    with tf.name_scope(name or "truncated_normal"):
        source, dtype, (mean, stddev, low, high) = prepared(
            shape, seed, dtype, mean=mean, stddev=stddev, low=low, high=high
        )
        stddev = positive_or_nan(stddev, tf.math.is_finite(mean) & (low < high))
        draws = _draws.truncated_normal(source, mean, stddev, low, high)
        return tf.cast(pathwise(truncated_normal_slopes, draws, mean, stddev, low, high), dtype)


@without_autograph
def von_mises(
    shape: Any,
    seed: Any,
    concentration: Any,
    loc: Any = 0,
    *,
    dtype: tf.DType | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Von Mises samples around the angle `loc`, wrapped to [−π, π)."""
    is_centred = isinstance(loc, int | float) and loc == 0
    with tf.name_scope(name or "von_mises"):
        source, dtype, (kappa, loc) = prepared(
            shape, seed, dtype, concentration=concentration, loc=loc
        )
        kappa = nonnegative_or_nan(kappa)
        slopes = lambda x, k: [lambda g: times(sample_slope(x, k, single=dtype != tf.float64), g)]
        angles = pathwise(slopes, _draws.von_mises(source, kappa), kappa)
        if not is_centred:
            angles += loc
            angles -= tf.stop_gradient(tf.round(angles / math.tau)) * math.tau
        limit = _last_below(math.pi, dtype)
        return _rounded(angles, dtype, -limit, limit)


def _log_gamma(source: Source, alpha: tf.Tensor, rate: tf.Tensor | None = None) -> tf.Tensor:
    alpha = positive_or_nan(alpha)
    slopes = lambda log_x, alpha: [lambda g: times(log_sample_slope(alpha, log_x), g)]
    samples = pathwise(slopes, _draws.log_gamma(source, alpha), alpha)
    return samples if rate is None else samples - tf.math.log(positive_or_nan(rate))


def _rounded(samples: tf.Tensor, dtype: tf.DType, low: float, high: float) -> tf.Tensor:
    """Samples in `dtype`, kept inside the support. Their slopes pass unchanged."""

    @unchecked()
    def clipped(x: tf.Tensor) -> tf.Tensor:
        floor, ceiling = tf.constant(low, dtype), tf.constant(high, dtype)
        return tf.where(x < floor, floor, tf.where(x > ceiling, ceiling, x))

    return elementwise_primitive(clipped, lambda x: lambda g: g)(tf.cast(samples, dtype))


def _last_below(bound: float, dtype: tf.DType) -> float:
    """The largest number of the dtype that is less than a positive bound."""
    inside = math.nextafter(bound, 0)
    spacing = 2.0 ** math.floor(math.log2(inside)) * epsilon(dtype)
    return inside // spacing * spacing
