"""The quantile x of a beta distribution, found as t = log(x / y) with y = 1 − x.

In t the density is w = xᵃ yᵇ / B(a, b).
"""

import functools

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.quantiles import gamma, rule, search
from tfgrads._numerics.quantiles.rule import Ends
from tfgrads._numerics.quantiles.search import EDGE, Local, LogTails, log, log_factorial
from tfgrads._numerics.series import logarithm, taylor
from tfgrads._numerics.series.taylor import Orders
from tfgrads._numerics.series.univariate import capped
from tfgrads._numerics.special.beta_density import BetaWeight
from tfgrads._numerics.special.beta_tail import parameter_derivatives

_FIRST = (1, 0), (0, 1)  # The orders of the slopes in a and in b.


def quantile(a: tf.Tensor, b: tf.Tensor, p: tf.Tensor) -> rule.Quantile:
    return rule.Quantile(_Beta, _kernel, [a, b], p)


class _Beta:
    def __init__(self, shapes: Tensors, t: tf.Tensor, precision: tf.DType) -> None:
        (self._a, self._b), self._t, self._precision = shapes, t, precision

    def stretch(self, x: tf.Tensor) -> tf.Tensor:
        return keep_where(~(tf.abs(self._t) >= EDGE), x * _sides(self._t)[1])

    def log_stretch(self) -> tf.Tensor:
        return -tf.math.softplus(self._t) - tf.math.softplus(-self._t)

    def shift(self, index: int) -> tf.Tensor:
        return -self.scaled(_FIRST[index])

    def score(self, index: int) -> tf.Tensor:
        a, b, t = self._a, self._b, self._t
        own = tf.math.digamma(b if index else a) + tf.math.softplus(t if index else -t)
        return tf.math.digamma(a + b) - own

    def drift(self) -> tf.Tensor:
        x, y = _sides(self._t)
        return (self._a - 1) * y - (self._b - 1) * x

    def scaled(self, orders: Orders) -> tf.Tensor:
        """A mixed partial of I(a, b, x) in the shapes, over w."""
        wanted = _FIRST if orders in _FIRST else (orders,)  # Both cost little more than one.
        kernel = functools.partial(_scaled_kernel, wanted, precision=self._precision)

        def formula(a: tf.Tensor, b: tf.Tensor, t: tf.Tensor) -> list[Partial]:
            here = _Beta([a, b], t, self._precision)
            own = functools.cache(lambda: here.scaled(orders))

            def in_shape(index: int, g: tf.Tensor) -> tf.Tensor:
                raised = tuple(order + (i == index) for i, order in enumerate(orders))
                return times(here.scaled(raised) - own() * here.score(index), g)

            def in_t(g: tf.Tensor) -> tf.Tensor:
                x, y = _sides(t)
                return times(here.scaled_density(orders) - own() * (a * y - b * x), g)

            return [functools.partial(in_shape, 0), functools.partial(in_shape, 1), in_t]

        value = lambda *inputs: kernel(*inputs)[wanted.index(orders)]
        return elementwise_primitive(value, formula)(self._a, self._b, self._t)

    def scaled_density(self, orders: Orders) -> tf.Tensor:
        """A mixed partial of w in the shapes, over w."""
        a, b = taylor.variables(orders, self._a, self._b)

        def log_gamma(k: int, z: tf.Tensor) -> tf.Tensor:
            if k < 2:
                return tf.math.digamma(z) if k else tf.zeros_like(z)
            return tf.math.polygamma(tf.constant(k - 1, z.dtype), z)

        both, first, second = (taylor.apply(log_gamma, z) for z in (a + b, a, b))
        powers = a * tf.math.softplus(-self._t) + b * tf.math.softplus(self._t)
        log_w = both - first - second - powers
        return taylor.exp(log_w.with_value(tf.zeros_like(self._t))).derivative()


@compiled
def _kernel(a: tf.Tensor, b: tf.Tensor, p: tf.Tensor) -> tuple[tf.Tensor, ...]:
    precision, (*shapes, p) = p.dtype, (tf.cast(x, tf.float64) for x in (a, b, p))
    ends = Ends(shapes, p)
    (a, b), target = (ends.inside(x, 1) for x in shapes), LogTails.of(ends.inside(p, 0.5))
    at = functools.partial(_local, a, b, precision)
    t, log_density = search.invert(at, target, _guess(a, b, target), precision)
    small = tf.exp(-tf.abs(t))
    x = ends.placed(keep_where(t < 0, small, 1) / (1 + small) + 0 * t, 0, 1)
    limits = [rule.log_density_at_end(near, log(far)) for near, far in (shapes, shapes[::-1])]
    return x, ends.coordinate(t), ends.placed(log_density, *limits)


@specialized
def _scaled_kernel(wanted: tuple[Orders, ...], *point: tf.Tensor, precision: tf.DType) -> Tensors:
    a, b, t = point
    x, y = _sides(t)
    w, partials = _density(a, b, x, y), parameter_derivatives(wanted, a, b, x, y, precision)
    return tuple(replace_where(tf.equal(w, 0), partial / w) for partial in partials)


def _sides(t: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """x and y, each with a small relative error."""
    root = tf.exp(capped(t, EDGE) / 2)
    return root / (root + 1 / root), (1 / root) / (root + 1 / root)


def _density(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    first, second = taylor.variables((0, 0), a, b)
    weight = BetaWeight(first, second, x, y)
    return weight.scale(weight.series.value * a * b)


def _local(a: tf.Tensor, b: tf.Tensor, precision: tf.DType, t: tf.Tensor) -> Local:
    x, y = _sides(t)
    [tail] = parameter_derivatives([(0, 0)], a, b, x, y, precision)  # An upper tail is negative.
    log_w, product = log(_density(a, b, x, y)), x * y
    bend = (2 - a - b) * product
    return Local(
        log(tf.abs(tail)),
        (a + 1) * y < (b + 1) * x,
        log_w,
        (a * y - b * x, -(a + b) * product),
        log_w - log(product),
        ((a - 1) * y - (b - 1) * x, bend, bend * (y - x)),
    )


def _guess(a: tf.Tensor, b: tf.Tensor, target: LogTails) -> tf.Tensor:
    """From the leading terms at either end, a gamma limit, or Abramowitz and Stegun's 26.5.22."""
    is_mirrored = a > b
    a, b = tf.minimum(a, b), tf.maximum(a, b)
    target = LogTails(*(tf.where(is_mirrored, x, y) for x, y in (target[::-1], target)))
    # `low` and `high` bound t, as w is below both exp(a t) / B and exp(−b t) / B.
    common = log_factorial(a) + log_factorial(b) - log_factorial(a + b)
    low = (target.lower + common + log((a + b) / b)) / a
    high = -(target.upper + common + log((a + b) / a)) / b

    fall = tf.exp(gamma.guess(a, target)) / tf.maximum(b + (a - 1) / 2, b / 2)  # About −log y.
    skewed = fall + log(-tf.math.expm1(-fall))
    z, inverse_a, inverse_b = -target.normal_quantile(), 1 / (2 * a - 1), 1 / (2 * b - 1)
    mean, excess = 2 / (inverse_a + inverse_b), (z * z - 3) / 6
    skew = (inverse_b - inverse_a) * (excess + 5 / 6 - 2 / (3 * mean))
    normal = logarithm.log(a / b) - 2 * (z * tf.sqrt(mean + excess) / mean - skew)
    t = tf.where((a > 2 + excess) | (b < 2 * a) & (a > 1), normal, skewed)

    for end, near, side in ((high, b, -1), (low, a, 1)):
        share = tf.exp(side * end) * (a + b) / (near + 1)
        t = tf.where(share < 0.25, end + side * share * (1 + share), t)
    t = tf.where(t > low, tf.minimum(t, high), low)
    return tf.where(is_mirrored, -t, t)
