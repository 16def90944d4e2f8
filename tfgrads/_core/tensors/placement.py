"""Where an op runs, for rules whose best form depends on the device."""

import tensorflow as tf


def is_on_cpu(x: tf.Tensor) -> bool:
    """Whether the ops on x run on a CPU. With no device named, any accelerator would take them."""
    if x.device and (device_type := tf.DeviceSpec.from_string(x.device).device_type):
        return device_type == "CPU"
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
