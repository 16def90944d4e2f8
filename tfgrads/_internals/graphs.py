"""Graphs, traced functions and what they capture."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

from tfgrads._internals.authors import has_custom_rule
from tfgrads._internals.forward_mode import enclosing_graphs
from tfgrads._internals.modules import (
    EagerTensor,
    FuncGraph,
    auto_control_deps_utils,
    context,
    handle_data_util,
    ops,
)
from tfgrads._internals.modules import function as v1_function

_F = TypeVar("_F", bound=Callable[..., Any])


def is_from_backward_pass(op: tf.Operation) -> bool:
    return _BACKWARD_SCOPE.search(op.name) is not None


def is_from_a_rule(name: str) -> bool:
    """For an op's name or scope. A custom gradient, which may run the model, does not count."""
    return _BACKWARD_SCOPE.search(name + "/") is not None and "IdentityN" not in name


def order_of(op: tf.Operation) -> int:
    """How many backward passes, one over the other, it took to make the op."""
    return len(_BACKWARD_SCOPE.findall(op.name))


_BACKWARD_SCOPE = re.compile(r"(?<![^/])gradient(?:_tape|s)(?:_\d+)?/")


def is_in_backward_function(x: tf.Tensor) -> bool:
    """Whether x belongs to the backward pass of a whole `tf.function`."""
    return tf.is_symbolic_tensor(x) and is_backward_function(x.graph)


def is_backward_function(graph: tf.Graph) -> bool:
    return getattr(graph, "name", "").startswith("__backward_")


def can_read_from(home: Any) -> bool:
    """Whether what is being built is in that graph, or in a backward function of it."""
    pending = [] if tf.executing_eagerly() else [ops.get_default_graph()]
    for graph in pending:
        around = (getattr(graph, name, None) for name in ("outer_graph", "_forward_graph"))
        pending += [x for x in around if x is not None and x not in pending]
    return home in pending


def results_for_users(graph: tf.Graph) -> list[tf.Tensor]:
    """A function's outputs, less those for its backward pass and all that TensorFlow nests."""
    is_inner = graph.name.startswith(("__backward___backward_", "__backward__jvp"))
    results = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    return [] if is_inner else graph.outputs[: sum(y is not None for y in results)]


def is_nested_forward_mode(graph: tf.Graph) -> bool:
    """Whether this is a backward function, of any order, of one op's tangent."""
    return is_backward_function(graph) and "_jvp_" in graph.name


def without_names(op: tf.Operation) -> bytes:
    """An op's type, device and attributes, less the unique name of a rule that is TensorFlow's."""
    node = type(op.node_def)(op=op.type, device=op.device, attr=op.node_def.attr)
    if op.type == "IdentityN" and not has_custom_rule(op):
        node.attr.pop("_gradient_op_type", None)
    return node.SerializeToString(deterministic=True)


def kept_functional() -> contextlib.AbstractContextManager[None]:
    """A block whose conditionals and loops are never lowered to Switch and Merge.

    The backward pass of a compiled function is traced outside XLA's context. A session would lower
    its control flow before it hands the function to XLA, which has no Switch.
    """
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def call_with_captures(function: Any, arguments: list[tf.Tensor], captures: list[tf.Tensor]) -> Any:
    """Call a concrete function with stand-ins for the tensors that it closed over."""
    return function._call_flat(arguments, captures)


@contextlib.contextmanager
def hiding_captured_floats() -> Iterator[None]:
    """The graph being built would embed a small eager tensor, whose value rules could then read."""
    graph = ops.get_default_graph()

    def capture(tensor: tf.Tensor, name: str | None = None, **options: Any) -> tf.Tensor:
        if isinstance(tensor, EagerTensor) and (
            tensor.dtype.is_floating or tensor.dtype.is_complex
        ):
            return graph.function_captures._create_placeholder_helper(graph, tensor, "captured")
        return type(graph).capture(graph, tensor, name, **options)

    graph.capture = capture
    try:
        yield
    finally:
        del graph.capture


def eager_caller(function: Any) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
    """Call a concrete function that captures nothing, unrecorded, in a third of the usual time."""
    count = len(function.outputs)
    return lambda x: context.context().call_function(function._inference_function.name, x, count)


def functions_of(op: tf.Operation) -> list[Any]:
    """The functions that a call, a conditional or a loop runs. Each has a `graph`.

    Those of TensorFlow 1, which `tf.nn.ctc_loss` still makes, have none and are left out.
    """
    kinds = {attribute.name: attribute.type for attribute in op.op_def.attr}
    named = [op.get_attr(name) for name, kind in kinds.items() if "func" in kind]
    # A gradient rewrites a loop's body, and may leave it in any graph around the op.
    homes = list(enclosing_graphs(op.graph))
    find = lambda name: next(filter(None, (graph._get_function(name) for graph in homes)), None)
    functions = (find(f.name) for f in tf.nest.flatten(named))
    return [f for f in functions if not isinstance(f, v1_function._DefinedFunction)]


def call_plainly(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The results of one of `functions_of`, which no tape follows."""
    return list(function.call_flat(*arguments) or ())


def share_function(function: Any) -> None:
    """Let ops of the graph that is being built refer to a function of another graph."""
    tf.compat.v1.get_default_graph()._add_function_recursive(function)


def with_closures_reachable(rule: _F) -> _F:
    """Let a rule that is made now read what it closes over, in whichever graph it runs later.

    The gradient of a graph can take tensors only from that graph and from the one around itself.
    That leaves out variables in a conditional or a loop, and the first pass's tensors in the
    gradient of a backward function. So each tensor is handed over by way of those two.
    """
    home = None if tf.executing_eagerly() else ops.get_default_graph()
    captures: Any = getattr(home, "function_captures", None)

    def capture(graph: Any, tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        forward = getattr(graph, "_forward_graph", None)
        is_foreign = lambda x, graphs: not (tf.is_symbolic_tensor(x) and x.graph in graphs)
        is_from_afar = tf.is_symbolic_tensor(tensor) and is_foreign(tensor, enclosing_graphs(graph))
        if is_from_afar and (forward is None or forward is home):
            tensor = captures.by_val_internal.get(id(tensor), tensor)
        if forward is not None and is_foreign(tensor, (graph, forward)):
            outer = graph.outer_graph
            tensor = outer.capture(tensor) if outer.building_function else tensor
        return type(graph).capture(graph, tensor, *args, **kwargs)

    def run(*args: Any) -> Any:
        if captures is None or tf.executing_eagerly() or ops.get_default_graph() is home:
            return rule(*args)
        with contextlib.ExitStack() as undo:
            for graph in enclosing_graphs(ops.get_default_graph()):
                if graph.building_function and not isinstance(graph.capture, functools.partial):
                    graph.capture = functools.partial(capture, graph)
                    undo.callback(delattr, graph, "capture")
            return rule(*args)

    return cast(_F, run)


def skipped_by_autograph(function: _F) -> _F:
    """Keep AutoGraph out of a function, and leave it on for all that the function calls."""
    vars(function)["autograph_info__"] = None
    return function


def must_compile(call: tf.Operation) -> bool:
    """Whether this calls a function with `jit_compile=True`, whose ops may need XLA."""
    return "_XlaMustCompile" in call.node_def.attr and call.get_attr("_XlaMustCompile")


@contextlib.contextmanager
def scratch_graph() -> Iterator[Any]:
    """A block whose ops go to a graph that never runs. It lists its `captures`."""
    with FuncGraph("scratch").as_default() as graph:
        yield graph


def copied(results: Sequence[Any], old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """A graph's `results` from copies of their ops, which take the `new` tensors for the `old`."""
    flat = lambda x: tf.nest.flatten(list(x), expand_composites=True)
    like = lambda x, y: y if isinstance(x, tf.IndexedSlices) else tf.convert_to_tensor(y)
    pairs = [(x, like(x, y)) for x, y in zip(old, new, strict=True) if x is not None]
    made = {id(x): y for xs, ys in pairs for x, y in zip(flat([xs]), flat([ys]), strict=True)}
    graph = ops.get_default_graph()
    first = min(x.op._id for x in flat(old) if tf.is_symbolic_tensor(x) and x.graph is graph)
    needed, pending = {}, [y.op for y in flat(results) if tf.is_symbolic_tensor(y)]
    while pending:
        if (op := pending.pop())._id > first and op.graph is graph and op._id not in needed:
            needed[op._id] = op
            pending += [x.op for x in op.inputs if id(x) not in made]
    for _, op in sorted(needed.items()):
        if any(id(x) in made for x in op.inputs):
            copy = copy_of(op, [made.get(id(x), x) for x in op.inputs])
            for y, again in zip(op.outputs, copy.outputs, strict=True):
                made.setdefault(id(y), again)
    renewed = lambda y: made.get(id(y), y)
    return tf.nest.map_structure(renewed, list(results), expand_composites=True)


def copy_of(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """The same op on other inputs, in the graph that is being built."""
    graph, dtypes = ops.get_default_graph(), [y.dtype for y in op.outputs]
    for function in functions_of(op) if op.graph is not graph else ():
        share_function(function)
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        copy = graph.create_op(op.type, list(inputs), dtypes, attrs=dict(op.node_def.attr))
    copy._gradient_function = op._gradient_function
    for y, again in zip(op.outputs, copy.outputs, strict=True):
        again.set_shape(y.shape)
        handle_data_util.copy_handle_data(y, again)
    return copy


@contextlib.contextmanager
def replacing_inputs(graph: tf.Graph, replace: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[None]:
    """A block in which each new op of the graph reads `replace(x)` for each of its inputs."""

    def create(op_type: str, inputs: Sequence[tf.Tensor], *args: Any, **kwargs: Any) -> Any:
        inputs = list(map(replace, inputs))
        return type(graph)._create_op_internal(graph, op_type, inputs, *args, **kwargs)

    graph._create_op_internal = create
    try:
        yield
    finally:
        del graph._create_op_internal


def may_read_anew(op: tf.Operation) -> bool:
    """Whether a copy of the op, made now, may find other values in the variables that it reads."""
    handles = [x for x in op.inputs if x.dtype == tf.resource]
    if handles and any(map(is_backward_function, enclosing_graphs(ops.get_default_graph()))):
        return True
    written = lambda user: auto_control_deps_utils.get_read_write_resource_inputs(user)[1]
    return any(x in written(user) for x in handles for user in x.consumers())
