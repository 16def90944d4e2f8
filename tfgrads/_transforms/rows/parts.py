"""Running a large stack of rows a part at a time, so that it stays in a CPU's caches.

Under XLA, a chain of products and elementwise ops writes each whole stack to memory and reads it
back. A loop over parts reuses a few small buffers. Copies of the ops for each part do not.
"""

import math
import os
from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import ALL, Record, record_of
from tfgrads._core.ops.stack import Stack
from tfgrads._core.ops.steps import post_order
from tfgrads._core.primitives.attach import link
from tfgrads._core.tensors.dimensions import assumed_size, folded
from tfgrads._core.tensors.placement import is_compiling, is_on_cpu
from tfgrads._transforms.rows.loop import Tensors, looped
from tfgrads._transforms.rows.plan import Plan

_BYTES_PER_CORE = 2**17  # Of one stack. A few of them fit in a core's own cache.
_LEAST_SHARED_BYTES = 2**23  # For each further core. Threads deal out a smaller stack faster whole.
_COPY = Record(linear=ALL, uses_all=True)


def may_run_in_parts(plan: Plan, indices: Stack) -> bool:
    if not (isinstance(indices.count, int) and is_compiling() and is_on_cpu(indices.compact)):
        return False
    # A tape's derivative would need the whole stack as well.
    return not _internals.could_possibly_record() and all(_suits(op, plan) for op in plan.needed)


def in_parts(
    compute: Callable[[Stack], Tensors], whole: Tensors, indices: Stack, *, summed: bool
) -> Tensors:
    """`whole`, which is `compute(indices)`, as the sum or the stack of parts if that is faster."""
    size = _part_size(whole, indices, summed)
    if size is None:
        return whole

    def part(rows: tf.Tensor) -> Tensors:
        pick = indices.pick and (lambda x: tf.gather(x, rows))
        return compute(Stack(rows, indices.shape, pick))

    turns, left = divmod(indices.count, size)
    table = tf.reshape(indices.compact[: turns * size], [turns, size])
    like = whole if summed else [tf.TensorSpec([size, *y.shape[1:]], y.dtype) for y in whole]
    found = looped(lambda k: part(table[k]), turns, like, summed=summed)
    found = found if summed else list(map(folded, found))
    if left:
        pairs = zip(found, part(indices.compact[-left:]), strict=True)
        found = [tf.add(a, b) if summed else tf.concat([a, b], 0) for a, b in pairs]
    # XLA cannot always differentiate a loop. If nothing is differentiated, it drops `whole`.
    return link(found, whole, lambda *g: g, lambda *t: list(t), record=_COPY)


def _suits(op: tf.Operation, plan: Plan) -> bool:
    """Of the costly ops, only a product with one shared matrix is as fast in parts."""
    record = record_of(op.type)
    if _internals.is_stateful(op) or not all(y.shape.is_fully_defined() for y in op.outputs):
        return False
    if op.type in ("MatMul", "BatchMatMulV2"):
        return any(x.shape.rank == 2 and not plan.varies(x) for x in op.inputs)
    return bool(record.elementwise or record.stacking) and not record.costly


def _part_size(whole: Tensors, indices: Stack, summed: bool) -> int | None:
    """Told from the ops that made `whole`: what is only broadcast over the rows takes no room."""
    count, start = indices.count, _internals.serial_number(indices.compact)
    is_new = lambda x: _internals.serial_number(x) > start
    made = post_order(whole, lambda y: filter(is_new, y.op.inputs))
    products = [(*y.op.inputs, y) for y in made if y.op.type == "MatMul"]
    per_row = lambda x: assumed_size(x) / count
    widest = max((per_row(stack) for stack, _, _ in products), default=0)
    # The loop copies its results, which must cost less than it saves.
    if not widest or any((assumed_size if summed else per_row)(y) > widest for y in whole):
        return None
    row_bytes = widest * whole[0].dtype.size
    if count * row_bytes < _LEAST_SHARED_BYTES * (_cores() - 1):
        return None
    fitting = _BYTES_PER_CORE * _cores() / row_bytes
    # Each part reads the shared matrices again, so it should be no smaller than they are.
    least = [assumed_size(w) / max(per_row(x), per_row(y), 1) for x, w, y in products]
    size = math.ceil(max(fitting, *least))
    if 2 * size > count:
        return None
    # Rows that are left over take their own copies of the ops.
    return next((n for n in range(size, size // 2, -1) if count % n == 0), size)


def _cores() -> int:
    """Those that share a kernel's work."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(tf.config.threading.get_intra_op_parallelism_threads() or usable or 1)
