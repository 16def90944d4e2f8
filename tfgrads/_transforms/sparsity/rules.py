"""An op's gradient rule as a graph, which the search can read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._core.ops.records import NONE, record_of
from tfgrads._core.ops.steps import Step
from tfgrads._core.primitives.attach import author_of_link
from tfgrads._core.rules import registry
from tfgrads._core.rules.declare import RULES
from tfgrads._core.rules.flow import is_number
from tfgrads._core.rules.passage import listed
from tfgrads._core.tensors.sparse import densify
from tfgrads._transforms.sparsity import constants
from tfgrads._transforms.sparsity.facts import Fact, constant, static_shape


class Rule(NamedTuple):
    graph: Any  # It takes an upstream gradient for each output, and then what it captured.
    gradients: list[Any]  # One or None for each input.


def traced(op: tf.Operation) -> Rule | None:
    with op.graph.as_default(), _internals.resume_recording(), _internals.scratch_graph() as graph:
        given = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in op.outputs]
        upstream = [g if is_differentiable(g) else None for g in given]
        try:
            found = listed(_internals.graph_rule(op)(*upstream))
        except LookupError:  # Computing the derivative will say so.
            return None
        gradients = [tf.identity(densify(g)) if is_number(g) else None for g in found]
    graph.inputs = [*given, *(inner for _, inner in graph.captures)]
    graph.outputs = [g for g in gradients if g is not None]
    return Rule(graph, gradients)


def unseen(x: tf.Tensor) -> Fact:
    """Of a tensor that only a rule reads. A float may be one that a tape watches."""
    [value] = [None] if is_differentiable(x) else constants.values_of([x])
    return Fact(static_shape(x)) if value is None else constant(value)


def is_foreign(op: tf.Operation) -> bool:
    """Whether its rule is neither TensorFlow's nor ours."""
    if _internals.has_custom_rule(op):
        return author_of_link(op) == _internals.Author.USER
    return registry.is_overridden(op.type)


def may_be_anything(op: tf.Operation) -> bool:
    """Whether its rule must prove to be linear, before it is transposed."""
    return is_foreign(op) or op.type == "EagerPyFunc"


def has_sound_transpose(op: tf.Operation) -> bool:
    """Where ours is not in force, stock's rule may be right and yet its own gradient wrong."""
    record, ours = record_of(op.type), RULES.get(op.type)
    is_plain = record.elementwise or record.linear != NONE or (record.reads and not record.selects)
    is_ours = op.type in _internals.gradient_entries() and registry.lookup(op.type) is ours
    return bool(is_plain or is_ours or not ours)


def is_linear(step: Step, places: Sequence[int]) -> bool:
    """In the inputs at these places, all together."""
    alone = [*step.record.factors, step.record.fused]
    linear = [*step.linear_places, *range(len(step.inputs))[step.record.moves]]
    return set(places) <= set(linear) or (len(places) == 1 and places[0] in alone)
