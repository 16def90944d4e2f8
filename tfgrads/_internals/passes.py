"""Standing between TensorFlow and the rules that it runs, in every mode of differentiation.

Each function declares patches that send one kind of call through `around(run, ...)`.
"""

import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._internals.modules import (
    backprop,
    backprop_util,
    concrete_function,
    custom_gradient,
    forwardprop,
    gradients_util,
    imperative_grad,
    ops,
    pywrap_tfe,
    script_ops,
    while_v2,
)
from tfgrads._internals.operands import kept_operands, without_operands
from tfgrads._internals.patches import Patch

Around = Callable[..., Any]


class _Registered:
    """A function that TensorFlow's C++ holds, as an attribute that a `Patch` can set."""

    def __init__(self, function: Callable[..., Any], register: Callable[[Any], None]) -> None:
        vars(self).update(function=function, register=register)

    def __setattr__(self, name: str, function: Callable[..., Any]) -> None:
        vars(self)["register"](function)
        vars(self)[name] = function


class Differentiated(NamedTuple):
    """An op whose rule is to run. A custom gradient has none of this.

    Attributes:
        name: that of a graph's op, or of its scope.
        fixed: the places of the inputs that a tape does not differentiate.
    """

    type: str = ""
    name: str = ""
    inputs: Sequence[Any] = ()
    fixed: Collection[int] = ()
    outputs: Sequence[Any] = ()


def patch_rules(around: Around) -> None:
    """`around(rule, upstream, differentiated)`."""

    def on_tapes(run: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(name: str, attributes: Any, count: int, *rest: Any) -> Any:
            inputs, outputs, upstream, fixed, scope = rest
            inputs, outputs = kept_operands(attributes) or (inputs, outputs)
            # A flow may keep the rule, which must not keep the gradients.
            rule = lambda *g: run(name, attributes, count, inputs, outputs, g, fixed, scope)
            op = Differentiated(name, scope or "", inputs or (), fixed or (), outputs or ())
            return around(rule, upstream, op)

        return gradient

    def in_graphs(find: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(op: tf.Operation) -> Any:
            rule, is_custom = find(op), "_gradient_op_type" in op.node_def.attr
            known = (
                Differentiated()
                if is_custom
                else Differentiated(op.type, op.name, op.inputs, (), op.outputs)
            )
            run = lambda op, *g: around(functools.partial(rule, op), g, known)
            return rule and run

        return wrapped

    def of_users(record: Callable[..., None]) -> Callable[..., None]:
        def wrapped(name: str, outputs: Any, inputs: Any, rule: Callable[..., Any]) -> None:
            run = lambda *upstream: around(rule, upstream, Differentiated())
            record(name, outputs, inputs, functools.wraps(rule)(run))

        return wrapped

    register = pywrap_tfe.TFE_Py_RegisterGradientFunction
    Patch(_Registered(backprop._gradient_function, register), "function", on_tapes)
    _patch_for(gradients_util, "ops", "get_gradient_function", in_graphs)
    _patch_for(custom_gradient, "record", "record_operation", of_users)


def patch_sums(around: Around) -> None:
    """`around(add, shares)`, where a tape adds up a tensor's gradients. A graph shows its AddN."""
    wrap = lambda add: functools.partial(around, add)
    _patch_for(backprop, "gen_math_ops", "add_n", wrap)
    Patch(backprop_util, "AggregateIndexedSlicesGradients", wrap)


def patch_passes(on_tape: Around, in_graph: Around, in_call: Around) -> None:
    """`on_tape(run, xs, ys)`, and two that pass `upstream` or `args` on to `run`.

    They are `in_graph(run, xs, ys, upstream, graph)`, and `in_call(run, args, captures, function)`
    for every call of a concrete function.
    """

    def taped(run: Callable[..., Any]) -> Callable[..., Any]:
        def gradients(tape: Any, ys: Any, xs: Any, *args: Any, **options: Any) -> Any:
            return on_tape(lambda: run(tape, ys, xs, *args, **options), xs, ys)

        return gradients

    def symbolic(run: Callable[..., Any]) -> Callable[..., Any]:
        def gradients(ys: Any, xs: Any, grad_ys: Any = None, *args: Any, **options: Any) -> Any:
            rest = lambda upstream: run(ys, xs, upstream, *args, **options)
            ends = tf.nest.flatten(xs), tf.nest.flatten(ys)
            return in_graph(rest, *ends, grad_ys, options.get("src_graph"))

        return gradients

    def called(run: Callable[..., Any]) -> Callable[..., Any]:
        def _call_flat(self: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
            rest = lambda *upstream: run(self, list(upstream), captured_inputs)
            return in_call(rest, tensor_inputs, captured_inputs, self)

        return _call_flat

    Patch(imperative_grad, "imperative_grad", taped)
    Patch(gradients_util, "_GradientsHelper", symbolic)
    Patch(concrete_function, "ConcreteFunction._call_flat", called)


def patch_tangents(around: Around) -> None:
    """`around(push, op type, attributes, *tensors)`, where `push(inputs, outputs, tangents)`."""

    def wrap(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        def jvp(op_type: str, attributes: Any, *tensors: Any) -> Any:
            inputs, outputs, tangents, is_batch = tensors
            attributes = without_operands(attributes)
            if not (is_batch or any(map(backprop_util.IsTrainable, outputs))):
                # Nested accumulators fail on a tangent function that has no float result.
                return [tf.zeros_like(y) for y in outputs]
            push = functools.partial(dispatch, op_type, attributes, use_batch=is_batch)
            if is_batch:
                return push(inputs, outputs, tangents)
            return around(push, op_type, attributes, inputs, outputs, tangents)

        return jvp

    register = pywrap_tfe.TFE_Py_RegisterJVPFunction
    Patch(_Registered(forwardprop._jvp_dispatch, register), "function", wrap)


def graph_rule(op: tf.Operation) -> Callable[..., Any]:
    """The rule of a graph's op, as a function of the upstream gradients."""
    return functools.partial(ops.get_gradient_function(op), op)


def forget_backward_functions(function: Any) -> None:
    """Have a concrete function trace them again when they are next needed."""
    function._first_order_tape_functions.clear()
    function._higher_order_tape_functions.clear()
    function._delayed_rewrite_functions._cached_function_pairs.clear()


def is_loop_gradient(graph: tf.Graph) -> bool:
    """Whether this is the body of a loop's backward pass, whose results are its next arguments."""
    return isinstance(graph, while_v2._WhileBodyGradFuncGraph)


def has_no_gradient(op: tf.Operation) -> bool:
    """Whether the op is marked as not differentiable, as `StopGradient` is."""
    entry = ops.gradient_registry._registry.get(op.type)
    return entry is not None and entry["type"] is None


def _patch_for(user: types.ModuleType, module: str, name: str, wrap: Around) -> None:
    """Replace a module's function for one other module only."""

    def view(original: types.ModuleType) -> types.ModuleType:
        changed = types.ModuleType(original.__name__)
        vars(changed).update(__getattr__=functools.partial(getattr, original))
        setattr(changed, name, wrap(getattr(original, name)))
        return changed

    Patch(user, module, view)


# The tape that `tf.py_function` records serves the higher orders too.
_patch_for(script_ops, "backprop", "GradientTape", lambda tape: functools.partial(tape, True))
