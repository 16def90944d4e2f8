"""Each library's special functions under one set of names, and how it differentiates them.

A library's "gamma sample" is already the first derivative: the slope of a given sample.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tfgrads
from tfgrads._numerics.special.gamma_sample import sample_slope

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Library:
    """`gradient(f, index)` is the elementwise slope of f, or raises one of `refusals`."""

    name: str
    version: str
    functions: Mapping[str, Function]
    gradient: Callable[[Function, int], Function]
    run: Callable[[Function, Sequence[np.ndarray]], Any]
    refusals: tuple[type[Exception], ...] = ()

    def derivative(
        self, name: str, wrt: Sequence[int], args: Sequence[np.ndarray]
    ) -> np.ndarray | None:
        steps = wrt[1:] if name == "gamma sample" else wrt
        f = functools.reduce(self.gradient, steps, self.functions[name])
        try:
            return np.asarray(self.run(f, args), float)
        except self.refusals:
            return None


def installed() -> list[Library]:
    """Ours first, then stock TensorFlow and whichever peers can be imported."""
    libraries = [_ours(), _stock()]
    for peer in (_tensorflow_probability, _jax, _pytorch):
        with contextlib.suppress(ImportError):
            libraries.append(peer())
    return libraries


def _taped_gradient(f: Function, index: int) -> Function:
    def slope(*args: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(args[index])
            y = f(*args)
        found = tape.gradient(y, args[index])
        if found is None:
            raise LookupError("the gradient is None")
        return found

    return slope


def _on_tensorflow(name: str, version: str, functions: Mapping[str, Function]) -> Library:
    is_ours = name == "tfgrads"

    def run(f: Function, args: Sequence[np.ndarray]) -> tf.Tensor:
        with tfgrads.enabled(is_ours):
            return f(*map(tf.constant, args))

    return Library(
        name, version, functions, _taped_gradient, run, () if is_ours else (LookupError,)
    )


def _named(module: Any, names: str) -> dict[str, Function]:
    return {name: getattr(module, name) for name in names.split()}


def _stock() -> Library:
    functions = {
        **_named(tf.math, "igamma betainc zeta lgamma digamma sigmoid"),
        **_named(tf.math.special, "bessel_i0e bessel_i1e bessel_k0e bessel_i1 bessel_j1"),
        **_named(tf.math.special, "dawsn spence expint fresnel_sin"),
        "gamma sample": lambda a, x: tf.raw_ops.RandomGammaGrad(alpha=a, sample=x),
    }
    return _on_tensorflow("TensorFlow", tf.__version__, functions)


def _ours() -> Library:
    functions = {
        **_stock().functions,
        **_named(tfgrads, "log_igammac log_ndtr sigmoid"),
        "gamma sample": sample_slope,  # What the samplers' rules call.
        "von_mises_cdf": lambda kappa, x: tfgrads.von_mises_cdf(x, kappa),
    }
    return _on_tensorflow("tfgrads", "", functions)


def _tensorflow_probability() -> Library:
    """Only what it implements itself: for the rest it calls TensorFlow."""
    import tensorflow_probability as tfp

    zero, one = tf.zeros_like, tf.ones_like
    functions = {
        **_named(tfp.math, "betainc dawsn"),
        "bessel_i0e": lambda x: tfp.math.bessel_ive(zero(x), x),
        "bessel_i1e": lambda x: tfp.math.bessel_ive(one(x), x),
        "bessel_k0e": lambda x: tfp.math.bessel_kve(zero(x), x),
        "log_ndtr": lambda x: tfp.distributions.Normal(zero(x), one(x)).log_cdf(x),
        "von_mises_cdf": lambda kappa, x: tfp.distributions.VonMises(zero(x), kappa).cdf(x),
    }
    return _on_tensorflow("TensorFlow Probability", tfp.__version__, functions)


def _jax() -> Library:
    import jax
    from jax.scipy import special

    jax.config.update("jax_enable_x64", True)
    functions = {
        **_named(special, "betainc zeta digamma dawsn spence log_ndtr"),
        "igamma": special.gammainc,
        "gamma sample": jax.lax.random_gamma_grad,
        "lgamma": special.gammaln,
        "bessel_i0e": special.i0e,
        "bessel_i1e": special.i1e,
        "bessel_i1": special.i1,
        "expint": special.expi,
        "fresnel_sin": lambda x: special.fresnel(x)[0],
        "sigmoid": jax.nn.sigmoid,
    }
    gradient = lambda f, index: jax.grad(lambda *args: f(*args).sum(), index)
    run = lambda f, args: jax.jit(f)(*args)
    refusals = NotImplementedError, ValueError
    return Library("JAX", jax.__version__, functions, gradient, run, refusals)


def _pytorch() -> Library:
    import torch
    from torch import special

    functions = {
        **_named(special, "zeta digamma bessel_j1 log_ndtr"),
        "igamma": special.gammainc,
        "gamma sample": torch._standard_gamma_grad,
        "lgamma": special.gammaln,
        "bessel_i0e": special.i0e,
        "bessel_i1e": special.i1e,
        "bessel_k0e": special.scaled_modified_bessel_k0,
        "bessel_i1": special.i1,
        "sigmoid": torch.sigmoid,
    }

    def gradient(f: Function, index: int) -> Function:
        def slope(*args: torch.Tensor) -> torch.Tensor:
            x = args[index].requires_grad_()
            return torch.autograd.grad(f(*args).sum(), x, create_graph=True)[0]

        return slope

    def run(f: Function, args: Sequence[np.ndarray]) -> np.ndarray:
        return f(*map(torch.tensor, args)).detach().numpy()

    return Library("PyTorch", torch.__version__, functions, gradient, run, (RuntimeError,))
