"""What is known of ops by their type. These tables only save time: no op has to be in one."""

from collections.abc import Sequence

from tfgrads import _internals
from tfgrads._core.rules.declare import ELEMENTWISE_OPS, RULES
from tfgrads._transforms.steps import Step, runs_functions

_ALL = slice(None)


def _each(names: str, value: object) -> dict:
    return dict.fromkeys(names.split(), value)


# Elementwise kernels that fuse a slope with a gradient, and the place of that gradient.
FUSED_GRADIENTS: dict[str, int] = {
    **_each("TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad", 1),
    **_each("ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad", 0),
}

# The inputs in which an op is linear, all together. The others are axes, sizes or conditions.
_LINEAR: dict[str, slice] = {
    **_each("Add AddV2 Sub AddN BiasAdd Pack Complex", _ALL),
    **_each(
        "Identity Snapshot EnsureShape Neg Cast Real Imag Conj Reshape ExpandDims Squeeze "
        "BroadcastTo Tile Transpose ConjugateTranspose ReverseV2 Roll Slice StridedSlice SplitV "
        "Unpack Pad MirrorPad GatherV2 GatherNd Sum Mean Cumsum BiasAddGrad UnsortedSegmentSum "
        "SegmentSum Diag DiagPart MatrixBandPart AvgPool AvgPool3D SpaceToBatchND BatchToSpaceND "
        "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D ReluGrad Relu6Grad LeakyReluGrad",
        slice(1),
    ),
    **_each("Split Fill Select SelectV2", slice(1, 3)),
    "ScatterNd": slice(1, 2),
    "StridedSliceGrad": slice(4, 5),
    "ConcatV2": slice(-1),
}

# The two inputs in each of which an op is linear.
_BILINEAR: dict[str, tuple[int, int]] = {
    **_each(
        "Mul MulNoNan MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Cross Conv2D Conv3D "
        "DepthwiseConv2dNative",
        (0, 1),
    ),
    **_each("Conv2DBackpropInput Conv3DBackpropInputV2", (1, 2)),
    **_each("Conv2DBackpropFilter Conv3DBackpropFilterV2", (0, 2)),
}

_MORE_ELEMENTWISE = frozenset({*FUSED_GRADIENTS, "Neg", "Abs", "Softsign", "Maximum", "Minimum"})


def is_elementwise(step: Step) -> bool:
    """Whether each element of the output has a slope in one element of each input."""
    return step.type in ELEMENTWISE_OPS or step.type in _MORE_ELEMENTWISE


def linear_places(step: Step) -> Sequence[int]:
    """The places of the inputs in which a step is linear together; none if it is not linear."""
    is_linear_einsum = step.type == "Einsum" and len(step.inputs) == 1
    return range(len(step.inputs))[_ALL if is_linear_einsum else _LINEAR.get(step.type, slice(0))]


def factor_places(step: Step) -> Sequence[int]:
    """The places of the two factors of a product; none if the step is not one."""
    return _BILINEAR.get(step.type, ()) if len(step.inputs) > 1 else ()


def has_zero_gradient(op_type: str) -> bool:
    entry = None if runs_functions(op_type) else _internals.gradient_entries().get(op_type)
    return entry is not None and _internals.registered_function(entry) is None


def is_overridden(op_type: str) -> bool:
    """Whether the op has a rule that is neither TensorFlow's nor ours."""
    entry = _internals.gradient_entries().get(op_type)
    rule = entry and _internals.registered_function(entry)
    module = getattr(rule, "__module__", None) or ""
    return not (rule is None or rule is RULES.get(op_type) or module.startswith("tensorflow."))
