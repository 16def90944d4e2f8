"""What a solve leaves for a backward sweep: the times of its steps, and its events."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.loops import with_row
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._solvers.failures import Outcome

_MOST_RESERVED = 1 << 16


class Entry(NamedTuple):
    """A step, or an event, which takes no time. It ends where the next entry starts."""

    t: Any
    guard: Any  # −1 for a step.
    side: Any  # As in `Events.passage`.
    index: Any  # Of the first output that is not yet written.


class Path(NamedTuple):
    entries: Any  # A float64 matrix, or () if none are kept. Row `count` marks the end.
    kept: Any  # Checkpoints.
    count: tf.Tensor  # 0 after a failure.
    peak: tf.Tensor  # Of each entry of the state, as `Gauge.scale` has it.
    outcome: Outcome
    doubt: Outcome  # What stands against any derivative.

    def entry(self, k: tf.Tensor) -> Entry:
        t, guard, side, index = tf.unstack(tf.gather(self.entries, k))
        return Entry(t, tf.cast(guard, tf.int32), side, tf.cast(index, tf.int32))


def room_for_entries(most: Any) -> tf.Tensor:
    """A matrix with a row for each, or one that grows if `most` is out of all scale."""
    if is_compiling() or (isinstance(most, int) and most < _MOST_RESERVED):
        return tf.zeros([most + 1, len(Entry._fields)], tf.float64)
    rows = tf.zeros([1, len(Entry._fields)], tf.float64)
    return tf.compat.v1.placeholder_with_default(rows, [None, len(Entry._fields)])


def with_entry(entries: Any, k: tf.Tensor, entry: Entry) -> Any:
    if not tf.is_tensor(entries):
        return entries
    if entries.shape[0] is None and not is_compiling():
        is_full = k >= tf.shape(entries)[0]
        entries = tf.cond(is_full, lambda: tf.concat([entries, entries], 0), lambda: entries)
    return with_row(entries, k, tf.stack([tf.cast(x, tf.float64) for x in entry]))
