"""The table that `python -m tfgrads` prints: stock's gradients, ours and the exact ones."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tfgrads._switch import enabled

Function = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Example:
    expression: str
    f: Function
    x: float
    exact: float
    order: int = 1
    dtype: tf.DType = tf.float64


def examples() -> list[Example]:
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
    ]


def comparison_table() -> str:
    rows = [("expression", "derivative", f"stock {tf.__version__}", "tfgrads", "exact")]
    for example in examples():
        stock, ours = (outcome(example, on) for on in (False, True))
        which = "d/dx" if example.order == 1 else f"d{example.order}/dx{example.order}"
        rows.append(
            (example.expression, f"{which} at {example.x:g}", stock, ours, _number(example.exact))
        )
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
