"""One step of the explicit pair of orders 5 and 4 of Dormand and Prince (1980).

Its interpolant has order 4 (Hairer, Nørsett and Wanner, Solving ODEs I, section II.6).
"""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tfgrads._solvers.ode.method import Field, Trial, combine, time_at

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
    """The quartic that follows the solution from `y` at time `t` to `t_next`."""

    t: tf.Tensor
    t_next: tf.Tensor
    y: tf.Tensor
    first_slope: tf.Tensor
    mean_slope: tf.Tensor
    last_slope: tf.Tensor
    bulge: tf.Tensor

    def at(self, time: tf.Tensor) -> tf.Tensor:
        t, t_next, y, first, mean, last, bulge = self
        elapsed, one, is_instant = time - t, tf.ones_like(t), tf.equal(t, t_next)
        share = tf.where(is_instant, one, elapsed / tf.where(is_instant, one, t_next - t))
        elapsed, share = tf.cast(elapsed, y.dtype), tf.cast(share, y.dtype)
        rest = 1 - share
        bend = first - mean + share * (2 * mean - first - last + rest * bulge)
        return y + elapsed * (mean + rest * bend)


def step(
    field: Field, t: tf.Tensor, t_next: tf.Tensor, y: tf.Tensor, slope: Sequence[tf.Tensor]
) -> Trial:
    """From y at t to t_next. `slope` holds the field at the start, or is empty."""
    h, slopes = tf.cast(t_next - t, y.dtype), list(slope) or [field(t, y)]
    for share, weights in _STAGES:
        slopes.append(field(time_at(share, t, t_next), y + h * combine(weights, slopes)))
    mean = combine(_MEAN, slopes)
    y_next = y + h * mean
    slopes.append(field(t_next, y_next))
    piece = Piece(t, t_next, y, slopes[0], mean, slopes[-1], combine(_BULGE, slopes))
    return Trial([y_next], [h * combine(_ERROR, slopes)], slopes[-1:], list(piece), [])
