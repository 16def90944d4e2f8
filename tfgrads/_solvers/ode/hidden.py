"""Detecting a jump that no switch shows, where a derivative would lose the change in its time."""

import math
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.loops import integer, loop
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import limits, max_norm
from tfgrads._solvers.ode.method import Field


def has_jump(
    field: Field, times: list[tf.Tensor], states: list[tf.Tensor], negligible: tf.Tensor
) -> tf.Tensor:
    """Whether the field jumps on the line between two points, by over `negligible` in an entry.

    The line is halved again and again, around its largest second difference. That falls fourfold
    each time where the field is smooth, twofold at a kink, and not at all at a jump.
    """
    (t, t_next), (y, y_next) = times, states
    share = limits(y)[0] ** 0.4

    def at(x: Any) -> tf.Tensor:
        return field(t + x * (t_next - t), y + tf.cast(x, y.dtype) * (y_next - y))

    values = shaped_like(tf.stack([field(t, y), at(0.5), field(t_next, y_next)]), tf.stack([y] * 3))
    allowed = negligible + share * tf.reduce_max(tf.abs(values), 0)

    def halved(_: Any, count: Any, start: Any, width: Any, values: tf.Tensor) -> Any:
        quarters = [at(start + x * width) for x in (0.25, 0.75)]
        five = tf.stack([values[0], quarters[0], values[1], quarters[1], values[2]])
        bends = finite_part(tf.abs(five[:3] - 2 * five[1:4] + five[2:]) / allowed)
        worst = tf.argmax(tf.reduce_max(bends, [1, 2]), output_type=tf.int32)
        kept = shaped_like(tf.gather(five, worst + tf.range(3)), values)
        return (
            max_norm(bends),
            count + 1,
            start + tf.cast(worst, t.dtype) * width / 4,
            width / 2,
            kept,
        )

    # The root of a distance falls too, if slowly.
    most = int(-2 * math.log2(share)) + 8
    one = tf.ones([], t.dtype)
    start = tf.constant(2, y.dtype), integer(0), 0 * one, one, values
    return loop(lambda bend, count, *_: (bend > 1) & (count < most), halved, *start)[0] > 1
