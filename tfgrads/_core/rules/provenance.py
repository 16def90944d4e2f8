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
from tfgrads._core.ops.steps import post_order

_graphs: "weakref.WeakKeyDictionary[tf.Graph, dict[str, Known]]" = weakref.WeakKeyDictionary()
_flat: "weakref.WeakKeyDictionary[tf.Graph, dict[str, bool]]" = weakref.WeakKeyDictionary()
_TINY = float(np.finfo(np.float32).tiny)
_QUOTIENTS = ("Div", "RealDiv")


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
            if y.name not in found:
                found[y.name] = _mixed(y, _deduce(y, [found[z.name] for z in operands]))
    return found[x.name]


def assume(x: tf.Tensor, fact: Known) -> tf.Tensor:
    """x, of which `known` now says this."""
    if tf.is_symbolic_tensor(x):
        _graphs.setdefault(x.graph, {})[x.name] = fact
    return x


def carry_over(x: tf.Tensor, copy: tf.Tensor) -> None:
    """Say of a copy what was assumed of x, and put on it the marks that the rules put on x."""
    if (fact := _graphs.get(x.graph, {}).get(x.name)) and fact.is_finite and x.op.inputs:
        assume(copy, fact)
    marks = {name: True for name, mark in vars(x).items() if mark is True and "tfgrads" in name}
    vars(copy).update(marks)


def has_pole(op: tf.Operation) -> bool:
    """Whether the op's own slope may be infinite, whatever came before it."""
    record, floats = record_of(op.type), [y for y in op.outputs if not _is_discrete(y)]
    is_list = any(x.dtype == tf.variant for x in (*op.inputs, *floats))
    if record.linear != NONE or record.gives or is_list or not (floats and op.inputs):
        return False
    operands = [known(x)._replace(origin=Origin.SMOOTH) for x in _operands(floats[0])]
    fact = _deduce(floats[0], operands)
    return fact.origin == Origin.SINGULAR or (record.root and fact.low <= 0)


def may_be_kink(root: tf.Tensor) -> bool:
    """Whether this result of a root may be 0 at a minimum of its input, and still have a use."""
    users = [op for op in root.consumers() if not _internals.is_from_backward_pass(op)]
    is_divisor = bool(users) and all(op.type in _QUOTIENTS and op.inputs[1] is root for op in users)
    if is_divisor or known(root).low > 0:
        return False
    is_local = root.graph is tf.compat.v1.get_default_graph()
    found = _flat.setdefault(root.graph, {}) if is_local else {}
    for x in post_order([root], lambda x: () if x.name in found else _keeping_slopes(x) or ()):
        if x.name not in found:
            operands = _keeping_slopes(x)
            is_open = operands is None or (x.op.type == "Placeholder" and not is_local)
            found[x.name] = is_open or any(found[y.name] for y in operands or ())
    return found[root.name]


def _keeping_slopes(x: tf.Tensor) -> list[tf.Tensor] | None:
    """The operands of an op that is never flat where it is 0, or None for any other op."""
    op, record = x.op, record_of(x.op.type)
    if op.type == "Const" or record.gives:
        return []
    if op.type in (*_QUOTIENTS, "Sqrt") or (op.type == "Pow" and known(op.inputs[1]).high < 1):
        return [op.inputs[0]]
    is_scaling = op.type == "Mul" and any(known(y).is_ordinary for y in op.inputs)
    return _operands(x) or None if record.linear != NONE or record.selects or is_scaling else None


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
        return Known(Origin.CONSTANT, 0, 1) if x.dtype.is_bool else FINITE
    origin = max((y.origin for y in operands), default=Origin.SINGULAR)
    if origin == Origin.SINGULAR and (_is_discrete(x) or not operands):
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
    elif math.isfinite(high - low):
        origin = min(origin, Origin.UNDEFINED)
    is_overflow = math.isinf(high) and (record.overflows or math.isfinite(interval[1]))
    return Known(Origin.SINGULAR if is_overflow else origin, low, high) if low <= high else SINGULAR


def _mixed(x: tf.Tensor, fact: Known) -> Known:
    """Data that goes into a product of matrices counts as finite, for no mask could save that.

    An upstream gradient that came as an argument does not: only a backward pass multiplies it.
    """
    if fact.origin == Origin.DATA and any(
        record_of(op.type).mixes and not _internals.is_from_backward_pass(op)
        for op in x.consumers()
    ):
        return fact._replace(origin=Origin.SMOOTH)
    return fact


def _of_values(values: Any, dtype: tf.DType) -> Known:
    if values is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return SINGULAR
    if not np.size(values):
        return FINITE
    if dtype in (tf.float32, tf.float64) and not np.ndim(values) and _TINY < abs(values) < math.inf:
        return Known(Origin.CONSTANT, float(values), float(values))  # The usual case, eagerly.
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
