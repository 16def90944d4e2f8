"""Ways to widen an equation by its derivatives, which are then solved for as part of the state.

A state is a list of *lanes*: its value, then its tangent, then the tangents of both, and so on. A
lift turns a function of lanes and parameters, which gives groups of lanes, into that of more lanes.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.layout import Layout
from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._switch import is_enabled
from tfgrads._transforms.rows.mapping import map_rows

Lanes = list[tf.Tensor]
OfLanes = Callable[[Lanes, Tensors], list[Lanes]]
Column = tuple[int, int]  # The place of a parameter, and of one real number in it.


@dataclasses.dataclass(frozen=True)
class Tangent:
    """One direction. The tangents of the parameters that are `moving` follow the parameters."""

    moving: tuple[int, ...]

    def point(self, y: Lanes, p: Tensors) -> tuple[Lanes, Tensors]:
        return y[: len(y) // 2], p[: len(p) - len(self.moving)]

    def lifted(self, function: OfLanes, y: Lanes, p: Tensors) -> list[Lanes]:
        inner, fixed = self.point(y, p)
        with _padding_slices() if is_compiling() and not is_enabled() else contextlib.nullcontext():
            trace = traced_in(function, inner, fixed, self.moving)
            pushed = iter(trace.pushforward([*y[len(inner) :], *p[len(fixed) :]]))
        return [[*group, *(next(pushed) for _ in group)] for group in trace.output]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Every partial derivative of one order, side by side. All lanes but the first are stacks.

    Args:
        table: for each row, the column that each of the nested tangents moves.
        specs: of the parameters that any column is in, by place.
    """

    table: tuple[tuple[Column, ...], ...] = ((),)
    specs: tuple[tuple[int, tf.TensorSpec], ...] = ()

    @functools.cached_property
    def tangents(self) -> list[Tangent]:
        levels = zip(*self.table, strict=True)
        return [Tangent(tuple(sorted({place for place, _ in level}))) for level in levels]

    def widened(self, specs: dict[int, tf.TensorSpec]) -> tuple["Rows", Any]:
        """The rows of the next order, and which of them differentiates each row in each column.

        Derivatives commute, so a row is kept once for all the orders of its columns.
        """
        columns = [(place, i) for place, x in specs.items() for i in range(real_size(x))]
        wider = [tuple(sorted((*row, x))) for row, x in itertools.product(self.table, columns)]
        places = {row: i for i, row in enumerate(dict.fromkeys(wider))}
        lookup = np.reshape([places[row] for row in wider], [len(self.table), len(columns)])
        return Rows(tuple(places), tuple((dict(self.specs) | specs).items())), lookup

    def lifted(self, function: OfLanes, y: Lanes, p: Tensors, is_final: bool) -> list[Lanes]:
        """`function` has this order's tangents. Nothing differentiates a result that `is_final`."""
        units = [x for level in range(len(self.tangents)) for x in self.units(level)]
        groups: list[Lanes] = []

        def row(k: Any) -> list[tf.Tensor]:
            pick = lambda stacks: [tf.gather(x, k) for x in stacks]
            groups[:] = function([y[0], *pick(y[1:])], [*p, *pick(units)])
            return tf.nest.flatten(groups)

        stacks = map_rows(row, len(self.table), is_final=is_final)
        return [[first[0], *rest] for first, *rest in tf.nest.pack_sequence_as(groups, stacks)]

    def units(self, level: int) -> list[tf.Tensor]:
        """For each parameter that one of the tangents moves, its direction in every row."""
        columns, found = np.array([row[level] for row in self.table]), []
        for place in self.tangents[level].moving:
            spec = dict(self.specs)[place]
            ones = (columns[:, :1] == place) & (columns[:, 1:] == np.arange(real_size(spec)))
            found += Layout([tf.zeros(spec.shape, spec.dtype)], tf.float64).split(
                tf.constant(1.0 * ones)
            )
        return found


def traced_in(function: Callable[..., Any], y: Any, p: Tensors, places: Sequence[int]) -> Trace:
    """`function(y, p)`, with y and the parameters at these places for its inputs."""

    def moved(point: Any) -> Any:
        chosen = dict(zip(places, point[1], strict=True))
        return function(point[0], [chosen.get(i, x) for i, x in enumerate(p)])

    return Trace(moved, (y, [p[i] for i in places]), taped=False)


def _padding_slices() -> contextlib.AbstractContextManager[None]:
    """Under XLA, stock's gradient of a slice is an op that has none. In this block it is a pad."""

    def padded(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
        x, begin, _ = op.inputs
        after = tf.shape(x, begin.dtype) - tf.shape(g, begin.dtype) - begin
        return [tf.pad(g, tf.stack([begin, after], 1)), None, None]

    def observe(op_type: str, _: Any, __: Any, outputs: Tensors) -> None:
        if op_type == "Slice" and outputs:  # Of nested observers, only the first gets them.
            _internals.set_graph_gradient(outputs[0].op, padded)

    return _internals.observing_ops(observe, tf.compat.v1.get_default_graph())


def real_size(x: tf.Tensor | tf.TensorSpec) -> int:
    return x.shape.num_elements() * (1 + x.dtype.is_complex)
