"""The ops of the installed TensorFlow that take and return floats and have no gradient on stock."""

import functools
import importlib

import tensorflow as tf

import tfgrads
from tfgrads import _internals

_kernels = importlib.import_module("tensorflow.python.framework.kernels")


@functools.cache
def without_stock_gradient():
    """Their definitions by name. Each has no entry, or is marked as not differentiable."""
    with tfgrads.enabled(False):
        entries = _internals.gradient_entries().copy().items()
        with_gradient = {name for name, entry in entries if _internals.registered_function(entry)}
    definitions = filter(None, map(_internals.op_definition, set(dir(tf.raw_ops)) - with_gradient))
    return {op.name: op for op in definitions if _has_float(op, op.input_arg, op.output_arg)}


def _has_float(op, *sides):
    def may_be_float(argument):
        attribute = argument.type_attr or argument.type_list_attr
        allowed = [t for a in op.attr if a.name == attribute for t in a.allowed_values.list.type]
        dtypes = [argument.type] if argument.type else allowed or [tf.float32]
        return any(t.is_floating or t.is_complex for t in map(tf.as_dtype, dtypes))

    return all(any(map(may_be_float, side)) for side in sides)


def _lacks_cpu_kernel(op):
    kernels = _kernels.get_registered_kernels_for_op(op.name).kernel
    return not any(kernel.device_type in ("CPU", "DEFAULT") for kernel in kernels)


# Whole kinds that need no reason each. An op counts for the first that fits it.
KINDS = {
    "belong to quantized inference, and their floats are ranges or rounded values": lambda op: (
        "uantiz" in op.name and not op.name.startswith("Fake")
    ),
    "are deprecated": lambda op: op.deprecation.version,
    "write to, or pass on, a reference variable of version 1": lambda op: any(
        argument.is_ref for argument in op.input_arg
    ),
    "have no CPU kernel": _lacks_cpu_kernel,
}


def sorted_out(reasons):
    """The ops under "rule", a key of `KINDS`, "reason", or None if nothing accounts for them."""
    groups = {"rule": [], **{kind: [] for kind in KINDS}, "reason": [], None: []}
    ruled = set(tfgrads.registered_ops())
    for name, op in sorted(without_stock_gradient().items()):
        kind = next((kind for kind, fits in KINDS.items() if fits(op)), None)
        groups["rule" if name in ruled else "reason" if name in reasons else kind].append(name)
    return groups
