"""`custom_gradient`: a rule for reverse mode, from which forward mode follows."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._authoring.call import (
    as_outputs,
    bind,
    carriers,
    fitted,
    name_of,
    read,
    with_carriers,
    with_leaves,
    with_tapes_working,
)
from tfgrads._authoring.slots import Slots
from tfgrads._calls.callbacks import calls_user_code, require_callable, with_autograph
from tfgrads._calls.structures import is_differentiable, unwrapped
from tfgrads._calls.trace import Transposed
from tfgrads._core.primitives.attach import LinearMap, link
from tfgrads._internals import is_followed, is_missing_rule, with_closures_reachable


class _Running(threading.local):
    transposing = False
    upstream: Sequence[Any] = ()  # What the innermost running rule was given.


_running = _Running()


def custom_gradient(f: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Like `tf.custom_gradient`: `f` returns `(output, rule)`, and `rule(*upstream)` the gradients.

    The gradients follow the order of `f`'s parameters, however it is called. Arguments that are
    not float tensors may be left out or given None. If `f` reads trainable variables, the rule
    takes `variables=` and returns `(argument gradients, variable gradients)`.

    Forward mode transposes the rule, and higher orders differentiate it. A rule that is itself a
    `custom_gradient` of the upstream gradients passes its body's gradient to what it closes over.
    """
    if f is None:
        return custom_gradient
    require_callable(f)

    @calls_user_code
    @functools.wraps(f)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        return _call(f, args, kwargs)

    return decorated


@calls_user_code
def _call(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = [with_leaves(x, read) for x in args], with_leaves(kwargs, read)
    name = name_of(f)
    slots = Slots(name, bind(f, args, kwargs))
    result, rule, accessed = _run(name, functools.partial(with_autograph(f), *args, **kwargs))
    passed = [unwrapped(x) for x in slots.leaves]
    variables = [v for v in accessed if not any(v is x for x in passed)]
    if variables and not _accepts_variables(rule):
        raise TypeError(
            f"{name} reads the variables {[v.name for v in variables]}, so its gradient rule must "
            "take `variables=` and return (argument gradients, variable gradients)"
        )
    outputs, values = carriers(result), [tf.convert_to_tensor(v) for v in variables]
    inputs = slots.tensors + values
    if tf.executing_eagerly() and not is_followed(inputs):
        # As in `tf.custom_gradient`, a tape then follows what the body closes over.
        return with_carriers(result, map(tf.identity, outputs))

    @with_closures_reachable
    def backward(*upstream: Any) -> list[Any]:
        given = _upstream_for(result, outputs, upstream)
        with _running_rule_on(given):
            returned = rule(*given, variables=list(variables)) if variables else rule(*given)
        if not variables:
            return slots.gradients(returned)
        if not isinstance(returned, list | tuple) or len(returned) != 2:
            raise ValueError(
                f"{name} reads variables, so its gradient rule must return a pair "
                "(argument gradients, variable gradients)"
            )
        return slots.gradients(returned[0]) + _in_variables(name, returned[1], variables, values)

    if variables or not _is_a_rule_being_run(slots.leaves):
        return with_carriers(result, link_by_transposing(name, outputs, inputs, backward))
    # This rule speaks only for the upstream gradients. With those held fixed, the body has the
    # derivative in all that it closes over, the outer function's inputs above all.
    args, kwargs = with_carriers((args, kwargs), map(tf.stop_gradient, carriers((args, kwargs))))
    closed = carriers(_run(name, functools.partial(with_autograph(f), *args, **kwargs))[0])
    both = lambda *g: [*backward(*g), *g]
    return with_carriers(result, link_by_transposing(name, outputs, inputs + closed, both))


@contextlib.contextmanager
def _running_rule_on(upstream: Sequence[Any]) -> Iterator[None]:
    before, _running.upstream = _running.upstream, upstream
    try:
        yield
    finally:
        _running.upstream = before


def _is_a_rule_being_run(arguments: Sequence[Any]) -> bool:
    tensors = [x for x in arguments if is_differentiable(x)]
    return bool(tensors) and all(any(x is g for g in _running.upstream) for x in tensors)


def link_by_transposing(
    name: str, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], backward: LinearMap
) -> list[tf.Tensor]:
    """`link`, with the transpose of `backward` for forward mode.

    TensorFlow's own transpose silences any tape that the rule opens. Ours lets tapes work, but
    also pushes tangents through the rule's ops. So TensorFlow's still serves a rule with an op
    that has no gradient, and one that calls its own function.
    """

    def forward(*tangents: tf.Tensor) -> list[Any]:
        _running.transposing = True
        try:
            linear, rule = lambda g: backward(*g), f"the gradient rule of {name}"
            return with_tapes_working(lambda: Transposed(linear, outputs, rule).pullback(tangents))
        finally:
            _running.transposing = False

    if not _running.transposing:
        try:
            return link(outputs, inputs, backward, forward, name=name)
        except LookupError as error:
            if not is_missing_rule(error):
                raise
    return link(outputs, inputs, backward, None, name=name)


def _run(name: str, body: Callable[[], Any]) -> tuple[Any, Callable[..., Any], Sequence[Any]]:
    """The body's output, its rule, and the trainable variables that it read.

    Tapes see the body, so that higher orders can follow the tensors that the rule closes over.
    """
    with _internals.VariableWatcher() as watcher:
        try:
            result, rule = _as_pair(name, body())
        except LookupError as error:
            if not is_missing_rule(error):
                raise
            # Forward mode met an op without a gradient. Hide the body from it, and run that
            # again for the rule, so that a higher order raises and is not silently zero.
            with _internals.stop_recording():
                result, hidden = _as_pair(name, body())
            rule = functools.wraps(hidden)(lambda *g, **named: body()[1](*g, **named))
    return as_outputs(result), rule, watcher.watched_variables()


def _as_pair(name: str, returned: Any) -> tuple[Any, Callable[..., Any]]:
    if not (isinstance(returned, list | tuple) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name} must return a pair (output, gradient rule), got {returned!r:.80}")
    return returned[0], returned[1]


def _accepts_variables(rule: Callable[..., Any]) -> bool:
    parameters = inspect.signature(rule).parameters.values()
    return any(p.name == "variables" or p.kind is p.VAR_KEYWORD for p in parameters)


def _upstream_for(result: Any, outputs: Sequence[tf.Tensor], upstream: Sequence[Any]) -> list[Any]:
    """A dense gradient for each output tensor: zeros for one that is unused or an integer."""
    dense = [
        tf.zeros_like(y) if g is None else tf.convert_to_tensor(g)
        for y, g in zip(outputs, upstream, strict=True)
    ]
    leaves = [y for y in tf.nest.flatten(result) if y is not None]
    is_float = lambda y: y.dtype.is_floating or y.dtype.is_complex
    return with_carriers([y if is_float(y) else tf.zeros_like(y) for y in leaves], dense)


def _in_variables(
    name: str, returned: Any, variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]
) -> list[Any]:
    gradients = tf.nest.flatten(returned)
    if len(gradients) != len(variables):
        raise ValueError(
            f"The gradient rule of {name} returned {len(gradients)} variable gradients for the "
            f"{len(variables)} variables {[v.name for v in variables]}"
        )
    return [
        fitted(g, value, f"The gradient that the rule of {name} gives for the variable {v.name}")
        for g, value, v in zip(gradients, values, variables, strict=True)
    ]
