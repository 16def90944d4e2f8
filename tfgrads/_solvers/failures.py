"""How a solve can fail, and how the caller hears of it."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._core.primitives.batched import without_gradient
from tfgrads._core.tensors.loops import integer
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.selection import keep_where


class Cause(enum.Enum):
    NONE = ""
    VARIABLE_CHANGED = "a variable that the function reads was assigned between solve and gradient"
    NOT_FINITE = "the function or the state became NaN or infinite"
    # Differential equations.
    UNSORTED = (
        "times is unsorted or not finite (it must only rise or only fall), "
        "or the time of a jump or an impulse is NaN"
    )
    BLOW_UP = (
        "the solution blows up, or the tolerances are too tight for the dtype: "
        "the step size underflowed"
    )
    TOO_MANY_STEPS = "too many steps: raise max_steps or the tolerances"
    MAYBE_STIFF = f'{TOO_MANY_STEPS}, or if f is stiff use method="stiff"'
    BLURRED = (
        "the state's dtype is too coarse for these times, and f does not take a float64 t: "
        "let it, or count the time from the start"
    )
    DRIFT = "the state drifted from the forward solution: add more times to restart it from"
    CHATTERING = (
        "a switch of f is chattering, as the state is pushed back to it from both sides: "
        "smooth the switch, or give f the slope along it"
    )
    TANGLED = (
        "two switches of f in the state are met at once and one stops the other, so there is no "
        "derivative: if they are the same switch, write one comparison for both"
    )
    HIDDEN_JUMP = (
        "f or its derivative has a jump that cannot be located, as it comes from Python code that "
        "cannot be traced, a loop, or an op such as argmax: write the switch as a comparison in "
        "an f that tf.function can trace, or if it is at a known time, list that in jumps"
    )
    TIED_JUMPS = (
        "jumps holds equal times, whose derivatives can be told apart only if f shows its "
        "switches: write them as comparisons outside any loop, in an f that tf.function can trace"
    )
    # Roots.
    NO_CONVERGENCE = "no convergence within max_steps: raise it or the tolerances, or start closer"
    STALLED = (
        "no convergence, as no step lowers the residual: there is no root nearby, "
        "or the tolerances are too tight for the dtype"
    )
    NO_SIGN_CHANGE = "no sign change: f has the same sign at both ends of the bracket"
    DISCONTINUOUS = "f changes sign at a pole or a jump, where the residual is not small"
    NOT_A_ROOT = (
        "the residual is not small: a Newton step would move the solution by more than rtol and "
        "atol allow"
    )
    SINGULAR = "the Jacobian is singular, not finite, or too ill-conditioned for the dtype"
    UNSOLVED = (
        "the Jacobian is singular, not finite, or too ill-conditioned for an iterative solve, "
        "which matrix_free=False does without"
    )
    NOT_ELEMENTWISE = "with a bracket, each entry of f must depend on the same entry of x alone"

    @property
    def code(self) -> tf.Tensor:
        return integer(list(Cause).index(self))

    def unless(self, condition: tf.Tensor, otherwise: tf.Tensor | None = None) -> tf.Tensor:
        """This cause's code, but where the condition holds `otherwise`, by default no failure."""
        return tf.where(condition, Cause.NONE.code if otherwise is None else otherwise, self.code)


def first_of(cause: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """The first of two codes, unless that is no failure."""
    return tf.where(cause > 0, cause, other)


class Outcome(NamedTuple):
    """The code of a `Cause`, and a number that says how far the solve got."""

    cause: tf.Tensor
    figure: tf.Tensor

    @property
    def succeeded(self) -> tf.Tensor:
        return tf.equal(self.cause, Cause.NONE.code)


class Reporter(NamedTuple):
    """Words a failure: "{stage} failed: {cause}. {label} {figure}"."""

    stage: str
    label: str

    def enforce(self, outcome: Outcome, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Raise for a failure. XLA cannot, so there the results turn NaN.

        An outcome may have an entry for each entry of the results.
        """
        if tf.executing_eagerly():
            codes, figures = (np.ravel(x) for x in outcome)
            for index in codes.nonzero()[0][:1]:
                message = f"{self._messages[codes[index]]} {figures[index]:.12g}"
                raise tf.errors.InvalidArgumentError(None, None, message)
            return list(results)
        assertions = []
        if not is_compiling():
            code = tf.maximum(tf.reduce_max(outcome.cause), 0)
            figure = tf.reduce_max(keep_where(tf.equal(outcome.cause, code), outcome[1], -math.inf))
            data = [tf.gather(self._messages, code), figure]
            assertions.append(tf.raw_ops.Assert(condition=tf.equal(code, 0), data=data))
        with tf.control_dependencies(assertions):
            return nan_unless(outcome.succeeded, results)

    def if_unchanged(
        self, closure: Closure, values: Sequence[tf.Tensor], compute: Callable[[], Any]
    ) -> list[tf.Tensor]:
        """A derivative calls the closure again, so its variables must still hold these values."""
        if not closure.trainable_places:
            return compute()
        outcome = Outcome(Cause.VARIABLE_CHANGED.unless(closure.holds(values)), tf.zeros([]))
        reporter = self._replace(label="Assign it afterwards. Steps taken:")
        checked = reporter.enforce(outcome, outcome[1:])
        with tf.control_dependencies(checked):
            return nan_unless(outcome.succeeded, compute())

    @property
    def _messages(self) -> list[str]:
        return [f"{self.stage} failed: {cause.value}. {self.label}" for cause in Cause]


def nan_unless(condition: tf.Tensor, results: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    factor = tf.where(condition, tf.ones([]), tf.constant(math.nan, tf.float32))
    return [x * tf.cast(factor, x.dtype) for x in results]


def only_by_rule(x: tf.Tensor, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """A solution, whose gradient raises if its rule is lost, and does not follow the iterations."""
    if tf.executing_eagerly():
        return x
    message = "tf.vectorized_map drops a solver's rule: import tfgrads.register, or use tf.map_fn"
    return without_gradient(tf.identity_n([x, *inputs])[0], message)
