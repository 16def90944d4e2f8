"""One run of a rule, which gives each of its results a `Flow`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import NONE, Record
from tfgrads._core.rules import estimates
from tfgrads._core.rules.flow import (
    CURVATURE,
    DROPS,
    GRADIENTS,
    KINKED,
    LOGGED,
    ROOTED,
    SATURATED,
    UNKNOWN,
    VANISHES,
    Flow,
    Square,
    carried,
    carrying,
    facts_of,
    flow_of,
    for_the_function,
    is_marked,
    is_number,
    nan_where,
    whole,
)
from tfgrads._core.tensors.broadcasting import have_one_static_shape

Rule = Callable[..., Any]


class _Running(threading.local):
    passage: "Passage | None" = None


_running = _Running()


def current() -> "Passage | None":
    """The innermost rule that this thread is running."""
    return _running.passage


class Passage:
    """A rule and the flows of its upstream gradients. The rule's products add to its `facts`.

    Attributes:
        is_probe: the rule is running again, on probes.
        is_repeatable: it may do so. A user's rule may not, nor one with an effect.
        is_curvature: the op `is_slope`, a part of a graph's earlier backward pass. A gradient that
            met a pole is not finite and neither are its derivatives, so there is no accident to
            look for, unless a later function gave that gradient a zero.
        marks: for each probe, functions that say where the rule adds to that probe.
        ends: by an input's index, the facts as they were when its gradient was made.
    """

    def __init__(
        self,
        rule: Rule,
        upstream: Sequence[Any],
        record: Record,
        is_repeatable: bool = True,
        is_slope: bool = False,
    ) -> None:
        self.rule, self.upstream, self.record = rule, upstream, record
        self.flows = [flow_of(g) if isinstance(g, GRADIENTS) else None for g in upstream]
        self.is_curvature = is_slope and all(
            f.facts & CURVATURE or not f.facts & _OF_INFINITE for f in self.flows if f
        )
        if not self.is_curvature and facts_of(self.flows) & CURVATURE:
            pairs = zip(upstream, self.flows, strict=True)
            self.flows = [flow and for_the_function(g, flow) for g, flow in pairs]
        self._sources = list(filter(None, self.flows))
        self.facts = self.first_facts = facts_of(self._sources)
        self.is_probe, self.is_repeatable, self._assumed = False, is_repeatable, 0
        self._has_mask = False
        self.marks: dict[int, list[Callable[[], tf.Tensor]]] = {DROPS: [], KINKED: [], LOGGED: []}
        self.squares: dict[int, list[Square]] = {}
        self.ends: dict[int, int] = {}
        self._probed: dict[int, list[Any]] = {}

    def assume(self, has_products: bool, has_mask: bool = False) -> None:
        """Take from the record what the rule's own products will not tell."""
        record, self._has_mask = self.record, has_mask
        if record.mixes and len(self.flows) > 1:  # Its other outputs are for the backward pass.
            self.facts = self.first_facts = facts_of(self._sources[:1]) | self.facts & ~DROPS
        if has_mask or not (record.uses_all or (record.elementwise and not record.selects)):
            self.drop()
        is_linear = record.linear != NONE or record.selects or has_mask
        if not (is_linear or (record.elementwise and has_products)):
            self._assumed |= VANISHES if record.bounds else UNKNOWN & ~DROPS

    def keep_also(self, earlier: Flow) -> None:
        """Take a zero for an accident wherever an earlier pass kept its gradient of this op."""
        [own], [g] = self._sources, self.upstream
        if not own.facts & DROPS:
            return
        kept = lambda: nan_where(is_marked(own, DROPS) | is_marked(earlier, DROPS), g.dtype)
        compute = lambda fact: kept() if fact == DROPS else own.probe(fact)
        self.facts = self.first_facts = own.facts | VANISHES
        self._sources = [Flow(g, self.facts, compute, [own])]
        self.flows = [*self._sources]

    @property
    def selects(self) -> bool:
        return bool(self._assumed & DROPS)

    def drop(self) -> None:
        """Note that the rule itself selects."""
        self._assumed |= DROPS

    def run(self) -> Any:
        """The rule's results, each with its flow."""
        results = self.call(self.upstream)
        self.give(results)
        return results

    def call(self, upstream: Sequence[Any]) -> Any:
        outer, _running.passage = _running.passage, self
        try:
            return self.rule(*upstream)
        finally:
            _running.passage = outer

    def give(self, results: Any) -> None:
        record = self.record
        keeps_kinks = record.elementwise or record.selects or record.linear != NONE
        added, kept = self._assumed | CURVATURE * self.is_curvature, ~0 if keeps_kinks else ~KINKED
        is_after_root = record.mixes and self.first_facts & KINKED and self.first_facts & ROOTED
        for source in self._sources:  # An op may hand its gradient on as it is.
            source.squares = ()
        for index, g in enumerate(listed(results)):
            if not isinstance(g, GRADIENTS) or id(g) in map(id, self.upstream):
                continue
            if _internals.is_made_as_zeros(g):  # With no flow, all its zeros are dropped.
                continue
            if self.is_repeatable or not carried(g):  # Or a pass within the rule made it.
                facts = (self.ends.get(index, self.facts) | added) & kept
                if facts & LOGGED and (added & LOGGED or not keeps_kinks):
                    facts &= ~SATURATED  # Its own probe could not tell the two apart.
                flow = self._flow(g, index, facts)
                if is_after_root:
                    flow = estimates.with_mixed_kinks(g, flow, *self._given()[0])
                flow.squares = self.squares.get(index, ())
                carrying(g, flow)
        if tf.executing_eagerly():
            self.upstream = ()  # The flows would keep every gradient of the pass alive.

    def flow_of(self, g: tf.Tensor) -> Flow:
        """The flow of a tensor that the rule has made from its upstream gradients."""
        for flow, given in zip(self.flows, self.upstream, strict=False):
            if flow and (g is given or (self.record.elementwise and len(self.flows) == 1)):
                return flow
        return carried(g) or estimates.by_zeros(g, self.facts, self._given())

    def _given(self) -> estimates.Given:
        pairs = zip(self.upstream, self.flows, strict=False)
        return [(u, flow) for u, flow in pairs if flow and is_number(u)]

    def _flow(self, g: Any, index: int, facts: int) -> Flow:
        if not facts & (DROPS | KINKED):
            return whole(g, facts)
        if not self.is_repeatable:  # One that keeps the shape is taken to act element by element.
            twins = [flow for u, flow in self._given() if _match(u, g)]
            return estimates.by_zeros(g, facts, self._given(), twins)
        if self._keeps_places(g):
            return Flow(g, facts, self._from_upstream, self._sources)
        again, is_eager = functools.partial(self._again, index), tf.executing_eagerly()
        if self._has_mask:  # A mask of 0 would not stop the probe's NaN.
            return estimates.by_zeros(g, facts, self._given(), within=again if is_eager else None)
        if self.record.costly and not is_eager:
            if self.selects:
                return estimates.by_zeros(g, facts, self._given())
            if flow := estimates.by_rows(g, facts, *self._given()[0]):
                return flow
        return Flow(g, facts, again, self._sources)

    def _keeps_places(self, g: Any) -> bool:
        if self.selects or not self.record.elementwise or len(self.upstream) != 1:
            return False
        [given] = self.upstream
        return _match(g, given) and g.dtype == given.dtype

    def _from_upstream(self, fact: int) -> Any:
        return self._upstream_probes(fact)[0]

    def _upstream_probes(self, fact: int) -> list[Any]:
        if self.marks.get(fact):
            marks = [mark() for mark in self.marks[fact]]
            marks += [is_marked(self._sources[0], fact)] if self.first_facts & fact else []
            return [nan_where(functools.reduce(tf.logical_or, marks), self._sources[0].dtype)]
        return [flow and flow.probe(fact) for flow in self.flows]

    def _again(self, index: int, fact: int) -> Any:
        if fact not in self._probed:
            probes, self.is_probe = self._upstream_probes(fact), True
            self._probed[fact] = listed(self.call(probes))
        return self._probed[fact][index]


_OF_INFINITE = SATURATED | LOGGED


def in_input(index: int, partial: Rule, upstream: Sequence[Any]) -> Any:
    """Run one partial of a rule. What becomes of an infinite input depends on that one alone."""
    if (here := current()) is None or here.is_probe:
        return partial(*upstream)
    here.facts = here.facts & ~_OF_INFINITE | here.first_facts & _OF_INFINITE
    g = partial(*upstream)
    here.ends[index] = here.facts
    return g


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _match(x: Any, y: Any) -> bool:
    is_dense = isinstance(x, tf.Tensor) and isinstance(y, tf.Tensor)
    return is_dense and have_one_static_shape(x, y)
