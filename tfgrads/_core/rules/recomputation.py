"""Checkpoints in a graph. The forward ops stay as they are, and a backward pass reads copies.

So the gradient is that of the plain function. No stateful op is copied, which keeps the noise
that was drawn and updates a variable once.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import effects, post_order
from tfgrads._core.rules.passes import Pass, innermost

# For each graph, by the name of an op, the innermost checkpoint that it stands in.
_BLOCKS: "weakref.WeakKeyDictionary[tf.Graph, dict[str, object]]" = weakref.WeakKeyDictionary()


def checkpoint(ops: Sequence[tf.Operation], results: Sequence[Any]) -> None:
    """Have backward passes compute these ops again, all but those that make the results."""
    block, kept = object(), {y.op for y in results if tf.is_symbolic_tensor(y)}
    graph = tf.compat.v1.get_default_graph()
    blocks = _BLOCKS.setdefault(graph, {})
    noise: set[tf.Operation] = set()
    for op in ops:
        makers = {x.op for x in op.inputs if x.op.type != "Const"}
        if _internals.is_seeded_by_attributes(op.type) or (makers and makers <= noise):
            noise.add(op)  # Of dropout's noise, only the mask then stays alive.
        elif makers and op not in kept and _may_run_again(op):
            blocks.setdefault(op.name, block)


@contextlib.contextmanager
def recomputing(here: Pass) -> Iterator[None]:
    """A block whose new ops read copies of what the pass's graph has checkpointed."""
    forward = here.body or here.graph
    if (
        tf.executing_eagerly()
        or forward not in _BLOCKS
        or (here.outer and here.outer.graph is here.graph)
    ):
        yield
        return
    with _internals.replacing_inputs(here.graph, _Copies(forward).of):
        yield


class _Copies:
    def __init__(self, forward: tf.Graph) -> None:
        self._forward, self._blocks = forward, _BLOCKS[forward]
        self._copies: dict[int, tf.Tensor] = {}
        self._zeros: dict[object, tf.Tensor] = {}

    def of(self, x: tf.Tensor) -> tf.Tensor:
        if not self._is_recomputed(x):
            return x
        block = self._blocks[x.op.name]
        is_due = lambda y: id(y) not in self._copies and self._is_recomputed(y, block)
        for op in post_order([x.op] * is_due(x), lambda op: [y.op for y in op.inputs if is_due(y)]):
            with _internals.stop_recording():
                inputs = [
                    y if self._is_recomputed(y, block) else self._late(y, block) for y in op.inputs
                ]
                copy = _internals.copy_of(op, [self.of(y) for y in inputs])
            for y, again in zip(op.outputs, copy.outputs, strict=True):
                self._copies[id(y)] = again
                same = lambda g: [g]
                _internals.record_operation(_internals.Author.COPY, [again], [y], same, same)
        return self._copies[id(x)]

    def _is_recomputed(self, x: Any, within: object = None) -> bool:
        is_own = tf.is_symbolic_tensor(x) and x.graph is self._forward
        block = self._blocks.get(x.op.name) if is_own else None
        if block is None or within not in (None, block):
            return False
        return id(x) in self._copies or not _internals.may_read_anew(x.op)

    def _late(self, x: tf.Tensor, block: object) -> tf.Tensor:
        """x, once the backward pass has come this far. A compiler would merge a plain copy."""
        here = innermost()
        g = here and here.latest
        is_number = x.dtype.is_floating or x.dtype.is_complex
        if g is None or not is_number or x.op.type in ("Const", "ReadVariableOp"):
            return x
        if block not in self._zeros:
            first = tf.math.real(tf.reshape(g, [-1])[:1])
            self._zeros[block] = tf.reduce_any((first > 1) & (first < 0))
        return tf.raw_ops.Sub(x=x, y=tf.cast(self._zeros[block], x.dtype))


def _may_run_again(op: tf.Operation) -> bool:
    """Integers stay, since XLA needs many of them as constants."""
    is_read = op.type in _internals.ONLY_READING
    return not (is_read or effects([op]) or all(y.dtype.is_integer for y in op.outputs))
