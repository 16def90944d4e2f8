"""What a pass differentiates in a graph: which factors are masks, and which poles it meets."""

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import NONE, record_of
from tfgrads._core.ops.steps import post_order, runs_functions
from tfgrads._core.rules.flow import is_number
from tfgrads._core.rules.provenance import has_pole

# For each function, the places of the inputs that no call has differentiated.
_never_followed: "weakref.WeakKeyDictionary[tf.Graph, list[int]]" = weakref.WeakKeyDictionary()
# For each graph, the identities of the sources of its passes so far.
_differentiated: "weakref.WeakKeyDictionary[tf.Graph, set[int]]" = weakref.WeakKeyDictionary()


def note_pass(sources: set[int], graph: tf.Graph) -> None:
    _differentiated.setdefault(graph, set()).update(sources)


def has_met_its_poles(sources: set[int], targets: Sequence[Any], graph: tf.Graph) -> bool:
    """Whether the targets hold a second derivative, and no pole before them is new to this pass."""
    ends = [y.op for y in targets if tf.is_symbolic_tensor(y)]
    ops = list(post_order(ends, lambda op: (x.op for x in op.inputs)))
    if max(map(_internals.order_of, ops), default=0) < 2:
        return False
    now, before = Dependence(sources), Dependence(_differentiated.get(graph, set()))
    poles = (op for op in ops if not _internals.is_from_backward_pass(op) and has_pole(op))
    return all(now.is_still(x) or not before.is_still(x) for op in poles for x in op.inputs)


def identities(sources: Sequence[Any], graph: tf.Graph) -> set[int]:
    """Of the tensors that stand for the sources in a graph, which may have captured them."""
    sources = [getattr(x, "handle", x) for x in sources]
    found = set(map(id, sources))
    if all(getattr(x, "graph", None) is graph for x in sources):
        return found
    is_source = lambda outer: id(outer) in found or tf.is_symbolic_tensor(outer)
    return found | {id(x) for outer, x in getattr(graph, "captures", ()) if is_source(outer)}


def note_call(function: Any, inputs: Sequence[Any], is_users: bool) -> None:
    """A function's backward pass is traced again if what it took for a mask is followed later."""
    graph, is_recorded = function.graph, _internals.could_possibly_record()
    if tf.executing_eagerly() and not is_recorded:
        return

    def is_idle(x: Any) -> bool:
        may_be_source = tf.is_symbolic_tensor(x) and not is_recorded and x.op.type != "Const"
        return is_number(x) and not (may_be_source or _internals.is_followed([x]))

    before = _never_followed.get(graph, range(len(inputs)) if is_users else ())
    idle = [i for i in before if is_idle(inputs[i])]
    if len(idle) < len(_never_followed.get(graph, ())):
        _internals.forget_backward_functions(function)
    _never_followed[graph] = idle


def idle_inputs(body: Any, fixed: Collection[int], is_loop: bool) -> list[tf.Tensor]:
    """Of a function, or of control flow whose op does not differentiate the inputs `fixed`."""
    if not is_loop:  # A conditional's first input chooses the branch.
        return [body.inputs[i] for i in _never_followed.get(body, [i - 1 for i in fixed if i])]
    return [body.inputs[i] for i in fixed if _original(body.outputs[i]) is body.inputs[i]]


def _original(y: tf.Tensor) -> tf.Tensor:
    return _original(y.op.inputs[0]) if y.op.type == "Identity" else y


class Dependence:
    """On the sources of one pass, which may be the inputs of a function's `body`."""

    def __init__(self, sources: set[int], body: Any = None) -> None:
        self._sources, self._body = sources, body
        self._reached: dict[int, tuple[frozenset[int], bool]] = {}

    def is_still(self, x: tf.Tensor) -> bool:
        return not self._reach(x)[0]

    def is_fixed(self, factor: tf.Tensor, other: tf.Tensor) -> bool:
        """Whether the factor depends on no source, or may be taken not to.

        A body's input that only multiplies something else may drop that where it is 0: its own
        gradient stays loud if the two meet at a pole.
        """
        if not tf.is_symbolic_tensor(factor):
            return False
        own, is_plain = self._reach(factor)
        if not (own and self._body and is_plain):
            return not own
        others, is_other_plain = self._reach(other)
        return own.isdisjoint(others) and not is_other_plain

    @functools.cached_property
    def _frozen(self) -> set[int]:
        """A body's arguments that are variables which no one trains."""
        captures = self._body.captures if self._body else ()
        trained = {id(x.handle) for x in getattr(self._body, "trainable_variables", ())}
        is_frozen = lambda x: not tf.is_symbolic_tensor(x) and id(x) not in trained
        return {id(inner) for outer, inner in captures if is_frozen(outer)}

    def _reach(self, x: tf.Tensor) -> tuple[frozenset[int], bool]:
        """The sources that x depends on, and whether it is linear in them, and no weight."""
        operands = lambda y: () if id(y) in self._reached else self._operands(y)
        for y in post_order([x], operands):
            if id(y) in self._reached:
                continue
            found = [self._reached[id(z)] for z in self._operands(y)]
            own = frozenset().union({id(y)} & self._sources, *(s for s, _ in found))
            moving = [is_plain for sources, is_plain in found if sources]
            record = record_of(y.op.type)
            is_scaling = record.factors and len(moving) == 1
            is_linear = record.linear != NONE or record.gives or is_scaling
            is_weight = y.dtype == tf.resource and id(y) not in self._frozen
            is_plain = not is_weight and (not moving or (all(moving) and bool(is_linear)))
            self._reached[id(y)] = own, is_plain
        return self._reached[id(x)]

    def _operands(self, y: tf.Tensor) -> Sequence[tf.Tensor]:
        is_cut = y.dtype.is_integer or y.dtype.is_bool or _internals.has_no_gradient(y.op)
        is_cut = is_cut and not (y.dtype.is_floating and runs_functions(y.op.type))
        return () if is_cut or y.op.type == "NextIteration" else y.op.inputs
