"""The transforms through loops: state-space likelihoods and an LSTM, beside JAX's `lax.scan`.

A row beside JAX runs under XLA, and gives milliseconds a call, with the first call in brackets.
Both sides must agree on the result. A `-growth` row runs a Hessian in a plain `tf.function` at two
lengths, each in a process of its own. `taylor-trace` gives the seconds to trace each order.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import resource
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from timing import interleaved

import tfgrads

# A likelihood is written once, in these ops. JAX is imported only by the rows that need it.
TENSORFLOW = types.SimpleNamespace(
    array=tf.constant,
    diag=tf.linalg.diag,
    exp=tf.exp,
    log=tf.math.log,
    log_softmax=tf.nn.log_softmax,
    logsumexp=tf.reduce_logsumexp,
    reshape=tf.reshape,
    scan=tf.scan,
    sum=tf.reduce_sum,
    transpose=tf.transpose,
)

# A function of the parameters, and a value for them.
Model = tuple[Callable[[Any], Any], np.ndarray]


def jax_ops() -> types.SimpleNamespace:
    import jax

    jax.config.update("jax_enable_x64", True)

    def scan(step: Callable[..., Any], xs: Any, start: Any) -> Any:
        return jax.lax.scan(lambda state, x: (step(state, x),) * 2, start, xs)[1]

    own = {"log_softmax": jax.nn.log_softmax, "logsumexp": jax.nn.logsumexp, "scan": scan}
    return types.SimpleNamespace(
        **{name: own.get(name) or getattr(jax.numpy, name) for name in vars(TENSORFLOW)}
    )


def hidden_markov(steps: int, ops: Any = TENSORFLOW) -> Model:
    """Three Gaussian states, in 9 transition logits, 3 means and 3 log scales."""
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random(steps) < 0.1) % 3
    observed = 2.0 * (states - 1) + rng.standard_normal(steps)

    def log_likelihood(p: Any) -> Any:
        transition, means, log_scales = ops.log_softmax(ops.reshape(p[:9], [3, 3])), p[9:12], p[12:]

        def step(forward: Any, y: Any) -> Any:
            emission = -(((y - means) * ops.exp(-log_scales)) ** 2) / 2 - log_scales
            return ops.logsumexp(forward[:, None] + transition, 0) + emission

        forward = ops.scan(step, ops.array(observed), ops.array(np.log(np.full(3, 1 / 3))))
        return ops.logsumexp(forward[-1]) - steps * np.log(2 * np.pi) / 2

    return log_likelihood, np.r_[2 * np.eye(3).ravel(), -1.5, 0.2, 1.8, 0.1, -0.1, 0.2]


def kalman(steps: int, ops: Any = TENSORFLOW) -> Model:
    """Two states and one observation, in 4 transitions, 2 loadings, 3 log variances and a mean."""
    rng = np.random.default_rng(0)
    observed = np.sin(0.3 * np.arange(steps)) + 0.5 * rng.standard_normal(steps)

    def log_likelihood(p: Any) -> Any:
        transition, loading = ops.reshape(p[:4], [2, 2]), p[4:6]
        drift, noise, offset = ops.diag(ops.exp(p[6:8])), ops.exp(p[8]), p[9]

        def step(state: Any, y: Any) -> Any:
            mean, covariance, total = state
            error, cross = y - offset - ops.sum(loading * mean), ops.sum(covariance * loading, 1)
            variance = ops.sum(loading * cross) + noise
            gain = cross / variance
            return (
                ops.sum(transition * (mean + gain * error), 1),
                transition @ (covariance - gain[:, None] * cross) @ ops.transpose(transition)
                + drift,
                total - (ops.log(2 * np.pi * variance) + error * error / variance) / 2,
            )

        start = tuple(map(ops.array, (np.zeros(2), np.eye(2), np.zeros(()))))
        return ops.scan(step, ops.array(observed), start)[2][-1]

    return log_likelihood, np.array([0.9, 0.3, -0.3, 0.8, 1.0, 0.2, -2.0, -2.5, -1.0, 0.1])


def lstm(steps: int, batch: int = 32, units: int = 64, features: int = 16) -> tuple[Any, Any]:
    """A Keras layer, and a batch of sequences with a target for each last output."""
    tf.keras.utils.set_random_seed(0)
    layer, normal = tf.keras.layers.LSTM(units), np.random.default_rng(0).standard_normal
    layer.build((None, steps, features))
    return layer, (normal((batch, steps, features), "float32"), normal((batch, units), "float32"))


def lstm_loss(layer: Any, weights: Any, x: Any, target: Any) -> tf.Tensor:
    others = [v.value for v in layer.non_trainable_variables]
    return tf.reduce_mean(tf.square(layer.stateless_call(weights, others, x)[0] - target))


def lstm_loss_in_jax(weights: Any, x: Any, target: Any) -> Any:
    import jax
    import jax.numpy as jnp

    kernel, recurrent, bias = weights

    def cell(state: Any, x: Any) -> Any:
        output, memory = state
        admit, keep, new, show = jnp.split(x @ kernel + output @ recurrent + bias, 4, 1)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return (jax.nn.sigmoid(show) * jnp.tanh(memory), memory), None

    (output, _), _ = jax.lax.scan(cell, (jnp.zeros_like(target),) * 2, x.swapaxes(0, 1))
    return jnp.mean((output - target) ** 2)


def pendulum(steps: int) -> Model:
    """The state after a `tf.while_loop` of Euler steps, in the first state."""

    def step(i: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return i + 1, state + 0.01 * tf.stack([state[1], -tf.sin(state[0])])

    return lambda x: tf.while_loop(lambda i, _: i < steps, step, (0, x))[1], np.array([1.0, 0.5])


@dataclasses.dataclass(frozen=True)
class Work:
    """Two functions of `data` that give the same result, to `tolerance` of its largest entry."""

    data: Any
    ours: Callable[..., Any]
    in_jax: Callable[..., Any]
    tolerance: float


def hessian_of(model: Callable[..., Model], steps: int = 1000) -> Work:
    import jax

    f, start = model(steps)
    in_jax = jax.hessian(model(steps, jax_ops())[0])
    return Work([start], lambda p: tfgrads.hessian(f, p), in_jax, 1e-9)


def lstm_per_example(steps: int = 50) -> Work:
    import jax

    layer, batch = lstm(steps)

    def ours(weights: Any, batch: Any) -> Any:
        loss = lambda example: lstm_loss(layer, weights, *(x[None] for x in example))
        return tfgrads.per_example_gradients(loss, weights, batch)

    one = lambda weights, example: lstm_loss_in_jax(weights, *(x[None] for x in example))
    return Work([layer.get_weights(), batch], ours, jax.vmap(jax.grad(one), (None, 0)), 1e-4)


def lstm_hvp(steps: int = 50) -> Work:
    import jax

    (layer, batch), normal = lstm(steps), np.random.default_rng(1).standard_normal
    slope = lambda batch: jax.grad(lambda w: lstm_loss_in_jax(w, *batch))
    return Work(
        [layer.get_weights(), [normal(w.shape, "float32") for w in layer.get_weights()], batch],
        lambda w, v, batch: tfgrads.hvp(lambda w: lstm_loss(layer, w, *batch), w, v),
        lambda w, v, batch: jax.jvp(slope(batch), (w,), (v,))[1],
        1e-4,
    )


def beside_jax(make: Callable[..., Work], options: argparse.Namespace) -> str:
    import jax

    work = make(options.steps) if options.steps else make()
    ours = tf.function(work.ours, autograph=False, jit_compile=True)
    tensors = tf.nest.map_structure(tf.constant, work.data)
    compiled, arrays = jax.jit(work.in_jax), jax.device_put(work.data)
    rivals = {
        "tfgrads": lambda: ours(*tensors),
        "jax": lambda: jax.block_until_ready(compiled(*arrays)),
    }
    first, results = {}, {}
    for name, call in rivals.items():
        start = options.clock()
        results[name] = tf.nest.flatten(call())
        first[name] = options.clock() - start
    for found, wanted in zip(*results.values(), strict=True):
        atol = work.tolerance * float(abs(wanted).max())
        np.testing.assert_allclose(found, wanted, 0, atol, equal_nan=False)
    times = interleaved(rivals, options.seconds, clock=options.clock)
    return "  ".join(f"{n} {1e3 * times[n]:.3g} ({1e3 * first[n]:,.0f})" for n in rivals)


def cost(model: Callable[..., Model], steps: int, options: argparse.Namespace) -> np.ndarray:
    """A Hessian's milliseconds, the process's peak in MiB, and the calls' share of that peak."""
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    f, start = model(steps)
    with tfgrads.enabled():
        hessian = tf.function(lambda p: tfgrads.hessian(f, p), autograph=False)
        call = functools.partial(hessian.get_concrete_function(start), tf.constant(start))
    traced = peak()
    seconds = interleaved({"": call}, options.seconds, 1, options.clock)[""]
    return np.array([1e3 * seconds, peak(), peak() - traced])


def growth(model: Callable[..., Model], options: argparse.Namespace) -> str:
    def apart(steps: int) -> np.ndarray:
        # A spawned process would inherit this one's peak. A fork server's children start afresh.
        context = multiprocessing.get_context("forkserver")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return pool.submit(cost, model, steps, options).result()

    short, long = map(apart, options.lengths)
    parts = zip(("ms", "peak MiB", "of it after tracing"), short, long, long / short, strict=True)
    report = "  ".join(f"{name} {a:,.0f} to {b:,.0f} (x{ratio:.2f})" for name, a, b, ratio in parts)
    return "steps {:,} to {:,}  ".format(*options.lengths) + report


def taylor_trace(options: argparse.Namespace) -> str:
    f, x = pendulum(options.steps or 100)

    def seconds(order: int) -> float:
        series = lambda x, v: tfgrads.directional_derivatives(f, x, v, order)
        start = options.clock()
        tf.function(series, autograph=False).get_concrete_function(x, x)
        return options.clock() - start

    seconds(1)  # No order below pays for imports.
    return "  ".join(f"order {order} {seconds(order):.3g} s" for order in options.orders)


ROWS: dict[str, Callable[[argparse.Namespace], str]] = {
    "hmm": functools.partial(beside_jax, functools.partial(hessian_of, hidden_markov)),
    "kalman": functools.partial(beside_jax, functools.partial(hessian_of, kalman)),
    "lstm-per-example": functools.partial(beside_jax, lstm_per_example),
    "lstm-hvp": functools.partial(beside_jax, lstm_hvp),
    "hmm-growth": functools.partial(growth, hidden_markov),
    "kalman-growth": functools.partial(growth, kalman),
    "taylor-trace": taylor_trace,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", type=int, help="in place of each row's own length")
    parser.add_argument("--lengths", nargs=2, type=int, default=[1000, 10_000], help="for growth")
    parser.add_argument("--orders", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    with tfgrads.enabled():
        for name in options.rows:
            print(f"{name:18}{ROWS[name](options)}", flush=True)


if __name__ == "__main__":
    main()
