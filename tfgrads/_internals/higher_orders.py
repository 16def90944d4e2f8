"""TensorFlow's own control flow at higher orders. Where pfor would fail, it loops over the rows.

A differentiated conditional hands out its intermediates as Optionals, and takes their gradients as
more of them. What one holds depends on the branch taken, so pfor can neither repeat it for each
row, nor split it among branches, nor join it again. The second derivative of a loop takes lists
that do not tell pfor what they hold.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.authors import is_custom_gradient
from tfgrads._internals.control import held_in
from tfgrads._internals.graphs import copy_of, functions_of, skipped_by_autograph
from tfgrads._internals.modules import (
    autograph,
    cond_v2,
    control_flow_ops,
    control_flow_util_v2,
    pfor,
)
from tfgrads._internals.modules import ops as framework
from tfgrads._internals.patches import Patch
from tfgrads._internals.vectorizing import vectorize_as


def _graphs_of(op: tf.Operation) -> list[Any]:
    return [function.graph for function in functions_of(op) if function is not None]


def _within(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops, and those of their functions at any depth."""
    for op in ops:
        yield op
        for graph in _graphs_of(op):
            yield from _within(graph.get_operations())


def _leading_to(results: Sequence[tf.Tensor], first: int = 0) -> Iterator[tf.Operation]:
    """The ops that the results need, from the id `first` on, each after those that it needs.

    That is not the order of their ids, since a gradient gives a loop new inputs.
    """
    seen, pending = set(), [(y.op, False) for y in results]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            yield op
        elif op._id >= first and op not in seen:
            seen.add(op)
            needed = *(x.op for x in op.inputs), *op.control_inputs
            pending += [(op, True), *((other, False) for other in needed)]


def _of_each_row(ops: Iterable[tf.Operation], varying: set[int]) -> Iterator[tf.Operation]:
    """The ops that pfor would convert. They join the ids in `varying`, with their outputs."""
    for op in ops:
        follows = any(id(x) in varying for x in (*op.inputs, *op.control_inputs))
        if follows or pfor._is_stateful_pfor_op(op):
            varying.update(map(id, (op, *op.outputs)))
            yield op


def _is_even(op: tf.Operation) -> bool:
    """Whether each branch puts a plain intermediate in every Optional, which pfor can batch."""
    makers = (y.op for graph in _graphs_of(op) for y in graph.outputs if y.dtype == tf.variant)
    return all(x.type == "OptionalFromValue" and x.inputs[0].dtype != tf.variant for x in makers)


def _has_unknown_lists(loop: tf.Operation) -> bool:
    """Whether the loop differentiates another's gradient, and takes a list of unknown elements."""
    is_unknown = any(x.dtype == tf.variant and held_in(x) is None for x in loop.inputs)
    return is_unknown and any("TensorListPopBack_grad" in op.name for op in _within([loop]))


def _defeats_pfor(op: tf.Operation, varying: set[int], in_loop: bool = False) -> bool:
    kind = op.type.removeprefix("Stateless")
    if kind == "While" and _has_unknown_lists(op):
        return True
    if kind in ("If", "Case"):
        splits = id(op.inputs[0]) in varying
        if splits and kind == "Case" and len(op.outputs) > 1:
            return True  # pfor joins the branches' rows for one output only.
        if any(f and op.graph._get_function(f.name) is None for f in functions_of(op)):
            return True  # A gradient left the branches in an outer graph, where pfor does not look.
        has_variants = any(y.dtype == tf.variant for y in op.outputs)
        if has_variants and any(inner.type == "OptionalFromValue" for inner in _within([op])):
            return splits or in_loop or not _is_even(op)
    for graph in _graphs_of(op):
        # A branch lacks the predicate, and in a loop any argument may come to vary.
        pairs = zip(graph.inputs[::-1], op.inputs[::-1], strict=False)
        inside = {id(x) for x, given in pairs if id(given) in varying or kind == "While"}
        ops = _of_each_row(_leading_to(graph.outputs), inside)
        if any(_defeats_pfor(inner, inside, in_loop or kind == "While") for inner in ops):
            return True
    return False


@tf.custom_gradient
def _refusing_gradients(y: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """The gradient raises only as it runs, since an open tape has it traced in any case."""
    message = (
        "tf.vectorized_map or tape.jacobian looped over rows that hold control flow and a custom "
        "gradient, so its result has no gradient. Use tf.map_fn or tfgrads.jacobian"
    )
    fail = lambda: tf.debugging.check_numerics(math.nan, message)
    return tf.identity(y), lambda g: g * tf.cast(fail(), g.dtype)


def _looped(index: tf.Tensor, ops: list[tf.Operation], results: list[tf.Tensor]) -> list[tf.Tensor]:
    """Stand-ins for the results, which pfor converts into one loop over copies of the ops."""
    # A custom gradient may close over a tensor that was copied, and would read the first row's.
    has_rules = any(map(is_custom_gradient, _within(ops)))
    is_refused = lambda y: has_rules and (y.dtype.is_floating or y.dtype.is_complex)

    @skipped_by_autograph
    def row(i: tf.Tensor) -> list[tf.Tensor]:
        copies = {id(index): i}
        copy = lambda x: copies.get(id(x), x)
        for op in ops:
            with tf.control_dependencies(list(map(copy, op.control_inputs))):
                again = copy_of(op, list(map(copy, op.inputs)))
            copies.update(zip(map(id, (op, *op.outputs)), (again, *again.outputs), strict=True))
        return [_refusing_gradients(y) if is_refused(y) else y for y in map(copy, results)]

    def loop(given: list[tf.Tensor], _: list[bool]) -> list[tf.Tensor]:
        specs = [tf.TensorSpec(y.shape, y.dtype) for y in results]
        return [given[0], *tf.map_fn(row, given[0], fn_output_signature=specs)]

    # pfor converts an op's inputs first, so these must not lead it to the conditional.
    unread = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in results]
    first, *stand_ins = tf.identity_n([index, *unread])
    vectorize_as(first, loop)
    return stand_ins


def _batchable(index: tf.Tensor, output: Any) -> Any:
    """What the body gave for the row `index`, or stand-ins for it where pfor would fail."""
    leaves, varying = tf.nest.flatten(output, expand_composites=True), {id(index)}
    results = [y for y in leaves if tf.is_symbolic_tensor(y) and y.graph is index.graph]
    ops = list(_of_each_row(_leading_to(results, index.op._id + 1), varying))
    if not any(_defeats_pfor(op, varying) for op in ops):
        return output
    results = [y for y in results if id(y) in varying]
    made = dict(zip(map(id, results), _looped(index, ops, results), strict=True))
    return tf.nest.map_structure(lambda y: made.get(id(y), y), output, expand_composites=True)


def _or_looping(run: Callable[..., Any]) -> Callable[..., Any]:
    def pfor_impl(loop_fn: Any, iters: Any, fallback_to_while_loop: bool, **options: Any) -> Any:
        @skipped_by_autograph
        def body(index: tf.Tensor) -> Any:
            call = autograph.tf_convert(loop_fn, autograph.control_status_ctx())
            return _batchable(index, call(index))

        # A body that takes pfor's config may reduce over the rows.
        may_loop = fallback_to_while_loop and not control_flow_ops._loop_fn_has_config(loop_fn)
        return run(body if may_loop else loop_fn, iters, fallback_to_while_loop, **options)

    return pfor_impl


def _capturing_once(capture: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """A branch's gradient forgets its captures when it is differentiated in turn.

    A probe that then runs one of its rules again would add an input that the conditional lacks.
    """

    def once(graph: Any, tensor: tf.Tensor, name: str | None) -> tf.Tensor:
        known = graph._tfgrads_captures = getattr(graph, "_tfgrads_captures", {})
        if tensor.ref() not in known:
            known[tensor.ref()] = capture(graph, tensor, name)
        return known[tensor.ref()]

    return once


def _under_a_new_name(create: Callable[[Any], str]) -> Callable[[Any], str]:
    """Two copies of a body that gradients rewrite in different ways would get the same name."""

    def created(graph: Any) -> str:
        if graph.name.endswith("_rewritten"):
            graph.name += f"_{framework.uid()}"
        return create(graph)

    return created


Patch(control_flow_util_v2, "create_new_tf_function", _under_a_new_name)
Patch(cond_v2, "_CondGradFuncGraph._capture_helper", _capturing_once)
Patch(control_flow_ops, "_pfor_impl", _or_looping, name="tf.vectorized_map")
