"""Everything that tfgrads needs from TensorFlow's private modules."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf


def _unsupported(cause: Exception) -> ImportError:
    return ImportError(
        f"tfgrads supports TensorFlow 2.16 to 2.22. TensorFlow {tf.__version__} lacks an "
        f"internal that it needs: {cause}"
    )


try:
    from tensorflow.python.eager import backprop as backprop
    from tensorflow.python.eager import forwardprop, record
    from tensorflow.python.eager import forwardprop_util as forwardprop_util
    from tensorflow.python.framework import op_callbacks, op_def_registry, ops
    from tensorflow.python.ops.resource_variable_ops import variable_shape as variable_shape
    from tensorflow.python.saved_model import save_context

    EagerTensor = ops.EagerTensor
    could_possibly_record = record.could_possibly_record
    in_save_context = save_context.in_save_context
    record_operation = record.record_operation
    stop_recording = record.stop_recording
    VariableWatcher = record.VariableWatcher
    op_definition = op_def_registry.get
except (ImportError, AttributeError) as error:
    raise _unsupported(error) from error

RegistryEntry = dict[str, Any]


def gradient_entries() -> dict[str, RegistryEntry]:
    """TensorFlow's live gradient registry, by op name."""
    try:
        return ops.gradient_registry._registry
    except AttributeError as error:
        raise _unsupported(error) from error


def registered_function(entry: RegistryEntry) -> Callable[..., Any] | None:
    """The rule in an entry; None marks an op as not differentiable."""
    return entry["type"]


def forward_mode_caches() -> tuple[Any, ...]:
    """Where forward mode keeps the rules it has traced. Each has a `clear` method."""
    try:
        return forwardprop._jvp_function_cache, forwardprop._TRACE_COUNT
    except AttributeError as error:
        raise _unsupported(error) from error


def set_graph_gradient(op: tf.Operation, rule: Callable[..., Any]) -> None:
    """Give one graph operation a rule that takes precedence over the registry's."""
    op._gradient_function = rule


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Undo `stop_recording` for a while, so that code which opens tapes of its own works."""
    tapes = record.pywrap_tfe
    stopped = tapes.TFE_Py_TapeSetIsStopped()
    tapes.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            tapes.TFE_Py_TapeSetStopOnThread()


def call_with_captures(function: Any, arguments: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
    """Call a concrete function with stand-ins for the tensors that it closed over."""
    return function._call_flat(arguments, captures)


@contextlib.contextmanager
def observing_ops(observe: Callable[[str, Any, Any, Any], None]) -> Iterator[None]:
    """Call `observe(op type, inputs, attributes, outputs)` after each eager op of this thread."""

    def callback(*op: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None:
            observe(tf.compat.as_str(op[0]), *op[1:4])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


@contextlib.contextmanager
def observing_records(observe: Callable[[str, Any, Any, Any], None]) -> Iterator[None]:
    """Call `observe(name, outputs, inputs, backward)` when any thread tapes a Python rule."""

    def observed(original: Callable[..., None]) -> Callable[..., None]:
        def recording(*arguments: Any) -> None:
            observe(*arguments[:4])
            original(*arguments)

        return recording

    names = "TFE_Py_TapeSetRecordOperation", "TFE_Py_TapeSetRecordOperationBackprop"
    originals = {name: getattr(record.pywrap_tfe, name) for name in names}
    try:
        vars(record.pywrap_tfe).update({name: observed(f) for name, f in originals.items()})
        yield
    finally:
        vars(record.pywrap_tfe).update(originals)


def is_taped(tensor: tf.Tensor) -> bool:
    """Whether an open tape follows this tensor."""
    return record.should_record_backprop([tensor])


def apply_rule(
    op: tuple[str, Any, Any, Any], skipped: Sequence[int], upstream: Sequence[Any]
) -> Any:
    """Run the registered rule, as a tape would, for an op as `observing_ops` reports it."""
    op_type, inputs, attributes, outputs = op
    return backprop._gradient_function(
        op_type, attributes, len(inputs), inputs, outputs, upstream, tuple(skipped), None
    )


def static_shape(tensor: tf.Tensor) -> tuple[int | None, ...] | None:
    """`tensor.shape` as a tuple (None for unknown rank), without building a TensorShape."""
    return tensor._shape_tuple()


def host_array(tensor: Any) -> Any:
    """A NumPy view of an eager tensor in host memory, or None where reading would cost a copy."""
    if type(tensor) is EagerTensor and tensor.backing_device.startswith(_HOST):
        return tensor._numpy()
    return None


_HOST = "/job:localhost/replica:0/task:0/device:CPU"
