"""Where a rule runs: on which device, and whether XLA compiles it.

Even under XLA, rules use only ops that also run without it: `tape.jacobian` and
`tf.vectorized_map` take the ops out of a compiled function.
"""

import tensorflow as tf

from tfgrads import _internals


def is_compiling() -> bool:
    return _internals.enclosing_xla_context() is not None


def is_on_cpu(x: tf.Tensor) -> bool:
    """Whether the ops on x run on a CPU. With no device named, any accelerator would take them."""
    if x.device and (device_type := tf.DeviceSpec.from_string(x.device).device_type):
        return device_type == "CPU"
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def computed_once(x: tf.Tensor) -> tf.Tensor:
    """The value of x, for exact comparisons.

    XLA computes a tensor anew in each kernel that reads it, and may round it differently there.
    It does store the result of a scatter, so this writes two spare elements before x.
    """
    if not is_compiling():
        return x
    flat, spare = tf.reshape(tf.stop_gradient(x), [-1]), tf.zeros([2], x.dtype)
    written = tf.tensor_scatter_nd_add(tf.concat([spare, flat], 0), [[0], [1]], spare + 1)
    return tf.reshape(written[2:], tf.shape(x))


def stored(vector: tf.Tensor) -> tf.Tensor:
    """For a gather, with derivatives. XLA would compute each element as it is read."""
    if not (is_compiling() and (vector.shape[0] or 0) > 1):
        return vector
    return tf.tensor_scatter_nd_add(vector, [[0], [1]], tf.zeros([2], vector.dtype))
