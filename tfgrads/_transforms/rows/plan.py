"""Which ops of one traced row differ from row to row, and whether they can run side by side."""

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfgrads._internals import functions_of, has_custom_rule, is_stateful
from tfgrads._transforms.rows.layout import RESHAPES
from tfgrads._transforms.steps import post_order, runs_functions

_READS_ONLY_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_DRAWS = {"RandomUniform", "RandomStandardNormal", "TruncatedNormal"}
_HARMLESS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert"}
_HARMLESS |= {"CheckNumerics", "CheckNumericsV2"}
# Lists of tensors pass between a loop and its gradient, and an assertion must see every row.
_ONE_ROW_ONLY = {"While", "StatelessWhile", "PyFuncStateless", "Assert"}
# Sizes follow the values.
_RAGGED = {"Where", "Range", "Unique", "UniqueV2", "UniqueWithCounts", "DynamicPartition"}
_SELECTS = {"GatherV2", "ResourceGather", "OneHot", "Select", "SelectV2", "Cast", "MulNoNan"}
_HIGHEST_RANK = 5  # Kernels have a limit, and the rows add an axis.
_ASSUMED_SIZE = 1024  # Of an axis that only run time knows.


class Plan:
    """The `ops` that compute the `outputs` of one row from its `index`.

    Attributes:
        needed: the ops between the index and the outputs, in order.
        checks: the assertions, which no output depends on.
    """

    def __init__(
        self, ops: Sequence[tf.Operation], index: tf.Tensor, outputs: Sequence[tf.Tensor]
    ) -> None:
        self.ops, self.index, self.outputs = ops, index, outputs
        self._varying = {id(index)}
        self._moving: list[tf.Operation] = []
        for op in ops:
            reads_row = op.type not in _READS_ONLY_SHAPE and any(map(self.varies, op.inputs))
            if reads_row or op.type in _DRAWS:
                self._moving.append(op)
                self._varying.update(map(id, op.outputs))
        self.needed = list(post_order(self._sources(outputs), lambda op: self._sources(op.inputs)))
        self.checks = [op for op in ops if any(x.type == "Assert" for x in _within([op]))]

    def varies(self, x: tf.Tensor) -> bool:
        return id(x) in self._varying

    def is_feasible(self) -> bool:
        effects = [op for op in _within(self.ops) if is_stateful(op)]
        if any(op.type not in _HARMLESS | _DRAWS and not runs_functions(op.type) for op in effects):
            return False
        if any(op.type in _DRAWS and op.graph is not self.index.graph for op in effects):
            return False
        if any(op.type in _ONE_ROW_ONLY | _RAGGED for op in _within(self._moving)):
            return False
        return all(map(self._has_plain_outputs, self._moving))

    def loses_a_rule(self, ops: Sequence[tf.Operation]) -> bool:
        """Whether copies of these ops would have other derivatives than they have."""
        return any(map(has_custom_rule, _within(ops)))

    def reads_variables(self) -> bool:
        return any(map(is_stateful, self.ops))

    def bytes_per_row(self) -> int:
        """The size of all that a row computes, as if nothing were freed or fused."""
        made = [op for op in _within(self.needed) if op.type not in RESHAPES]
        return sum(_bytes(y) for op in made for y in op.outputs) + sum(map(_bytes, self.outputs))

    def _sources(self, tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
        return [x.op for x in tensors if self.varies(x) and x is not self.index]

    def _has_plain_outputs(self, op: tf.Operation) -> bool:
        """Whether they are arrays, of one shape in every row."""
        sized_by_row = op.type not in _SELECTS and any(
            self.varies(x) and x.dtype.is_integer for x in op.inputs
        )
        return all(
            y.dtype not in (tf.variant, tf.resource)
            and y.shape.rank is not None
            and y.shape.rank <= _HIGHEST_RANK
            and (y.shape.is_fully_defined() or not (sized_by_row or y.dtype.is_integer))
            for y in op.outputs
        )


def _within(ops: Sequence[tf.Operation]) -> Iterator[tf.Operation]:
    """These ops, and those of the functions that they run."""
    for op in ops:
        yield op
        for function in functions_of(op) if runs_functions(op.type) else ():
            yield from _within(function.graph.get_operations())


def _bytes(x: tf.Tensor) -> int:
    sizes = [None] if x.shape.rank is None else x.shape.as_list()
    return math.prod(_ASSUMED_SIZE if n is None else n for n in sizes) * max(x.dtype.size, 1)
