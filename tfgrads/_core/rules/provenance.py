"""What the ops that made a graph's tensor prove about it, so that needless masks are left out.

It follows the bounds in their records. No overflow counts but that of an op whose record says
that it overflows, so any other stays loud.
"""

import math
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import bounds
from tfgrads._core.ops.bounds import FINITE, SINGULAR, Known, Origin
from tfgrads._core.ops.records import NONE, record_of

_graphs: "weakref.WeakKeyDictionary[tf.Graph, dict[str, Known]]" = weakref.WeakKeyDictionary()


def known(x: tf.Tensor) -> Known:
    """What holds of x whenever its graph runs. Each tensor is examined once."""
    if isinstance(x, _internals.EagerTensor):
        return _of_values(_internals.host_array(x), x.dtype)
    if not tf.is_symbolic_tensor(x):
        return SINGULAR
    found, pending = _graphs.setdefault(x.graph, {}), [x]
    while x.name not in found:  # A loop, because graphs are deeper than Python's stack.
        operands = _operands(pending[-1])
        if missing := [y for y in operands if y.name not in found]:
            pending += missing
        else:
            y = pending.pop()
            found[y.name] = found.get(y.name) or _deduce(y, [found[z.name] for z in operands])
    return found[x.name]


def assume(x: tf.Tensor, fact: Known) -> tf.Tensor:
    """x, of which `known` now says this."""
    if tf.is_symbolic_tensor(x):
        _graphs.setdefault(x.graph, {})[x.name] = fact
    return x


def has_pole(op: tf.Operation) -> bool:
    """Whether the op's own slope may be infinite, whatever came before it."""
    record, floats = record_of(op.type), [y for y in op.outputs if not _is_discrete(y)]
    is_list = any(x.dtype == tf.variant for x in (*op.inputs, *floats))
    if record.linear != NONE or record.gives or is_list or not (floats and op.inputs):
        return False
    operands = [known(x)._replace(origin=Origin.SMOOTH) for x in _operands(floats[0])]
    fact = _deduce(floats[0], operands)
    return fact.origin == Origin.SINGULAR or (record.root and fact.low <= 0)


def _operands(x: tf.Tensor) -> list[tf.Tensor]:
    """The inputs that x's values are made of, without indices, axes and conditions."""
    op, record = x.op, record_of(x.op.type)
    if op.type == "IdentityN":
        return [op.inputs[x.value_index]]
    if record.bounds is None or x.dtype.is_complex:
        return []
    if _is_discrete(x):  # Followed only as far as it takes to see that a count is positive.
        is_count = op.inputs[0].dtype.is_integer and x.dtype.is_integer
        return list(op.inputs[record.counts]) if is_count else []
    return [y for y in op.inputs if op.type == "Cast" or not _is_discrete(y)]


def _deduce(x: tf.Tensor, operands: list[Known]) -> Known:
    op, record = x.op, record_of(x.op.type)
    if op.type == "Const":
        return _of_values(tf.make_ndarray(op.get_attr("value")), x.dtype)
    if record.gives and (x.dtype.is_floating or (record.reads_only_shape and x.dtype.is_integer)):
        return record.gives
    if _is_discrete(x) and not operands:
        return Known(Origin.SMOOTH, 0, 1) if x.dtype.is_bool else FINITE
    if record.mixes:
        operands = list(map(_mixed, _operands(x), operands))
    origin = max((y.origin for y in operands), default=Origin.SINGULAR)
    if origin == Origin.SINGULAR:
        return FINITE if _is_discrete(x) else SINGULAR
    intervals = [y[1:] for y in operands]
    with np.errstate(all="ignore"):
        if op.type == "Mul" and op.inputs[0] is op.inputs[1]:
            interval: bounds.Interval | None = bounds.square(intervals[0])
        else:
            interval = (record.bounds or bounds.hull)(*intervals)
        if interval is None:
            return SINGULAR
        low, high = (_rounded(bound, x.dtype) for bound in interval)
    if origin == Origin.CONSTANT and math.isinf(high - low):
        origin = Origin.SMOOTH
    is_overflow = math.isinf(high) and (record.overflows or math.isfinite(interval[1]))
    return SINGULAR if is_overflow or not low <= high else Known(origin, low, high)


def _mixed(x: tf.Tensor, fact: Known) -> Known:
    """Data counts as finite in a product of matrices, where no mask could save it.

    An upstream gradient that came as an argument does not: only a backward pass multiplies it.
    """
    if fact.origin == Origin.DATA and any(
        record_of(op.type).mixes and not _internals.is_from_backward_pass(op)
        for op in x.consumers()
    ):
        return FINITE
    return fact


def _of_values(values: Any, dtype: tf.DType) -> Known:
    if values is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return SINGULAR
    if not np.size(values):
        return FINITE
    with np.errstate(all="ignore"):
        low, high = (_rounded(float(f(values)), dtype) for f in (np.min, np.max))
    return Known(Origin.CONSTANT, low, high) if math.isfinite(high - low) else SINGULAR


def _rounded(bound: float, dtype: tf.DType) -> float:
    """Rounding is monotone, so rounded bounds still hold. Kernels flush denormals to zero."""
    if not dtype.is_floating:
        return float(bound)
    bound = float(dtype.as_numpy_dtype(bound))
    return 0.0 if abs(bound) < np.finfo("f8" if dtype == tf.float64 else "f4").tiny else bound


def _is_discrete(x: tf.Tensor) -> bool:
    return not (x.dtype.is_floating or x.dtype.is_complex or x.dtype == tf.variant)
