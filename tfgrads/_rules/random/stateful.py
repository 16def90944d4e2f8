"""Stateful ops, which cannot be run again to see what they drew."""

import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.ops import FINITE, Known, Origin, Stack, Step, describe, prefixed
from tfgrads._core.rules.declare import RULES, Partial, Partials, shared
from tfgrads._core.rules.withheld import withheld_formula
from tfgrads._core.tensors.dimensions import dimensions, product, reshape


@withheld_formula("RandomShuffle", widened=True)
def shuffle(x: tf.Tensor, out: tf.Tensor) -> Partial:
    """Stock has no gradient. Equal rows share theirs, since nothing tells which went where."""
    shape = dimensions(x)
    count, width = product(shape[:1]), product(shape[1:])

    def partial(g: tf.Tensor) -> tf.Tensor:
        rows = tf.concat([reshape(tf.stop_gradient(y), [count, width]) for y in (x, out)], 0)
        before, after = tf.split(_kinds(rows), 2)
        sums = tf.math.unsorted_segment_sum(reshape(g, [count, width]), after, 2 * count)
        ties = tf.math.unsorted_segment_sum(tf.ones([count, 1], g.dtype), after, 2 * count)
        return reshape(tf.gather(sums, before) / tf.gather(ties, before), shape)

    return partial


def _kinds(rows: tf.Tensor) -> tf.Tensor:
    """A number for each row, the same for rows with the same bits, in ops that XLA has too."""
    parts = [tf.math.real(rows), tf.math.imag(rows)] if rows.dtype.is_complex else [rows]
    bits = tf.concat([tf.bitcast(tf.cast(part, tf.float64), tf.int64) for part in parts], 1)
    # Two different rows get one sum with a probability near 2⁻⁶⁴ (Steele et al., "SplitMix", 2014).
    bits = tf.bitcast(bits, tf.uint64)
    unsigned = lambda value: tf.constant(value, tf.uint64)
    mixed = bits + tf.cast(tf.range(tf.shape(bits)[1]), tf.uint64) * unsigned(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = tf.bitwise.right_shift(mixed, unsigned(shift))
        mixed = tf.bitwise.bitwise_xor(mixed, shifted) * unsigned(factor)
    sums = tf.bitcast(tf.reduce_sum(mixed, 1), tf.int64)
    return tf.searchsorted(tf.math.top_k(sums, tf.size(sums)).values[::-1], sums)


@withheld_formula("ParameterizedTruncatedNormal")
def truncated_normal(
    _: tf.Tensor, *parameters: tf.Tensor, out: tf.Tensor, wanted: Callable[[int], bool]
) -> Partials:
    """Stock has no gradient; this is the stateless op's."""
    # The parameters go with the samples' first axis, where the stateless op's go with the last.
    sizes = dimensions(out)
    columns = lambda x: reshape(x, [sizes[0], product(sizes[1:])])
    stateless = types.SimpleNamespace(
        type="StatelessParameterizedTruncatedNormal",
        inputs=[None, None, *(tf.reshape(x, [-1, 1]) for x in parameters)],
        outputs=[columns(out)],
        skip_input_indices=[i + 1 for i in range(1, 5) if not wanted(i)],
    )
    gradients = shared(lambda g: RULES[stateless.type](stateless, columns(g))[2:])
    return None, *(
        lambda g, i=i: reshape(gradients(g)[i], dimensions(parameters[i])) for i in range(4)
    )


def _draw(step: Step, shape: Any, rows: Stack) -> list[tf.Tensor] | None:
    return None if isinstance(shape, Stack) else step.run([prefixed(rows.count, shape)])


describe("RandomUniform", gives=Known(Origin.SMOOTH, 0, 1), draws=True, stacking=_draw)
describe("RandomStandardNormal", "TruncatedNormal", gives=FINITE, draws=True, stacking=_draw)
describe("StatelessRandomUniformV2", gives=Known(Origin.SMOOTH, 0, 1))
describe("StatelessRandomNormalV2", gives=FINITE)
describe("RandomPoissonV2", "StatelessRandomPoisson", flat=True)
