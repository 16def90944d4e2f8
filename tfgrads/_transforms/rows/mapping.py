"""`row(k)` for every k, stacked or summed: side by side where that is safe, else one by one.

One row is traced with a symbolic index, and only the ops that depend on it are vectorized, each as
its record says. All else stays as it is, custom rules included. (`tf.vectorized_map` drops the
custom rules of what it vectorizes, and some of its converters are wrong.)
"""

import contextlib
import dataclasses
import math
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.closure import NEEDS_VALUES
from tfgrads._core.ops.stack import Stack
from tfgrads._core.ops.steps import Step, effects, runs_functions, with_bodies
from tfgrads._core.primitives.attach import link
from tfgrads._core.tensors.dimensions import Size, folded
from tfgrads._transforms.rows.batch import Batch, Shared
from tfgrads._transforms.rows.loop import Row, Tensors, is_unrolled, looped
from tfgrads._transforms.rows.plan import CannotVectorize, Plan, loses_a_rule, writes

_CHUNK_BYTES = 2**28
FEW_ROWS = 8  # Up to here, a Python loop takes less time than tracing.


def map_rows(
    row: Row,
    count: Size,
    chunk_size: int | None = None,
    *,
    summed: bool = False,
    unrolled: bool = False,
    is_final: bool = False,
) -> Tensors:
    """Each of the tensors `row(k)`, stacked along a new first axis for k from 0 to `count` - 1.

    Args:
        summed: add them up instead. They must be zero for any k past the last.
        unrolled: if the count is known, put no loop in the graph, as XLA may not differentiate it.
        is_final: nothing will differentiate the results, so they need keep no custom rule.
    """
    mapping = _Mapping(row, count, chunk_size, summed, math.inf if unrolled else 0, is_final)
    if isinstance(count, int) and count == 1:
        return looped(row, count, (), summed=summed, most_copies=1)
    return mapping.eagerly() if tf.executing_eagerly() else mapping.in_graph()


@dataclasses.dataclass
class _Mapping:
    row: Row
    count: Size
    chunk_size: int | None
    summed: bool
    most_chunks: float  # That a graph holds as copies, and not in a loop.
    is_final: bool

    @property
    def most_copies(self) -> float:
        return max(self.most_chunks, FEW_ROWS)

    def eagerly(self) -> Tensors:
        first = self.row(0)  # If the row has a fault of its own, it is raised as it is.
        if self.count > FEW_ROWS and self.chunk_size != 1:
            with contextlib.suppress(CannotVectorize):
                return self._replayed()
        return looped(self.row, self.count, first, first=first, summed=self.summed)

    def in_graph(self) -> Tensors:
        plan, fast = Plan(self.row), None
        loses_rule = not self.is_final and loses_a_rule(plan.needed)
        # Copies of an op with a seed all draw the same noise, so that must be one op in a loop.
        draws = any(_internals.is_seeded_by_attributes(op.type) for op in effects(plan.row_ops))
        has_copies = is_unrolled(self.count, self.most_copies)
        stateful = filter(_internals.is_stateful, plan.row_ops)
        is_stateful = any(op.type != "ReadVariableOp" for op in stateful)
        needs_loop = has_copies or is_stateful or _internals.could_possibly_record()
        if self.chunk_size != 1 and not (loses_rule and needs_loop):
            with contextlib.suppress(CannotVectorize):
                plan.require_feasible(replayed=False)
                fast = self._vectorized(plan, lambda x: x)
        if fast is not None and not loses_rule:
            return fast
        first = None if draws and not writes(plan.row_ops) else plan.outputs
        most = 0 if draws else self.most_copies
        with contextlib.nullcontext() if fast is None else _internals.reading_variables_here():
            slow = looped(
                self.row,
                self.count,
                plan.outputs,
                first=first,
                summed=self.summed,
                most_copies=most,
            )
        # The graph may yet be differentiated. If it is not, the loop is pruned, being stateless.
        return slow if fast is None else link(fast, slow, lambda *g: g, lambda *t: list(t))

    def _replayed(self) -> Tensors:
        """Trace a row aside, and run its ops eagerly."""
        try:
            with _internals.scratch_graph() as graph:
                plan = Plan(self.row)
        except NEEDS_VALUES as error:
            raise CannotVectorize("a gradient rule needs the values of its tensors") from error
        plan.require_feasible(replayed=True)
        shared = [op for op in plan.row_ops if not any(map(plan.varies, op.outputs))]
        # A tape cannot follow a bare call or loop op.
        is_changed = loses_a_rule(plan.row_ops) or any(runs_functions(op.type) for op in shared)
        if is_changed and _internals.could_possibly_record():
            raise CannotVectorize("a tape would miss derivatives of the replayed ops")
        captured = [(inner, outer) for outer, inner in graph.captures]
        replay = plan.rerun([tf.constant(0)], captured, Step.run)
        replay.run(op for op in shared if any(x.type == "Assert" for x in with_bodies([op])))
        return self._vectorized(plan, replay)

    def _vectorized(self, plan: Plan, shared: Shared) -> Tensors:
        count = self.count
        row_bytes = plan.bytes_per_row(summed=self.summed)
        most = self.chunk_size or max(1, _CHUNK_BYTES // max(1, row_bytes))

        def chunk(indices: tf.Tensor, pick: Any) -> Tensors:
            batch = Batch(plan, Stack(indices, tf.TensorShape([]), pick), shared, self.most_copies)
            return [(batch.total if self.summed else batch.stacked)(y) for y in plan.outputs]

        if isinstance(count, int) and count <= most:
            return chunk(tf.range(count), lambda x: x)
        # Chunks of equal size, the last of which may run past the end.
        ceiling = lambda a, b: (a + b - 1) // b
        rows = count if isinstance(count, int) else tf.maximum(count, 1)
        chunks = ceiling(rows, most)
        size = ceiling(rows, chunks)

        def nth(number: Any) -> Tensors:
            indices = tf.range(size) + number * size
            if self.summed:
                return chunk(indices, None)
            indices = tf.minimum(indices, tf.maximum(count - 1, 0))
            return chunk(indices, lambda x: tf.gather(x, indices))

        rows_first = tf.TensorShape([size if isinstance(size, int) else None])
        specs = [tf.TensorSpec(rows_first.concatenate(y.shape), y.dtype) for y in plan.outputs]
        like = plan.outputs if self.summed else specs
        results = looped(nth, chunks, like, summed=self.summed, most_copies=self.most_chunks)
        return results if self.summed else [folded(x)[:count] for x in results]
