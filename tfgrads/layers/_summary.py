"""An activation that reports its health to TensorBoard."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfgrads._calls.structures import dense
from tfgrads._core.primitives.attach import attach
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import widen
from tfgrads._internals import map_with_logits, reads_logits_from_graph
from tfgrads.layers._arguments import positive


# Saved models depend on this name and on the config's keys.
@keras.saving.register_keras_serializable("tfgrads", "ActivationSummary")
class ActivationSummary(keras.layers.Layer):
    """Applies an elementwise activation, and writes summaries to the default `tf.summary` writer.

    The tags are `<name>/dead`, `<name>/saturated`, `<name>/activations` and `<name>/gradients`.
    A unit is an index along the last axis. It is dead if its output is 0 for the whole batch, and
    otherwise saturated if its slope is small for the whole batch. With no writer, or under XLA,
    the layer is only the activation.

    Args:
        activation: a name or a function.
        saturation_slope: the slope below which an activation counts as flat.
    """

    def __init__(self, activation: Any, *, saturation_slope: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = keras.activations.get(activation)
        self.saturation_slope = positive("saturation_slope", saturation_slope)
        self.supports_masking = True
        with tf.init_scope():
            # No Keras weight, so that the layer can replace an Activation in a trained model.
            self._calls = tf.Variable(
                tf.constant(0, tf.int64),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def call(self, inputs: Any) -> tf.Tensor:
        if not _can_write():
            return self.activation(inputs)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            outputs = self.activation(inputs)
        slopes, step = dense(tape.gradient(outputs, inputs), inputs), self._next_step()
        is_dead = _for_whole_batch(tf.equal(outputs, 0))
        is_flat = _for_whole_batch(tf.abs(slopes) < self.saturation_slope)
        with tf.name_scope(""):
            for tag, units in ("dead", is_dead), ("saturated", is_flat & ~is_dead):
                share = tf.reduce_mean(tf.cast(units, tf.float32))
                tf.summary.scalar(f"{self.name}/{tag}", share, step)
        self._write_histogram("activations", outputs, step)
        observed = functools.partial(self._observed, step=step)
        if reads_logits_from_graph(outputs):
            return self.activation(observed(inputs))
        return map_with_logits(observed, outputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "activation": keras.activations.serialize(self.activation),
            "saturation_slope": self.saturation_slope,
        }

    def _observed(self, x: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
        """x, whose gradient is written on its way back."""

        def pullback(_: Sequence[tf.Tensor], upstream: Sequence[Any]) -> Sequence[Any]:
            if upstream[0] is not None and _can_write():
                self._write_histogram("gradients", tf.convert_to_tensor(upstream[0]), step)
            return upstream

        return attach(lambda y: [y], [x], pullback, lambda _, tangents: tangents)[0]

    def _next_step(self) -> tf.Tensor:
        """The default step. If there is none, or a graph would freeze it, count calls from it."""
        step = tf.summary.experimental.get_step()
        if tf.is_tensor(step) or (step is not None and tf.executing_eagerly()):
            return tf.cast(step, tf.int64)
        return (step or 0) + self._calls.assign_add(1) - 1

    def _write_histogram(self, tag: str, values: tf.Tensor, step: tf.Tensor) -> None:
        values = tf.reshape(widen(tf.stop_gradient(values)), [-1])
        with tf.name_scope(""):
            finite = tf.boolean_mask(values, tf.math.is_finite(values))
            tf.summary.histogram(f"{self.name}/{tag}", finite, step)


def _can_write() -> bool:
    wanted = tf.get_static_value(tf.summary.should_record_summaries())
    if wanted is not None and not wanted:
        return False
    if is_compiling():
        warnings.warn("ActivationSummary writes nothing under jit_compile=True", stacklevel=2)
        return False
    if importlib.util.find_spec("tensorboard") is None:
        raise ImportError("ActivationSummary needs TensorBoard: pip install 'tfgrads[tensorboard]'")
    return True


def _for_whole_batch(condition: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(condition, tf.range(tf.rank(condition) - 1))
