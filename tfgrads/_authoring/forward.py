"""`custom_jvp`: a rule for forward mode, from which reverse mode follows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._authoring import call
from tfgrads._authoring.reverse import link_by_transposing
from tfgrads._calls.callbacks import calls_user_code, require_callable, with_autograph
from tfgrads._calls.structures import dense, packed, paths, to_tensors
from tfgrads._calls.trace import Transposed
from tfgrads._core.primitives.attach import link
from tfgrads._internals import with_closures_reachable, without_weak_type

Rule = Callable[[tuple[Any, ...], tuple[Any, ...]], tuple[Any, Any]]


def custom_jvp(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `f`, then give it `f.defjvp(rule)`, where `rule(primals, tangents)` returns
    `(output, tangent)`.

    `primals` has an entry for each parameter of `f`, however it is called. The tangent must be
    linear in `tangents`: reverse mode transposes it. Higher orders differentiate the rule, which
    may call `f`.
    """
    require_callable(f)
    rules: list[Rule] = []

    @calls_user_code
    @functools.wraps(f)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        if not rules:
            raise ValueError(
                f"{call.name_of(f)} has no rule yet: call {call.name_of(f)}.defjvp(rule) first"
            )
        return _Call(f, rules[0], args, kwargs).linked()

    def defjvp(rule: Rule) -> Rule:
        """Set `rule(primals, tangents) -> (output, tangent)`. Also works as a decorator."""
        if not callable(rule):
            raise TypeError(f"rule must be a function (primals, tangents), got {rule!r:.60}")
        rules[:] = [rule]
        return rule

    vars(decorated)["defjvp"] = defjvp
    return decorated


class _Call:
    def __init__(self, f: Callable[..., Any], rule: Rule, args: Any, kwargs: Any) -> None:
        self._name = call.name_of(f)
        self._f, self._rule = with_autograph(f), with_autograph(rule)
        bound = call.bind(f, args, kwargs)
        bound.apply_defaults()
        # Keyword-only arguments follow the others among the primals.
        self._keywords = list(bound.kwargs)
        given = call.with_leaves((*bound.args, *bound.kwargs.values()), without_weak_type)
        skipped = sum(call.is_receiver(*first) for first in list(bound.arguments.items())[:1])
        primals = given[:skipped] + to_tensors(given[skipped:], keep_integers=True)
        self._inputs = call.carriers(primals)
        self._primals = call.with_carriers(primals, self._inputs)
        with _internals.VariableWatcher() as watcher, _internals.stop_recording():
            self._result = self._body()
            self._outputs = call.carriers(self._result)
        self._variables = list(watcher.watched_variables())

    @calls_user_code
    def linked(self) -> Any:
        backward = with_closures_reachable(self._backward)
        linked = link(self._outputs, self._inputs, backward, self._forward, name=self._name)
        if self._variables:
            inputs = linked + call.carriers(self._variables)
            backward = with_closures_reachable(self._into_variables)
            linked = link_by_transposing(self._name, linked, inputs, backward)
        return call.with_carriers(self._result, linked)

    def _body(self) -> Any:
        count = len(self._primals) - len(self._keywords)
        named = dict(zip(self._keywords, self._primals[count:], strict=True))
        return call.as_outputs(self._f(*self._primals[:count], **named))

    def _forward(self, *tangents: tf.Tensor) -> list[Any]:
        # The accumulator that asks does not follow these copies, so the rule may call f.
        copies = [tf.identity(x) for x in self._inputs]
        return call.with_tapes_working(
            lambda: list(map(dense, self._push(copies, tangents), self._outputs))
        )

    def _backward(self, *upstream: Any) -> list[Any]:
        given = [g if g is None else tf.convert_to_tensor(g) for g in upstream]
        push = functools.partial(self._push, self._inputs)
        return Transposed(push, self._inputs, f"the JVP rule of {self._name}").pullback(given)

    def _into_variables(self, *upstream: Any) -> list[Any]:
        """The rule says nothing about the variables that the body reads, so its own ops decide."""
        with tf.GradientTape() as tape:
            outputs = call.carriers(self._body())
        given = list(map(dense, upstream, outputs))
        return given + tape.gradient(outputs, self._variables, given)

    def _push(self, inputs: Sequence[tf.Tensor], tangents: Sequence[tf.Tensor]) -> list[Any]:
        """The rule's checked tangent for each output."""
        primals = call.with_carriers(self._primals, inputs)
        returned = self._rule(primals, call.with_carriers(_blank(primals), tangents))
        if not isinstance(returned, list | tuple) or len(returned) != 2:
            raise TypeError(
                f"The JVP rule of {self._name} must return a pair (output, tangent), "
                f"got {returned!r:.80}"
            )
        leaves, found = tf.nest.flatten(self._result), tf.nest.flatten(returned[1])
        if len(found) != len(leaves):
            raise ValueError(
                f"The JVP rule of {self._name} returned {len(found)} tangents, "
                f"but must return {len(leaves)}, one for each output"
            )
        return [
            call.fitted(tangent, y, f"The tangent that the rule of {self._name} gives for {name}")
            for tangent, y, name in zip(
                found, map(call.carrier, leaves), paths(self._result, "its output"), strict=True
            )
            if y is not None
        ]


def _blank(primals: tuple[Any, ...]) -> Any:
    """The primals, with the tangent of whatever has no derivative: 0 for an int, or else None."""
    leaves = tf.nest.flatten(primals)
    tangents = [x if call.carrier(x) is not None else 0 if type(x) is int else None for x in leaves]
    return packed(primals, tangents)
