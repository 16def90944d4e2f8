"""The table that `python -m tfgrads` prints: stock's gradients, ours and the exact ones."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from tfgrads._switch import enabled

Function = Callable[[tf.Tensor], tf.Tensor]

_GLAISHER = 1.2824271291006226


class Example(NamedTuple):
    expression: str
    f: Function
    x: float
    exact: float
    order: int = 1
    dtype: tf.DType = tf.float64


def examples() -> list[Example]:
    eye, shear = np.eye(2), np.eye(2, k=1)
    return [
        Example(
            "sqrt(sum(square([x, 2x])))",
            lambda x: tf.sqrt(tf.reduce_sum(tf.square(x * [1, 2]))),
            0,
            exact=0,
        ),
        Example(
            "where(x > 0, x log(x), 0)",
            lambda x: tf.where(x > 0, x * tf.math.log(x), 0),
            0,
            exact=0,
        ),
        Example("sqrt(relu(x))", lambda x: tf.sqrt(tf.nn.relu(x)), -1, exact=0),
        Example("xdivy(x, 4)", lambda x: tf.math.xdivy(x, 4), 0, exact=1 / 4),
        Example("pow(x, 1)", lambda x: x**1, 0, exact=0, order=2),
        Example(
            "atan2(x, 1e-30), float32",
            lambda x: tf.atan2(x, 1e-30),
            1e-30,
            exact=1 / 2e-30,
            dtype=tf.float32,
        ),
        # I(x, 1, t) is t to the power x.
        Example(
            "betainc(x, 1, 0.5)",
            lambda x: tf.math.betainc(x, *tf.unstack(tf.constant([1, 0.5], x.dtype))),
            2,
            exact=math.log(0.5) / 4,
        ),
        # The Glaisher–Kinkelin constant gives ζ′(2).
        Example(
            "zeta(x, 1)",
            lambda x: tf.math.zeta(x, tf.ones_like(x)),
            2,
            exact=math.pi**2 / 6 * (math.log(math.tau / _GLAISHER**12) - special.digamma(1)),
        ),
        Example(
            "igamma(x, 1)",
            lambda x: tf.math.igamma(x, tf.ones_like(x)),
            2,
            exact=_igamma_curvature(2),
            order=2,
        ),
        Example("normal sample in [-1, 1], mean x", _truncated_sample, 0, _truncated_slope()),
        Example("cumprod([x, x, 3])[2]", lambda x: tf.math.cumprod([x, x, 3])[2], 0, 6, order=2),
        Example(
            "scatter x, then 5, to one index",
            lambda x: tf.tensor_scatter_nd_update(tf.zeros(1, x.dtype), [[0], [0]], [x, 5])[0],
            1,
            exact=0,
        ),
        Example(
            "det([[1, x], [x, 1]])",
            lambda x: tf.linalg.det(eye + x * (1 - eye)),
            0,
            exact=-2,
            order=2,
        ),
        Example(
            "polar([[1, x], [0, 1]])[0, 1], by svd",
            lambda x: _polar_factor(eye + x * shear)[0, 1],
            0,
            exact=1 / 2,
        ),
        Example("trace(logm(x I)), 2 by 2", lambda x: _trace_of_logarithm(x * eye), 4, exact=2 / 4),
        Example(
            "cross entropy of logits [x, 0], label 0",
            lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(0, x * [1, 0]),
            50,
            exact=-special.expit(-50),
        ),
        Example(
            "sum(square(resize([[x]], 2 by 2)))",
            lambda x: tf.reduce_sum(tf.square(tf.image.resize(tf.fill([1, 1, 1], x), [2, 2]))),
            1,
            exact=8,
            order=2,
            dtype=tf.float32,
        ),
        Example("[3, 5] warped left by x, first pixel", _warped_pixel, 0.5, 2, dtype=tf.float32),
        Example(
            "rfft([x, x, x, x], length 2)[0]",
            lambda x: tf.math.real(tf.signal.rfft(tf.fill([4], x), [2])[0]),
            1,
            exact=2,
        ),
        Example(
            "sparse.reduce_max([3x, x])",
            lambda x: tf.sparse.reduce_max(tf.SparseTensor([[0], [1]], x * [3, 1], [2])),
            1,
            exact=3,
        ),
    ]


def _polar_factor(a: tf.Tensor) -> tf.Tensor:
    _, u, v = tf.linalg.svd(a)
    return tf.matmul(u, v, adjoint_b=True)


def _trace_of_logarithm(a: tf.Tensor) -> tf.Tensor:
    return tf.math.real(tf.linalg.trace(tf.linalg.logm(tf.complex(a, tf.zeros_like(a)))))


def _warped_pixel(shift: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ImageProjectiveTransformV2(
        images=[[[[3.0], [5.0]]]],
        transforms=[[1, 0, shift, 0, 1, 0, 0, 0]],
        output_shape=[1, 2],
        interpolation="BILINEAR",
    )[0, 0, 0, 0]


def _igamma_curvature(a: float) -> float:
    """From the series P(a, 1) = Σ 1 / (e Γ(a + k + 1)), term by term."""
    z = a + 1 + np.arange(30)
    return np.sum((special.digamma(z) ** 2 - special.polygamma(1, z)) / special.gamma(z)) / math.e


def _truncated_sample(mean: tf.Tensor) -> tf.Tensor:
    one = tf.ones_like(mean)
    return tf.random.stateless_parameterized_truncated_normal([1], [0, 1], mean, one, -one, one)[0]


def _truncated_slope() -> float:
    """At a fixed quantile, a sample t between −1 and 1 follows the mean by 1 − φ(1) / φ(t)."""
    t = float(_truncated_sample(tf.constant(0, tf.float64)))
    return 1 - math.exp((t * t - 1) / 2)


def comparison_table() -> str:
    header = "expression", "derivative", f"stock {tf.__version__}", "tfgrads", "exact"
    rows: list[tuple[str, ...]] = [header]
    for example in examples():
        stock, ours = (outcome(example, on) for on in (False, True))
        which = "d/dx" if example.order == 1 else f"d{example.order}/dx{example.order}"
        where = f"{which} at {example.x:g}"
        rows.append((example.expression, where, stock, ours, _number(example.exact)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def outcome(example: Example, on: bool) -> str:
    with enabled(on):
        try:
            value = _derivative(example.f, tf.constant(example.x, example.dtype), example.order)
        except (LookupError, tf.errors.OpError) as error:
            return type(error).__name__
    return "None" if value is None else _number(float(value))


def _derivative(f: Function, x: tf.Tensor, order: int) -> tf.Tensor | None:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x) if order == 1 else _derivative(f, x, order - 1)
    return None if y is None else tape.gradient(y, x)


def _number(value: float) -> str:
    return f"{value + 0.0:.6g}"
