"""Standing where TensorFlow makes a loop, a conditional or a call."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._internals.modules import (
    FuncGraph,
    concrete_function,
    cond_v2,
    control_flow_util_v2,
    forwardprop_util,
    full_type_pb2,
    gradients_util,
    handle_data_util,
    ops,
    pywrap_tfe,
    while_v2,
)
from tfgrads._internals.observers import Hook
from tfgrads._internals.patches import Patch
from tfgrads._internals.tapes import record_for_tapes

Tensors = Sequence[tf.Tensor]
# It takes a function that makes the op, and gives the op's outputs.
Maker = Callable[[Callable[[], Tensors]], Tensors]

_MAKING = Hook.on(control_flow_util_v2, "run_as_function_for_tape_gradients")
_CAPTURING = Hook.on(FuncGraph, "capture")
_LIST = full_type_pb2.TFT_ARRAY
_GRADIENTS = gradients_util._GradientsHelper
_FORWARD_BODIES = (
    control_flow_util_v2.WhileCondFuncGraph,
    control_flow_util_v2.WhileBodyFuncGraph,
    control_flow_util_v2.CondBranchFuncGraph,
)


class Unbuilt(NamedTuple):
    """A loop or a conditional whose bodies are traced, and whose op is not yet made.

    Attributes:
        carry: for a loop, `carry(start, step)` adds a variable whose next value is `step(now)`.
    """

    graphs: Sequence[Any]
    inputs: Tensors
    carry: Callable[[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]], None] | None = None


def patch_control_flow(
    adopt: Callable[[Unbuilt], Maker | None], call: Callable[[Any, Tensors, Any], Any]
) -> list[Patch]:
    """Let `adopt` make the op of a loop or a conditional in TensorFlow's place.

    `call(graph, arguments, stock)` gives a `PlainCall`, or else `stock()`.
    """

    def building(unbuilt: Callable[[dict[str, Any]], Unbuilt]) -> Callable[..., Any]:
        def wrap(stock: Callable[..., Any]) -> Callable[..., Any]:
            signature = inspect.signature(stock)

            def build(*arguments: Any, **options: Any) -> Any:
                given = signature.bind(*arguments, **options).arguments
                found = unbuilt(given)
                is_forward = all(type(graph) in _FORWARD_BODIES for graph in found.graphs)
                if not (is_forward and (make := adopt(found))):
                    return stock(**given)
                with _MAKING.wrapped(lambda _, make_op, inputs: make(lambda: make_op(inputs))):
                    return stock(**given)

            return build

        return wrap

    def calling(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda f, arguments, *rest: call(f, arguments, lambda: stock(f, arguments, *rest))

    select = "ConcreteFunction._select_forward_and_backward_functions"
    return [
        Patch(while_v2, "_build_while_op", building(_unbuilt_loop)),
        Patch(cond_v2, "_build_cond", building(_unbuilt_if)),
        Patch(cond_v2, "_build_case", building(_unbuilt_case)),
        Patch(concrete_function, select, calling),
    ]


def _unbuilt_if(given: dict[str, Any]) -> Unbuilt:
    graphs = given["true_graph"], given["false_graph"]
    return Unbuilt(graphs, [*given["true_inputs"], *given["false_inputs"]])


def _unbuilt_case(given: dict[str, Any]) -> Unbuilt:
    return Unbuilt(given["branch_graphs"], tf.nest.flatten(given["branch_inputs"]))


def _unbuilt_loop(given: dict[str, Any]) -> Unbuilt:
    condition, body = given["cond_graph"], given["body_graph"]

    def carry(start: tf.Tensor, step: Callable[[tf.Tensor], tf.Tensor]) -> None:
        condition.capture(start)
        with body.as_default():
            body.outputs.append(step(body.capture(start)))
        given["loop_vars"] = [*given["loop_vars"], start]
        given["output_shapes"] = [*given["output_shapes"], start.shape]
        given["num_original_outputs"] += 1

    return Unbuilt((condition, body), given["loop_vars"], carry)


class PlainCall(NamedTuple):
    """A call that keeps nothing for a backward pass. `record` hears of its outputs."""

    function: Any
    arguments: Tensors
    record: Callable[[Any], None]

    def forward(self) -> tuple[Any, Tensors]:
        return self.function._inference_function, self.arguments


class WatchedCall(NamedTuple):
    """TensorFlow's own call, which it puts on the tapes within `watching(outputs)`."""

    stock: Any
    watching: Callable[[Any], contextlib.AbstractContextManager[None]]

    def forward(self) -> Any:
        return self.stock.forward()

    def record(self, outputs: Any) -> None:
        with self.watching(outputs):
            self.stock.record(outputs)


def is_compiled(function: Any) -> bool:
    return bool(function._attrs.get("_XlaMustCompile"))


def is_lowered(op: tf.Operation) -> bool:
    """Whether a loop or a conditional becomes Switch and Merge ops before it runs."""
    name = "_lower_using_switch_merge"
    return name in op.node_def.attr and op.get_attr(name)


def is_recording() -> bool:
    return not pywrap_tfe.TFE_Py_TapeSetIsStopped()


def bare_gradients(targets: Tensors, sources: Tensors, upstream: Sequence[Any]) -> list[Any]:
    """`tf.gradients`, which begins no pass of ours."""
    with ops.name_scope_v1(None):
        return _GRADIENTS(list(targets), list(sources), list(upstream))


def substituting(values: Mapping[int, Any]) -> contextlib.AbstractContextManager[None]:
    """A block whose ops read `values[id(x)]` for a tensor x, if there is one."""

    def capture(run: Callable[..., Any], graph: Any, x: Any, *rest: Any, **named: Any) -> Any:
        if (found := values.get(id(x))) is None or found is x or x.dtype == tf.resource:
            return run(graph, x, *rest, **named)
        found = run(graph, found, *rest, **named)
        # For a tape that the block opens, and that watches x.
        record_for_tapes([copy := tf.identity(found)], [x, found], lambda g: [g, g])
        return copy

    return _CAPTURING.wrapped(capture)


@contextlib.contextmanager
def named_as(op: tf.Operation) -> Iterator[None]:
    """A block whose ops get the scope of this one, which tells of the passes that made it."""
    if tf.executing_eagerly():
        yield
        return
    with ops.name_scope_v1(op.name.rpartition("/")[0] + "/" if "/" in op.name else None):
        yield


def held_in(handle: tf.Tensor) -> tf.TensorSpec | None:
    """What is known of the elements of a list."""
    data = handle_data_util.get_handle_data(handle)
    if not (data and data.shape_and_type and data.shape_and_type[0].type.type_id == _LIST):
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def results_of(function: Any) -> list[tf.Tensor]:
    """A concrete function's outputs, less those that TensorFlow's own gradient has added."""
    return function.graph.outputs[
        : len(function._inference_function.cached_definition.signature.output_arg)
    ]


def backward_name(graph: Any) -> str:
    """What TensorFlow would call this function's backward pass, by which flows know one."""
    return f"__backward_{graph.name}"


def backward_scope() -> contextlib.AbstractContextManager[Any]:
    return ops.name_scope_v1("gradients/")


def position_of(op: tf.Operation) -> int:
    """The `version` that its graph had once the op was made."""
    return op._id


def with_accumulators_idle() -> contextlib.AbstractContextManager[None]:
    """A block in which tapes work, though an accumulator is computing a tangent."""
    return forwardprop_util.push_forwardprop_state()


def function_around(graph: Any, up_to: Any) -> Any:
    """The graph itself, or for the body of control flow the nearest graph that is none."""
    while graph is not up_to and type(graph) in _FORWARD_BODIES:
        graph = graph.outer_graph
    return graph
