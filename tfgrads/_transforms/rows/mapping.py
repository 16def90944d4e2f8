"""`row(k)` for every k, stacked or summed: side by side where that is safe, else one by one.

One row is traced with a symbolic index, and only the ops that depend on it are vectorized. All
else stays as it is, custom rules included. (`tf.vectorized_map` drops the custom rules of what it
vectorizes, so its results have wrong derivatives.)
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.primitives.attach import link
from tfgrads._core.tensors.dimensions import Size, folded, shaped_like
from tfgrads._core.tensors.xla import is_compiling
from tfgrads._internals import FuncGraph
from tfgrads._transforms.rows.batch import Batch, Shared, rule_of
from tfgrads._transforms.rows.plan import Plan
from tfgrads._transforms.rows.stack import Stack
from tfgrads._transforms.steps import Step, post_order, runs_functions

Tensors = list[tf.Tensor]
Row = Callable[[Any], Tensors]

_CHUNK_BYTES = 2**28
_FEW_ROWS = 8  # Up to here, a Python loop takes less time than tracing.
_MOST_COPIES = 32


def map_rows(row: Row, count: Size, chunk_size: int | None, *, summed: bool = False) -> Tensors:
    """Each of the tensors `row(k)`, stacked along a new first axis for k from 0 to `count` - 1.

    With `summed` they are added up instead, and must be zero for any k past the last.
    """
    mapping = _Mapping(row, count, chunk_size, summed)
    if isinstance(count, int) and count == 1:
        return mapping.looped(row(0))
    return mapping.eagerly() if tf.executing_eagerly() else mapping.in_graph()


class _Mapping:
    def __init__(self, row: Row, count: Size, chunk_size: int | None, summed: bool) -> None:
        self._row, self._count, self._chunk_size, self._summed = row, count, chunk_size, summed
        self._is_short = isinstance(count, int) and count <= _FEW_ROWS

    def eagerly(self) -> Tensors:
        first = self._row(0)
        if self._is_short or self._chunk_size == 1:
            return self.looped(first)
        # Whatever needs values cannot be traced, and any real error comes back in the loop.
        with contextlib.suppress(Exception):
            with FuncGraph("row").as_default() as graph:
                plan = self._traced()
            is_right = not (_internals.could_possibly_record() and _is_changed_by_replay(plan))
            if plan.is_feasible() and is_right:
                return self._vectorized(plan, _Replay(plan, graph))
        return self.looped(first)

    def in_graph(self) -> Tensors:
        plan = self._traced()
        fast = None
        if self._chunk_size != 1 and plan.is_feasible():
            loses_rule = plan.loses_a_rule(plan.needed)
            needs_loop = self._is_short or plan.reads_variables()
            if not (loses_rule and (needs_loop or _internals.could_possibly_record())):
                with contextlib.suppress(Exception):  # An op that TensorFlow cannot vectorize.
                    fast = self._vectorized(plan, lambda x: x)
            if fast is not None and not loses_rule:
                return fast
        slow = self.looped(list(plan.outputs))
        # The graph may yet be differentiated. If it is not, the loop is pruned.
        return slow if fast is None else link(fast, slow, lambda *g: g, lambda *t: list(t))

    def looped(self, first: Tensors) -> Tensors:
        """One row after another, given the first."""
        if self._is_short or _is_unrolled(self._count):
            rows = [first, *map(self._row, range(1, self._count))]
            return [(tf.add_n if self._summed else tf.stack)(x) for x in zip(*rows, strict=True)]
        results = self._gathered(self._row, self._count, first, first)
        return results if self._summed else [x[: self._count] for x in results]

    def _traced(self) -> Plan:
        graph = tf.compat.v1.get_default_graph()
        index = tf.compat.v1.placeholder_with_default(0, [])
        start = len(graph.get_operations())
        outputs = [tf.identity(y) for y in self._row(index)]
        return Plan(graph.get_operations()[start:], index, outputs)

    def _vectorized(self, plan: Plan, shared: Shared) -> Tensors:
        count = self._count
        most = self._chunk_size or max(1, _CHUNK_BYTES // max(1, plan.bytes_per_row()))

        def chunk(indices: tf.Tensor, pick: Any) -> Tensors:
            batch = Batch(plan, Stack(indices, tf.TensorShape([]), pick), shared)
            return [(batch.total if self._summed else batch.stacked)(y) for y in plan.outputs]

        if isinstance(count, int) and count <= most:
            return _fastest(lambda: chunk(tf.range(count), lambda x: x), plan)()
        # Chunks of equal size, the last of which may run past the end.
        ceiling = lambda a, b: (a + b - 1) // b
        rows = count if isinstance(count, int) else tf.maximum(count, 1)
        chunks = ceiling(rows, most)
        size = ceiling(rows, chunks)

        def nth(number: Any) -> Tensors:
            indices = tf.range(size) + number * size
            if self._summed:
                return chunk(indices, None)
            indices = tf.minimum(indices, tf.maximum(count - 1, 0))
            return chunk(indices, lambda x: tf.gather(x, indices))

        if _is_unrolled(chunks):
            parts = map(_fastest(nth, plan), tf.unstack(tf.range(chunks)))
            if self._summed:
                return functools.reduce(lambda a, b: list(map(tf.add, a, b)), parts)
            return [tf.concat(x, 0)[:count] for x in zip(*parts, strict=True)]
        results = self._gathered(nth, chunks, plan.outputs, None, size)
        return results if self._summed else [folded(x)[:count] for x in results]

    def _gathered(
        self, part: Row, count: Size, like: Sequence[tf.Tensor], first: Any, size: Any = None
    ) -> Tensors:
        """A graph's loop over the parts: rows shaped like `like`, or chunks of `size` of them."""
        start, count = (
            int(first is not None),
            count if isinstance(count, int) else tf.maximum(count, 1),
        )
        if self._summed:
            state = first or [tf.zeros_like(x) for x in like]
            add = lambda _, total, x: shaped_like(tf.add(total, x), total)
        else:
            rows = [] if size is None else [size if isinstance(size, int) else None]
            shapes = [tf.TensorShape(rows).concatenate(x.shape) for x in like]
            state = [
                tf.TensorArray(x.dtype, count, element_shape=shape)
                for x, shape in zip(like, shapes, strict=True)
            ]
            state = [a.write(0, x) for a, x in zip(state, first, strict=True)] if first else state
            add = lambda k, array, x: array.write(k, x)

        def step(k: tf.Tensor, state: list[Any]) -> tuple[Any, ...]:
            return k + 1, [add(k, old, x) for old, x in zip(state, part(k), strict=True)]

        _, state = tf.while_loop(
            lambda k, _: k < count,
            step,
            (start, list(state)),
            parallel_iterations=1,
            maximum_iterations=count - start,
        )
        return list(state) if self._summed else [array.stack() for array in state]


class _Replay:
    """The eager values of the tensors that all rows share, computed from their traced ops."""

    def __init__(self, plan: Plan, graph: Any) -> None:
        self._values = {id(inner): outer for outer, inner in graph.captures}
        self._values[id(plan.index)] = tf.constant(0)
        wanted = [*plan.outputs, *(x for op in plan.needed for x in op.inputs)]
        roots = self._sources([x for x in wanted if not plan.varies(x)])
        for op in post_order([*plan.checks, *roots], lambda op: self._sources(op.inputs)):
            results = Step.of(op).run([self(x) for x in op.inputs])
            self._values.update(zip(map(id, op.outputs), results, strict=True))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._values[id(x)]

    def _sources(self, tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
        return [x.op for x in tensors if id(x) not in self._values]


def _is_unrolled(count: Size) -> bool:
    """A tape around a compiled function cannot differentiate a loop in it."""
    is_taped = is_compiling() and _internals.could_possibly_record()
    return tf.executing_eagerly() or (is_taped and isinstance(count, int) and count <= _MOST_COPIES)


def _is_changed_by_replay(plan: Plan) -> bool:
    """Whether a tape would miss derivatives: it cannot follow a bare call or loop op either."""
    shared = [op for op in plan.ops if not any(map(plan.varies, op.outputs))]
    return plan.loses_a_rule(plan.ops) or any(runs_functions(op.type) for op in shared)


def _fastest(chunk: Callable[..., Tensors], plan: Plan) -> Callable[..., Tensors]:
    """Eagerly, each call of `tf.vectorized_map` traces a function, so let several share one."""
    mapped = sum(rule_of(op) is None and op.type != "IdentityN" for op in plan.needed)
    return tf.function(chunk, autograph=False) if mapped > 1 and tf.executing_eagerly() else chunk
