"""The ops that gather, join and pad ragged tensors."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import ALL, describe
from tfgrads._core.rules.declare import rule
from tfgrads._core.tensors.sparse import densify, may_be_sparse
from tfgrads._internals import stock_rule

_STOCK = {name: stock_rule(name) for name in ("RaggedGather", "RaggedTensorToTensor")}


@rule(*_STOCK)
def picked_values(op: tf.Operation, *upstream: Any) -> list[Any]:
    """Works in forward mode, and behind a gather."""
    gradients = _STOCK[op.type](op, *map(densify, upstream))
    return gradients if may_be_sparse(op.inputs[0]) else list(map(densify, gradients))


describe("RaggedGather", "RaggedTensorToTensor", moves=ALL)
