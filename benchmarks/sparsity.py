"""Sparse derivatives beside asdex, and a Darcy problem beside SciPy's LU and an adjoint by hand.

A row beside asdex gives the seconds to find and colour the pattern, the passes, and the
milliseconds of a call under XLA, for the matrix and for its values alone. Both sides must agree on
the matrix. A `million` row runs in a process of its own, and gives its peak memory.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import tensorflow as tf
from timing import interleaved

import tfgrads

# A model is written once, in these ops.
TENSORFLOW = types.SimpleNamespace(
    array=tf.constant,
    conv=lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"),
    exp=tf.exp,
    pad=tf.pad,
    pool=lambda x: tf.nn.avg_pool(x, 2, 2, "VALID"),
    roll=tf.roll,
    stack=tf.stack,
    sum=tf.reduce_sum,
    take=tf.gather,
    tanh=tf.tanh,
)
Model = tuple[Callable[[Any], Any], np.ndarray]


def jax_ops() -> types.SimpleNamespace:
    import jax

    jax.config.update("jax_enable_x64", True)
    layout = "NHWC", "HWIO", "NHWC"
    own = {
        "conv": lambda x, k: jax.lax.conv_general_dilated(x, k, (1, 1), "SAME", None, None, layout),
        "pool": lambda x: x.reshape(1, x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).mean((2, 4)),
        "take": lambda x, i: x[i],
    }
    return types.SimpleNamespace(
        **{name: own.get(name) or getattr(jax.numpy, name) for name in vars(TENSORFLOW)}
    )


def bratu(ops: Any, size: int = 200) -> Model:
    """One species on a square, with zeros around it."""

    def f(u: Any) -> Any:
        p = ops.pad(u, [[1, 1], [1, 1]])
        return (
            p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u + ops.exp(u) / size**2
        )

    return f, np.random.default_rng(0).random((size, size))


def brusselator(ops: Any, size: int = 128) -> Model:
    """Two species on a torus."""
    diffused = lambda u: sum(ops.roll(u, s, axis) for s in (1, -1) for axis in (0, 1)) - 4 * u

    def f(y: Any) -> Any:
        u, v = y[0], y[1]
        made = u * u * v
        return ops.stack([1 + made - 4.4 * u + diffused(u), 3.4 * u - made + diffused(v)])

    return f, np.random.default_rng(0).random((2, size, size))


def network(ops: Any, size: int = 32) -> Model:
    """Two convolutions of 3 by 3 and a pool, in the pixels of one image."""
    rng = np.random.default_rng(0)
    first, second = (ops.array(rng.normal(size=(3, 3, *c)).astype("f4")) for c in ((1, 8), (8, 4)))
    f = lambda x: ops.pool(ops.tanh(ops.conv(ops.tanh(ops.conv(x, first)), second) / 8))
    return f, rng.random((1, size, size, 1), "f4")


def mixed_model(ops: Any, count: int = 20_000, levels: tuple[int, int] = (2000, 100)) -> Model:
    """A Poisson regression with 5 fixed effects, two crossed factors and their log scales."""
    rng = np.random.default_rng(0)
    design, counts = ops.array(rng.normal(size=(count, 5))), ops.array(rng.poisson(2, count) * 1.0)
    subject, item = (ops.array(rng.integers(0, n, count)) for n in levels)

    def f(x: Any) -> Any:
        fixed, scales, a, b = x[:5], x[5:7], x[7 : 7 + levels[0]], x[7 + levels[0] :]
        eta = ops.sum(design * fixed, 1) + ops.take(a, subject) + ops.take(b, item)
        prior = lambda u, s: ops.sum(u * u) * ops.exp(-2 * s) / 2 + u.shape[0] * s
        return ops.sum(ops.exp(eta) - counts * eta) + prior(a, scales[0]) + prior(b, scales[1])

    return f, 0.1 * rng.normal(size=7 + sum(levels))


def beside_asdex(model: Callable[[Any], Model], kind: str, options: argparse.Namespace) -> str:
    import asdex
    import jax

    (f, x), (shaped, _) = model(TENSORFLOW), model(jax_ops())
    x, y = tf.constant(x), jax.numpy.ravel(x)
    g = lambda y: shaped(y.reshape(x.shape)).reshape(-1 if kind == "jacobian" else ())
    ours = lambda: getattr(tfgrads.sparse, kind)(f, x)
    theirs = lambda: getattr(asdex, f"{kind}_coloring")(lambda y: g(y), y)
    rivals = {"ours": lambda: ours().passes, "asdex": theirs}
    found = interleaved(rivals, options.seconds, 3, options.clock)
    derivative, colouring = ours(), theirs()
    compiled = tf.function(derivative, jit_compile=True, autograph=False)
    jitted = jax.jit(getattr(asdex, f"{kind}_from_coloring")(g, colouring))
    mine, other = compiled(x), jitted(y)
    shape = derivative.pattern.shape
    other = scipy.sparse.coo_array((other.data, np.asarray(other.indices).T), shape)
    gap = other - scipy.sparse.coo_array((mine.values, mine.indices.numpy().T), shape)
    assert abs(gap).max() <= 100 * np.finfo(y.dtype).eps * abs(other).max()
    values = tf.function(lambda x: derivative(x).values, jit_compile=True, autograph=False)
    data = jax.jit(lambda y: jitted(y).data)

    def timed(ours: Callable[..., Any], theirs: Callable[..., Any]) -> str:
        rivals = {"ours": lambda: ours(x), "asdex": lambda: jax.block_until_ready(theirs(y))}
        return versus(interleaved(rivals, options.seconds, clock=options.clock), 1e3, "ms")

    return (
        f"{derivative.pattern.nnz:,} entries  "
        f"passes {derivative.passes} and {colouring.num_colors}  "
        f"search {versus(found, 1, 's')}  "
        f"matrix {timed(compiled, jitted)}  values {timed(values, data)}"
    )


def versus(times: dict[str, float], scale: float, unit: str) -> str:
    ours, theirs = times.values()
    return f"{scale * ours:.3g} and {scale * theirs:.3g} {unit} (x{ours / theirs:.2f})"


class Darcy:
    """−∇·(k ∇u) = 1 on a square of cells, with u = 0 around it and log k on the cells' faces."""

    def __init__(self, size: int) -> None:
        step = scipy.sparse.diags([1.0, -1.0], [0, -1], (size + 1, size))
        one = scipy.sparse.identity(size)
        blocks = scipy.sparse.kron(step, one), scipy.sparse.kron(one, step)
        self.size, self.difference = size, scipy.sparse.csr_array(scipy.sparse.vstack(blocks))
        self.log_k = 0.3 * np.random.default_rng(0).normal(size=self.difference.shape[0])

    def residual(self, u: tf.Tensor, log_k: tf.Tensor) -> tf.Tensor:
        n, p, (down, across) = self.size, tf.pad(u, [[1, 1], [1, 1]]), tf.split(tf.exp(log_k), 2)
        down = tf.reshape(down, [n + 1, n]) * (p[1:, 1:-1] - p[:-1, 1:-1])
        across = tf.reshape(across, [n, n + 1]) * (p[1:-1, 1:] - p[1:-1, :-1])
        return down[:-1] - down[1:] + across[:, :-1] - across[:, 1:] - 1 / n**2

    def by_find_root(self, log_k: tf.Tensor) -> tf.Tensor:
        start = tf.zeros([self.size] * 2, tf.float64)
        return tfgrads.find_root(self.residual, start, args=(log_k,), sparse=True)

    def by_solve(self, log_k: tf.Tensor) -> tf.Tensor:
        start = tf.zeros([self.size] * 2, tf.float64)
        matrix = tfgrads.sparse.jacobian(lambda u: self.residual(u, log_k), start)(start)
        return tfgrads.sparse.solve(matrix, tf.fill([self.size**2], np.float64(1 / self.size**2)))

    def gradient(self, solve: str) -> Callable[[float], np.ndarray]:
        """Of half the sum of the squares of u."""
        loss = lambda log_k: tf.nn.l2_loss(getattr(self, solve)(log_k))
        traced = tf.function(lambda x: tfgrads.value_and_gradient(loss, x)[1], autograph=False)
        log_k = tf.constant(self.log_k)
        # Another field at each call, so that no factors are left from the last.
        return lambda shift: traced(log_k + shift).numpy()

    def by_hand(self, shift: float) -> np.ndarray:
        k, difference = np.exp(self.log_k + shift), self.difference
        lu = scipy.sparse.linalg.splu((difference.T @ (difference * k[:, None])).tocsc())
        u = lu.solve(np.full(self.size**2, 1 / self.size**2))
        return -k * (difference @ u) * (difference @ lu.solve(u, "T"))


def darcy(solve: str, options: argparse.Namespace) -> str:
    problem, shift = Darcy(48), np.random.default_rng(0).random
    gradient, exact = problem.gradient(solve), problem.by_hand(0)
    assert np.abs(gradient(0) - exact).max() <= 1e-9 * np.abs(exact).max()
    rivals = {"ours": lambda: gradient(shift()), "SciPy": lambda: problem.by_hand(shift())}
    return versus(interleaved(rivals, options.seconds, clock=options.clock), 1e3, "ms")


def stages_of_a_million(work: str) -> str:
    seconds = {}

    def timed(name: str, compute: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = compute()
        seconds[name] = time.perf_counter() - start
        return result

    with tfgrads.enabled():
        if work == "darcy":
            timed("solve and gradient", lambda: Darcy(1000).gradient("by_find_root")(0))
        else:
            f, x = bratu(TENSORFLOW, 1000)
            x, energy = tf.constant(x), lambda u: tf.reduce_sum(u * f(u))
            find = getattr(tfgrads.sparse, work)
            derivative = timed("search", lambda: find(energy if work == "hessian" else f, x))
            timed("colouring", lambda: derivative.passes)
            timed("first call", lambda: derivative(x))
            timed("call", lambda: derivative(x))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return "  ".join([*(f"{name} {s:.2g} s" for name, s in seconds.items()), f"peak {peak:.2f} GB"])


def million(work: str, _: argparse.Namespace) -> str:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(stages_of_a_million, work).result()


ROWS: dict[str, Callable[[argparse.Namespace], str]] = {
    **{f"million-{x}": functools.partial(million, x) for x in ("jacobian", "hessian", "darcy")},
    "bratu": functools.partial(beside_asdex, bratu, "jacobian"),
    "brusselator": functools.partial(beside_asdex, brusselator, "jacobian"),
    "network": functools.partial(beside_asdex, network, "jacobian"),
    "mixed-model": functools.partial(beside_asdex, mixed_model, "hessian"),
    "darcy-find-root": functools.partial(darcy, "by_find_root"),
    "darcy-solve": functools.partial(darcy, "by_solve"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each timing")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    with tfgrads.enabled():
        for name in options.rows:
            print(f"{name:18}{ROWS[name](options)}", flush=True)


if __name__ == "__main__":
    main()
