"""The implicit-function rule for a quantile: F(θ, x) = p gives dx = (dp − ∂F/∂θ dθ) / f(x).

It is written for x, its coordinate t and log f(x) together, each of whose slopes is a formula in
the three. So every order follows, and nothing overflows or cancels where x or f(x) underflows.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.quantiles.search import EDGE

_X, _T, _LOG_DENSITY = range(3)


class Family(Protocol):
    """A distribution at a point, in float64. Its methods are differentiable to any order."""

    def __init__(self, shapes: Tensors, t: tf.Tensor, precision: tf.DType) -> None: ...

    def stretch(self, x: tf.Tensor) -> tf.Tensor:
        """dx/dt."""

    def log_stretch(self) -> tf.Tensor: ...

    def shift(self, index: int) -> tf.Tensor:
        """The slope of t in a shape, at a fixed probability."""

    def score(self, index: int) -> tf.Tensor:
        """The slope of log f in a shape, at a fixed t."""

    def drift(self) -> tf.Tensor:
        """The slope of log f in t."""


class Ends:
    """Where a probability is 0 or 1, and where the arguments have no quantile at all."""

    def __init__(self, shapes: Tensors, p: tf.Tensor, is_upper: tf.Tensor | bool = False) -> None:
        is_valid = (p >= 0) & (p <= 1)
        for shape in shapes:
            is_valid &= (shape > 0) & (shape < math.inf)
        none, whole = p < 2.0**-1022, tf.equal(p, 1)
        self.low, self.high = tf.where(is_upper, whole, none), tf.where(is_upper, none, whole)
        self.invalid = ~is_valid

    def inside(self, x: tf.Tensor, stand_in: float) -> tf.Tensor:
        return replace_where(self.low | self.high | self.invalid, x, stand_in)

    def placed(self, x: tf.Tensor, low: tf.Tensor | float, high: tf.Tensor | float) -> tf.Tensor:
        low, high = (tf.convert_to_tensor(end, x.dtype) for end in (low, high))
        ended = tf.where(self.low, low, tf.where(self.high, high, x))
        return replace_where(self.invalid, ended, math.nan)

    def coordinate(self, t: tf.Tensor) -> tf.Tensor:
        return self.placed(t, -2 * EDGE, 2 * EDGE)


def log_density_at_end(shape: tf.Tensor, at_one: tf.Tensor) -> tf.Tensor:
    """For a density that goes as a power `shape − 1` of the distance to the end."""
    return replace_where(shape > 1, keep_where(shape >= 1, at_one, math.inf), -math.inf)


class Quantile:
    """`kernel(*shapes, p)` gives x, t and log f(x) in float64, for float32 or float64 arguments."""

    def __init__(
        self,
        family: type[Family],
        kernel: Callable[..., Tensors],
        shapes: Tensors,
        p: tf.Tensor,
        is_upper: bool = False,
    ) -> None:
        self._inputs = [tf.cast(x, tf.float64) for x in (*shapes, p)]
        with _internals.stop_recording():
            self._inputs += kernel(*shapes, p)
        self._dtype, self._equation = p.dtype, _Equation(family, len(shapes), p.dtype, is_upper)

    def value(self) -> tf.Tensor:
        return tf.cast(self._equation.tied(_X, *self._inputs), self._dtype)

    def partials(self) -> list[Partial]:
        """Those of the value, in each shape and in p."""
        wide = filter(None, self._equation.partials(_X, *self._inputs))
        return [lambda g, f=f: tf.cast(f(tf.cast(g, tf.float64)), self._dtype) for f in wide]


class _Equation(NamedTuple):
    """F(θ, x) = p, with so many `shapes` in θ."""

    family: type[Family]
    shapes: int
    dtype: tf.DType
    is_upper: bool

    def tied(self, which: int, *inputs: tf.Tensor) -> tf.Tensor:
        """One of the three values that end the inputs, as a function of those before them."""
        value = lambda *inputs: tf.identity(inputs[self.shapes + 1 + which])
        return elementwise_primitive(value, functools.partial(self.partials, which))(*inputs)

    def partials(self, which: int, *inputs: tf.Tensor) -> list[Callable[..., tf.Tensor] | None]:
        known = functools.cache(lambda which: self.tied(which, *inputs))
        here = functools.cache(lambda: self.family(inputs[: self.shapes], known(_T), self.dtype))

        def in_shape(index: int) -> tf.Tensor:
            shift = here().shift(index)
            if which == _X:
                return here().stretch(known(_X)) * shift
            return shift if which == _T else here().score(index) + here().drift() * shift

        def in_p() -> tf.Tensor:
            log_slope = -known(_LOG_DENSITY) - (0 if which == _X else here().log_stretch())
            slope = -tf.exp(log_slope) if self.is_upper else tf.exp(log_slope)
            return times(here().drift(), slope) if which == _LOG_DENSITY else slope

        in_shapes = (lambda g, i=i: times(in_shape(i), g) for i in range(self.shapes))
        return [*in_shapes, lambda g: times(in_p(), g), None, None, None]
