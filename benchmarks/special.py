"""Derivatives of special functions and samplers, beside the fastest accurate peer of each.

Peers that are not installed are left out. The rows time the backward pass alone, except von Mises,
which draws too. Shape parameters are log-uniform in [0.1, 1000], and x is drawn from the
distribution.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from timing import interleaved

import tfgrads
from tfgrads._rules import RULES

SIZE = 262_144
DTYPES = ("float32", "float64")
MODES = ("eager", "tf.function", "jit_compile")
SEED = (1, 2)

Call = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Case:
    """`f(*data(rng, size))`, differentiated in its first `sources` arguments."""

    f: Callable[..., tf.Tensor]
    data: Callable[[np.random.Generator, int], Sequence[np.ndarray]]
    peers: dict[str, tuple[str, Callable[..., Call]]]  # By name: its module, and a maker of calls.
    targets: tuple[float, float]
    sources: int = 1
    times_forward: bool = False
    in_graph: Callable[..., object] | None = None

    def arguments(self, size: int, dtype: str) -> list[tf.Tensor]:
        return [tf.constant(x.astype(dtype)) for x in self.data(np.random.default_rng(0), size)]

    def call(self, mode: str, args: list[tf.Tensor]) -> Call:
        gradient = gradient_of(self.f, self.sources)
        if mode != "eager":  # A graph drops the forward op if nothing reads its result.
            traced = tf.function(
                self.in_graph or gradient, jit_compile=mode == "jit_compile", autograph=False
            )
            return lambda: traced(*args)
        if self.times_forward:
            return lambda: gradient(*args)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(args[: self.sources])
            y = self.f(*args)
        return lambda: tape.gradient(y, args[: self.sources])


def gradient_of(f: Callable[..., tf.Tensor], sources: int) -> Callable[..., object]:
    def gradient(*args: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(args[:sources])
            y = f(*args)
        return tape.gradient(y, args[:sources], tf.ones_like(args[0]))

    return gradient


def shapes(rng: np.random.Generator, size: int) -> np.ndarray:
    return 10 ** rng.uniform(-1, 3, size)


def gamma_data(rng: np.random.Generator, size: int) -> Sequence[np.ndarray]:
    a = shapes(rng, size)
    return a, rng.gamma(a)


def beta_data(rng: np.random.Generator, size: int) -> Sequence[np.ndarray]:
    a, b = shapes(rng, size), shapes(rng, size)
    return a, b, rng.beta(a, b)


def zeta_data(rng: np.random.Generator, size: int) -> Sequence[np.ndarray]:
    return 1 + 10 ** rng.uniform(-1, 1.69, size), shapes(rng, size)


def gamma_rule(alpha: tf.Tensor, draws: tf.Tensor) -> object:
    """The sampler's backward pass on given draws: XLA cannot compile the op that makes them."""
    op = types.SimpleNamespace(inputs=[None, alpha], outputs=[draws])
    return RULES["RandomGamma"](op, tf.ones_like(draws))[1]


def torch_gamma(torch: types.ModuleType, *args: tf.Tensor) -> Call:
    alpha, draws = (torch.tensor(x.numpy()) for x in args)
    return lambda: torch._standard_gamma_grad(alpha, draws)


def tfp_betainc(tfp: types.ModuleType, *args: tf.Tensor) -> Call:
    return compiled_on_stock(gradient_of(tfp.math.betainc, 2), args)


def tfp_von_mises(tfp: types.ModuleType, *args: tf.Tensor) -> Call:
    draw = lambda k: tfp.distributions.VonMises(tf.zeros([], k.dtype), k).sample(seed=SEED)
    return compiled_on_stock(gradient_of(draw, 1), args)


def compiled_on_stock(f: Callable[..., object], args: Sequence[tf.Tensor]) -> Call:
    with tfgrads.enabled(False):
        traced = tf.function(f, jit_compile=True, autograph=False).get_concrete_function(*args)
    return lambda: traced(*args)


def jax_zeta(jax: types.ModuleType, *args: tf.Tensor) -> Call:
    jax.config.update("jax_enable_x64", True)
    gradient = jax.jit(jax.grad(lambda s, q: jax.scipy.special.zeta(s, q).sum()))
    s, q = (jax.numpy.asarray(x.numpy()) for x in args)
    return lambda: gradient(s, q).block_until_ready()


CASES = {
    "gamma sample in alpha": Case(
        lambda alpha, _: tf.raw_ops.StatelessRandomGammaV2(
            shape=alpha.shape, seed=SEED, alpha=alpha
        ),
        gamma_data,
        {
            "TensorFlow": (
                "tensorflow",
                lambda _, a, x: lambda: tf.raw_ops.RandomGammaGrad(alpha=a, sample=x),
            ),
            "PyTorch, 4 digits": ("torch", torch_gamma),
        },
        targets=(2, 1.5),
        in_graph=gamma_rule,
    ),
    "igamma in a": Case(
        tf.math.igamma,
        gamma_data,
        {"TensorFlow": ("tensorflow", lambda _, a, x: lambda: tf.raw_ops.IgammaGradA(a=a, x=x))},
        targets=(2, 1.5),
    ),
    "betainc in a and b": Case(
        tf.math.betainc,
        beta_data,
        {"TFP under XLA": ("tensorflow_probability", tfp_betainc)},
        targets=(10, 10),
        sources=2,
    ),
    "zeta in s": Case(tf.math.zeta, zeta_data, {"JAX": ("jax", jax_zeta)}, targets=(3, 3)),
    "von Mises sample and gradient": Case(
        lambda kappa: tfgrads.random.von_mises(kappa.shape, SEED, kappa),
        lambda rng, size: [shapes(rng, size)],
        {"TFP under XLA": ("tensorflow_probability", tfp_von_mises)},
        targets=(2, 2),
        times_forward=True,
    ),
}


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def print_header(*columns: str) -> None:
    print("\n| derivative |", " | ".join(columns), "|")
    print("| --- |" + " --: |" * len(columns), flush=True)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_speed(names: list[str]) -> None:
    print(f"Nanoseconds each for {SIZE:,} elements; in brackets, the first peer's time over ours.")
    print_header(
        "dtype", "peers", *MODES, "target", "slowest first call, s", "time at 10× the size"
    )
    for name in names:
        case = CASES[name]
        for dtype, target in zip(DTYPES, case.targets, strict=True):
            args = case.arguments(SIZE, dtype)
            ours = {mode: case.call(mode, args) for mode in MODES}
            first_call = max(map(seconds_of, ours.values()))
            peers = {
                peer: make(importlib.import_module(module), *args)
                for peer, (module, make) in case.peers.items()
                if importlib.util.find_spec(module)
            }
            seconds = interleaved(ours | peers, seconds=4, min_rounds=3)
            ns = {rival: s / SIZE * 1e9 for rival, s in seconds.items()}
            rival = next(iter(case.peers))
            cells = [
                f"{ns[mode]:,.0f}" + (f" ({ns[rival] / ns[mode]:.1f}×)" if rival in peers else "")
                for mode in MODES
            ]
            larger = case.call("eager", case.arguments(10 * SIZE, dtype))
            growth = interleaved({"1": ours["eager"], "10": larger}, seconds=0.5, min_rounds=2)
            print_row(
                name,
                dtype,
                "; ".join(f"{peer} {ns[peer]:,.0f}" for peer in peers) or "not installed",
                *cells,
                f"{target}×",
                f"{first_call:.1f}",
                f"{growth['10'] / growth['1']:.1f}×",
            )


def print_resources(names: list[str], dumps: pathlib.Path) -> None:
    """Needs a process in which XLA dumps each compilation and the CPU allocator keeps counts."""
    count = lambda: len(list(dumps.glob("*.before_optimizations.txt")))
    print_header("compilations for 200 sizes, eagerly", "peak memory at 10× the size")
    for name in names:
        case, before = CASES[name], count()
        for size in np.geomspace(1, SIZE / 2, 200).astype(int) + np.arange(200):
            case.call("eager", case.arguments(size, "float32"))()
        compilations = count() - before
        small, large = (peak_bytes(case, size) for size in (SIZE, 10 * SIZE))
        print_row(name, compilations, f"{large / small:.1f}×")


def peak_bytes(case: Case, size: int) -> int:
    call = case.call("eager", case.arguments(size, "float32"))
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    call()
    return tf.config.experimental.get_memory_info("CPU:0")["peak"] - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the rows whose name holds one of these")
    parser.add_argument("--dumps", type=pathlib.Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.names or [""])]
    tf.config.set_visible_devices([], "GPU")
    tfgrads.enable()
    if options.dumps:
        print_resources(names, options.dumps)
        return
    print_speed(names)
    with tempfile.TemporaryDirectory() as dumps:
        counting = {
            "XLA_FLAGS": f"--xla_dump_to={dumps} --xla_dump_hlo_as_text",
            "TF_CPU_ALLOCATOR_USE_BFC": "true",
        }
        command = [sys.executable, __file__, "--dumps", dumps, *options.names]
        subprocess.run(command, env=os.environ | counting, check=True)


if __name__ == "__main__":
    main()
