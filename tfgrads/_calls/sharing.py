"""Sharing a solver's traces between calls whose functions are the same graph.

A user's function is traced at every call, so whatever Python it reads is current. Only the solver
around it, which takes seconds to trace, is kept.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.rules import registry
from tfgrads._core.rules.setting import setting

_MOST_EQUATIONS, _MOST_TRACES_OF_EACH = 4, 64
_MOST_ENTRIES_COMPARED = 1024


def fingerprint(
    functions: Sequence[Any], captures: Sequence[tf.Tensor], parameter_places: Sequence[int]
) -> bytes:
    """Equal for traced functions that differ only in the values of their parameters.

    Control flow, custom gradients and Python calls bear unique names, and so are never equal.
    """
    digest, places = hashlib.sha256(), {id(x): place for place, x in enumerate(captures)}
    add = lambda *parts: digest.update(repr(parts).encode())
    for place, x in enumerate(captures):
        if x.dtype == tf.resource or place not in parameter_places:
            is_known = x.dtype.is_integer and not tf.is_symbolic_tensor(x)
            is_small = is_known and x.shape.num_elements() <= _MOST_ENTRIES_COMPARED
            add(place, x.numpy().tolist() if is_small else _internals.serial_number(x))
    for function in functions:
        graph = function.graph
        order = {op: i for i, op in enumerate(graph.get_operations())}
        named = lambda tensors, order=order: [(order[x.op], x.value_index) for x in tensors]
        for op in order:
            digest.update(_internals.without_names(op))
            add(named(op.inputs), sorted(map(order.__getitem__, op.control_inputs)))
            add([y.shape for y in op.outputs])
        add(named(graph.inputs), named(graph.outputs))
        add([places[id(x)] for x in function.captured_inputs])
    return digest.digest()


def in_graph(
    function: Callable[..., Any], equation: Hashable, job: Hashable, everywhere: bool = False
) -> Callable[..., Any]:
    """A function of tensors that needs a graph. Eager calls share one trace, and its shapes.

    What the function does must follow from `equation`, a fingerprint, and from `job`. One that is
    never differentiated may be shared `everywhere`: among the calls in one graph too.
    """
    traces: list[Any] = []

    def traced(shelf: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        specs = tuple((tf.TensorSpec(x.shape), x.dtype) for x in tf.nest.flatten(arguments))
        kept = shelf(equation, registry.generation(), setting())(job, specs)
        if not kept:
            wrapped = tf.function(lambda *x: function(*x), autograph=False)
            kept.append(wrapped.get_concrete_function(*arguments))
        return kept[0]

    def run(*arguments: Any) -> Any:
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
            return (traced(_shelf_of(graph), arguments) if everywhere else function)(*arguments)
        if not traces:
            traces.append(traced(_shelf, arguments))
        return traces[0](*arguments)

    return run


def _new_shelf(*_: Hashable) -> Callable[..., list[Any]]:
    return functools.lru_cache(maxsize=_MOST_TRACES_OF_EACH)(lambda *_: [])


_shelf = functools.lru_cache(maxsize=_MOST_EQUATIONS)(_new_shelf)


def _shelf_of(graph: tf.Graph) -> Callable[..., Any]:
    """The graph holds it, as its traces hold the graph."""
    shelves = graph.get_collection_ref(("tfgrads", id(graph)))
    if not shelves:
        shelves.append(functools.cache(_new_shelf))
    return shelves[0]
