"""The derivatives of every traced tensor along one direction, each computed when first asked for.

Linear ops act on each derivative, and products follow Leibniz's rule. Any other op has y′ = T(x′)
for a map T that its gradient rule gives. The rule's ops join the trace, and y⁽ᵏ⁾ is the (k − 1)-th
derivative of their result. For tanh, y′ = (1 − y²) x′ thus becomes the classical recurrence, at a
cost of k² products (Griewank and Walther, "Evaluating Derivatives", chapter 13). Nothing is
approximated: the error is that of rounding.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.structures import is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.steps import Step, may_vary, post_order, runs_functions
from tfgrads._core.primitives.attach import localize
from tfgrads._core.rules import registry
from tfgrads._core.tensors.selection import filled_like
from tfgrads._internals import gradient_entries, is_taped, serial_number
from tfgrads._transforms.taylor.terms import Derivatives, Term, as_term, total

_EXACT_WEIGHTS = (0.5, 1, 2)  # These change no rounding, wherever they are multiplied in.


class Opaque(Exception):
    """A step that no series passes through: Python code, or control flow with an effect."""


@dataclasses.dataclass(frozen=True)
class Expansion:
    """The k-th derivatives of a step's outputs, `at(k)`, which reads those of `needs`."""

    needs: Sequence[tf.Tensor]
    at: Callable[[int], Sequence[Term | None]]


class Series:
    """Derivatives along `tangents`. Use it while the trace is resumed. `expand` knows the steps.

    Attributes:
        highest: the highest order that will be asked for.
        linear_only: refuse a user's rule, which need not be linear in its upstream gradient.
        seen: the output of each elementwise step, by what it computes. Rules bring the same
            steps up again and again, as sine and cosine do.
    """

    def __init__(
        self,
        trace: Trace,
        tangents: Sequence[Any],
        expand: Callable[["Series", Step], Expansion],
        linear_only: bool,
        highest: int = 1,
    ) -> None:
        self._trace, self.expand, self.linear_only = trace, expand, linear_only
        self.tangents, self.maker, self.highest = tangents, trace.maker, highest
        self.seen: dict[Hashable, tf.Tensor] = {}
        self._start = serial_number(tf.constant(0))
        self._known: dict[tuple[int, int], Term | None] = {}
        self._values: dict[tuple[float, int], tuple[Term, tf.Tensor]] = {}
        self._varies: dict[int, bool] = {}
        self._expansions: dict[Step, Expansion] = {}
        self._given: dict[int, tuple[tf.Tensor, Derivatives]] = {}
        self._ones: dict[int, tf.Tensor] = {}
        for x, v in zip(trace.inputs, tangents, strict=True):
            if v is not None:
                self._seed(x.handle if isinstance(x, tf.Variable) else x, v)

    def along(self, tangents: Sequence[Any], expand: Callable[..., Expansion]) -> "Series":
        """The same trace's first derivatives along another direction."""
        return Series(self._trace, tangents, expand, self.linear_only)

    def is_original(self, x: tf.Tensor) -> bool:
        """Whether the function made x, and not a rule for this series."""
        return serial_number(x) < self._start

    def is_used(self, x: tf.Tensor) -> bool:
        if tf.is_symbolic_tensor(x):
            return bool(x.consumers())
        return any(x is y for step in self._trace.steps for y in step.inputs)

    def derivative(self, x: tf.Tensor, k: int) -> tf.Tensor | None:
        """The k-th derivative of x, or None for zero."""
        term = self.term(x, k) if k else as_term(x)
        if term is None:
            return None
        key = term.weight, id(term.tensor)
        if key not in self._values:
            self._values[key] = term, term.value()
        return self._values[key][1]

    def term(self, x: tf.Tensor, k: int) -> Term | None:
        if k == 0:
            return self._without_weights(x)
        if id(x) in self._given:
            return self._given[id(x)][1](k)
        if not self.varies(x):
            return None
        if (id(x), k) not in self._known:
            missing = lambda step: self._missing(self._expansion(step).needs, k)
            for step in post_order(self._missing([x], k), missing):
                for y, term in zip(step.outputs, self._expansion(step).at(k), strict=True):
                    if self._trace.maker(y) is step:
                        self._known.setdefault((id(y), k), term)
        return self._known[id(x), k]

    def of(self, x: tf.Tensor, shift: int = 0) -> Derivatives:
        return lambda k: self.term(x, k + shift)

    def varies(self, x: tf.Tensor) -> bool:
        """Whether a path of differentiable steps leads to x from a tensor with a tangent."""
        for y in post_order([x], self._sources) if id(x) not in self._varies else ():
            if id(y) not in self._varies:
                self._varies[id(y)] = any(self._varies[id(z)] for z in self._sources(y))
        return self._varies[id(x)]

    def give(self, x: tf.Tensor, derivatives: Derivatives) -> None:
        self._given[id(x)], self._varies[id(x)] = (x, derivatives), True

    def ones_like(self, y: tf.Tensor) -> tf.Tensor:
        """Ones, whose products with what varies in the same shape are never computed."""
        ones = filled_like(localize(y), 1)
        self._ones[id(ones)] = ones
        return ones

    def weight_of(self, x: tf.Tensor) -> float | None:
        """The number that fills x, if it is made of `ones_like` and a rule's own constants.

        An older constant may be one that a tape watches.
        """
        if id(x) in self._ones:
            return 1
        step = self._plain_maker(x) if serial_number(x) > self._start else None
        if step is None or self.varies(x) or not x.dtype.is_floating:
            return None
        if step.type == "Const" and x.shape.rank == 0:
            number = float(tf.get_static_value(x))
            return number if abs(number) in _EXACT_WEIGHTS else None
        if step.type not in ("Mul", "MulNoNan"):
            return None
        left, right = map(self.weight_of, step.inputs)
        return left and right and left * right

    def weighted_operand(self, step: Step) -> Term | None:
        """The input of which a step's output is a known multiple, if there is one."""
        if step.type == "Neg":
            return Term(-1, step.inputs[0])
        for x, y in (step.inputs, step.inputs[::-1]) if step.type in ("Mul", "MulNoNan") else ():
            if self.varies(x) and (weight := self.weight_of(y)):
                return Term(weight, x)
        return None

    def _without_weights(self, x: tf.Tensor) -> Term:
        """x as a multiple of the tensor that a chain of negations and doublings began with."""
        weight: float = 1
        while id(x) not in self._given and (step := self._plain_maker(x)):
            if not (operand := self.weighted_operand(step)):
                break
            weight, x = weight * operand.weight, operand.tensor
        return Term(weight, x)

    def _plain_maker(self, x: tf.Tensor) -> Step | None:
        step = self._trace.maker(x)
        return step if step and step.type and not registry.is_overridden(step.type) else None

    def _seed(self, x: tf.Tensor, v: tf.Tensor) -> None:
        tangent = total([Term(1, v), self.term(x, 1) if id(x) in self._given else None])
        self.give(x, lambda k: tangent if k == 1 else None)

    def _sources(self, y: tf.Tensor) -> Sequence[tf.Tensor]:
        if not may_vary(y) or id(y) in self._varies:
            return ()
        step = self._trace.maker(y)
        if step is None and is_differentiable(y) and self._trace.is_within(y) and is_taped(y):
            raise Opaque("an op that is hidden from callbacks")
        return () if step is None or _has_zero_gradient(step.type) else step.inputs

    def _missing(self, tensors: Sequence[tf.Tensor], k: int) -> list[Any]:
        wanted = [x for x in tensors if id(x) not in self._given and self.varies(x)]
        return [self._trace.maker(x) for x in wanted if (id(x), k) not in self._known]

    def _expansion(self, step: Step) -> Expansion:
        if step not in self._expansions:
            self._expansions[step] = self.expand(self, step)
        return self._expansions[step]


def _has_zero_gradient(op_type: str) -> bool:
    is_registered = op_type in gradient_entries() and not runs_functions(op_type)
    return is_registered and registry.lookup(op_type) is None
