"""A dense layer with a Gaussian posterior on its kernel."""

import math
import random
import weakref
from typing import Any

import keras
import tensorflow as tf

from tfgrads._calls.arguments import checked_integer
from tfgrads._core.tensors.precision import widen
from tfgrads._core.tensors.selection import replace_where
from tfgrads.layers._arguments import positive

# By id, since tensors cannot be hashed. They tell a KL term from a regularizer's loss.
_kl_terms: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()


# Saved models depend on this name, on the config's keys and on the order of the weights.
@keras.saving.register_keras_serializable("tfgrads", "DenseLocalReparameterization")
class DenseLocalReparameterization(keras.layers.Layer):
    """A Bayesian dense layer that samples its pre-activations, not its kernel.

    Every call samples, in training or not. The KL divergence from the kernel's factorized
    Gaussian posterior to its prior is added to `losses`. The bias is a point estimate.

    Args:
        units: the size of the output's last axis.
        activation: applied to the sampled pre-activations.
        use_bias: whether to add a bias.
        prior_stddev: of the prior on each kernel entry, whose mean is 0.
        initial_stddev: of the posterior, before training.
        kl_weight: multiplies the KL term. Beside a mean loss, use 1 / the number of examples.
        seed: makes the draws repeatable.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        *,
        use_bias: bool = True,
        prior_stddev: float = 1.0,
        initial_stddev: float = 0.05,
        kl_weight: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = checked_integer(units, "units", least=1)
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.prior_stddev = positive("prior_stddev", prior_stddev)
        self.initial_stddev = positive("initial_stddev", initial_stddev)
        self.kl_weight = positive("kl_weight", kl_weight, or_zero=True)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        if input_shape[-1] is None:
            raise ValueError(f"the inputs' last axis must have a known size, got {input_shape}")
        shape = (input_shape[-1], self.units)

        def weight(name: str, shape: tuple[int, ...], initializer: Any) -> Any:
            # Under mixed precision, the variance and the KL term need these unrounded.
            return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)

        log_stddev = keras.initializers.Constant(math.log(self.initial_stddev))
        # With the seed itself, the kernel would be made of the first call's random numbers.
        seed = None if self.seed is None else random.Random(self.seed).getrandbits(31)
        self.kernel_mean = weight("kernel_mean", shape, keras.initializers.GlorotUniform(seed))
        self.kernel_log_stddev = weight("kernel_log_stddev", shape, log_stddev)
        self.bias = weight("bias", shape[1:], "zeros") if self.use_bias else None
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: shape[0]})

    def call(self, inputs: Any) -> tf.Tensor:
        x = tf.cast(inputs, self.compute_dtype)
        mean = widen(tf.matmul(x, tf.cast(self.kernel_mean, x.dtype)))
        if self.use_bias:
            mean += tf.cast(self.bias, mean.dtype)
        kernel_variance = tf.exp(2 * tf.cast(self.kernel_log_stddev, mean.dtype))
        variance = tf.matmul(tf.square(widen(x)), kernel_variance)
        # The root's infinite slope at 0 would pass through matmul, where no zero absorbs it.
        is_zero = tf.equal(variance, 0)
        stddev = replace_where(is_zero, tf.sqrt(replace_where(is_zero, variance, 1)))
        noise = tf.random.stateless_normal(tf.shape(mean), self._next_seed(), dtype=mean.dtype)
        # A model that calls the layer twice still has one kernel.
        if not any(id(loss) in _kl_terms for loss in self.losses):
            term = self.kl_weight * self._kl_divergence()
            _kl_terms[id(term)] = term
            self.add_loss(term)
        return self.activation(tf.cast(mean + stddev * noise, x.dtype))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "prior_stddev": self.prior_stddev,
            "initial_stddev": self.initial_stddev,
            "kl_weight": self.kl_weight,
            "seed": self.seed,
        }

    def _next_seed(self) -> tf.Tensor:
        """The seeds of `keras.random`, which itself fails under NumPy's promotion rules."""
        state = self.seed_generator.state
        seed = tf.identity(tf.convert_to_tensor(state))
        state.assign(seed + tf.constant([0, 1], seed.dtype))
        return tf.cast(tf.cast(seed, tf.int64) % (2**31 - 2), tf.int32)

    def _kl_divergence(self) -> tf.Tensor:
        mean = widen(tf.convert_to_tensor(self.kernel_mean)) / self.prior_stddev
        log_stddev = widen(tf.convert_to_tensor(self.kernel_log_stddev))
        log_ratio = log_stddev - math.log(self.prior_stddev)
        return tf.reduce_sum((tf.square(mean) + tf.math.expm1(2 * log_ratio)) / 2 - log_ratio)
