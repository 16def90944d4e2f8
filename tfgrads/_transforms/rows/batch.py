"""Running the ops of one traced row for a chunk of rows.

A sum over the rows is moved up through linear ops, which then run once and not once per row
(Dangel et al., "Collapsing Taylor mode automatic differentiation", 2025). For second directional
derivatives this gives the forward Laplacian.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._transforms.kinds import (
    FUSED_GRADIENTS,
    factor_places,
    is_elementwise,
    linear_places,
)
from tfgrads._transforms.rows import layout, products  # noqa: F401
from tfgrads._transforms.rows.plan import Plan
from tfgrads._transforms.rows.stack import STACKING_RULES, Stack, StackingRule, repeated
from tfgrads._transforms.steps import Step, post_order

Shared = Callable[[tf.Tensor], tf.Tensor]
_MULTIPLY = ("Mul", "MulNoNan")


class Batch:
    """The tensors of a plan in the rows `indices`. `shared` gives those that do not vary."""

    def __init__(self, plan: Plan, indices: Stack, shared: Shared) -> None:
        self._plan, self._indices, self._shared = plan, indices, shared
        self._stacks: dict[int, Stack] = {id(plan.index): indices}
        self._totals: dict[int, tf.Tensor] = {}

    def stacked(self, x: tf.Tensor) -> tf.Tensor:
        return repeated(self._operand(x), self._indices.count)

    def total(self, x: tf.Tensor) -> tf.Tensor:
        """The sum of x over the rows."""
        for y in post_order([x], lambda y: [y.op.inputs[i] for i in self._summed_places(y)]):
            if id(y) not in self._totals:
                self._totals[id(y)] = self._total(y)
        return self._totals[id(x)]

    def _operand(self, x: tf.Tensor) -> Any:
        if not self._plan.varies(x):
            return self._shared(x)
        if id(x) not in self._stacks:
            for op in post_order([x.op], self._missing):
                step = Step.of(op)
                results = self._run(step, [self._operand(x) for x in step.inputs])
                self._stacks.update(zip(map(id, step.outputs), results, strict=True))
        return self._stacks[id(x)]

    def _missing(self, op: tf.Operation) -> list[tf.Operation]:
        return [x.op for x in op.inputs if self._plan.varies(x) and id(x) not in self._stacks]

    def _run(self, step: Step, operands: list[Any]) -> list[Stack]:
        count = self._indices.count
        if step.type == "IdentityN":
            results = [x if isinstance(x, Stack) else repeated(x, count) for x in operands]
        else:
            rule = rule_of(step)
            result = rule(step, *operands) if rule else None
            results = self._mapped(step, operands) if result is None else [result]
        return [_as_stack(x, y) for x, y in zip(results, step.outputs, strict=True)]

    def _mapped(self, step: Step, operands: list[Any]) -> list[tf.Tensor]:
        places = [i for i, x in enumerate(operands) if isinstance(x, Stack)]

        def row(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            given = dict(zip(places, values, strict=False))
            results = step.run([given.get(i, x) for i, x in enumerate(operands)])
            for result, y in zip(results, step.outputs, strict=True):
                result.set_shape(y.shape)
            return results

        stacks = [operands[i].values for i in places] or [self._indices.values]
        return tf.vectorized_map(tf.autograph.experimental.do_not_convert(row), stacks, warn=False)

    def _summed_places(self, y: tf.Tensor) -> Sequence[int]:
        """The inputs whose totals give that of y."""
        if not self._plan.varies(y) or id(y) in self._totals or y is self._plan.index:
            return ()
        step = Step(y.op.type, y.op.inputs, (), {})
        varying = [i for i, x in enumerate(step.inputs) if self._plan.varies(x)]
        if set(varying) <= set(linear_places(step)) and not _leaves_floats(y):
            return linear_places(step)
        alone = [*factor_places(step), FUSED_GRADIENTS.get(step.type)]
        alone += [0] * (step.type == "RealDiv")
        return varying if len(varying) == 1 and varying[0] in alone else ()

    def _total(self, y: tf.Tensor) -> tf.Tensor:
        if not self._plan.varies(y):
            return tf.multiply(self._shared(y), tf.cast(self._indices.count, y.dtype))
        if places := self._summed_places(y):
            inputs = enumerate(y.op.inputs)
            totals = [self._totals[id(x)] if i in places else self._shared(x) for i, x in inputs]
            return Step.of(y.op).run(totals)[y.value_index]
        if y.op.type in _MULTIPLY:
            total = self._total_of_product(y)
        else:
            total = tf.reduce_sum(self._operand(y).compact, 0)
        return total if y.shape.is_compatible_with(total.shape) else tf.broadcast_to(total, y.shape)

    def _total_of_product(self, y: tf.Tensor) -> tf.Tensor:
        """Σ (a u)(b w) as a b Σ u w, for factors a and b that the rows share."""
        cores, scalings = [], []
        for x in y.op.inputs:
            while x.op.type in _MULTIPLY and (places := self._summed_places(x)):
                scalings.append((x.op, places[0]))
                x = x.op.inputs[places[0]]
            cores.append(self._operand(x))
        rank, compact = y.shape.rank, y.shape.is_fully_defined()
        terms = Step.of(y.op).run([x.of_rank(rank, compact=compact) for x in cores])[0]
        total = tf.reduce_sum(terms, 0)
        for op, place in scalings:
            factors = [total if i == place else self._shared(x) for i, x in enumerate(op.inputs)]
            [total] = Step.of(op).run(factors)
        return total


def rule_of(step: Step | tf.Operation) -> StackingRule | None:
    return STACKING_RULES.get(step.type, layout.elementwise if is_elementwise(step) else None)


def _leaves_floats(y: tf.Tensor) -> bool:
    """A cast to or from integers is not linear."""
    tensors = (y, y.op.inputs[0]) if y.op.type == "Cast" else (y,)
    return not all(x.dtype.is_floating or x.dtype.is_complex for x in tensors)


def _as_stack(result: Stack | tf.Tensor, like: tf.Tensor) -> Stack:
    stack = result if isinstance(result, Stack) else Stack(result, like.shape)
    if stack.is_full and not tf.executing_eagerly():
        stack.compact.set_shape([None, *like.shape])
    return stack
