"""One step of the explicit pair of orders 5 and 4 of Dormand and Prince (1980).

Its interpolant has order 4 (Hairer, Nørsett and Wanner, Solving ODEs I, section II.6).
"""

from typing import Any, NamedTuple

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
# Where f is resolved, h times its gap from the piece's slope is under so many errors.
DEFECT = 30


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
        elapsed, share = self._progress(time)
        return self.y + elapsed * (self.mean_slope + (1 - share) * self._bend(share)[0])

    def slope_at(self, time: tf.Tensor) -> tf.Tensor:
        share = self._progress(time)[1]
        bend, turn = self._bend(share)
        rise = turn - share * self.bulge
        return self.mean_slope + (1 - 2 * share) * bend + share * (1 - share) * rise

    def _progress(self, time: tf.Tensor) -> list[tf.Tensor]:
        share = tf.math.divide_no_nan(time - self.t, self.t_next - self.t)
        return [tf.cast(x, self.y.dtype) for x in (time - self.t, share)]

    def _bend(self, share: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        first, mean, last = self.first_slope, self.mean_slope, self.last_slope
        turn = 2 * mean - first - last + (1 - share) * self.bulge
        return first - mean + share * turn, turn


def step(field: Field, t: tf.Tensor, t_next: tf.Tensor, y: tf.Tensor, slope: Any) -> Trial:
    """From y at t to t_next. `slope` is the field at the start, or ()."""
    h, slopes = tf.cast(t_next - t, y.dtype), [slope if tf.is_tensor(slope) else field(t, y)]
    for share, weights in _STAGES:
        slopes.append(field(time_at(share, t, t_next), y + h * combine(weights, slopes)))
    mean = combine(_MEAN, slopes)
    y_next = y + h * mean
    slopes.append(field(t_next, y_next))
    piece = Piece(t, t_next, y, slopes[0], mean, slopes[-1], combine(_BULGE, slopes))
    return Trial(y_next, h * combine(_ERROR, slopes), slopes[-1], piece)
