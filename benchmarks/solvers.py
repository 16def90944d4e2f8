"""Value and gradient of the solvers under XLA, beside their counterparts.

The times are processor times, so run it on one core: `taskset -c 0 python benchmarks/solvers.py`.
Name some cases to run only those: `python benchmarks/solvers.py robertson bracket`.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.experimental.ode
import jax.numpy as jnp
import numpy as np
import optimistix
import tensorflow as tf
from timing import interleaved

import tfgrads
import tfgrads.register

jax.config.update("jax_enable_x64", True)
RTOL, ATOL = 1e-8, 1e-10
RANDOM = np.random.default_rng(0)
TIMES = np.linspace(0, 10, 11)


class Case(NamedTuple):
    """Two functions of one array, whose sums are differentiated."""

    point: np.ndarray
    ours: Callable[[Any], Any]
    peer_name: str
    peer: Callable[[Any], Any]
    order: int = 1


def max_norm(errors: Any) -> Any:
    return jnp.max(jnp.abs(errors))


def with_diffrax(
    f: Any, y0: Any, times: Any, args: Any, solver: Any, adjoint: Any = None, norm: Any = None
) -> Any:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(f),
        solver,
        times[0],
        times[-1],
        None,
        jnp.asarray(y0),
        args,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(
            rtol=RTOL, atol=ATOL, norm=norm or optimistix.rms_norm
        ),
        adjoint=adjoint or diffrax.RecursiveCheckpointAdjoint(),
    ).ys


def predation(xp: Any, _: Any, y: Any, k: Any) -> Any:
    return xp.stack([k[0] * y[0] - k[1] * y[0] * y[1], k[2] * y[0] * y[1] - k[3] * y[1]])


def lotka_volterra() -> Case:
    ours, theirs, y0 = *(functools.partial(predation, xp) for xp in (tf, jnp)), np.ones(2)
    return Case(
        np.array([1.5, 1, 1, 3]),
        lambda k: tfgrads.odeint(ours, y0, TIMES, args=(k,)),
        "diffrax Dopri5",
        lambda k: with_diffrax(theirs, y0, TIMES, k, diffrax.Dopri5()),
    )


def hessian(count: int) -> Case:
    """A fit of the Lotka–Volterra equations in so many parameters. The fifth is the first state."""
    data, rest = np.random.default_rng(0).uniform(1, 3, (11, 2)), np.array([1.5, 1, 1, 3, 1, 1])

    def squares(xp: Any, solve: Callable[..., Any], x: Any) -> Any:
        f = lambda t, y, x: predation(xp, t, y, [x[i] if i < count else rest[i] for i in range(4)])
        return (solve(f, x[4] * rest[4:] if count > 4 else rest[4:], x) - data) ** 2

    def in_diffrax(f: Any, y0: Any, k: Any) -> Any:
        return with_diffrax(f, y0, TIMES, k, diffrax.Dopri5(), diffrax.ForwardMode())

    return Case(
        rest[:count],
        functools.partial(squares, tf, lambda f, y0, k: tfgrads.odeint(f, y0, TIMES, args=(k,))),
        "diffrax Dopri5, forward twice",
        functools.partial(squares, jnp, in_diffrax),
        order=2,
    )


def ten_in_a_row() -> Case:
    ours, theirs = (functools.partial(predation, xp) for xp in (tf, jnp))

    def chain(solve: Callable[..., Any], k: Any) -> Any:
        return functools.reduce(lambda y, _: solve(y, k)[-1], range(10), np.ones(2))

    return Case(
        np.array([1.5, 1, 1, 3]),
        functools.partial(chain, lambda y, k: tfgrads.odeint(ours, y, TIMES[:2], args=(k,))),
        "jax.experimental.ode",
        functools.partial(
            chain,
            lambda y, k: jax.experimental.ode.odeint(
                lambda y, t, k: theirs(t, y, k), y, TIMES[:2], k, rtol=RTOL, atol=ATOL
            ),
        ),
    )


def neural(adjoint: str = "direct", norm: Any = None) -> Case:
    random = np.random.default_rng(0)
    y0, times = random.normal(size=(64, 32)), np.array([0.0, 2.0])
    field = lambda xp: lambda _, y, w: xp.tanh(y @ w[0]) @ w[1]
    return Case(
        random.normal(size=(2, 32, 32)) / 6,
        lambda w: tfgrads.odeint(field(tf), y0, times, args=(tf.unstack(w),), adjoint=adjoint),
        "diffrax Dopri5",
        lambda w: with_diffrax(field(jnp), y0, times, w, diffrax.Dopri5(), norm=norm),
    )


def neural_each_entry() -> Case:
    """diffrax too holds each entry to the tolerance, and not only their root mean square."""
    return neural(norm=max_norm)


def nothing() -> Case:
    """The cost of calling a compiled function."""
    return Case(np.ones(1), tf.square, "JAX", jnp.square)


def neural_backsolve() -> Case:
    return neural("backsolve")


def robertson() -> Case:
    def reactions(xp: Any, _: Any, y: Any, k: Any) -> Any:
        slow, fast, back = k[0] * y[0], k[1] * y[1] * y[1], k[2] * y[1] * y[2]
        return xp.stack([back - slow, slow - fast - back, fast])

    ours, theirs = (functools.partial(reactions, xp) for xp in (tf, jnp))
    y0, times = np.eye(3)[0], np.array([0, 1e5])
    return Case(
        np.array([0.04, 3e7, 1e4]),
        lambda k: tfgrads.odeint(ours, y0, times, args=(k,), method="stiff")[-1, 0],
        "diffrax Kvaerno5",
        lambda k: with_diffrax(theirs, y0, times, k, diffrax.Kvaerno5())[-1, 0],
    )


def newton() -> Case:
    coupling, x0 = RANDOM.normal(size=(20, 20)) / 8, np.zeros(20)
    f = lambda xp: lambda x, b: x + xp.tanh(x[None] @ coupling)[0] + x * x * x / 9 - b
    solver = optimistix.Newton(RTOL, ATOL)
    return Case(
        RANDOM.normal(size=20),
        lambda b: tfgrads.find_root(f(tf), x0, args=(b,)),
        "optimistix Newton",
        lambda b: optimistix.root_find(f(jnp), solver, jnp.asarray(x0), b).value,
    )


def bracket() -> Case:
    """Kepler's equation."""
    f = lambda xp: lambda x, m: x - 0.8 * xp.sin(x) - m
    solver, ends = optimistix.Bisection(RTOL, ATOL), {"lower": 0.0, "upper": np.pi}
    return Case(
        RANDOM.uniform(0.1, 3, 10_000),
        lambda m: tfgrads.find_root(f(tf), m, args=(m,), bracket=(0, np.pi)),
        "optimistix Bisection",
        jax.vmap(lambda m: optimistix.root_find(f(jnp), solver, m, m, options=ends).value),
    )


def equilibrium() -> Case:
    import lineax

    inputs = RANDOM.normal(size=(32, 64))
    layer = lambda xp: lambda z, w: xp.tanh(z @ w + inputs)
    solver = optimistix.FixedPointIteration(RTOL, ATOL)
    adjoint = optimistix.ImplicitAdjoint(lineax.GMRES(RTOL, ATOL))
    z0 = jnp.zeros_like(inputs)
    return Case(
        RANDOM.normal(size=(64, 64)) / 10,
        lambda w: tfgrads.fixed_point(layer(tf), 0 * inputs, args=(w,)),
        "optimistix iteration, GMRES",
        lambda w: optimistix.fixed_point(layer(jnp), solver, z0, w, adjoint=adjoint).value,
    )


def quantile(name: str, dtype: str) -> Case:
    import tensorflow_probability as tfp

    shapes = 10 ** RANDOM.uniform(-1, 2, (1 + (name == "betaincinv"), 20_000))
    point = np.r_[shapes, RANDOM.uniform(0.001, 0.999, (1, 20_000))].astype(dtype)
    ours, theirs = getattr(tfgrads, name), getattr(tfp.math, name)
    return Case(point, lambda x: ours(*tf.unstack(x)), "TFP", lambda x: theirs(*tf.unstack(x)))


_SOLVERS = (
    lotka_volterra,
    neural,
    neural_each_entry,
    neural_backsolve,
    robertson,
    ten_in_a_row,
    newton,
    bracket,
    equilibrium,
    nothing,
)
CASES: dict[str, Callable[[], Case]] = {case.__name__: case for case in _SOLVERS}
CASES |= {f"hessian_{count}": functools.partial(hessian, count) for count in (2, 5)}
CASES |= {
    f"{name}_{dtype}": functools.partial(quantile, name, dtype)
    for name in ("igammainv", "betaincinv")
    for dtype in ("float32", "float64")
}


def in_tensorflow(f: Callable[[Any], Any], point: np.ndarray, order: int) -> Callable[[], Any]:
    @tf.function(jit_compile=True, autograph=False)
    def run(x: tf.Tensor) -> tuple[tf.Tensor, ...]:
        if order == 2:
            return (tfgrads.hessian(lambda x: tf.reduce_sum(f(x)), x),)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(f(x))
        return y, tape.gradient(y, x)

    x = tf.constant(point)
    return lambda: run(x)[-1].numpy()


def in_jax(f: Callable[[Any], Any], point: np.ndarray, order: int) -> Callable[[], Any]:
    total, x = lambda x: jnp.sum(f(x)), jnp.asarray(point)
    if order == 2:
        hessian = jax.jit(jax.jacfwd(jax.jacfwd(total)))
        return lambda: np.asarray(hessian(x))
    run = jax.jit(jax.value_and_grad(total))
    return lambda: np.asarray(run(x)[1])


def eager_gradients() -> list[float]:
    """The seconds that the first short eager gradient takes, and a later one."""

    def gradient(k: float) -> Any:
        solve = lambda k: tfgrads.odeint(lambda _, y: -k * y, np.ones(2), [0, 2])[-1, 0]
        return tfgrads.value_and_gradient(solve, np.float64(k))

    tf.function(tf.square)(tf.ones([]))  # TensorFlow's first trace loads more modules.
    return [first_call(functools.partial(gradient, k))[0] for k in (0.5, 0.6)]


def first_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def main() -> None:
    first, later = eager_gradients()
    print(f"A short eager gradient takes {first:.2f} s, and {later:.3f} s the next time.\n")
    print("| case | peer | ms | peer's ms | ratio | first call, s | peer's | gradients differ by |")
    print("| --- | --- |" + " --: |" * 6)
    for name in sys.argv[1:] or CASES:
        case = CASES[name]()
        wrap = in_tensorflow if case.peer_name == "TFP" else in_jax
        sides = {"ours": (in_tensorflow, case.ours), "peer": (wrap, case.peer)}
        calls = {side: wrap(f, case.point, case.order) for side, (wrap, f) in sides.items()}
        (wait, gradient), (peer_wait, peer_gradient) = map(first_call, calls.values())
        ours, peer = (
            1e3 * seconds for seconds in interleaved(calls, 2.0, clock=time.process_time).values()
        )
        gap = np.median(np.abs(gradient / peer_gradient - 1))
        cells = f"{ours:.3g} | {peer:.3g} | {ours / peer:.2f} | {wait:.1f} | {peer_wait:.1f}"
        print(f"| {name} | {case.peer_name} | {cells} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
