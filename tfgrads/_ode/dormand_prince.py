"""One step of the Dormand–Prince pair of orders 5 and 4, and its interpolant of order 4."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

Field = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
)
_MEAN = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_BULGE = (
    -12715105075 / 11282082432,
    0,
    87487479700 / 32700410799,
    -10690763975 / 1880347072,
    701980252875 / 199316789632,
    -1453857185 / 822651844,
    69997945 / 29380423,
)
# On y′ = λy, a step's estimated relative error is this multiple of (λh)⁵.
LINEAR_ERROR = 97 / 120000


class Piece(NamedTuple):
    """The quartic that follows the solution from `y` at time `t` for a time `h`."""

    t: tf.Tensor
    h: tf.Tensor
    y: tf.Tensor
    first_slope: tf.Tensor
    mean_slope: tf.Tensor
    last_slope: tf.Tensor
    bulge: tf.Tensor

    def at(self, time: tf.Tensor) -> tf.Tensor:
        t, h, y, first, mean, last, bulge = self
        elapsed, one, is_instant = time - t, tf.ones_like(h), tf.equal(h, 0)
        share = tf.where(is_instant, one, elapsed / tf.where(is_instant, one, h))
        rest = 1 - share
        bend = first - mean + share * (2 * mean - first - last + rest * bulge)
        return y + elapsed * (mean + rest * bend)


class Step:
    """The step from `y` at `t`, where the field is `slope`, to `t_next`."""

    def __init__(
        self, field: Field, t: tf.Tensor, t_next: tf.Tensor, y: tf.Tensor, slope: tf.Tensor
    ) -> None:
        h, slopes = t_next - t, [slope]
        for share, weights in _STAGES:
            # Rounding must not carry the field past the last time that it is defined for.
            time = t_next if share == 1 else t + share * h
            slopes.append(field(time, y + h * _combine(weights, slopes)))
        self._start, self._mean = (t, h, y, slope), _combine(_MEAN, slopes)
        self._slopes, self._h = slopes, h
        self.y = y + h * self._mean

    def error(self, last_slope: tf.Tensor) -> tf.Tensor:
        return self._h * _combine(_ERROR, [*self._slopes, last_slope])

    def piece(self, last_slope: tf.Tensor) -> Piece:
        bulge = _combine(_BULGE, [*self._slopes, last_slope])
        return Piece(*self._start, self._mean, last_slope, bulge)


def _combine(weights: Sequence[float], slopes: Sequence[tf.Tensor]) -> tf.Tensor:
    terms = [tf.raw_ops.Mul(x=k, y=w) for w, k in zip(weights, slopes, strict=True) if w]
    return terms[0] if len(terms) == 1 else tf.raw_ops.AddN(inputs=terms)
