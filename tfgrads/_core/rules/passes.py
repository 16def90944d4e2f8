"""A backward pass, and what it tells a rule: which factors are masks, and how strict to be."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import Record, record_of
from tfgrads._core.ops.steps import functions_in, runs_functions, with_bodies
from tfgrads._core.rules import masks
from tfgrads._core.rules.dependence import (
    Dependence,
    has_met_its_poles,
    identities,
    note_pass,
)
from tfgrads._core.rules.flow import (
    DROPS,
    Flow,
    carried,
    carrying,
    is_number,
    joined,
)
from tfgrads._core.rules.passage import Passage, Rule, current
from tfgrads._core.rules.provenance import has_pole


class Pass:
    """One call of `tape.gradient` or `tf.gradients`, or the backward pass of a function's body.

    Attributes:
        graph: where it builds. Forward mode calls backward functions in others, with no pass.
        body: the function, branch or loop body that it differentiates, if any.
        transposes: it differentiates a linear map, whose fixed factors are slopes and not masks.
        dependence: on the sources, where no tape says what is differentiated.
        fixed: the inputs that it does not differentiate, of the control flow whose rule is running.
        reads: the facts that its upstream gradients must bring across.
        latest: in a graph, the dense gradient that a rule was handed last.
    """

    def __init__(self, sources: Sequence[Any], targets: Sequence[Any], body: Any) -> None:
        self.outer, self.body = _state.innermost, body
        self._sources, self._targets = sources, targets
        self.graph = tf.compat.v1.get_default_graph()
        self.transposes = _state.transposes or _internals.is_tracing_forward_mode()
        self.dependence: Dependence | None = None
        self.is_mirrored = _state.is_mirrored and not (self.outer or body)
        self.reads = 0
        self.latest: tf.Tensor | None = None
        self.fixed: Collection[int] = ()
        self.lists: set[Flow] = set()

    def note(self, fact: int) -> None:
        self.reads |= fact

    def reach(self, upstream: Sequence[Any]) -> None:
        own = (g for g in upstream if tf.is_symbolic_tensor(g) and g.graph is self.graph)
        self.latest = next(filter(is_number, own), self.latest)

    @functools.cached_property
    def sources(self) -> set[int]:
        return identities(self._sources, self.body or self.graph)

    @functools.cached_property
    def is_strict(self) -> bool:
        """Whether it looks for accidents among the ops of earlier passes too.

        Each order would double the cost of that. From the third on, a pole is loud wherever
        the first pass met it.
        """
        graph = self.body or self.graph
        return not (self.is_mirrored or has_met_its_poles(self.sources, self._targets, graph))

    @functools.cached_property
    def has_inner_pole(self) -> bool:
        """Whether a branch or a loop has a pole, in the graph that is being differentiated."""
        if self.is_mirrored:
            return False
        graph = self.body or self.graph
        flow_ops = filter(_may_hold_a_loop, graph.get_operations())
        bodies = (f.graph.get_operations() for op in flow_ops for f in functions_in(op))
        is_own = any(has_pole(op) for ops in bodies for op in with_bodies(ops))
        return is_own or bool(self.body and self.outer and self.outer.has_inner_pole)


class _State(threading.local):
    innermost: Pass | None = None
    transposes = False
    is_mirrored = False


_state = _State()


@contextlib.contextmanager
def backward_pass(
    sources: Sequence[Any] = (), targets: Sequence[Any] = (), body: Any = None
) -> Iterator[Pass]:
    """A block in which gradients keep their flows from one inner pass to the next."""
    here = Pass(sources, targets, body)
    _state.innermost, _state.transposes = here, False
    try:
        yield here
        if not (tf.executing_eagerly() or body or here.transposes):
            note_pass(here.sources, here.graph)
    finally:
        _state.innermost, _state.transposes = here.outer, False
        here.outer = None


def innermost() -> Pass | None:
    return _state.innermost


def transposed(run: Callable[[], Any]) -> Any:
    """`run()`, whose first pass transposes a linear map."""
    _state.transposes = True
    try:
        return run()
    finally:
        _state.transposes = False


@contextlib.contextmanager
def mirrored() -> Iterator[None]:
    """For the rows of a Hessian whose caller makes each entry as loud as its mirror image.

    The row of a gradient that met a pole is loud, so no pass need look for accidents in its column.
    """
    _state.is_mirrored = True
    try:
        yield
    finally:
        _state.is_mirrored = False


def summed(add: Callable[[Sequence[Any]], Any], shares: Sequence[Any]) -> Any:
    total = add(shares)
    return carrying(total, joined(total, shares)) if any(map(carried, shares)) else total


def describing(record: Record | None) -> Callable[[Rule, Sequence[Any]], Any]:
    """How to run the rule of a primitive that is being made. With no record it never runs twice."""
    maker = current()
    is_of_dropped = record is None and maker is not None and bool(maker.facts & DROPS)

    def run(rule: Rule, upstream: Sequence[Any]) -> Any:
        here = _state.innermost
        if here is None or (is_of_dropped and not here.transposes):  # That gradient's zeros select.
            return rule(*upstream)
        passage = Passage(rule, upstream, record or record_of(""), record is not None)
        passage.assume(has_products=True)
        return passage.run()

    return run


def is_mask(factor: tf.Tensor, other: tf.Tensor, is_wanted: bool) -> bool:
    """Whether the zeros of a product's factor select, because it is not differentiated."""
    here = _state.innermost
    if here is None or here.transposes:
        return masks.is_mask(factor)
    is_fixed = here.dependence is not None and here.dependence.is_fixed(factor, other)
    return is_fixed or not is_wanted or masks.is_mask(factor)


def is_transposing() -> bool:
    """Whether a product's fixed factor is a slope, and may have poles."""
    return _state.innermost is None or _state.innermost.transposes


@functools.cache
def is_control_flow(op_type: str) -> bool:
    return op_type.removeprefix("Stateless") in ("If", "Case", "While")


def _may_hold_a_loop(op: tf.Operation) -> bool:
    """Or a branch. Nested tapes put a loop in a call, which then takes its tensor lists."""
    takes_lists = runs_functions(op.type) and any(x.dtype == tf.variant for x in op.inputs)
    return takes_lists or is_control_flow(op.type)
