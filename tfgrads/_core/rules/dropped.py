"""A view of an op that explains itself when a rule reads a tensor that the tape dropped."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


class GuardedOp:
    def __init__(self, op: Any) -> None:
        self._op = op

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    @property
    def inputs(self) -> Sequence[tf.Tensor]:
        return self._guard("inputs")

    @property
    def outputs(self) -> Sequence[tf.Tensor]:
        return self._guard("outputs")

    def _guard(self, side: str) -> Sequence[tf.Tensor]:
        tensors = getattr(self._op, side)
        if tensors is None:
            raise ValueError(self._explain(f"op.{side}"))
        if all(tensor is not None for tensor in tensors):
            return tensors
        return _PartlyKept(tensors, self._explain(f"one of op.{side}"))

    def _explain(self, what: str) -> str:
        kept = [
            f"op.{side}[{index}]"
            for side in ("inputs", "outputs")
            for index, tensor in enumerate(getattr(self._op, side) or ())
            if tensor is not None
        ]
        return (
            f"The rule for {self._op.type} reads {what}, which the tape dropped. "
            f"For {self._op.type} a tape kept {', '.join(kept) or 'no inputs or outputs'}."
        )


class _PartlyKept(Sequence[tf.Tensor]):
    def __init__(self, tensors: Sequence[tf.Tensor | None], message: str) -> None:
        self._tensors, self._message = tensors, message

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, index: Any) -> Any:
        found = self._tensors[index]
        if any(tensor is None for tensor in (found if isinstance(index, slice) else [found])):
            raise ValueError(self._message)
        return found
