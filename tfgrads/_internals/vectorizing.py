"""Telling pfor, which is behind `tf.vectorized_map` and `tape.jacobian`, how to batch an op."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.authors import has_custom_rule
from tfgrads._internals.forward_mode import open_accumulators
from tfgrads._internals.functions import intercept
from tfgrads._internals.graphs import share_function
from tfgrads._internals.modules import control_flow_ops, pfor, pywrap_tfe
from tfgrads._internals.observers import RECORDS, Hook
from tfgrads._internals.patches import Patch

# It takes an op's inputs, and for each whether it has a leading batch axis. Each result has one.
OnBatches = Callable[[list[tf.Tensor], list[bool]], Sequence[tf.Tensor] | None]


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing, which keeps the ops and drops their rule."""
    return not tf.executing_eagerly() and "loop_body" in tf.get_current_name_scope()


def vectorize_as(result: tf.Tensor, on_batches: OnBatches) -> tf.Tensor:
    """Have the op that made this result, and no other, batched by `on_batches`.

    It may give None to leave the op to pfor.
    """
    if tf.is_symbolic_tensor(result):
        result.op.pfor_converter = _Converter(on_batches, _by_registry)
    return result


def vectorized_as(op: tf.Operation) -> OnBatches | None:
    converter = getattr(op, "pfor_converter", None)
    return converter.on_batches if isinstance(converter, _Converter) else None


def patch_converter(op_type: str, on_batches_of: Callable[[tf.Operation], OnBatches]) -> None:
    """With the rules on, replace a converter that is wrong. Where ours gives None, pfor loops."""
    convert = lambda call: _Converter(on_batches_of(call.op), pfor._fallback_converter)(call)
    Patch(pfor, f"_pfor_converter_registry.{op_type}", lambda _: convert)


def vectorize_batch_first(rows: tf.Tensor) -> None:
    """pfor gathers from a batch of lists with the first two axes exchanged. Mend that for these."""

    def convert(call: Any) -> Any:
        found, (lists, indices, _) = _by_registry(call), call.inputs
        if lists.is_stacked and not indices.is_stacked:
            return pfor.wrap(pfor._transpose_first_two_dims(found.t), True)
        return found

    if tf.is_symbolic_tensor(rows) and rows.op.type == "TensorListGather":
        rows.op.pfor_converter = convert


def loses_its_rule(op: Any) -> bool:
    """Whether an op has a custom gradient that nothing hangs on its batch again."""
    if not (isinstance(op, tf.Operation) and has_custom_rule(op)):
        return False
    is_relinked = op.inputs[0].op.type == "IdentityN" and vectorized_as(op.inputs[0].op)
    return not (is_relinked or any(x.dtype in (tf.variant, tf.resource) for x in op.inputs))


class Batch:
    """An op that pfor is converting. Each tensor comes with whether it has a leading batch axis."""

    def __init__(self, call: Any) -> None:
        self._pfor, self._rows = call.pfor, call.op.graph
        self._home = tf.compat.v1.get_default_graph()
        self.inputs = [x.t for x in call.inputs]
        self.is_batched = [x.is_stacked for x in call.inputs]

    def converted(self, x: tf.Tensor) -> tuple[tf.Tensor, bool]:
        """Any tensor of the op's graph, or of those around it. This may be asked at any time."""
        x = next((inner for outer, inner in getattr(self._rows, "captures", ()) if outer is x), x)
        if not tf.is_symbolic_tensor(x) or x.graph is not self._rows:
            if tf.is_symbolic_tensor(x) and "loop_body" in x.op.name:
                raise NotImplementedError(
                    "a custom gradient in tf.vectorized_map reads a tensor from outside the "
                    "function, branch or loop that it stands in. Pass it as an argument"
                )
            return x, False
        # A map inside this one converts late too, and so adds to the ops of a row.
        last = max(self._pfor._pfor_op_ids)
        self._pfor._pfor_ops.update(op for op in self._rows.get_operations() if op._id > last)
        self._pfor._pfor_op_ids.update(op._id for op in self._pfor._pfor_ops)
        with self._home.as_default():
            return self._pfor._convert_helper(x)[:2]

    def results(self, tensors: Iterable[tuple[tf.Tensor, bool]]) -> list[Any]:
        return [pfor.wrap(*result) for result in tensors]


def vectorized(graph: Any, inputs: Sequence[tuple[tf.Tensor, bool]], count: Any) -> Any:
    """A function's results for `count` rows. Its inputs are as for `Batch`, captures included.

    Its ops join the graph that is being built. Under an accumulator, a tape would never finish
    tracing a call in their place.
    """
    for function in graph._functions.values():
        share_function(function)
    index = tf.compat.v1.placeholder_with_default(0, [])
    converter = pfor.PFor(index, tf.convert_to_tensor(count), graph.get_operations(), True)
    for x, given in zip(graph.inputs, inputs, strict=True):
        converter._add_conversion(x, pfor.wrap(*given))
    return tf.nest.map_structure(converter.convert, graph.structured_outputs)


@dataclasses.dataclass(frozen=True)
class _Converter:
    on_batches: OnBatches
    otherwise: Callable[[Any], Any]

    def __call__(self, call: Any) -> Any:
        tensors, is_batched = [x.t for x in call.inputs], [x.is_stacked for x in call.inputs]
        results = self.on_batches(tensors, is_batched) if any(is_batched) else None
        return self.otherwise(call) if results is None else [pfor.wrap(y, True) for y in results]


def _by_registry(call: Any) -> Any:
    return pfor._pfor_converter_registry.get(call.op_type, pfor._fallback_converter)(call)


# pfor asks no converter about a stateless op whose inputs have no batch axis.
_or_with_a_rule = lambda is_stateful: lambda op: is_stateful(op) or loses_its_rule(op)
Patch(pfor, "_is_stateful_pfor_op", _or_with_a_rule, name="tf.vectorized_map")


def capturing_without_tangents() -> contextlib.AbstractContextManager[None]:
    """A function that is traced in this block does not compute tangents for open accumulators."""
    count = open_accumulators()

    def recording(run: Callable[..., None], name: str, *arguments: Any) -> None:
        if name == "captured_value" and open_accumulators() == count:
            return pywrap_tfe.TFE_Py_TapeSetRecordOperationBackprop(name, *arguments[:3])
        return run(name, *arguments)

    return RECORDS[0].wrapped(recording) if count else contextlib.nullcontext()


def _traced_apart(stock: Callable[..., Any], *arguments: Any) -> Any:
    """Eagerly pfor traces a function, whose call gets its tangents as any other call does."""
    if not (tf.executing_eagerly() and open_accumulators()):
        return stock(*arguments)
    first = iter([capturing_without_tangents()])

    def trace(run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with next(first, contextlib.nullcontext()):
            return run(*given, **named)

    with _TRACING.wrapped(trace):
        return stock(*arguments)


_TRACING = Hook.on(control_flow_ops, "_pfor_impl")
intercept(control_flow_ops.pfor, _traced_apart, "tf.vectorized_map")
