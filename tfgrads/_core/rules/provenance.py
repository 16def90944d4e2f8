"""What the ops that made a graph's tensor prove about it, so that needless masks are left out.

This is interval arithmetic. An infinite bound means that the values are finite and unbounded: it
takes no overflow into account but the exponential's, so any other stays loud.
"""

import enum
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads import _internals


class Origin(enum.IntEnum):
    CONSTANT = 0  # Finite for certain.
    SMOOTH = 1  # Made from variables, or from data through a matrix product, by smooth ops.
    DATA = 2  # As finite as an argument is, which may hold masks of −∞ or missing values.
    SINGULAR = 3  # It came through a pole, or through an op that is not known here.


class Known(NamedTuple):
    origin: Origin
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_finite(self) -> bool:
        return self.origin <= Origin.SMOOTH

    @property
    def is_ordinary(self) -> bool:
        """Whether it is certain to be neither zero, nor infinite, nor NaN."""
        return self.origin == Origin.CONSTANT and (self.low > 0 or self.high < 0)


SINGULAR = Known(Origin.SINGULAR)
ZERO, ONE = Known(Origin.CONSTANT, 0, 0), Known(Origin.CONSTANT, 1, 1)
Interval = tuple[float, float]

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


def _operands(x: tf.Tensor) -> list[tf.Tensor]:
    """The inputs that x's values are made of, without indices, axes and conditions."""
    op = x.op
    if op.type == "IdentityN":
        return [op.inputs[x.value_index]]
    if op.type not in _INTERVALS or x.dtype.is_complex:
        return []
    if _is_discrete(x):  # Followed only as far as it takes to see that a count is positive.
        is_count = op.type in _COUNTING and op.inputs[0].dtype.is_integer and x.dtype.is_integer
        return list(op.inputs[: _COUNTING[op.type]]) if is_count else []
    return [y for y in op.inputs if op.type == "Cast" or not _is_discrete(y)]


def _deduce(x: tf.Tensor, operands: list[Known]) -> Known:
    op = x.op
    if op.type == "Const":
        return _of_values(tf.make_ndarray(op.get_attr("value")), x.dtype)
    if op.type in ("Shape", "ShapeN", "Size"):
        return Known(Origin.SMOOTH, 1)  # A size of 0 divides only what has no elements.
    if _is_discrete(x) and not operands:
        return Known(Origin.SMOOTH, 0, 1) if x.dtype.is_bool else Known(Origin.SMOOTH)
    if op.type in _SOURCES and x.dtype.is_floating:
        return _SOURCES[op.type]
    if op.type in _MIXING:
        operands = list(map(_mixed, _operands(x), operands))
    origin = max((y.origin for y in operands), default=Origin.SINGULAR)
    if origin == Origin.SINGULAR:
        return Known(Origin.SMOOTH) if _is_discrete(x) else SINGULAR
    is_square = op.type == "Mul" and op.inputs[0] is op.inputs[1]
    with np.errstate(all="ignore"):
        interval = _INTERVALS["Square" if is_square else op.type](*(y[1:] for y in operands))
        if interval is None:
            return SINGULAR
        low, high = (_rounded(bound, x.dtype) for bound in interval)
    if origin == Origin.CONSTANT and math.isinf(high - low):
        origin = Origin.SMOOTH
    is_overflow = math.isinf(high) and (op.type in _EXPONENTIAL or math.isfinite(interval[1]))
    return SINGULAR if is_overflow or not low <= high else Known(origin, low, high)


def _mixed(x: tf.Tensor, fact: Known) -> Known:
    """Data counts as finite in a product of matrices, where no mask could save it.

    An upstream gradient that came as an argument does not: only a backward pass multiplies it.
    """
    if fact.origin == Origin.DATA and any(
        op.type in _MIXING and not _internals.is_from_backward_pass(op) for op in x.consumers()
    ):
        return Known(Origin.SMOOTH)
    return fact


def _of_values(values: Any, dtype: tf.DType) -> Known:
    if values is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return SINGULAR
    if not np.size(values):
        return Known(Origin.SMOOTH)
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


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _sum(*terms: Interval) -> Interval:
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _sums(*terms: Interval) -> Interval:
    """Of any number of terms, none included."""
    low, high = _hull(*terms)
    return 0 if low >= 0 else -math.inf, 0 if high <= 0 else math.inf


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


def _magnitude(x: Interval) -> Interval:
    return max(0, x[0], -x[1]), max(-x[0], x[1])


def _quotient(x: Interval, y: Interval) -> Interval | None:
    return _product(x, (1 / y[1], 1 / y[0])) if y[0] > 0 or y[1] < 0 else None


def _power(x: Interval, y: Interval) -> Interval | None:
    if y[0] != y[1]:
        return None
    if y[0] >= 0 and y[0] % 1 == 0:
        return _monotone(lambda b: b ** y[0])(x if y[0] % 2 else _magnitude(x))
    return _monotone(lambda b: b ** y[0], above=0)(x)


def _monotone(f: Callable[..., Any], above: float = math.nan) -> Callable[..., Interval | None]:
    """For a function that has a pole at `above`, or none. Outside its domain it gives NaN."""

    def interval(x: Interval) -> Interval | None:
        ends = f(np.array(x))
        return None if x[0] <= above else (ends.min(), ends.max())

    return interval


def _within(low: float = -math.inf, high: float = math.inf) -> Callable[..., Interval]:
    return lambda *_: (low, high)


_SOURCES = {
    "Placeholder": Known(Origin.DATA),
    **dict.fromkeys(["ReadVariableOp", "ResourceGather", "VariableV2"], Known(Origin.SMOOTH)),
    **dict.fromkeys(["RandomUniform", "StatelessRandomUniformV2"], Known(Origin.SMOOTH, 0, 1)),
    **dict.fromkeys(["RandomStandardNormal", "StatelessRandomNormalV2"], Known(Origin.SMOOTH)),
    "OnesLike": ONE,
    "ZerosLike": ZERO,
}
_REARRANGING = """
    BroadcastTo Cast CheckNumerics CheckNumericsV2 ConcatV2 DepthToSpace EnsureShape ExpandDims Fill
    GatherNd GatherV2 Identity IdentityN Max MaxPool MaxPool3D MaxPoolV2 Min MirrorPad OneHot Pack
    PadV2 PreventGradient Reshape ReverseV2 Roll Select SelectV2 Slice Snapshot SpaceToDepth Split
    SplitV Squeeze StopGradient StridedSlice TensorScatterUpdate Tile Transpose Unpack
""".split()  # noqa: SIM905
_SUMMING = """
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BatchToSpaceND BiasAddGrad Cumsum MatrixBandPart
    MatrixDiagPartV3 MatrixDiagV3 Mean Pad ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor
    ResizeNearestNeighborGrad ScatterNd SpaceToBatchND StridedSliceGrad Sum UnsortedSegmentSum
""".split()  # noqa: SIM905
_MIXING = """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv Conv2D Conv2DBackpropFilter Conv2DBackpropInput
    Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Einsum MatMul
    FusedBatchNormGradV3 FusedBatchNormV3 SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits
""".split()  # noqa: SIM905
_SMOOTH = """
    Asinh Atan Elu EluGrad Floor LeakyRelu LeakyReluGrad LRN LRNGrad MaxPool3DGrad MaxPoolGrad
    Relu6Grad ReluGrad Rint Selu SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad TanhGrad
""".split()  # noqa: SIM905
_EXPONENTIAL = ("Exp", "Expm1")
# How many of the inputs hold values; None for all.
_COUNTING = {
    **dict.fromkeys(["Cast", "GatherV2", "Identity", "Prod", "StridedSlice", "Unpack"], 1),
    **dict.fromkeys(["Maximum", "Mul", "Pack"], None),
}
_negated = lambda x: (-x[1], -x[0])
_square = lambda x, *_: _product(_magnitude(x), _magnitude(x))
_INTERVALS: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(_REARRANGING, _hull),
    **dict.fromkeys(_SUMMING, _sums),
    **dict.fromkeys(_MIXING + _SMOOTH, _within()),
    **dict.fromkeys(["Add", "AddN", "AddV2", "BiasAdd"], _sum),
    **dict.fromkeys(["Mul", "MulNoNan"], _product),
    **dict.fromkeys(["Div", "RealDiv"], _quotient),
    **dict.fromkeys(["Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"], _within(-1, 1)),
    **dict.fromkeys(["Sigmoid", "Softmax"], _within(0, 1)),
    **dict.fromkeys(["Relu", "Relu6", "Softplus"], _within(0)),
    "Abs": _magnitude,
    "DivNoNan": lambda x, y: _quotient(x, y) or (-math.inf, math.inf),
    "Erfc": _within(0, 2),
    "Exp": _monotone(np.exp),
    "Expm1": _monotone(np.expm1),
    "Log": _monotone(np.log, above=0),
    "Log1p": _monotone(np.log1p, above=-1),
    "LogSoftmax": _within(high=0),
    "Maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "Minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "Neg": _negated,
    "Pow": _power,
    "Prod": lambda x: (1, math.inf) if x[0] >= 1 else None,
    "Reciprocal": functools.partial(_quotient, (1, 1)),
    "Rsqrt": _monotone(lambda x: x**-0.5, above=0),
    "Sqrt": _monotone(np.sqrt),
    "Square": _square,
    "SquaredDifference": lambda x, y: _square(_sum(x, _negated(y))),
    "Sub": lambda x, y: _sum(x, _negated(y)),
}
