"""What rules must do differently when XLA compiles them."""

import tensorflow as tf

from tfgrads import _internals


def is_compiling() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def comparable(op: tf.Operation) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The inputs and output of an op that picks elements, such that a picked one equals the output.

    XLA computes a tensor anew in each kernel that reads it, and may round it differently there.
    So this runs the op again on inputs that are computed once. Use the results only to compare.
    """
    if not is_compiling():
        return list(op.inputs), op.outputs[0]
    inputs = [
        _internals.optimization_barrier([tf.stop_gradient(x)])[0] if x.dtype.is_floating else x
        for x in op.inputs
    ]
    definition = _internals.op_definition(op.type)
    named = {argument.name: x for argument, x in zip(definition.input_arg, inputs, strict=True)}
    options = {a.name: op.get_attr(a.name) for a in definition.attr if a.type != "type"}
    keywords = {name.replace("reduction_indices", "axis"): x for name, x in named.items()}
    return inputs, getattr(tf.raw_ops, op.type)(**keywords, **options)
