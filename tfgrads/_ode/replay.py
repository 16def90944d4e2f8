"""Sweeping forwards or backwards over the accepted steps, for derivatives of any order.

A solve's tangent is another sweep, over the same steps, of a state twice as wide. So these two
sweeps serve every order, and TensorFlow never has to differentiate a loop.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.structures import dense
from tfgrads._ode.checkpoints import Checkpoints
from tfgrads._ode.closure import Closure, pulled_back
from tfgrads._ode.dormand_prince import Piece, Step
from tfgrads._ode.forward import Path, Schedule
from tfgrads._ode.loops import loop, stack_from, stacked, written

Tensors = list[tf.Tensor]
# Maps lists of tensors to lists of tensors. The tangent's lists end with those of the tangents.
Map = Callable[..., list[Tensors]]


@dataclasses.dataclass(frozen=True)
class Replay:
    """The accepted steps of a solve, with `order` nested tangents carried along.

    Its inputs are `[times, y0, start, end, *parameters]`, then their tangents, then the tangents
    of all those, and so on. Its outputs are the stacked states, and their tangents likewise.
    """

    closure: Closure
    path: Path
    max_steps: int
    order: int = 0

    def tangent(self) -> "Replay":
        return dataclasses.replace(self, order=self.order + 1)

    def localized(self) -> "Replay":
        """With its tensors in the graph being built, the only one that its gradient may read."""
        graph = tf.compat.v1.get_default_graph()
        if tf.executing_eagerly() or not graph.building_function:
            return self
        closure, path = self.closure.captured_by(graph), Path(*map(graph.capture, self.path))
        return dataclasses.replace(self, closure=closure, path=path)

    def forward(self, inputs: Sequence[tf.Tensor]) -> Tensors:
        times, y0, _, operands = self._grouped(inputs)
        schedule = Schedule(times[0])

        def advance(k: Any, y: Tensors, index: Any, rows: Any) -> Any:
            y, piece = self._step(k, dense_output=True)(y, operands)

            def write(index: Any, rows: Any) -> Any:
                [states] = self._lifted(_read)([t[index] for t in times], piece)
                return index + 1, written(rows, index, states)

            is_passed = lambda index, _: schedule.is_due(index, self.path.nodes[k + 1])
            return k + 1, y, *loop(is_passed, write, index, rows)

        rows = [stack_from(y, schedule.length) for y in y0]
        *_, rows = loop(lambda k, *_: k < self.path.count, advance, 0, y0, 1, rows)
        return [stacked(r, times[0]) for r in rows]

    def backward(self, inputs: Sequence[tf.Tensor], upstream: Sequence[tf.Tensor]) -> Tensors:
        """A gradient for each input."""
        times, y0, parameters, operands = self._grouped(inputs)
        schedule = Schedule(times[0])
        advance = lambda k, y: self._step(k, dense_output=False)(y, operands)[0]
        checkpoints = Checkpoints(advance, self.path.count, self.max_steps)

        def retreat(k: Any, kept: Any, adjoint: Any, totals: Any, index: Any, rows: Any) -> Any:
            y, kept = checkpoints.recall(k, kept)
            sources = _fresh(operands)
            y_next, piece = self._step(k, dense_output=True)(y, sources)

            def collect(index: Any, sums: Tensors, rows: Any) -> Any:
                time, copy = [t[index] for t in times], _fresh(piece)
                [states] = self._lifted(_read)(time, copy)
                found = pulled_back(states, time + copy, [g[index] for g in upstream])
                in_time = map(dense, found[: len(time)], time)
                return index - 1, _added(sums, found[len(time) :]), written(rows, index, in_time)

            def is_inside(index: Any, *_: Any) -> tf.Tensor:
                return (index > 0) & (tf.equal(k, 0) | ~schedule.is_due(index, self.path.nodes[k]))

            index, sums, rows = loop(is_inside, collect, index, _zeros(piece), rows)
            found = pulled_back(y_next + piece, y + sources, adjoint + sums)
            adjoint = list(map(_shaped_like, found[: len(y)], y))
            return k - 1, kept, adjoint, _added(totals, found[len(y) :]), index, rows

        _, _, adjoint, totals, _, rows = loop(
            lambda k, *_: k >= 0,
            retreat,
            self.path.count - 1,
            checkpoints.start(y0),
            _zeros(y0),
            _zeros(parameters),
            schedule.length - 1,
            [stack_from(tf.zeros([], t.dtype), schedule.length) for t in times],
        )
        each = len(totals) // len(y0)
        return [
            gradient
            for i, (r, a, g) in enumerate(zip(rows, adjoint, upstream, strict=True))
            for gradient in (stacked(r, times[0]), a + g[0], *totals[i * each : (i + 1) * each])
        ]

    def _step(self, k: tf.Tensor, *, dense_output: bool) -> Map:
        nodes, count, *_ = self.path

        def step(state: Tensors, operands: Tensors) -> list[Tensors]:
            [y], (start, end, *closed_over) = state, operands
            field = self.closure.bind(closed_over)
            t = tf.where(tf.equal(k, 0), start, nodes[k])
            t_next = tf.where(tf.equal(k + 1, count), end, nodes[k + 1])
            taken = Step(field, t, t_next, y, field(t, y))
            y_next = tf.ensure_shape(taken.y, y.shape)
            return (
                [[y_next], list(taken.piece(field(t_next, y_next)))] if dense_output else [[y_next]]
            )

        return self._lifted(step)

    def _lifted(self, function: Map) -> Map:
        for _ in range(self.order):
            function = _with_tangents(function)
        return function

    def _grouped(self, inputs: Sequence[tf.Tensor]) -> tuple[Tensors, Tensors, Tensors, Tensors]:
        """The times, the initial states, the other inputs, and those as the steps take them."""
        each = len(inputs) >> self.order
        others = [x for i, x in enumerate(inputs) if i % each >= 2]
        operands = [*others[:2], *self.closure.operands(others[2 : each - 2]), *others[each - 2 :]]
        return list(inputs[0::each]), list(inputs[1::each]), others, operands


def _read(time: Tensors, piece: Tensors) -> list[Tensors]:
    return [[Piece(*piece).at(*time)]]


def _with_tangents(function: Map) -> Map:
    def lifted(*groups: Tensors) -> list[Tensors]:
        points = [_fresh(group[: len(group) // 2]) for group in groups]
        tangents = [x for group in groups for x in group[len(group) // 2 :]]
        results = function(*points)
        outputs = tf.nest.flatten(results)
        # A pullback is linear in its cotangents, and its own pullback in them is the pushforward.
        cotangents = [tf.identity(tf.ones_like(y)) for y in outputs]
        gradients = pulled_back(outputs, tf.nest.flatten(points), cotangents)
        pushed = map(_shaped_like, pulled_back(gradients, cotangents, tangents), outputs)
        return [group + [next(pushed) for _ in group] for group in results]

    return lifted


def _fresh(tensors: Tensors) -> Tensors:
    return [tf.identity(x) for x in tensors]


def _zeros(tensors: Tensors) -> Tensors:
    return [tf.zeros_like(x) for x in tensors]


def _shaped_like(gradient: Any, like: tf.Tensor) -> tf.Tensor:
    gradient = dense(gradient, like)
    gradient.set_shape(like.shape)
    return gradient


def _added(totals: Tensors, terms: Sequence[Any]) -> Tensors:
    pairs = zip(totals, terms, strict=True)
    return [total if term is None else _shaped_like(total + term, total) for total, term in pairs]
