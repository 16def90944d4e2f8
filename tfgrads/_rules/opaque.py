"""Ops whose output moves with their inputs in a way that no rule can follow. Stock says nothing."""

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules.declare import rule
from tfgrads._core.rules.withheld import warn_once

_PYTHON = ("runs Python code", "Use tf.py_function, or give the call a tfgrads.custom_gradient")
_WHY = {
    "CTCBeamSearchDecoder": ("does not tell which alignments it summed", "Use tf.nn.ctc_loss"),
    "LookupTableFindV2": (
        "reads a table that may since have changed",
        "Look up an index, and gather",
    ),
    "PyFunc": _PYTHON,
    "PyFuncStateless": _PYTHON,
    "ReduceDataset": ("keeps none of its steps", "Loop over the dataset"),
}


@rule(*_WHY)
def unreachable(op: tf.Operation, *_: tf.Tensor) -> list[None]:
    """No gradient, as on stock, but with a warning that names the way out."""
    why, way_out = _WHY[op.type]
    warn_once(f"No gradient passes through {op.type}, which {why}", way_out)
    return [None] * _internals.input_count(op)
