"""Running the ops of one traced row for a chunk of rows.

A sum over the rows is moved up through linear ops, which then run once and not once per row
(Dangel et al., "Collapsing Taylor mode automatic differentiation", 2025). For second directional
derivatives this gives the forward Laplacian.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._core.ops.stack import HIGHEST_RANK, Stack, repeated
from tfgrads._core.ops.steps import Step, post_order
from tfgrads._core.tensors.dimensions import folded
from tfgrads._transforms.rows import parts
from tfgrads._transforms.rows.plan import Plan, adds_up_rows
from tfgrads._transforms.rows.steps import InAllRows

Shared = Callable[[tf.Tensor], tf.Tensor]
_MULTIPLY = ("Mul", "MulNoNan")


class Batch:
    """The tensors of a plan in the rows `indices`. `shared` gives those that do not vary."""

    def __init__(self, plan: Plan, indices: Stack, shared: Shared, most_copies: float) -> None:
        self._plan, self._indices, self._shared = plan, indices, shared
        self._most_copies = most_copies
        self._may_split = math.isfinite(most_copies) and parts.may_run_in_parts(plan, indices)
        self._totals: dict[int, tf.Tensor] = {}
        self._stacked: dict[int, tf.Tensor] = {}
        kept = [(x, shared(x)) for x in plan.shared]
        self._operand = plan.rerun([indices], kept, InAllRows(indices, most_copies))
        for x in plan.measured:  # What can be stacked has one shape in all the rows.
            self._operand(x)

    def stacked(self, x: tf.Tensor) -> tf.Tensor:
        self._stacked = self._stacked or self._in_parts(self._plan.outputs, summed=False)
        return self._stacked[id(x)] if id(x) in self._stacked else self._repeated(x)

    def total(self, x: tf.Tensor) -> tf.Tensor:
        """The sum of x over the rows."""
        terms = lambda y: [y.op.inputs[i] for i in self._summed_places(y)]
        if not self._totals:  # The linear ops after these sums run once, and not in each part.
            ends = [y for y in post_order(self._plan.outputs, terms) if not terms(y)]
            self._totals = self._in_parts(ends, summed=True)
        for y in post_order([x], terms):
            if id(y) not in self._totals:
                self._totals[id(y)] = self._total(y)
        return self._totals[id(x)]

    def _in_parts(self, tensors: Sequence[tf.Tensor], *, summed: bool) -> dict[int, tf.Tensor]:
        """By id, the sums or stacks of these tensors, if they may come from a loop over parts."""
        wanted = [x for x in tensors if self._plan.varies(x) and x.dtype.is_floating]
        if not (self._may_split and wanted):
            return {}
        of = lambda batch: list(map(batch._total if summed else batch._repeated, wanted))
        part = lambda indices: of(Batch(self._plan, indices, self._shared, self._most_copies))
        found = parts.in_parts(part, of(self), self._indices, summed=summed)
        return dict(zip(map(id, wanted), found, strict=True))

    def _repeated(self, x: tf.Tensor) -> tf.Tensor:
        return repeated(self._operand(x), self._indices.count)

    def _stack(self, x: tf.Tensor) -> Stack:
        """One output of a call may turn out to be shared, though others vary."""
        found = self._operand(x)
        return found if isinstance(found, Stack) else Stack(self._repeated(x), x.shape)

    def _summed_places(self, y: tf.Tensor) -> Sequence[int]:
        return () if id(y) in self._totals else self._plan.summed_places(y)

    def _total(self, y: tf.Tensor) -> tf.Tensor:
        if not self._plan.varies(y):
            return tf.multiply(self._shared(y), tf.cast(self._indices.count, y.dtype))
        if places := self._summed_places(y):
            inputs = enumerate(y.op.inputs)
            totals = [self._totals[id(x)] if i in places else self._shared(x) for i, x in inputs]
            return Step.of(y.op).run(totals)[y.value_index]
        if adds_up_rows(y.op) and not any(map(self._plan.varies, y.op.inputs[2:])):
            joined = [folded(self._repeated(x)) for x in y.op.inputs[:2]]
            return Step.of(y.op).run([*joined, *map(self._shared, y.op.inputs[2:])])[0]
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
