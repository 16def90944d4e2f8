"""Running one step in all rows. The rows go inside calls, conditionals and loops."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control.adoption import inside
from tfgrads._core.control.bodies import NOISE, Control
from tfgrads._core.control.rebuilding import Bodies, derived, rebuilt
from tfgrads._core.control.replay import walk
from tfgrads._core.control.turns import MEASURES, has_control_flow
from tfgrads._core.ops.records import record_of
from tfgrads._core.ops.stack import HIGHEST_RANK, Stack, vary_only
from tfgrads._core.ops.stacking import as_stacks, at_once
from tfgrads._core.ops.steps import Step, effects
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._transforms.rows import lists, loop
from tfgrads._transforms.rows.plan import CannotVectorize, reads_only_shape
from tfgrads._transforms.rows.uneven import unevenly

_MOST_COPIES = 64  # Of one op, in a graph that XLA does not compile.


class InAllRows:
    """Runs a step on stacks. One with no way to stack is copied for up to `most_copies` rows."""

    def __init__(self, indices: Stack, most_copies: float) -> None:
        self.indices = indices
        self._most_copies = most_copies if is_compiling() else max(most_copies, _MOST_COPIES)

    def __call__(self, step: Step, operands: list[Any], live: Any = None) -> Sequence[Any]:
        """`live` lists the outputs that are needed. By default those are all that have a use."""
        if step.type in ("Identity", "IdentityN"):
            return operands
        if step.op and (control := Control.of(step.op)):
            used = (i for i, y in enumerate(step.outputs) if y.consumers())
            with inside() if live is None else contextlib.nullcontext():
                found = self._inside(step, control, operands, list(used if live is None else live))
            return list(map(found.get, range(len(step.outputs))))
        is_shared = vary_only(operands, ())
        if not is_shared and any(x.dtype == tf.variant for x in (*step.inputs, *step.outputs)):
            return lists.with_lists(step, operands, self.indices.count)
        if step.record.draws:
            operands = [*operands, self.indices]
        elif step.record.reads_only_shape or is_shared:
            return step.run([x.values[0] if isinstance(x, Stack) else x for x in operands])
        _require_arrays(step, step.outputs)
        return at_once(step, operands) or self._one_by_one(step, operands, range(len(step.outputs)))

    def of_op(self, op: tf.Operation, operands: list[Any], live: list[int]) -> Sequence[Any]:
        with _internals.named_as(op):
            return self(Step.of(op), operands, live)

    def _inside(self, step: Step, control: Control, operands: list[Any], live: list[int]) -> Any:
        is_stacked = [isinstance(x, Stack) for x in operands]
        if any(is_stacked) and (on_batches := _internals.vectorized_as(step.op)):
            tensors = [x.values if isinstance(x, Stack) else x for x in operands]
            return dict(enumerate(as_stacks(on_batches(tensors, is_stacked), step)))
        varying = {NOISE, *(i for i, has_rows in enumerate(is_stacked) if has_rows)}
        reach = control.reach(_between_rows)
        bodies = _Rows(self, control, {i for i, x in enumerate(reach) if not x.isdisjoint(varying)})
        if control.kind != "Call" and not varying.isdisjoint(control.steering(_between_rows)):
            if control.kind == "While" and not tf.executing_eagerly():
                with contextlib.suppress(CannotVectorize):
                    return unevenly(control, operands, live, bodies, self.of_op, self.indices.count)
            return dict(zip(live, self._each_its_own_way(step, operands, live), strict=True))
        has_loops = control.kind != "Call" or has_control_flow(control.graphs[0])
        if tf.executing_eagerly() and has_loops:
            return self._traced(control, operands, live, bodies.stacked)
        return rebuilt(control, operands, live, bodies)

    def _traced(self, control: Control, operands: list[Any], live: list[int], stacked: Any) -> Any:
        """Control flow needs a graph, which is kept for the next call."""
        places = [i for i, x in enumerate(operands) if x is not None]
        shapes = {i: x.shape for i, x in enumerate(operands) if isinstance(x, Stack)}
        size, template, most_copies = len(operands), control.bare(), self._most_copies

        def compute(indices: tf.Tensor, given: dict[int, tf.Tensor]) -> Any:
            found = {i: Stack(x, shapes[i]) if i in shapes else x for i, x in given.items()}
            run = InAllRows(Stack(indices, tf.TensorShape([])), most_copies)
            bodies = _Rows(run, template, stacked)
            results = rebuilt(template, list(map(found.get, range(size))), live, bodies)
            return {i: bodies.tensors(i, y) for i, y in results.items()}

        given = {i: operands[i].values if i in shapes else operands[i] for i in places}
        key = tuple(places), tuple(shapes.items()), tuple(live), most_copies
        arguments = self.indices.values, given
        found = derived(control, key, compute, "rows").get_concrete_function(*arguments)(*arguments)
        return {i: _Rows(self, control, stacked).value(i, y) for i, y in found.items()}

    def _each_its_own_way(self, step: Step, operands: list[Any], live: list[int]) -> list[Stack]:
        """The rows differ in the branch that they take, or in their number of turns."""
        has_lists = any(isinstance(x, Stack) and x.dtype == tf.variant for x in operands)
        is_partial = any(x is None for x in operands)
        # An eager tape cannot follow a bare conditional.
        if tf.executing_eagerly() or has_lists or is_partial or effects([step.op]):
            raise CannotVectorize(f"the rows go different ways in {step.type}")
        _require_arrays(step, [step.outputs[i] for i in live])
        return self._one_by_one(step, operands, live)

    def _one_by_one(self, step: Step, operands: list[Any], live: Collection[int]) -> list[Stack]:
        outputs = [step.outputs[i] for i in live]
        if step.record.draws or not all(y.shape.is_fully_defined() for y in outputs):
            raise CannotVectorize(f"the shape that {step.type} gives may differ between rows")
        count = self.indices.count
        most_copies = 0 if step.type.endswith("While") else self._most_copies
        is_unrolled = loop.is_unrolled(count, most_copies)
        take = lambda x: tf.unstack(x.values, count) if is_unrolled else x.values
        columns = {i: take(x) for i, x in enumerate(operands) if isinstance(x, Stack)}

        def row(k: Any) -> list[tf.Tensor]:
            found = step.run([columns[i][k] if i in columns else x for i, x in enumerate(operands)])
            return [found[i] for i in live]

        results = loop.looped(row, count, outputs, most_copies=most_copies)
        return as_stacks(results, Step(step.type, (), outputs))


class _Rows(Bodies):
    """The bodies of one op, whose outputs at the places `stacked` differ between the rows."""

    def __init__(self, run: InAllRows, control: Control, stacked: Collection[int]) -> None:
        self._run, self._control, self.stacked = run, control, stacked

    def run(self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]) -> list[Any]:
        known = dict(zip(map(id, graph.inputs), arguments, strict=True))
        return walk(graph, known, results, self._run.of_op)

    def tensors(self, place: int, value: Any) -> list[tf.Tensor]:
        if place not in self.stacked:
            return [value]
        like = self._control.outputs[place]
        if like.dtype != tf.variant:
            _require_arrays(Step(self._control.kind, (), ()), [like])
        return [lists.in_every_row(value, self._run.indices.count)]

    def value(self, place: int, tensors: Sequence[tf.Tensor]) -> Any:
        [x], like = tensors, self._control.outputs[place]
        if place not in self.stacked:
            return x
        if x.dtype == tf.variant:
            return Stack(x, like.shape)
        return as_stacks([x], Step("", (), [like]))[0]


def _between_rows(op: tf.Operation) -> Iterable[int]:
    if reads_only_shape(op) or op.type in MEASURES:
        return ()
    return [*range(len(op.inputs)), *[NOISE] * record_of(op.type).draws]


def _require_arrays(step: Step, outputs: Sequence[tf.Tensor]) -> None:
    for y in outputs:
        if y.dtype in (tf.variant, tf.resource) or y.shape.rank not in range(HIGHEST_RANK + 1):
            raise CannotVectorize(f"{step.type} gives {y.dtype.name} of shape {y.shape}")
