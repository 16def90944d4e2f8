"""The forward and backward pass of each linear algebra op, beside stock's rule and JAX.

The matrices are well conditioned, and every output has a dense upstream gradient. With
`--shortcuts`, it times each path that exists only for speed beside the general one.
"""

import argparse
import os
import pathlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import tensorflow as tf

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from networks import Shortcut, time_shortcuts

import tfgrads
from tfgrads._numerics.matrices import determinants, differences, pseudoinverse
from tfgrads._numerics.systems import elimination

la = tf.linalg
LARGE, MANY = (256, 256), (512, 8, 8)
TURNS = 5


class Case(NamedTuple):
    """Functions of a matrix and a right-hand side. Without `stock`, only the rules differ."""

    ours: Callable
    jax: Callable | None = None
    stock: Callable | None = None
    shapes: tuple[tuple[int, ...], ...] = (LARGE, MANY)
    has_stock_rule: bool = True


def through_eigh(a: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    w, v = la.eigh((a + la.adjoint(a)) / 2)
    return tf.matmul(v * tf.math.rsqrt(w)[..., None, :], v, adjoint_b=True)


def jax_through_eigh(a: jax.Array, _: jax.Array) -> jax.Array:
    w, v = jnp.linalg.eigh(a)
    return v * jax.lax.rsqrt(w)[..., None, :] @ v.mT


def three_bands(a: tf.Tensor) -> tf.Tensor:
    return a[..., :3, :] + [[0.0], [8], [0]]


def of_a(ours: Callable, peer: Callable | None = None, **options: Any) -> Case:
    return Case(lambda a, _: ours(a), peer and (lambda a, _: peer(a)), **options)


CASES = {
    "det": of_a(la.det, jnp.linalg.det),
    "slogdet": of_a(lambda a: la.slogdet(a)[1], lambda a: jnp.linalg.slogdet(a)[1]),
    "sqrtm": of_a(la.sqrtm, shapes=((64, 64), MANY)),
    "cholesky": of_a(la.cholesky, jnp.linalg.cholesky),
    "qr": of_a(la.qr, jnp.linalg.qr),
    "eigh": of_a(la.eigh, jnp.linalg.eigh),
    "eigvalsh": of_a(la.eigvalsh, jnp.linalg.eigvalsh),
    "eig": of_a(la.eig),
    "svd": of_a(la.svd, jnp.linalg.svd),
    "singular-values": of_a(lambda a: la.svd(a, compute_uv=False), jnp.linalg.svdvals),
    "inv": of_a(la.inv, jnp.linalg.inv),
    "solve": Case(la.solve, jnp.linalg.solve),
    "triangular": Case(la.triangular_solve, lambda a, b: jsl.solve_triangular(a, b, lower=True)),
    "banded": Case(lambda a, b: la.banded_triangular_solve(three_bands(a)[..., 1:, :], b)),
    "tridiagonal": Case(lambda a, b: la.tridiagonal_solve(three_bands(a), b)),
    "lstsq": Case(lambda a, b: tf.raw_ops.MatrixSolveLs(matrix=a, rhs=b, l2_regularizer=0.5)),
    "lu": of_a(lambda a: la.lu(a)[0], lambda a: jax.lax.linalg.lu(a)[0], has_stock_rule=False),
    "matrix_function": Case(
        lambda a, _: tfgrads.linalg.matrix_function(tf.math.rsqrt, a),
        jax_through_eigh,
        through_eigh,
    ),
    "pinv": of_a(tfgrads.linalg.pinv, jnp.linalg.pinv, stock=lambda a, _: la.pinv(a)),
    "expm": of_a(tfgrads.linalg.expm, jsl.expm, stock=lambda a, _: la.expm(a)),
}


def arguments(shape: tuple[int, ...], dtype: str = "float32") -> list[np.ndarray]:
    """Positive definite matrices with eigenvalues between 0.5 and 2, and a determinant of 1."""
    noise, b = np.random.default_rng(0).normal(size=(2, *shape))
    q = np.linalg.qr(noise)[0]
    a = q * np.geomspace(0.5, 2, shape[-1]) @ q.swapaxes(-1, -2)
    return [a.astype(dtype), b.astype(dtype)]


def in_tensorflow(f: Callable, values: list[np.ndarray], mode: str) -> Callable:
    args = list(map(tf.constant, values))
    outputs = tf.nest.flatten(f(*args))
    upstream = [tf.cast(tf.random.normal(y.shape), y.dtype) for y in outputs]

    def both_passes(args: list[tf.Tensor], upstream: list[tf.Tensor]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(args)
            outputs = tf.nest.flatten(f(*args))
        return outputs, tape.gradient(outputs, args, upstream)

    if mode == "eager":
        return lambda: both_passes(args, upstream)
    traced = tf.function(both_passes, autograph=False, jit_compile=mode == "xla")
    return lambda: traced(args, upstream)


def in_jax(f: Callable, values: list[np.ndarray]) -> Callable:
    args = list(map(jnp.asarray, values))
    upstream = jax.tree.map(lambda y: jnp.ones(y.shape, y.dtype), jax.eval_shape(f, *args))

    @jax.jit
    def both_passes(args: list[jax.Array], upstream: Any) -> Any:
        outputs, pull = jax.vjp(f, *args)
        return outputs, pull(upstream)

    return lambda: jax.block_until_ready(both_passes(args, upstream))


def median_times(
    rivals: dict[str, Callable], seconds: float, clock: Callable[[], float]
) -> dict[str, float]:
    """The rivals take turns. The switch, which takes milliseconds, is outside the timing."""
    samples: dict[str, list[float]] = {side: [] for side in rivals}
    for _ in range(TURNS):
        for side, call in rivals.items():
            with tfgrads.enabled(side == "ours"):
                if not samples[side]:
                    call()
                end, now = clock() + seconds / TURNS / len(rivals), 0.0
                while now < end:
                    start, _, now = clock(), call(), clock()
                    samples[side].append(now - start)
    return {side: statistics.median(times) for side, times in samples.items()}


def compare(name: str, shape: tuple[int, ...], options: argparse.Namespace) -> str:
    case, values = CASES[name], arguments(shape, options.dtype)
    rivals = {"ours": in_tensorflow(case.ours, values, options.mode)}
    if "stock" in options.peers and case.has_stock_rule:
        rivals["stock"] = in_tensorflow(case.stock or case.ours, values, options.mode)
    if "jax" in options.peers and case.jax:
        rivals["jax"] = in_jax(case.jax, values)
    clock = time.process_time if options.cpu_time else time.perf_counter
    times = median_times(rivals, options.seconds, clock)
    cells = [
        f"{times[side] * 1e3:.2f}" if side in times else "" for side in ("stock", "ours", "jax")
    ]
    ratio = f"{times['ours'] / times['stock']:.3g}" if "stock" in times else ""
    return f"| {' | '.join([name, ' × '.join(map(str, shape)), *cells, ratio])} |"


def added_memory(name: str, n: int) -> float:
    """The megabytes by which one gradient raises this process's peak."""
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    in_tensorflow(CASES[name].ours, arguments((8, 8)), "graph")()
    values = arguments((n, n))
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
    before = peak()
    in_tensorflow(CASES[name].ours, values, "graph")()
    return peak() - before


def shortcuts() -> Iterable[Shortcut]:
    matrices = lambda shape, dtype="float32": tf.constant(arguments(shape, dtype)[0])
    log_size = lambda a: la.slogdet(a)[1]
    no_quick_way = {"_quick_inverse": lambda a, _, otherwise: [tf.cast(otherwise()[0], a.dtype)]}
    for name, dtype in (("normal equations", "float32"), ("QR", "float64")):
        for shape, mode in ((LARGE, "graph"), (MANY, "graph"), (MANY, "eager")):
            a, title = matrices(shape, dtype), f"slogdet by {name}, not the kernel, in {dtype}"
            yield Shortcut(title, log_size, a, mode, determinants, no_quick_way)
    name, without = "det by the kernel, not elimination", {"_FOR_COFACTORS": 2.0**-10}
    ill_scaled = matrices(LARGE) * np.geomspace(1e-6, 1e6, LARGE[0], dtype="float32")
    yield Shortcut(name, la.det, ill_scaled, "graph", determinants, without)
    name, without = "pinv of a wide matrix by its adjoint", {"is_wide": lambda _: False}
    wide = matrices((1024, 1024))[:16]
    yield Shortcut(name, tfgrads.linalg.pinv, wide, "graph", pseudoinverse, without)
    name, without = "divided differences in one call", {"_traced_table": differences._table}
    exp = lambda a: tfgrads.linalg.matrix_function(tf.exp, a)
    yield Shortcut(name, exp, matrices((8, 8)), "eager", differences, without)

    def inverted_in_a_loop(a: tf.Tensor) -> tf.Tensor:
        step = lambda k, x: (k + 1, elimination.inverse(x))
        return a * tf.while_loop(lambda k, _: k < 100, step, (0, tf.stop_gradient(a)))[1]

    name, without = "100 solver inverses by elimination, not QR", {"_MOST_ROWS_ELIMINATED": 0}
    for n in (8, 64):
        a = matrices((n, n), "float64")
        yield Shortcut(name, inverted_in_a_loop, a, "xla", elimination, without)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--mode", choices=["graph", "eager", "xla"], default="graph")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--peers", nargs="*", choices=["stock", "jax"], default=["stock", "jax"])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row")
    parser.add_argument("--memory", type=int, metavar="N", help="measure memory at this size")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("--shortcuts", action="store_true", help="time those instead")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    if options.shortcuts:
        clock = time.process_time if options.cpu_time else time.perf_counter
        time_shortcuts(shortcuts(), options.seconds, clock)
        return
    if options.memory:
        with tfgrads.enabled():
            print(f"{added_memory(options.names[0], options.memory):.0f} MB")
        return
    print("| op | shape | stock, ms | ours, ms | JAX, ms | ours / stock |\n" + "| --- " * 6 + "|")
    for name in options.names:
        for shape in CASES[name].shapes:
            print(compare(name, shape, options), flush=True)


if __name__ == "__main__":
    main()
