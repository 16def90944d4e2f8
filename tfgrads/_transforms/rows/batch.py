"""Running the ops of one traced row for a chunk of rows.

A sum over the rows is moved up through linear ops, which then run once and not once per row
(Dangel et al., "Collapsing Taylor mode automatic differentiation", 2025). For second directional
derivatives this gives the forward Laplacian.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.trace import Rerun
from tfgrads._core.ops.stack import HIGHEST_RANK, Stack, repeated, vary_only
from tfgrads._core.ops.stacking import as_stacks, at_once
from tfgrads._core.ops.steps import Step, functions_in, post_order
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._transforms.rows import loop
from tfgrads._transforms.rows.plan import CannotVectorize, Plan

Shared = Callable[[tf.Tensor], tf.Tensor]
_MULTIPLY = ("Mul", "MulNoNan")
_MOST_COPIES = 64  # Of one op, in a graph that XLA does not compile.


class Batch:
    """The tensors of a plan in the rows `indices`. `shared` gives those that do not vary."""

    def __init__(self, plan: Plan, indices: Stack, shared: Shared, most_copies: float) -> None:
        self._plan, self._indices, self._shared = plan, indices, shared
        self._totals: dict[int, tf.Tensor] = {}
        kept = [(x, shared(x)) for x in plan.shared]
        self._operand = plan.rerun([indices], kept, _InAllRows(indices, most_copies))
        for x in plan.measured:  # What can be stacked has one shape in all the rows.
            self._operand(x)

    def stacked(self, x: tf.Tensor) -> tf.Tensor:
        return repeated(self._operand(x), self._indices.count)

    def total(self, x: tf.Tensor) -> tf.Tensor:
        """The sum of x over the rows."""
        for y in post_order([x], lambda y: [y.op.inputs[i] for i in self._summed_places(y)]):
            if id(y) not in self._totals:
                self._totals[id(y)] = self._total(y)
        return self._totals[id(x)]

    def _stack(self, x: tf.Tensor) -> Stack:
        """One output of a call may turn out to be shared, though others vary."""
        found = self._operand(x)
        return found if isinstance(found, Stack) else Stack(self.stacked(x), x.shape)

    def _summed_places(self, y: tf.Tensor) -> Sequence[int]:
        """The inputs whose totals give that of y."""
        if not self._plan.varies(y) or id(y) in self._totals or y is self._plan.index:
            return ()
        step = Step(y.op.type, y.op.inputs, ())
        varying = [i for i, x in enumerate(step.inputs) if self._plan.varies(x)]
        if set(varying) <= set(step.linear_places) and not _leaves_floats(y):
            return step.linear_places
        alone = [*step.record.factors, step.record.fused]
        return varying if len(varying) == 1 and varying[0] in alone and y.value_index == 0 else ()

    def _total(self, y: tf.Tensor) -> tf.Tensor:
        if not self._plan.varies(y):
            return tf.multiply(self._shared(y), tf.cast(self._indices.count, y.dtype))
        if places := self._summed_places(y):
            inputs = enumerate(y.op.inputs)
            totals = [self._totals[id(x)] if i in places else self._shared(x) for i, x in inputs]
            return Step.of(y.op).run(totals)[y.value_index]
        if y.op.type in _MULTIPLY and y.shape.rank is not None and y.shape.rank < HIGHEST_RANK:
            total = self._total_of_product(y)
        else:
            total = tf.reduce_sum(self._stack(y).compact, 0)
        return total if y.shape.is_compatible_with(total.shape) else tf.broadcast_to(total, y.shape)

    def _total_of_product(self, y: tf.Tensor) -> tf.Tensor:
        """Σ (a u)(b w) as a b Σ u w, for factors a and b that the rows share."""
        cores, scalings = [], []
        for x in y.op.inputs:
            while x.op.type in _MULTIPLY and (places := self._summed_places(x)):
                scalings.append((x.op, places[0]))
                x = x.op.inputs[places[0]]
            cores.append(self._stack(x))
        rank, compact = y.shape.rank, y.shape.is_fully_defined()
        terms = Step.of(y.op).run([x.of_rank(rank, compact=compact) for x in cores])[0]
        total = tf.reduce_sum(terms, 0)
        for op, place in scalings:
            factors = [total if i == place else self._shared(x) for i, x in enumerate(op.inputs)]
            [total] = Step.of(op).run(factors)
        return total


class _InAllRows:
    """Runs a step on stacks. One with no way to stack is copied for up to `most_copies` rows."""

    def __init__(self, indices: Stack, most_copies: float) -> None:
        self._indices = indices
        self._most_copies = most_copies if is_compiling() else max(most_copies, _MOST_COPIES)

    def __call__(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        if step.type == "IdentityN":
            return operands
        if functions_in(step.op):
            return self._inside(step, operands)
        if step.record.draws:
            operands = [*operands, self._indices]
        elif step.record.reads_only_shape or vary_only(operands, ()):
            return step.run([x.values[0] if isinstance(x, Stack) else x for x in operands])
        _require_arrays(step)
        return at_once(step, operands) or self._one_by_one(step, operands)

    def _inside(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        """A call, or a conditional that takes the same branch in every row, op by op."""
        bodies = [function.graph for function in functions_in(step.op)]

        def through(body: Any, arguments: list[Any]) -> list[Any]:
            rerun = Rerun(zip(body.inputs, arguments, strict=True), self)
            # Differentiating a function appends to the outputs of its graph.
            return list(map(rerun, body.outputs[: len(step.outputs)]))

        def in_all_rows(body: Any, arguments: list[Any]) -> Callable[[], list[tf.Tensor]]:
            return lambda: [repeated(y, self._indices.count) for y in through(body, arguments)]

        is_stacked = [isinstance(x, Stack) for x in operands]
        if any(is_stacked) and (on_batches := _internals.vectorized_as(step.op)):
            tensors = [x.values if isinstance(x, Stack) else x for x in operands]
            return as_stacks(on_batches(tensors, is_stacked), step)
        is_call = step.type.endswith("PartitionedCall")
        if is_call and (is_compiling() or not _internals.must_compile(step.op)):
            return through(bodies[0], operands)
        _require_arrays(step)
        if is_call:
            call = tf.function(in_all_rows(bodies[0], operands), jit_compile=True, autograph=False)
            return as_stacks(call.get_concrete_function()(), step)
        if step.type in ("If", "StatelessIf") and not is_stacked[0]:
            branches = [in_all_rows(body, operands[1:]) for body in bodies]
            return as_stacks(either(tf.cast(operands[0], tf.bool), *branches), step)
        # An eager tape cannot follow a bare conditional.
        if step.type != "StatelessIf" or tf.executing_eagerly():
            raise CannotVectorize(f"{step.type} is control flow")
        return self._one_by_one(step, operands)

    def _one_by_one(self, step: Step, operands: list[Any]) -> list[Stack]:
        if step.record.draws or not all(y.shape.is_fully_defined() for y in step.outputs):
            raise CannotVectorize(f"the shape that {step.type} gives may differ between rows")
        count = self._indices.count
        is_unrolled = loop.is_unrolled(count, self._most_copies)
        take = lambda x: tf.unstack(x.values, count) if is_unrolled else x.values
        columns = {i: take(x) for i, x in enumerate(operands) if isinstance(x, Stack)}

        def row(k: Any) -> list[tf.Tensor]:
            return step.run([columns[i][k] if i in columns else x for i, x in enumerate(operands)])

        results = loop.looped(row, count, step.outputs, most_copies=self._most_copies)
        return as_stacks(results, step)


def _require_arrays(step: Step) -> None:
    for y in step.outputs:
        if y.dtype in (tf.variant, tf.resource) or y.shape.rank not in range(HIGHEST_RANK + 1):
            raise CannotVectorize(f"{step.type} gives {y.dtype.name} of shape {y.shape}")


def _leaves_floats(y: tf.Tensor) -> bool:
    """A cast to or from integers is not linear."""
    tensors = (y, y.op.inputs[0]) if y.op.type == "Cast" else (y,)
    return not all(x.dtype.is_floating or x.dtype.is_complex for x in tensors)
