"""The search through a loop: turn by turn while it is known to go on, then to a fixed point."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from tfgrads._core.control.bodies import Control, closure, values
from tfgrads._transforms.sparsity import patterns
from tfgrads._transforms.sparsity.facts import Fact, Items, joined
from tfgrads._transforms.sparsity.patterns import Pattern

# Gives some results of a graph from its arguments.
Function = Callable[[Any, Sequence[Any], Sequence[Any]], list[Any]]
State = dict[int, Any]
# After so many turns, a loop may skip the rest or take a pattern that still grows to its limit.
_PATIENCE = 32
_PATIENCE_FOR_A_COUNT = 2**14  # A backward loop needs the number of turns, which skipping loses.


def through_loop(
    control: Control, operands: list[Any], live: Sequence[int], function: Function, width: int
) -> list[Any]:
    condition, body = control.graphs
    needed = closure(live, control.reach(values).__getitem__)
    state = {i: operands[i] for i in sorted(needed) if not control.is_invariant(i)}
    arguments = lambda state: [state.get(i, x) for i, x in enumerate(operands)]

    def turn(state: State) -> State:
        results = function(body, arguments(state), [body.outputs[i] for i in state])
        return dict(zip(state, results, strict=True))

    def widened(state: State) -> State:
        return {i: _without_lengths(joined(state[i], y)) for i, y in turn(state).items()}

    def measure(state: State, with_values: bool = True) -> list[Any]:
        return [_measure(x, width, with_values) for x in state.values()]

    is_counted = any(control.outputs[i].dtype.is_integer for i in live if i in state)
    patience = _PATIENCE_FOR_A_COUNT if is_counted else _PATIENCE
    for count in itertools.count():
        goes_on = function(condition, arguments(state), condition.outputs)[0].value
        if goes_on is None or not state:
            break
        if not np.all(goes_on):
            return arguments(state)
        # If turns add nothing whatever the counters are, their number does not matter.
        may_skip = count == patience and not any(isinstance(x, Items) for x in state.values())
        if may_skip and measure(widened(widened(state)), False) == measure(state, False):
            break
        state = turn(state)
    for count in itertools.count():
        before, state = state, widened(state)
        if measure(state) == measure(before):
            break
        if count > _PATIENCE:
            state = {i: _closed(x, width) for i, x in state.items()}
    return arguments(state)


def _without_lengths(x: Any) -> Any:
    return Items(None, _without_lengths(x.pooled)) if isinstance(x, Items) else x


def _measure(x: Any, width: int, with_values: bool) -> Any:
    """Joining only widens, so two states that measure the same are the same."""
    if not isinstance(x, Fact):
        return x and (x.elements is None, _measure(x.each, width, with_values))
    count = x.pattern.matrix(width).nnz if x.pattern else 0
    support = None if x.support is None else np.count_nonzero(x.support)
    return x.shape, count, support, with_values and x.value is None


def _closed(x: Any, width: int) -> Any:
    """Each element depends on all the inputs that it is connected to, through other elements."""
    if isinstance(x, Items):
        return Items(None, _closed(x.each, width))
    if x is None or x.pattern is None:
        return x and Fact(x.shape)
    matrix = x.pattern.matrix(width)
    graph = sparse.bmat(
        [[patterns.empty(x.height, x.height), matrix], [None, patterns.empty(width, width)]]
    )
    count, labels = csgraph.connected_components(graph, directed=False)
    members = patterns.entries(np.arange(len(labels)), labels, (len(labels), count))
    blocks = patterns.product(members[: x.height], members[x.height :].T.tocsr())
    return dataclasses.replace(x, support=None, pattern=Pattern.of(blocks))
