"""The log probability of a model, some of whose values are split across replicas."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._calls.callbacks import calls_user_code, require_callable, with_autograph
from tfgrads._calls.structures import entries_for, packed, paths
from tfgrads._internals import nest
from tfgrads.distribute._collectives import pbroadcast, psum


@calls_user_code
def sharded_log_prob_parts(fn: Callable[[Any], Any], sharded: Any) -> Callable[[Any], Any]:
    """Make `fn` give each replica the single-machine model's parts, and their gradients.

    Args:
        fn: maps a structure of values to the same structure of log probabilities. The part for a
            split value covers this replica's share of it. It may be called twice for each result.
        sharded: that structure, with True for each value that is split across the replicas.
    """
    require_callable(fn, "fn")
    flags = tf.nest.flatten(sharded)
    for name, flag in zip(paths(sharded, "sharded"), flags, strict=True):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {flag!r:.60}")

    def separated(structure: Any, name: str) -> dict[bool, tuple[Any, ...]]:
        pairs = list(zip(flags, entries_for(sharded, structure, name, "sharded"), strict=True))
        return {kind: tuple(x for flag, x in pairs if flag == kind) for kind in (False, True)}

    def merged(like: Any, shared: Sequence[Any], split: Sequence[Any]) -> Any:
        """The containers of `like`, down to the depth of `sharded`, around these items."""
        ends = {id(x) for x in nest.flatten_up_to(sharded, like, check_types=False)}
        outline = nest.get_traverse_shallow_structure(lambda x: id(x) not in ends, like)
        sources = {False: iter(shared), True: iter(split)}
        return packed(outline, [next(sources[bool(flag)]) for flag in flags])

    @calls_user_code
    def log_prob_parts(values: Any) -> Any:
        call, given = with_autograph(fn), separated(values, "values")
        result = call(values)
        parts = separated(result, "fn(values)")
        if tf.distribute.has_strategy() and any(flags) and not all(flags):
            # A shared value's gradient sums the split parts over replicas, but not the shared ones.
            spread = merged(values, pbroadcast(given[False]), given[True])
            parts[True] = separated(call(spread), "fn(values)")[True]
        return merged(result, parts[False], psum(parts[True]))

    return log_prob_parts
