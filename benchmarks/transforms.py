"""Matrices, per-example gradients and high orders, beside stock TensorFlow, JAX and folx.

Each line gives milliseconds a call, and in brackets the first call, which traces and compiles.
tfgrads runs with the rules on and stock with them off. All the rivals must agree on the result.
"""

import argparse
import dataclasses
import functools
import itertools
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import folx
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import jet
from timing import interleaved

import tfgrads

MODES = {
    "eager": lambda f: f,
    "graph": functools.partial(tf.function, autograph=False),
    "xla": functools.partial(tf.function, autograph=False, jit_compile=True),
}
rng = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Work:
    """Functions of `data` that all give the same result. `peers` are written in JAX."""

    data: Sequence[Any]
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    peers: dict[str, Callable[..., Any]]


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (scale * rng.standard_normal(shape)).astype("float32")


def dense_layers(*sizes: int) -> list[tuple[np.ndarray, np.ndarray]]:
    pairs = itertools.pairwise(sizes)
    return [(normal(m, n, scale=m**-0.5), normal(n, scale=0.1)) for m, n in pairs]


def mlp(tanh: Callable[[Any], Any], layers: Any, x: Any) -> Any:
    for kernel, bias in layers[:-1]:
        x = tanh(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def taped_gradient(f: Callable[[Any], tf.Tensor], x: Any) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x, unconnected_gradients="zero")


def taped_jacobian(f: Callable[[Any], tf.Tensor], x: tf.Tensor, batched: bool = False) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.batch_jacobian(y, x) if batched else tape.jacobian(y, x)


def hessian_of(data: Sequence[Any], in_tf: Callable[..., Any], in_jax: Callable[..., Any]) -> Work:
    return Work(
        data,
        lambda w, *rest: tfgrads.hessian(lambda w: in_tf(w, *rest), w),
        lambda w, *rest: taped_jacobian(lambda w: taped_gradient(lambda w: in_tf(w, *rest), w), w),
        {"jax.hessian": jax.hessian(in_jax)},
    )


def logistic(parameters: int, examples: int = 1000) -> Work:
    def loss(softplus: Any, total: Any, w: Any, x: Any, labels: Any) -> Any:
        return total(softplus(-labels * (x @ w[:, None])))

    return hessian_of(
        [
            normal(parameters, scale=0.05),
            normal(examples, parameters),
            np.sign(normal(examples, 1)),
        ],
        functools.partial(loss, tf.nn.softplus, tf.reduce_sum),
        functools.partial(loss, jax.nn.softplus, jnp.sum),
    )


def gaussian_process(points: int = 200, features: int = 8) -> Work:
    """The marginal likelihood, in a length scale for each feature, the amplitude and the noise."""

    def in_tf(p: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        z = x * tf.exp(p[2:])
        norms = tf.reduce_sum(z * z, 1)
        closeness = tf.matmul(z, z, transpose_b=True) - (norms[:, None] + norms) / 2
        root = tf.linalg.cholesky(tf.exp(p[0] + closeness) + tf.exp(p[1]) * tf.eye(points))
        white = tf.linalg.triangular_solve(root, y)
        return tf.reduce_sum(white * white) / 2 + tf.reduce_sum(
            tf.math.log(tf.linalg.diag_part(root))
        )

    def in_jax(p: Any, x: Any, y: Any) -> Any:
        z = x * jnp.exp(p[2:])
        norms = jnp.sum(z * z, 1)
        closeness = z @ z.T - (norms[:, None] + norms) / 2
        root = jnp.linalg.cholesky(jnp.exp(p[0] + closeness) + jnp.exp(p[1]) * jnp.eye(points))
        white = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return jnp.sum(white * white) / 2 + jnp.sum(jnp.log(jnp.diag(root)))

    start = np.full(features + 2, -1, "float32")
    return hessian_of([start, normal(points, features), normal(points, 1)], in_tf, in_jax)


def mlp_jacobian(inputs: int, outputs: int, examples: int = 32) -> Work:
    """The Jacobian in the input, for each example."""
    by_example = lambda mode: jax.vmap(mode(functools.partial(mlp, jnp.tanh), 1), (None, 0))
    return Work(
        [dense_layers(inputs, 256, 256, outputs), normal(examples, inputs)],
        lambda layers, x: tfgrads.jacobian(lambda x: mlp(tf.tanh, layers, x), x, 1),
        lambda layers, x: taped_jacobian(lambda x: mlp(tf.tanh, layers, x), x, batched=True),
        {"jax.jacrev": by_example(jax.jacrev), "jax.jacfwd": by_example(jax.jacfwd)},
    )


def per_example() -> Work:
    """Two convolutions and a dense layer, on 64 images of 28 by 28."""

    def loss(weights: Any, example: Any) -> tf.Tensor:
        image, label = example
        x = image[None]
        for kernel, bias in weights[:2]:
            x = tf.nn.max_pool2d(
                tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias), 2, 2, "VALID"
            )
        logits = tf.reshape(x, [1, -1]) @ weights[2][0] + weights[2][1]
        return tf.nn.softmax_cross_entropy_with_logits(label[None], logits)[0]

    def by_hand(weights: Any, batch: Any) -> Any:
        one = lambda example: taped_gradient(lambda weights: loss(weights, example), weights)
        return tf.vectorized_map(one, batch, warn=False)

    kernels = [(normal(3, 3, m, n, scale=0.2), normal(n, scale=0.1)) for m, n in ((1, 8), (8, 16))]
    batch = normal(64, 28, 28, 1), np.eye(10, dtype="float32")[rng.integers(10, size=64)]
    return Work(
        [kernels + dense_layers(7 * 7 * 16, 10), batch],
        lambda w, batch: tfgrads.per_example_gradients(functools.partial(loss, w), w, batch),
        by_hand,
        {},
    )


def laplacian(points: int = 128) -> Work:
    def on_stock(layers: Any, x: tf.Tensor) -> tf.Tensor:
        slope = lambda x: taped_gradient(lambda x: mlp(tf.tanh, layers, x), x)
        return tf.linalg.trace(taped_jacobian(slope, x, batched=True))

    def by_example(of: Callable[..., Any]) -> Callable[..., Any]:
        return lambda layers, x: jax.vmap(of(lambda x: mlp(jnp.tanh, layers, x)[0]))(x)

    return Work(
        [dense_layers(50, 128, 128, 128, 1), normal(points, 50)],
        lambda layers, x: tfgrads.laplacian(lambda x: mlp(tf.tanh, layers, x), x, 1)[:, 0],
        on_stock,
        {
            "folx": by_example(lambda f: lambda x: folx.forward_laplacian(f)(x).laplacian),
            "jax.hessian": by_example(lambda f: lambda x: jnp.trace(jax.hessian(f)(x))),
        },
    )


def fourth_order() -> Work:
    """The gradient in the weights of the mean square of ∂⁴u/∂x₀⁴."""

    def taylor(f: Callable[..., Any], x: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        return tfgrads.directional_derivatives(f, x, v, 4)[4]

    def nested(f: Callable[..., Any], x: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        for _ in range(4):
            f = lambda x, f=f: taped_gradient(f, x)[:, :1]
        return f(x)

    def step(fourth: Callable[..., Any], layers: Any, x: tf.Tensor, v: tf.Tensor) -> Any:
        loss = lambda w: tf.reduce_mean(tf.square(fourth(lambda x: mlp(tf.tanh, w, x), x, v)))
        return taped_gradient(loss, layers)

    def with_jet(layers: Any, x: Any, v: Any) -> Any:
        _, terms = jet.jet(lambda x: mlp(jnp.tanh, layers, x), (x,), ([v, 0 * v, 0 * v, 0 * v],))
        return jnp.mean(terms[3] ** 2)

    return Work(
        [dense_layers(2, 64, 64, 64, 1), normal(1024, 2), np.tile(np.float32([1, 0]), (1024, 1))],
        functools.partial(step, taylor),
        functools.partial(step, nested),
        {"jax jet": jax.grad(with_jet)},
    )


WORKS: dict[str, Callable[[], Work]] = {
    "logistic-200": functools.partial(logistic, 200),
    "logistic-500": functools.partial(logistic, 500),
    "gaussian-process": gaussian_process,
    "mlp-100-to-10": functools.partial(mlp_jacobian, 100, 10),
    "mlp-64-to-64": functools.partial(mlp_jacobian, 64, 64),
    "mlp-10-to-100": functools.partial(mlp_jacobian, 10, 100),
    # With so many examples, the fixed cost of a call does not decide the ratio.
    "mlp-100-to-10-x512": functools.partial(mlp_jacobian, 100, 10, 512),
    "mlp-64-to-64-x512": functools.partial(mlp_jacobian, 64, 64, 512),
    "mlp-10-to-100-x512": functools.partial(mlp_jacobian, 10, 100, 512),
    "per-example": per_example,
    "laplacian": laplacian,
    "laplacian-x512": functools.partial(laplacian, 512),
    "fourth-order": fourth_order,
}


def rivals_of(work: Work, mode: str) -> dict[str, Callable[[], Any]]:
    tensors = tf.nest.map_structure(tf.constant, work.data)

    def in_tensorflow(f: Callable[..., Any], rules: bool) -> Callable[[], Any]:
        def switched(*data: Any) -> Any:
            with tfgrads.enabled(rules):
                return f(*data)

        return functools.partial(MODES[mode](switched), *tensors)

    def in_jax(f: Callable[..., Any]) -> Callable[[], Any]:
        compiled, arrays = jax.jit(lambda *data: f(*data)), jax.device_put(work.data)
        return lambda: jax.block_until_ready(compiled(*arrays))

    rivals = {"stock": in_tensorflow(work.stock, False), "tfgrads": in_tensorflow(work.ours, True)}
    return rivals | {name: in_jax(f) for name, f in work.peers.items() if mode == "xla"}


def measure(work: Work, mode: str, seconds: float, clock: Callable[[], float]) -> str:
    rivals, first, results = rivals_of(work, mode), {}, []
    for name, call in rivals.items():
        start = clock()
        result = call()
        first[name] = clock() - start
        results.append(np.concatenate([np.ravel(x) for x in tf.nest.flatten(result)]))
        np.testing.assert_allclose(results[-1], results[0], 0, 1e-3 * abs(results[0]).max())
    times = interleaved(rivals, seconds, clock=clock)
    return "  ".join(f"{n} {1e3 * times[n]:.3g} ({1e3 * first[n]:,.0f})" for n in rivals)


def peak_memory(mode: str) -> str:
    """The Hessian in the 5,000 weights of a 49-100-1 tanh net, on 2,000 examples."""
    x, y = tf.constant(normal(2000, 49)), tf.constant(normal(2000, 1))

    def loss(w: tf.Tensor) -> tf.Tensor:
        w = tf.reshape(w, [50, 100])
        return tf.reduce_mean(tf.square(tf.tanh(x @ w[:49]) @ w[49, :, None] - y))

    with tfgrads.enabled():
        MODES[mode](lambda w: tfgrads.hessian(loss, w))(tf.constant(normal(5000, scale=0.1)))
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each line")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--memory", choices=MODES, help="give a large Hessian's peak instead")
    options = parser.parse_args()
    if options.memory:
        print(peak_memory(options.memory))
        return
    clock = time.process_time if options.cpu_time else time.perf_counter
    measure(logistic(16, 16), options.modes[-1], 0, clock)  # No first call below pays for imports.
    for name in options.works:
        work = WORKS[name]()
        for mode in options.modes:
            print(f"{name:20}{mode:7}{measure(work, mode, options.seconds, clock)}", flush=True)


if __name__ == "__main__":
    main()
