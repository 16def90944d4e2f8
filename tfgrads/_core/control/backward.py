"""The gradient of a loop: another loop, which runs each turn again from the state that it had.

Only that state is kept, and no tensor in between. What a turn reads of a list or of a large tensor
gets its gradient added in place, so that time and memory grow as the number of turns does.
"""

import functools
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.control import lists
from tfgrads._core.control.bodies import Control
from tfgrads._core.control.gradients import ByPlace, active, filled, run_again, through
from tfgrads._core.control.rebuilding import as_lowered, looped
from tfgrads._core.control.replay import Known, Replay, read_variable
from tfgrads._core.control.state import at_home, will_compile
from tfgrads._core.control.turns import GET, turn_of
from tfgrads._core.ops.steps import may_vary
from tfgrads._core.tensors.sparse import as_index

_MOST_RESERVED = 2**16  # A longer list grows as it is written, since a loop may end far sooner.


def can_keep_turns(loop: _internals.Unbuilt) -> bool:
    """XLA must know how long a list can get."""
    is_unbounded = will_compile() and tf.get_static_value(loop.inputs[1]) == -1
    return not (is_unbounded and turn_of(loop.graphs[-1]).missing)


def keep_turns(loop: _internals.Unbuilt) -> None:
    """Have a loop keep what its backward pass needs."""
    assert loop.carry is not None
    body, most = loop.graphs[-1], loop.inputs[1]
    known = tf.get_static_value(most)
    grows = not will_compile() and (known is None or not 0 <= known <= _MOST_RESERVED)
    for x in turn_of(body).missing:
        count = 0 if grows else tf.cast(most, tf.int32)
        store = lambda elements, x=x: lists.with_turn(elements, body.inputs[0], x, grows)
        loop.carry(lists.reserved(count, x), store)


def of_loop(control: Control, upstream: ByPlace, wanted: Collection[int]) -> ByPlace:
    if not turn_of(control.graphs[-1]).missing:
        return _Backward(control, upstream, wanted).gradients()
    _, pullback = run_again(control, upstream, wanted)
    return pullback(upstream)


class _Backward:
    def __init__(self, control: Control, upstream: ByPlace, wanted: Collection[int]) -> None:
        self._control, self._upstream, self._wanted = control, upstream, wanted
        self._body = control.graphs[-1]
        self._turn = turn = turn_of(self._body)
        moving = sorted(active(control, upstream, wanted))
        self._fixed = [i for i in moving if i in turn.picks]
        self._lists = [i for i in moving if i in turn.lists]
        self._states = [i for i in moving if i not in turn.picks and i not in turn.lists]

    def gradients(self) -> ByPlace:
        control, upstream = self._control, self._upstream
        start = {0: [control.outputs[0]]}
        start |= {i: [self._zeros(i, control.operands[i])] for i in self._fixed}
        for i in (*self._states, *self._lists):
            start[i] = [upstream[i] if i in upstream else self._zeros(i, control.outputs[i])]
        holds, like = lambda now: now[0][0] > 0, self._body.inputs.__getitem__
        with as_lowered(control):
            end = looped(control, holds, self._step, start, like, control.operands[1])
        found = {i: end[i][0] for i in self._wanted if i in end}
        for i, g in found.items():
            if i in self._fixed and i in upstream:
                found[i] = tf.add_n([g, upstream[i]])
            elif i in self._lists and any(map(lists.grows, self._turn.lists[i].writes)):
                size = lists.length(control.operands[i])
                found[i] = tf.raw_ops.TensorListResize(input_handle=g, size=size)
        return found

    def _counter(self, place: int, turns: tf.Tensor) -> tf.Tensor:
        """After so many turns, in a form that shows it to be a counter again where it can."""
        start, step = self._control.operands[place], self._turn.counters[place]
        grown = tf.cast(turns, start.dtype)
        if step != 1:
            grown = tf.multiply(grown, tf.cast(tf.constant(step, tf.int64), start.dtype))
        known = tf.get_static_value(start) if place else 0
        return grown if known == 0 else tf.add(grown, start if known is None else known)

    def _zeros(self, place: int, x: tf.Tensor) -> tf.Tensor:
        if place in self._turn.lists:
            return lists.zeros_for(x, self._turn.lists[place].writes[0].inputs[2])
        if x.dtype == tf.variant and (picks := self._turn.picks.get(place)):
            return lists.zeros_for(x, picks[0].outputs[0])
        return tf.zeros_like(x)

    def _step(self, now: dict[int, list[tf.Tensor]]) -> Any:
        turn, body = self._turn, self._body
        state = {i: x for i, [x] in now.items()}
        state[0] = tf.subtract(state[0], 1)
        arguments, instead, picked = self._recalled(state)
        whole = [i for i in self._fixed if not turn.is_only_picked(i)]
        for i in (*self._states, *whole):
            arguments[i] = tf.identity(arguments[i])
        writes = [(i, op) for i in self._lists for op in reversed(turn.lists[i].writes)]
        ends = [body.outputs[i] for i in self._states]
        asked = [x for _, op in writes for x in op.inputs[1:]]
        with at_home(stores=True):
            found = Replay(instead=instead).run(body, arguments, [*ends, *asked])
        targets, upstream = found[: len(ends)], [state[i] for i in self._states]
        indices, items = found[len(ends) :: 2], found[len(ends) + 1 :: 2]
        for (i, _), index, x in zip(writes, indices, items, strict=True):
            targets.append(x)
            upstream.append(g := lists.item_or_zeros(state[i], index, x))
            access = turn.lists[i]
            if i in self._wanted or access.reads or not turn.fresh_index(access.writes):
                state[i] = lists.with_item(state[i], index, tf.raw_ops.ZerosLike(x=g))
        sources = [arguments[i] for i in (*self._states, *whole)]
        listed = range(len(sources), len(sources) + len(picked))
        sources += [y for *_, y in picked]
        gradients = iter(through(body, targets, sources, upstream, len(ends), listed))
        for i in self._states:
            state[i] = filled(next(gradients), arguments[i])
        with _internals.backward_scope():
            for i, g in zip(whole, gradients, strict=False):
                state[i] = lists.added(state[i], g)
            for (i, op, index, y), g in zip(picked, gradients, strict=True):
                if g is not None:
                    state[i] = self._added_at(i, op, state[i], index, filled(g, y))
        return {i: [x] for i, x in state.items()}

    def _recalled(self, state: ByPlace) -> tuple[list[Any], dict[Any, Any], list[Any]]:
        """A turn's arguments, what stands in for some ops, and a list that will note the reads."""
        turn, control = self._turn, self._control
        arguments = [None if i in turn.lists else x for i, x in enumerate(control.operands)]
        for i in turn.counters:
            arguments[i] = self._counter(i, state[0])
        picked: list[Any] = []

        def stored(x: tf.Tensor) -> tf.Tensor:
            place, counter, offset = turn.stores[id(x)]
            index = tf.add(arguments[counter], offset) if offset else arguments[counter]
            return lists.item(control.outputs[place], index, x)

        def read(place: int, op: tf.Operation, operands: list[Any], known: Known) -> tf.Tensor:
            """Its gradient belongs to the latest write at its index, if this turn had one."""
            picked.append((place, op, operands[1], y := stored(op.outputs[0])))
            for write in turn.lists[place].reads[op]:
                index, x = (known[id(z)] for z in write.inputs[1:])
                y = tf.raw_ops.Select(condition=tf.equal(index, operands[1]), x=x, y=y)
            return y

        def pick(place: int, op: tf.Operation, operands: list[Any], _: Known) -> tf.Tensor:
            """From the tensor itself, and not from the copy whose gradient is dense."""
            operands = [control.operands[place], *operands[1:]]
            if op.type in _internals.ONLY_READING:
                y = read_variable(op, *operands)
            else:
                [y] = _internals.copy_of(op, operands).outputs
            picked.append((place, op, operands[1], y))
            return y

        instead = {}
        places = {id(x): i for i, x in enumerate(self._body.inputs)}
        for x in turn.kept:
            if id(x) in places:
                arguments[places[id(x)]] = stored(x)
            else:
                instead[x.op] = lambda *_, op=x.op: list(map(stored, op.outputs))
        for i in self._lists:
            reads = (op for op in turn.lists[i].reads if op.type == GET and may_vary(op.outputs[0]))
            instead |= {op: functools.partial(read, i, op) for op in reads}
        for i in self._fixed:
            instead |= {op: functools.partial(pick, i, op) for op in turn.picks[i]}
        return arguments, instead, picked

    def _added_at(self, place: int, op: tf.Operation, total: Any, index: Any, g: Any) -> tf.Tensor:
        if op.type == GET:
            turn = self._turn
            is_first = place in turn.picks and turn.is_only_picked(place)
            if not (is_first and turn.fresh_index(turn.picks[place])):
                g = tf.add(lists.item_or_zeros(total, index, g), g)
            return lists.with_item(total, index, g)
        index = as_index(index)
        if op.type == "StridedSlice":
            index = tf.math.floormod(index, tf.shape(total, index.dtype)[0])
        elif not op.type.endswith("Nd"):
            index = tf.expand_dims(index, -1)
        return lists.added_at(total, index, g)
