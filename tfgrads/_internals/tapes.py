"""What the open tapes follow, and recording or running a rule as they do."""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads._internals.modules import (
    backprop,
    context,
    execute,
    forwardprop_util,
    pywrap_tfe,
    record,
    script_ops,
    tape,
)
from tfgrads._internals.observers import unchecked
from tfgrads._internals.tensors import host_array

_T = TypeVar("_T")


def is_unused(upstream: Any) -> bool:
    """Whether an upstream gradient is missing, or is zeros that nothing differentiates.

    TensorFlow passes such zeros for an output that nothing used.
    """
    if not isinstance(upstream, tf.Tensor):
        return upstream is None
    if tf.is_symbolic_tensor(upstream):
        return is_made_as_zeros(upstream) and not is_taped(upstream)
    if is_followed([upstream]):
        return False
    # Small zeros are cached, which spares a wait for the device.
    key = upstream._shape_tuple(), upstream.dtype, context.context().device_name
    if context.context().zeros_cache().get(key) is upstream:
        return True
    values = host_array(upstream)
    return not (tf.math.count_nonzero(upstream) if values is None else values.any())


def is_made_as_zeros(x: Any) -> bool:
    """Whether `tf.zeros` or `tf.zeros_like` gave this."""
    return getattr(x, "_is_zeros_tensor", False)


def is_taped(tensor: tf.Tensor) -> bool:
    """Whether an open tape follows this tensor."""
    return record.should_record_backprop([tensor])


def count_of_tapes(tensor: tf.Tensor) -> int:
    """How many open tapes follow this tensor: each that records an op holds on to its rule."""
    rule, output = lambda _: [None], tf.constant([0.0])  # A tape forgets the op with its output.
    before = sys.getrefcount(rule)
    record_for_tapes([output], [tensor], rule)
    return sys.getrefcount(rule) - before


def is_followed(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open tape or accumulator follows any of these eager tensors."""
    tensors = list(tensors)
    has_tangent = bool(forwardprop_util.pack_tangents(tensors).tangents)
    return has_tangent or record.should_record_backprop(tensors)


def possible_gradient_order(tensors: Sequence[tf.Tensor]) -> int:
    """0 if nothing watches these tensors, 2 if a higher derivative may be taken, and else 1."""
    return pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(list(tensors))


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Undo `stop_recording` for a while, so that code which opens tapes of its own works."""
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def recording_again(closed: tf.GradientTape) -> Iterator[None]:
    """Let a tape record more, its own backward passes too, if it is persistent."""
    if not closed._persistent:
        yield
        return
    tape.push_tape(closed._tape)
    try:
        yield
    finally:
        tape.pop_tape(closed._tape)


def eagerly(compute: Callable[[], _T]) -> _T:
    """`compute()` on the open tapes, outside any graph that is being traced."""
    if tf.executing_eagerly():
        return compute()
    with tf.init_scope(), resume_recording():
        return compute()


@contextlib.contextmanager
def aside_eagerly() -> Iterator[None]:
    """A block whose ops run now, on a CPU, outside any graph and unseen by tapes and debuggers."""
    with (
        tf.init_scope(),
        context.eager_mode(),
        tf.device("CPU"),
        record.stop_recording(),
        unchecked(),
    ):
        yield


def tape_of_py_function(op: tf.Operation) -> Callable[[], Any]:
    """A function that gives the tape, the inputs and the outputs of the op's latest run."""
    token = tf.compat.as_bytes(op.get_attr("token"))
    if not tf.executing_eagerly():
        script_ops._py_funcs.get(token.decode()).set_support_graph_mode_gradient()
    weakref.finalize(op.outputs[0], script_ops.tape_cache.pop, token, None)
    return lambda: script_ops.tape_cache.get(token)


def record_op(op_type: str, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any]) -> None:
    """Tell the open tapes that an op ran. They keep of it what they keep of a real one."""
    execute.record_gradient(op_type, list(inputs), attributes, list(outputs))


def record_for_tapes(
    outputs: Sequence[Any], inputs: Sequence[Any], rule: Callable[..., Any]
) -> None:
    """Tell the open tapes of a rule, unseen by accumulators and observers."""
    _RECORD_FOR_TAPES("Again", list(outputs), list(inputs), rule)


_RECORD_FOR_TAPES = pywrap_tfe.TFE_Py_TapeSetRecordOperationBackprop


def apply_rule(
    op: tuple[str, Any, Any, Any], skipped: Sequence[int], upstream: Sequence[Any]
) -> Any:
    """Run the registered rule, as a tape would, for an op as `observing_ops` reports it."""
    op_type, inputs, attributes, outputs = op
    return backprop._gradient_function(
        op_type, attributes, len(inputs), inputs, outputs, upstream, tuple(skipped), None
    )


def rule_in(frame: types.FrameType) -> tuple[str, list[Any]] | None:
    """If a tape runs an op's rule in this frame: the op's type, and the tensors kept of it."""
    if frame.f_code is not backprop._gradient_function.__code__:
        return None
    names = frame.f_locals
    return names["op_name"], [*(names["inputs"] or ()), *(names["outputs"] or ())]
