"""One loop for rows that differ in their number of turns.

Each turn takes the row that lags most, with all that read the same indices as it does. The others
repeat its work, so that nothing runs on values that no row would meet, and keep their own state.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.control import lists
from tfgrads._core.control.bodies import Control, closure, values
from tfgrads._core.control.rebuilding import Bodies, as_lowered, looped
from tfgrads._core.control.replay import Run, walk
from tfgrads._core.control.turns import MEASURES, SET, is_pick, turn_of
from tfgrads._core.ops.stack import Stack, repeated, vary_only
from tfgrads._core.tensors.dimensions import Size, align_with, dimensions, shaped_like
from tfgrads._transforms.rows.plan import CannotVectorize


def unevenly(
    control: Control,
    operands: Sequence[Any],
    live: Sequence[int],
    rows: Bodies,
    run: Run,
    count: Size,
) -> dict[int, Any]:
    """The outputs at the places `live`. `rows` stacks every variable, and `run` runs an op."""
    (condition, body), turn = control.graphs, turn_of(control.graphs[-1])
    needed = closure(live, control.reach(values).__getitem__)
    carried = [i for i in sorted(needed) if not control.is_invariant(i)]
    clocks = [i for i in carried if i in turn.indexing(carried)]
    is_in_step = vary_only([operands[i] for i in clocks], ())
    if not turn.is_plain:
        raise CannotVectorize("the rows write to a list in different ways")

    def arguments(now: Any) -> list[Any]:
        return [rows.value(i, now[i]) if i in now else x for i, x in enumerate(operands)]

    def going(now: Any) -> tf.Tensor:
        return repeated(rows.run(condition, arguments(now), condition.outputs)[0], count)

    def step(now: Any) -> Any:
        given, runs = arguments(now), going(now)
        if clocks:
            lag = now[clocks[0]][0] * (-1 if turn.counters[clocks[0]] > 0 else 1)
            lead = tf.argmax(tf.where(runs, lag, lag.dtype.min), output_type=tf.int32)
        else:
            lead = tf.argmax(tf.cast(runs, tf.int32), output_type=tf.int32)
        for i in clocks:
            given[i] = tf.gather(now[i][0], lead)
            runs = tf.logical_and(runs, tf.equal(now[i][0], given[i]))
        in_place = [i for i in carried if i in turn.lists or i in turn.sums]
        this = _Turn(run, runs, tf.where(runs, tf.range(count), lead), given, in_place, is_in_step)
        known = dict(zip(map(id, body.inputs), given, strict=True))
        results = walk(body, known, [body.outputs[i] for i in carried], this.run)
        found = {i: rows.tensors(i, y)[0] for i, y in zip(carried, results, strict=True)}
        return {i: [y if i in in_place else this.chosen(y, now[i][0])] for i, y in found.items()}

    if not all(body.inputs[i].shape.is_fully_defined() for i in carried):
        raise CannotVectorize("the rows may differ in the shape of a loop's variable")
    start = {i: rows.tensors(i, operands[i]) for i in carried}
    most = control.most if control.most != -1 and isinstance(count, int) else None
    bounded = dataclasses.replace(control, most=most * (1 if is_in_step else count) if most else -1)
    holds = lambda now: tf.reduce_any(going(now))
    with as_lowered(control):
        end = looped(bounded, holds, step, start, body.inputs.__getitem__, None)
    return {i: rows.value(i, end[i]) if i in end else operands[i] for i in live}


class _Turn:
    """The ops of a turn in which the rows `runs` take part, and each row follows one of those.

    A row's own values are exchanged for that row's only as they are read, since a list or a long
    sequence is read a little at a time. Lists and sums are changed in place, in the rows that run.
    """

    def __init__(
        self,
        run: Run,
        runs: tf.Tensor,
        followed: tf.Tensor,
        given: Sequence[Any],
        in_place: Any,
        is_in_step: bool,
    ) -> None:
        self._run, self._runs, self._is_in_step = run, runs, is_in_step
        self._count = dimensions(runs)[0]
        self._own = {id(x): x for x in given if isinstance(x, Stack)}
        self._sums = {id(given[i]): given[i] for i in in_place}
        self._exchanged = lambda x: Stack(tf.gather(x.values, followed), x.shape)
        self._of_own = functools.cache(lambda key: self._exchanged(self._own[key]))

    def chosen(self, new: tf.Tensor, old: Any) -> tf.Tensor:
        return shaped_like(tf.where(align_with(self._runs, new), new, old), new)

    def run(self, op: tf.Operation, operands: list[Any], live: list[int]) -> Sequence[Any]:
        if op.type == SET and id(operands[0]) in self._sums:
            return self._kept(self._written(op, *map(self._followed, operands)))
        if any(id(x) in self._sums for x in operands) and not op.type.startswith("TensorList"):
            return self._kept(self._run(op, list(map(self._added, operands)), live))
        if is_pick(op) and id(operands[0]) in self._own and vary_only(operands, [0]):
            return list(map(self._exchanged, self._run(op, operands, live)))
        has_lists = any(id(x) in self._own and x.dtype == tf.variant for x in operands)
        if has_lists and op.type not in MEASURES:
            raise CannotVectorize(f"the rows differ in their turns, and {op.type} takes a list")
        return self._run(op, list(map(self._followed, operands)), live)

    def _followed(self, x: Any) -> Any:
        return self._of_own(id(x)) if id(x) in self._own and x.dtype != tf.variant else x

    def _kept(self, results: Sequence[Any]) -> Sequence[Any]:
        self._sums[id(results[0])] = self._own[id(results[0])] = results[0]
        return results

    def _added(self, x: Any) -> Any:
        """An operand of a sum: the sum itself, indices, or a term."""
        if id(x) in self._sums or x.dtype.is_integer:
            return x if id(x) in self._sums else self._followed(x)
        if x.dtype == tf.variant:
            raise CannotVectorize("the rows differ in their turns, and add lists")
        term = repeated(self._followed(x), self._count)
        return Stack(self.chosen(term, tf.zeros([], term.dtype)), x.shape)

    def _written(self, op: tf.Operation, elements: Stack, index: Any, x: Any) -> Sequence[Any]:
        if self._is_in_step and lists.keeps_turns(op):  # No row looks past its own last turn.
            return self._run(op, [elements, index, x], [0])
        if isinstance(index, Stack) or lists.grows(op):
            raise CannotVectorize("the rows may differ in the length of a list, or in an index")
        new, old = repeated(x, self._count), elements.compact
        new = self.chosen(new, lists.item_or_zeros(old, index, new))
        return [Stack(lists.with_item(old, index, new), elements.shape)]
