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
from tfgrads._core.rules.flow import is_number
from tfgrads._core.rules.passes import Pass, innermost

# For each graph, the checkpoint that recomputes an op's results, by its name. A tensor that has an
# entry of its own, as a checkpoint's results do, goes by that.
_BLOCKS: "weakref.WeakKeyDictionary[tf.Graph, dict[str, object]]" = weakref.WeakKeyDictionary()


def checkpoint(ops: Sequence[tf.Operation], results: Sequence[Any]) -> None:
    """Have backward passes compute the tensors of these ops again, all but the results."""
    block, blocks = object(), _BLOCKS.setdefault(tf.compat.v1.get_default_graph(), {})
    noise: set[tf.Operation] = set()
    for op in ops:
        makers = {x.op for x in op.inputs if x.op.type != "Const"}
        if _internals.is_seeded_by_attributes(op.type) or (makers and makers <= noise):
            noise.add(op)  # Of dropout's noise, only the mask then stays alive.
        elif makers and _may_run_again(op):
            blocks.setdefault(op.name, block)
            blocks.update((y.name, block) for y in op.outputs if blocks.get(y.name, block) is None)
    made = set(ops)
    blocks.update((y.name, None) for y in results if tf.is_symbolic_tensor(y) and y.op in made)


@contextlib.contextmanager
def recomputing(here: Pass) -> Iterator[None]:
    """A block whose new ops read copies of what the pass's graph has checkpointed."""
    forward = here.body or here.graph
    is_nested = here.outer is not None and here.outer.graph is here.graph  # It shares those copies.
    if tf.executing_eagerly() or forward not in _BLOCKS or is_nested:
        yield
        return
    with _internals.replacing_inputs(here.graph, _Copies(forward).of):
        yield


class _Copies:
    def __init__(self, forward: tf.Graph) -> None:
        self._forward, self._blocks = forward, _BLOCKS[forward]
        self._copies: dict[int, tf.Tensor] = {}
        self._taped: set[int] = set()
        self._gates: dict[object, list[tf.Tensor]] = {}

    def of(self, x: tf.Tensor) -> tf.Tensor:
        block = self._block_of(x)
        if block is None:
            return x
        is_due = lambda y: id(y) not in self._copies and self._block_of(y) is block
        for op in post_order([x.op] * is_due(x), lambda op: [y.op for y in op.inputs if is_due(y)]):
            self._copies.update(
                zip(map(id, op.outputs), self._copy(op, block).outputs, strict=True)
            )
        same = lambda g: [g]
        if id(x) not in self._taped and _internals.could_possibly_record():
            self._taped.add(id(x))
            _internals.record_operation(
                _internals.Author.COPY, [self._copies[id(x)]], [x], same, same
            )
        return self._copies[id(x)]

    def _block_of(self, x: Any) -> object:
        if not (tf.is_symbolic_tensor(x) and x.graph is self._forward):
            return None
        block = self._blocks.get(x.name, self._blocks.get(x.op.name))
        return None if block is None or _internals.may_read_anew(x.op) else block

    def _copy(self, op: tf.Operation, block: object) -> tf.Operation:
        """One that waits for the backward pass. XLA heeds only an input, and would merge equals."""
        with _internals.stop_recording():
            never = self._gates[block] = self._gates.get(block) or _gate()

            def late(x: tf.Tensor) -> tf.Tensor:
                is_idle = x.op.type in ("Const", "ReadVariableOp") or not is_number(x)
                if is_idle or not never or self._block_of(x) is block:
                    return self.of(x)
                return tf.raw_ops.Sub(x=x, y=tf.cast(never[0], x.dtype))

            inputs = list(map(late, op.inputs))
            with tf.control_dependencies(never):
                return _internals.copy_of(op, inputs)


def _gate() -> list[tf.Tensor]:
    """False, once the backward pass has come this far; nothing if it has yet to start."""
    here = innermost()
    if here is None or here.latest is None:
        return []
    first = tf.math.real(tf.reshape(here.latest, [-1])[:1])
    return [tf.reduce_any((first > 1) & (first < 0))]


def _may_run_again(op: tf.Operation) -> bool:
    """Integers stay, since XLA needs many of them as constants."""
    is_read = op.type in _internals.ONLY_READING
    return not (is_read or effects([op]) or all(y.dtype.is_integer for y in op.outputs))
