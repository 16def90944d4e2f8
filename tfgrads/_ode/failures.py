"""How a solve can fail, and how the caller hears of it."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.xla import is_compiling


class Cause(enum.IntEnum):
    NONE = 0
    UNSORTED = 1
    NOT_FINITE = 2
    BLOW_UP = 3
    TOO_MANY_STEPS = 4
    DRIFT = 5
    VARIABLE_CHANGED = 6


_MESSAGES = {
    Cause.UNSORTED: "times is unsorted or not finite: it must only rise or only fall",
    Cause.NOT_FINITE: "f or the state became NaN or infinite",
    Cause.BLOW_UP: (
        "the solution blows up, or the tolerances are too tight for the dtype: "
        "the step size underflowed"
    ),
    Cause.TOO_MANY_STEPS: "too many steps: raise max_steps or the tolerances, unless f is stiff",
    Cause.DRIFT: "the state drifted from the forward solution: add more times to restart it from",
    Cause.VARIABLE_CHANGED: "a variable that f reads was assigned between solve and gradient",
}


class Outcome(NamedTuple):
    """A `Cause`, and the time that the solve had reached."""

    cause: tf.Tensor
    time: tf.Tensor

    @property
    def succeeded(self) -> tf.Tensor:
        return tf.equal(self.cause, Cause.NONE.value)


def cause_unless(condition: tf.Tensor, cause: Cause, otherwise: Any = Cause.NONE.value) -> Any:
    return tf.where(condition, otherwise, cause.value)


def enforce(
    outcome: Outcome, causes: Sequence[Cause], results: Sequence[tf.Tensor], stage: str = "odeint"
) -> list[tf.Tensor]:
    """Raise for a failure with one of these causes. XLA cannot, so there the results turn NaN."""
    if tf.executing_eagerly():
        if not outcome.succeeded:
            message = _message(stage, Cause(int(outcome.cause)))
            raise tf.errors.InvalidArgumentError(None, None, f"{message} {outcome.time:.9g}")
        return list(results)
    assertions = [
        tf.raw_ops.Assert(
            condition=tf.not_equal(outcome.cause, cause.value),
            data=[_message(stage, cause), outcome.time],
        )
        for cause in ([] if is_compiling() else causes)
    ]
    with tf.control_dependencies(assertions):
        return nan_unless(outcome.succeeded, results)


def nan_unless(condition: tf.Tensor, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    factor = tf.where(condition, 1.0, math.nan)
    return [x * tf.cast(factor, x.dtype) for x in results]


def _message(stage: str, cause: Cause) -> str:
    return f"{stage} failed: {_MESSAGES[cause]}. The time reached is t ="
