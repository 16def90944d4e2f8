"""TensorFlow's private modules, and the error for a release that lacks a part of them."""

import tensorflow as tf


def unsupported(cause: Exception) -> ImportError:
    return ImportError(
        f"tfgrads supports TensorFlow 2.16 to 2.22. TensorFlow {tf.__version__} lacks an "
        f"internal that it needs: {cause}"
    )


try:
    from tensorflow.core.framework import full_type_pb2
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import (
        backprop,
        backprop_util,
        context,
        core,
        execute,
        forwardprop,
        forwardprop_util,
        imperative_grad,
        record,
        tape,
    )
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.framework import (
        auto_control_deps_utils,
        function,
        op_callbacks,
        op_def_registry,
        ops,
        weak_tensor,
    )
    from tensorflow.python.ops import (
        cond_v2,
        control_flow_util_v2,
        custom_gradient,
        gradients_util,
        handle_data_util,
        math_ops,
        nn_impl,
        resource_variable_ops,
        script_ops,
        while_v2,
    )
    from tensorflow.python.ops.parallel_for import control_flow_ops, pfor
    from tensorflow.python.saved_model import save_context
    from tensorflow.python.util import _pywrap_util_port

    EagerTensor, FuncGraph = ops.EagerTensor, tf.__internal__.FuncGraph
    could_possibly_record = record.could_possibly_record
    in_save_context = save_context.in_save_context
    record_operation = record.record_operation
    stop_recording = record.stop_recording
    VariableWatcher = record.VariableWatcher
    variable_shape = resource_variable_ops.variable_shape
    op_definition = op_def_registry.get
    uses_onednn = _pywrap_util_port.IsMklEnabled
    autograph, nest = tf.__internal__.autograph, tf.__internal__.nest
    enclosing_xla_context = tf.__internal__.get_enclosing_xla_context
except (ImportError, AttributeError) as error:
    raise unsupported(error) from error
