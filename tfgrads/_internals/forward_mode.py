"""How `ForwardAccumulator` traces a rule, and the patches that mend it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.authors import Author
from tfgrads._internals.modules import (
    concrete_function,
    forwardprop,
    forwardprop_util,
    ops,
    pywrap_tfe,
    record,
    unsupported,
)
from tfgrads._internals.patches import Patch


def forward_mode_caches() -> tuple[Any, ...]:
    """Where forward mode keeps the rules it has traced. Each has a `clear` method."""
    try:
        return forwardprop._jvp_function_cache, forwardprop._TRACE_COUNT
    except AttributeError as error:
        raise unsupported(error) from error


def is_tracing_forward_mode() -> bool:
    """Whether the graph being built, or one around it, turns a rule into its forward mode."""
    return any(map(is_tangent_function, enclosing_graphs(ops.get_default_graph())))


def is_tangent_function(graph: tf.Graph) -> bool:
    return getattr(graph, "name", "") in ("_jvp_exact_shapes", "_jvp_relaxed_shapes")


@dataclasses.dataclass(frozen=True)
class _Repeats:
    """Part of a cache key that TensorFlow reads as one more accumulator, with no tangents."""

    first_positions: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _keyed_by_repeats(pack_tangents: Callable[..., Any]) -> Callable[..., Any]:
    """Under an eager accumulator, a function's forward-mode graph is cached by which arguments
    have tangents. Built for f(a, a), it reads one placeholder for both, and is wrong for f(a, b).
    Each op's tangent is such a function, so nested accumulators meet this in plain arithmetic.

    No tape can differentiate that graph's tangents, so under one the call is a plain op.
    """

    def pack(tensors: Sequence[tf.Tensor]) -> Any:
        packed = pack_tangents(tensors)
        if not (packed.tangents and tf.executing_eagerly()):
            return packed
        if _is_taped_from_outside(tensors, packed):
            return forwardprop_util.TangentInfo()
        first: dict[int, int] = {}
        positions = [first.setdefault(id(x), i) for i, x in enumerate([*tensors, *packed.tangents])]
        repeats = _Repeats(tuple(positions[len(tensors) :]))
        return packed._replace(indices=(*packed.indices, repeats))

    return pack


def _taped_first(record_call: Callable[..., None]) -> Callable[..., None]:
    """Accumulators see a function call before tapes do, and compute its tangent from outputs that
    no tape follows yet. A tape around them would miss how the tangent depends on the arguments.
    """

    def run(functions: Any, outputs: Any, arguments: list[tf.Tensor], tangents: Any) -> None:
        if tangents or not _is_taped_from_outside(arguments, _packed_tangents(arguments)):
            return record_call(functions, outputs, arguments, tangents)
        graph = functions._forward_graph
        backward, outputs = functions._wrap_backward_function(graph, functions._backward, outputs)

        # Accumulators take no sparse gradient. The identity stops a fixed variable's None tangent.
        def dense(*upstream: Any) -> list[Any]:
            densified = lambda g: tf.identity(tf.convert_to_tensor(g))
            gradients = backward(*upstream)
            return [densified(g) if isinstance(g, tf.IndexedSlices) else g for g in gradients]

        _tape_as_constants(outputs, arguments)
        record.record_operation(Author.FUNCTION, outputs, arguments, dense)

    return run


def open_accumulators() -> int:
    return len(_packed_tangents([]).indices or ())


def tangents_of(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """From all open accumulators, those of tangents included."""
    return list(_packed_tangents(tensors).tangents)


def _packed_tangents(tensors: Sequence[tf.Tensor]) -> Any:
    return forwardprop_util.TangentInfo(*pywrap_tfe.TFE_Py_PackJVPs(tensors))


def _is_taped_from_outside(tensors: Sequence[tf.Tensor], packed: Any) -> bool:
    """Whether a tape around an accumulator follows these tensors, or their packed tangents."""
    everything = [*tensors, *packed.tangents]
    if not (packed.tangents and record.should_record_backprop(everything)):
        return False
    taped, marks = tf.constant(0.0), []
    _tape_as_constants([taped], everything)

    def mark(*_: Any) -> list[None]:  # While an accumulator works, only tapes around it record.
        marks.append(tf.constant(0.0))
        record.record_operation("Mark", marks[-1:], [taped], lambda _: [None])
        return [None]

    moving = [everything[i] for pairs in packed.indices for i, _ in pairs]
    record.record_operation("Probe", [tf.constant(0.0)], moving, lambda _: [None], mark)
    return record.should_record_backprop(marks)


def _tape_as_constants(outputs: Sequence[tf.Tensor], inputs: list[tf.Tensor]) -> None:
    """Have the tapes that follow an input follow the outputs too, with no gradient between."""
    nothing = [None] * len(inputs)
    record.record_operation_backprop_only("Constants", outputs, inputs, lambda *_: nothing)


def enclosing_graphs(graph: Any) -> Iterator[Any]:
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


Patch(forwardprop_util, "pack_tangents", _keyed_by_repeats)
Patch(concrete_function, "_TapeGradientFunctions.record", _taped_first)
