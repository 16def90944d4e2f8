"""Telling pfor, which is behind `tf.vectorized_map` and `tape.jacobian`, how to batch an op."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.modules import pfor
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
