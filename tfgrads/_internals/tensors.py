"""What TensorFlow knows of a tensor or an op, and does not tell."""

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._internals.modules import EagerTensor, context, op_definition, ops, weak_tensor


def static_shape(tensor: tf.Tensor) -> tuple[int | None, ...] | None:
    """`tensor.shape` as a tuple (None for unknown rank), without building a TensorShape."""
    return tensor._shape_tuple()


def host_array(tensor: Any) -> Any:
    """A NumPy view of an eager tensor in host memory, or None where reading would cost a copy."""
    if type(tensor) is EagerTensor and tensor.backing_device.startswith(_HOST):
        return tensor._numpy()
    return None


_HOST = "/job:localhost/replica:0/task:0/device:CPU"


def eager_tensor(values: Any) -> tf.Tensor:
    """`tf.constant` for an array, eagerly, without its layers of dispatch."""
    return ops.EagerTensor(values, context.context().device_name)


def without_weak_type(x: Any) -> Any:
    """The tensor inside a `WeakTensor`, which NumPy's promotion rules make; all else as it is."""
    return x.tensor if isinstance(x, weak_tensor.WeakTensor) else x


def serial_number(tensor: tf.Tensor) -> int:
    """A number that is larger for a tensor that was made later, eagerly or in any graph."""
    return tensor._id


def input_count(op: tf.Operation) -> int:
    """How many inputs an op has, even if a tape dropped them all."""
    lengths = (op.get_attr(name) if name else 1 for name in _input_lengths(op.type))
    return sum(len(n) if isinstance(n, list) else n for n in lengths)


@functools.cache
def _input_lengths(op_type: str) -> list[str]:
    """For each input that is a list, the attribute that holds its length or its dtypes."""
    return [x.number_attr or x.type_list_attr for x in op_definition(op_type).input_arg]


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def is_seeded(op_type: str) -> bool:
    """Whether an op makes random numbers from a seed that is one of its inputs."""
    definition = op_definition(op_type)
    return bool(definition) and any(x.name in ("seed", "counter") for x in definition.input_arg)


def is_mixed_with_double(error: tf.errors.InvalidArgumentError) -> bool:
    """Whether an op refused a float64 tensor beside one of another dtype."""
    return "double tensor" in error.message


def reason_of(error: Exception) -> str:
    """An error's text on one line, less the stack or the node's name that come before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    reason = lines[-1] if lines and lines[0].startswith("in user code") else " ".join(lines)
    return re.sub(r"\{\{function_node .*?\}\} ", "", reason)


def kernel_absorbs(op_type: str) -> bool:
    """Whether stock's backward kernel skips a zero upstream gradient, which XLA's does not."""
    return op_type in ("Sqrt", "Rsqrt")


def map_with_logits(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`function(x)`, which also maps and keeps the logits that Keras's cross entropies read."""
    result = function(x)
    if hasattr(x, "_keras_logits"):
        result._keras_logits = function(x._keras_logits)
    return result


def reads_logits_from_graph(x: tf.Tensor) -> bool:
    """Whether Keras's cross entropies find x's logits only by looking at the op that made it."""
    is_unmarked = tf.is_symbolic_tensor(x) and not hasattr(x, "_keras_logits")
    return is_unmarked and x.op.type in ("Sigmoid", "Softmax")


def optional_of(value: Any, spec: Any) -> tf.experimental.Optional:
    """An Optional whose type is `spec`, which may know less of the shapes than `value` does."""
    optional = tf.experimental.Optional.from_value(value)
    optional._element_spec = spec
    return optional
