"""Everything that tfgrads needs from TensorFlow's private parts: modules, names and error texts."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import random
import re
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf

_F = TypeVar("_F", bound=Callable[..., Any])


def _unsupported(cause: Exception) -> ImportError:
    return ImportError(
        f"tfgrads supports TensorFlow 2.16 to 2.22. TensorFlow {tf.__version__} lacks an "
        f"internal that it needs: {cause}"
    )


try:
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import backprop as backprop
    from tensorflow.python.eager import context, core, forwardprop, record, tape
    from tensorflow.python.eager import forwardprop_util as forwardprop_util
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.framework import (
        auto_control_deps_utils,
        op_callbacks,
        op_def_registry,
        ops,
        weak_tensor,
    )
    from tensorflow.python.ops import resource_variable_ops, script_ops
    from tensorflow.python.ops.parallel_for import pfor
    from tensorflow.python.saved_model import save_context
    from tensorflow.python.util import _pywrap_util_port

    EagerTensor, FuncGraph = ops.EagerTensor, tf.__internal__.FuncGraph
    could_possibly_record = record.could_possibly_record
    in_save_context = save_context.in_save_context
    record_operation = record.record_operation
    stop_recording = record.stop_recording
    VariableWatcher = record.VariableWatcher
    variable_shape = resource_variable_ops.variable_shape
    op_definition = op_def_registry.get
    uses_onednn = _pywrap_util_port.IsMklEnabled
    autograph, nest = tf.__internal__.autograph, tf.__internal__.nest
    enclosing_xla_context = tf.__internal__.get_enclosing_xla_context
except (ImportError, AttributeError) as error:
    raise _unsupported(error) from error


# The gradient registry, and what the switch patches

RegistryEntry = dict[str, Any]


def gradient_entries() -> dict[str, RegistryEntry]:
    """TensorFlow's live gradient registry, by op name."""
    try:
        return ops.gradient_registry._registry
    except AttributeError as error:
        raise _unsupported(error) from error


def new_entry(rule: Callable[..., Any]) -> RegistryEntry:
    """What `tf.RegisterGradient` stores, without its walk of the stack for each rule."""
    return {"type": rule, "location": _REGISTERED_AT}


_REGISTERED_AT = traceback.extract_stack(limit=1)[0]


def registered_function(entry: RegistryEntry) -> Callable[..., Any] | None:
    """The rule in an entry; None marks an op as not differentiable."""
    return entry["type"]


def stock_rule(op_type: str) -> Callable[..., Any]:
    """TensorFlow's own rule, for one of ours that builds on it. Ask before the switch is on."""
    return gradient_entries()[op_type]["type"]


def stock_entry_names() -> frozenset[str]:
    """The ops that TensorFlow itself has given a rule, or marked as having none."""
    rules = {name: registered_function(entry) for name, entry in gradient_entries().items()}
    return frozenset(name for name, f in rules.items() if f is None or _is_from(f, "tensorflow."))


def set_graph_gradient(op: tf.Operation, rule: Callable[..., Any]) -> None:
    """Give one graph operation a rule that takes precedence over the registry's."""
    op._gradient_function = rule


def is_missing_rule(error: LookupError) -> bool:
    """Whether this is TensorFlow's error for an op without a gradient."""
    return type(error) is LookupError and "gradient" in str(error)


class Patch:
    """A replacement for an attribute of TensorFlow's, made by `wrap` from the original."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._original = owner, name, getattr(owner, name)
        self._replacement = wrap(self._original)

    def switch(self, on: bool) -> None:
        if getattr(self._owner, self._name) in (self._original, self._replacement):
            setattr(self._owner, self._name, self._replacement if on else self._original)


def registration_patch(around: Callable[[str, Callable[[], None]], None]) -> Patch:
    """Route `tf.RegisterGradient` and `tf.no_gradient` through `around(name, register)`."""

    def subclass(registry: type) -> type:
        def register(self: Any, candidate: Any, name: str | None = None) -> None:
            original = functools.partial(cast(Any, registry).register, self, candidate, name)
            around(name or candidate.__name__, original)

        return type(registry.__name__, (registry,), {"__slots__": (), "register": register})

    return Patch(ops.gradient_registry, "__class__", subclass)


def tfp_gamma_slope_patch(convert: Callable[[tf.Tensor], tf.Tensor]) -> Patch:
    """Apply `convert` to each `RandomGammaGrad` that TensorFlow Probability computes."""

    def wrap(raw_op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        @functools.wraps(raw_op)
        def slope(*args: Any, **kwargs: Any) -> tf.Tensor:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            result = raw_op(*args, **kwargs)
            return convert(result) if caller.startswith("tensorflow_probability.") else result

        return slope

    return Patch(tf.compat.v2.raw_ops, "RandomGammaGrad", wrap)


# Tensors and ops


def static_shape(tensor: tf.Tensor) -> tuple[int | None, ...] | None:
    """`tensor.shape` as a tuple (None for unknown rank), without building a TensorShape."""
    return tensor._shape_tuple()


def host_array(tensor: Any) -> Any:
    """A NumPy view of an eager tensor in host memory, or None where reading would cost a copy."""
    if type(tensor) is EagerTensor and tensor.backing_device.startswith(_HOST):
        return tensor._numpy()
    return None


_HOST = "/job:localhost/replica:0/task:0/device:CPU"


def eager_tensor(values: Any) -> tf.Tensor:
    """`tf.constant` for an array, eagerly, without its layers of dispatch."""
    return ops.EagerTensor(values, context.context().device_name)


def without_weak_type(x: Any) -> Any:
    """The tensor inside a `WeakTensor`, which NumPy's promotion rules make; all else as it is."""
    return x.tensor if isinstance(x, weak_tensor.WeakTensor) else x


def serial_number(tensor: tf.Tensor) -> int:
    """A number that is larger for a tensor that was made later, eagerly or in any graph."""
    return tensor._id


def is_unused(upstream: Any) -> bool:
    """Whether this is what TensorFlow passes as the gradient of an output that nothing used."""
    if not isinstance(upstream, tf.Tensor):
        return upstream is None
    if tf.is_symbolic_tensor(upstream):
        is_zeros = getattr(upstream, "_is_zeros_tensor", False)
        return is_zeros and not record.should_record_backprop([upstream])
    key = upstream._shape_tuple(), upstream.dtype, context.context().device_name
    return context.context().zeros_cache().get(key) is upstream


def input_count(op: tf.Operation) -> int:
    """How many inputs an op has, even if a tape dropped them all."""
    lengths = (op.get_attr(name) if name else 1 for name in _input_lengths(op.type))
    return sum(len(n) if isinstance(n, list) else n for n in lengths)


@functools.cache
def _input_lengths(op_type: str) -> list[str]:
    """For each input that is a list, the attribute that holds its length or its dtypes."""
    return [x.number_attr or x.type_list_attr for x in op_definition(op_type).input_arg]


def inputs_behind(output: tf.Tensor, op_type: str) -> list[tf.Tensor]:
    """All the inputs of the op that made this output, if a graph holds it; else nothing."""
    if not tf.is_symbolic_tensor(output):
        return []
    if output.op.type == op_type:
        return list(output.op.inputs)
    return forward_mode_operands(op_type)[: len(op_definition(op_type).input_arg)]


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def is_seeded(op_type: str) -> bool:
    """Whether an op makes random numbers from a seed that is one of its inputs."""
    definition = op_definition(op_type)
    return bool(definition) and any(x.name in ("seed", "counter") for x in definition.input_arg)


def runs_python(op_type: str) -> bool:
    """Whether the op is a `tf.py_function`, whose rule can run only once."""
    return op_type == "EagerPyFunc"


def is_mixed_with_double(error: tf.errors.InvalidArgumentError) -> bool:
    """Whether an op refused a float64 tensor beside one of another dtype."""
    return "double tensor" in error.message


def reason_of(error: Exception) -> str:
    """An error's text on one line, less the stack or the node's name that come before it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    reason = lines[-1] if lines and lines[0].startswith("in user code") else " ".join(lines)
    return re.sub(r"\{\{function_node .*?\}\} ", "", reason)


def kernel_absorbs(op_type: str) -> bool:
    """Whether stock's backward kernel skips a zero upstream gradient, which XLA's does not."""
    return op_type in ("Sqrt", "Rsqrt")


# Tapes

# Names under which TensorFlow tapes a rule that only passes a gradient on.
PASSING_RECORDS = frozenset({"captured_value", "ReadVariableOp", "Identity"})

# TensorFlow's own custom gradients that are only the derivative of their body. That of the float64
# `tf.tanh` goes through |x|, so that its own second derivative is wrong at 0.
NEEDLESS_RECORDS = frozenset({"swish_impl", "_tanh_float64"})


def is_taped(tensor: tf.Tensor) -> bool:
    """Whether an open tape follows this tensor."""
    return record.should_record_backprop([tensor])


def is_followed(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open tape or accumulator follows any of these eager tensors."""
    tensors = list(tensors)
    has_tangent = bool(forwardprop_util.pack_tangents(tensors).tangents)
    return has_tangent or record.should_record_backprop(tensors)


def possible_gradient_order(tensors: Sequence[tf.Tensor]) -> int:
    """0 if nothing watches these tensors, 2 if a higher derivative may be taken, and else 1."""
    return pywrap_tfe.TFE_Py_TapeSetPossibleGradientTypes(list(tensors))


@contextlib.contextmanager
def resume_recording() -> Iterator[None]:
    """Undo `stop_recording` for a while, so that code which opens tapes of its own works."""
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if stopped:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


@contextlib.contextmanager
def recording_again(closed: tf.GradientTape) -> Iterator[None]:
    """Let a persistent tape record more, its own backward passes too, without a warning."""
    tape.push_tape(closed._tape)
    try:
        yield
    finally:
        tape.pop_tape(closed._tape)


def record_op(op_type: str, inputs: Sequence[Any], attributes: Any, outputs: Sequence[Any]) -> None:
    """Tell the open tapes that an op ran. They keep of it what they keep of a real one."""
    backprop.record_gradient(op_type, list(inputs), attributes, list(outputs))


def apply_rule(
    op: tuple[str, Any, Any, Any], skipped: Sequence[int], upstream: Sequence[Any]
) -> Any:
    """Run the registered rule, as a tape would, for an op as `observing_ops` reports it."""
    op_type, inputs, attributes, outputs = op
    return backprop._gradient_function(
        op_type, attributes, len(inputs), inputs, outputs, upstream, tuple(skipped), None
    )


def rule_in(frame: types.FrameType) -> tuple[str, list[Any]] | None:
    """If a tape runs an op's rule in this frame: the op's type, and the tensors kept of it."""
    if frame.f_code is not backprop._gradient_function.__code__:
        return None
    names = frame.f_locals
    return names["op_name"], [*(names["inputs"] or ()), *(names["outputs"] or ())]


def is_function_call(op_type: str) -> bool:
    """Whether what a tape recorded under this name is a call of a traced function."""
    return op_type.startswith(("__inference_", "__forward_"))


def is_function_record(backward: Callable[..., Any]) -> bool:
    """Whether a taped rule is the backward pass of a `tf.function`."""
    return getattr(backward, "__module__", "").endswith("concrete_function")


# Forward mode


def forward_mode_caches() -> tuple[Any, ...]:
    """Where forward mode keeps the rules it has traced. Each has a `clear` method."""
    try:
        return forwardprop._jvp_function_cache, forwardprop._TRACE_COUNT
    except AttributeError as error:
        raise _unsupported(error) from error


def is_tracing_forward_mode() -> bool:
    """Whether the graph being built, or one around it, turns a rule into its forward mode."""
    return _forward_mode_graph() is not None


def forward_mode_operands(op_type: str) -> list[tf.Tensor]:
    """The inputs, then the outputs, of an op whose tangent is being traced; else nothing.

    Forward mode traces a function of the op's type and all its tensors, and opens a tape inside.
    """
    graph = _forward_mode_graph()
    if graph is None or graph.structured_input_signature[0][0] != op_type:
        return []
    return [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]


def _forward_mode_graph() -> Any:
    for graph in _enclosing(ops.get_default_graph()):
        if getattr(graph, "name", "") in ("_jvp_exact_shapes", "_jvp_relaxed_shapes"):
            return graph
    return None


@dataclasses.dataclass(frozen=True)
class _Repeats:
    """Part of a cache key that TensorFlow reads as one more accumulator, with no tangents."""

    first_positions: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _keyed_by_repeats(pack_tangents: Callable[..., Any]) -> Callable[..., Any]:
    """Under an eager accumulator, a function's forward-mode graph is cached by which arguments
    have tangents. Built for f(a, a), it reads one placeholder for both, and is wrong for f(a, b).
    Each op's tangent is such a function, so nested accumulators meet this in plain arithmetic.

    No tape can differentiate that graph's tangents, so under one the call is a plain op.
    """

    def pack(tensors: Sequence[tf.Tensor]) -> Any:
        packed = pack_tangents(tensors)
        if not (packed.tangents and tf.executing_eagerly()):
            return packed
        if _is_taped_from_outside(tensors, packed):
            return forwardprop_util.TangentInfo()
        first: dict[int, int] = {}
        positions = [first.setdefault(id(x), i) for i, x in enumerate([*tensors, *packed.tangents])]
        repeats = _Repeats(tuple(positions[len(tensors) :]))
        return packed._replace(indices=(*packed.indices, repeats))

    return pack


def _taped_first(record_call: Callable[..., None]) -> Callable[..., None]:
    """Accumulators see a function call before tapes do, and compute its tangent from outputs that
    no tape follows yet. A tape around them would miss how the tangent depends on the arguments.
    """

    def run(functions: Any, outputs: Any, arguments: list[tf.Tensor], tangents: Any) -> None:
        if tangents or not _is_taped_from_outside(arguments, _PACK_TANGENTS(arguments)):
            return record_call(functions, outputs, arguments, tangents)
        graph, name = functions._forward_graph, functions._forward.cached_definition.signature.name
        backward, outputs = functions._wrap_backward_function(graph, functions._backward, outputs)

        # Accumulators take no sparse gradient. The identity stops a fixed variable's None tangent.
        @functools.wraps(backward)
        def dense(*upstream: Any) -> list[Any]:
            densified = lambda g: tf.identity(tf.convert_to_tensor(g))
            gradients = backward(*upstream)
            return [densified(g) if isinstance(g, tf.IndexedSlices) else g for g in gradients]

        _tape_as_constants(outputs, arguments)
        record.record_operation(name, outputs, arguments, dense)

    return run


def _is_taped_from_outside(tensors: Sequence[tf.Tensor], packed: Any) -> bool:
    """Whether a tape around an accumulator follows these tensors, or their packed tangents."""
    everything = [*tensors, *packed.tangents]
    if not (packed.tangents and record.should_record_backprop(everything)):
        return False
    taped, marks = tf.constant(0.0), []
    _tape_as_constants([taped], everything)

    def mark(*_: Any) -> list[None]:  # While an accumulator works, only tapes around it record.
        marks.append(tf.constant(0.0))
        record_operation("Mark", marks[-1:], [taped], lambda _: [None])
        return [None]

    moving = [everything[i] for pairs in packed.indices for i, _ in pairs]
    record_operation("Probe", [tf.constant(0.0)], moving, lambda _: [None], mark)
    return record.should_record_backprop(marks)


def _tape_as_constants(outputs: Sequence[tf.Tensor], inputs: list[tf.Tensor]) -> None:
    """Have the tapes that follow an input follow the outputs too, with no gradient between."""
    nothing = [None] * len(inputs)
    record.record_operation_backprop_only("Constants", outputs, inputs, lambda *_: nothing)


_PACK_TANGENTS = forwardprop_util.pack_tangents
FORWARD_MODE_PATCHES = (
    Patch(forwardprop_util, "pack_tangents", _keyed_by_repeats),
    Patch(concrete_function._TapeGradientFunctions, "record", _taped_first),
)


# Graphs and traced functions


def is_from_backward_pass(op: tf.Operation) -> bool:
    return _BACKWARD_SCOPE.search(op.name) is not None


_BACKWARD_SCOPE = re.compile(r"(^|/)gradient(_tape|s)(_\d+)?/")


def is_in_backward_function(x: tf.Tensor) -> bool:
    """Whether x belongs to the backward pass of a whole `tf.function`."""
    return tf.is_symbolic_tensor(x) and getattr(x.graph, "name", "").startswith("__backward_")


def has_custom_rule(op: tf.Operation) -> bool:
    """Whether a graph op carries a custom gradient that may differ from its body's derivative."""
    if op.type != "IdentityN" or "_gradient_op_type" not in op.node_def.attr:
        return False
    rule = ops.get_gradient_function(op)
    for name in ("tape_grad_fn", "grad_fn"):
        rule = inspect.isfunction(rule) and inspect.getclosurevars(rule).nonlocals.get(name)
    return NEEDLESS_RECORDS.isdisjoint(getattr(rule, "__qualname__", "").split("."))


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
    """The functions that a call, a conditional or a loop runs. Each has a `graph`."""
    kinds = {attribute.name: attribute.type for attribute in op.op_def.attr}
    named = [op.get_attr(name) for name, kind in kinds.items() if "func" in kind]
    return [op.graph._get_function(f.name) for f in tf.nest.flatten(named)]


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
        is_from_afar = tf.is_symbolic_tensor(tensor) and is_foreign(tensor, _enclosing(graph))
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
            for graph in _enclosing(ops.get_default_graph()):
                if graph.building_function and not isinstance(graph.capture, functools.partial):
                    graph.capture = functools.partial(capture, graph)
                    undo.callback(delattr, graph, "capture")
            return rule(*args)

    return cast(_F, run)


def _enclosing(graph: Any) -> Iterator[Any]:
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_being_vectorized() -> bool:
    """Whether `tf.vectorized_map` is tracing, which keeps the ops and drops their rule."""
    return not tf.executing_eagerly() and "loop_body" in tf.get_current_name_scope()


def vectorize_as(function: Any, on_batches: Callable[..., Any]) -> None:
    """Have pfor replace calls of a concrete function by `on_batches`, and not trace its ops again.

    Each argument arrives with or without a leading batch axis, and each result must have one.
    """
    _vectorized_functions()[tf.compat.as_str(function.name)] = on_batches


@functools.cache
def _vectorized_functions() -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {}

    def convert(original: Callable[[Any], Any], call: Any) -> Any:
        on_batches = functions.get(call.get_attr("f").name)
        if on_batches is None or not any(x.is_stacked for x in call.inputs):
            return original(call)
        results = on_batches(*(x.t for x in call.inputs))
        return [pfor.wrap(y, True) for y in tf.nest.flatten(results)]

    converters = pfor._pfor_converter_registry
    for op_type in ("PartitionedCall", "StatefulPartitionedCall"):
        converters[op_type] = functools.partial(convert, converters[op_type])
    return functions


def vectorize_copies_as(op: tf.Operation, on_batches: Callable[[list[tf.Tensor]], Any]) -> None:
    """Have pfor replace this IdentityN by `on_batches` of its inputs, each with a batch axis."""
    _consult_copies()
    op._tfgrads_on_batches = on_batches


@functools.cache
def _consult_copies() -> None:
    original = pfor._pfor_converter_registry["IdentityN"]

    def convert(call: Any) -> Any:
        on_batches = getattr(call.op, "_tfgrads_on_batches", None)
        if on_batches is None:
            return original(call)
        call.stack_inputs()
        return [pfor.wrap(y, True) for y in on_batches([x.t for x in call.inputs])]

    def prevented(call: Any) -> Any:
        """pfor would fall back on a loop, whose gradient a tape builds even if nothing needs it."""
        x, message = call.stacked_input(0), call.get_attr("message")
        return pfor.wrap(tf.raw_ops.PreventGradient(input=x, message=message), True)

    pfor._pfor_converter_registry["IdentityN"] = convert
    pfor._pfor_converter_registry.setdefault("PreventGradient", prevented)


def vectorize_batch_first(rows: tf.Tensor) -> None:
    """pfor gathers from a batch of lists with the first two axes exchanged. Mend that for these."""
    if tf.is_symbolic_tensor(rows):
        _consult_list_gathers()
        rows.op._tfgrads_batch_first = True


@functools.cache
def _consult_list_gathers() -> None:
    original = pfor._pfor_converter_registry["TensorListGather"]

    def convert(call: Any) -> Any:
        rows, (lists, indices, _) = original(call), call.inputs
        if hasattr(call.op, "_tfgrads_batch_first") and lists.is_stacked and not indices.is_stacked:
            return pfor.wrap(pfor._transpose_first_two_dims(rows.t), True)
        return rows

    pfor._pfor_converter_registry["TensorListGather"] = convert


@functools.cache
def vectorize_sparse_products() -> None:
    """Have pfor lay a batch of dense factors side by side, and not loop over them."""

    def convert(call: Any) -> Any:
        if call.get_attr("adjoint_a") or call.get_attr("adjoint_b"):
            raise pfor.ConversionNotImplementedError("an adjoint factor")
        indices, values, shape = map(call.unstacked_input, range(3))
        b = tf.transpose(call.stacked_input(3), [1, 0, 2])
        inner, count, width = tf.unstack(tf.shape(b), 3)
        product = tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=indices,
            a_values=values,
            a_shape=shape,
            b=tf.reshape(b, [inner, count * width]),
        )
        product = tf.reshape(product, [tf.shape(product)[0], count, width])
        return pfor.wrap(tf.transpose(product, [1, 0, 2]), True)

    pfor._pfor_converter_registry.setdefault("SparseTensorDenseMatMul", convert)


# Watching a program run


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Hide this thread's ops from `tf.debugging.enable_check_numerics` and the other debuggers.

    It is for code whose infinities and NaNs are deliberate, and for what XLA must compile.
    """
    callbacks = context.context().op_callbacks
    before = callbacks[:]
    callbacks[:] = [f for f in before if not _is_from(f, "tensorflow.python.debug.")]
    try:
        yield
    finally:
        callbacks[:] = before


def _is_from(function: Any, package: str) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(package)


@contextlib.contextmanager
def observing_ops(observe: Callable[[str, Any, Any, Any], None]) -> Iterator[None]:
    """Call `observe(op type, inputs, attributes, outputs)` after each eager op of this thread."""

    def callback(*op: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None:
            observe(tf.compat.as_str(op[0]), *op[1:4])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


# It takes the function that it stands in for, and then that function's arguments.
Wrapper = Callable[..., Any]

_FAST_OP, _SLOW_OP, _GRADIENT = "TFE_Py_FastPathExecute", "TFE_Py_Execute", "TFE_Py_TapeGradient"


class _Wrappers(threading.local):
    def __init__(self) -> None:
        self.stacks: dict[str, list[Wrapper]] = collections.defaultdict(list)


_wrappers, _patch_lock = _Wrappers(), threading.Lock()

_users: collections.Counter[str] = collections.Counter()


@contextlib.contextmanager
def _wrapping(name: str, wrapper: Wrapper, module: Any = pywrap_tfe) -> Iterator[None]:
    """Send this thread's calls of one of TensorFlow's functions through a wrapper."""
    with _patch_lock:
        if not _users[name]:
            setattr(module, name, functools.partial(_wrapped, name, getattr(module, name)))
        _users[name] += 1
    _wrappers.stacks[name].append(wrapper)
    try:
        yield
    finally:
        _wrappers.stacks[name].pop()
        with _patch_lock:
            _users[name] -= 1
            if not _users[name]:
                setattr(module, name, getattr(module, name).args[1])


def _wrapped(name: str, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    for wrapper in _wrappers.stacks[name]:
        function = functools.partial(wrapper, function)
    return function(*arguments, **options)


def observing_numpy_functions(
    observe: Callable[[str, Any, Any, Any], None],
) -> contextlib.AbstractContextManager[None]:
    """`observing_ops` for `tf.numpy_function`, which eagerly runs no op."""

    def call(
        run: Callable[..., Any], function: Any, given: Any, *others: Any, **options: Any
    ) -> Any:
        inputs = [tf.convert_to_tensor(x) for x in given if tf.is_tensor(x)]
        result = run(function, given, *others, **options)
        if tf.executing_eagerly():
            outputs = [y for y in tf.nest.flatten(result) if y is not None]
            observe("PyFunc", inputs, ("Tin", [x.dtype.as_datatype_enum for x in inputs]), outputs)
        return result

    return _wrapping("py_func_common", call, script_ops)


def observing_refusals(
    observe: Callable[[str, Sequence[Any], Callable[..., Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Call `observe(op type, arguments, run)` as an eager op raises. `run` tries it again."""

    def execute(run: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return run(*arguments)
        except core._NotOkStatusException:

            def again(*others: Any) -> Any:
                try:
                    return run(*arguments[:3], *others)
                except core._NotOkStatusException as error:
                    raise core._status_to_exception(error) from None

            observe(arguments[1], arguments[3:], again)
            raise

    return _wrapping(_FAST_OP, execute)


@contextlib.contextmanager
def observing_records(observe: Callable[..., None]) -> Iterator[None]:
    """Call `observe(name, outputs, inputs, backward[, forward])` as this thread tapes a rule."""

    def recording(run: Callable[..., None], *arguments: Any) -> None:
        observe(*arguments)
        run(*arguments)

    with (
        _wrapping("TFE_Py_TapeSetRecordOperation", recording),
        _wrapping("TFE_Py_TapeSetRecordOperationBackprop", recording),
    ):
        yield


def observing_gradients(
    observe: Callable[[list[Any], list[Any], list[Any], list[Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Call `observe(targets, upstream, sources, gradients)` after each `tape.gradient`."""

    def gradient(run: Callable[..., Any], *arguments: Any) -> Any:
        gradients = run(*arguments)
        _, targets, _, upstream, sources, _ = arguments
        observe(targets, upstream or [None] * len(targets), sources, gradients)
        return gradients

    return _wrapping(_GRADIENT, gradient)


def reading_variables_apart() -> contextlib.AbstractContextManager[None]:
    """An op that is handed a variable reads it unseen by observers. Here the read is an op."""

    def read(x: Any) -> Any:
        if type(x) in (list, tuple) and any(isinstance(item, tf.Variable) for item in x):
            return list(map(read, x))
        return tf.convert_to_tensor(x) if isinstance(x, tf.Variable) else x

    return _wrapping(_FAST_OP, lambda run, *arguments: run(*map(read, arguments)))


# Variables and random state

_ONLY_READING = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)


@contextlib.contextmanager
def observing_writes(observe: Callable[[tf.Tensor], None]) -> Iterator[None]:
    """Call `observe(handle)` before an eager op or function call that may change a resource."""

    def look(op_type: Any, inputs: Sequence[Any]) -> None:
        for x in inputs:
            is_handle = type(x) is EagerTensor and x.dtype is tf.resource
            if is_handle and tf.compat.as_str(op_type) not in _ONLY_READING:
                observe(x)

    def fast(run: Callable[..., Any], *arguments: Any) -> Any:
        look(arguments[1], arguments[3:])
        return run(*arguments)

    def slow(run: Callable[..., Any], *arguments: Any) -> Any:
        look(arguments[2], arguments[3])
        return run(*arguments)

    with _wrapping(_FAST_OP, fast), _wrapping(_SLOW_OP, slow):
        yield


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """The dtype behind a variable's handle. None for other resources, such as tables."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    return tf.as_dtype(data.shape_and_type[0].dtype) if data and data.shape_and_type else None


def written_variables(function: Any, outside: str) -> list[tf.Variable]:
    """The variables that a concrete function may change, outside the name scope `outside`."""
    writes = {
        id(handle)
        for op in function.graph.get_operations()
        if outside not in op.name.split("/")
        for handle in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
    }
    written = {id(outer) for outer, inner in function.graph.captures if id(inner) in writes}
    parts = [part for v in function.variables for part in getattr(v, "values", [v])]
    return [v for v in parts if id(v.handle) in written]


def repeating_draws(draws: list[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Make the stateful ops that draw noise give `draws` in turn, and append any further ones."""
    remaining = iter(list(draws))

    def draw(run: Callable[..., Any], *arguments: Any) -> Any:
        new = run(*arguments)
        if not _draws_noise(arguments[1]):
            return new
        old = next(remaining, None)
        if old is None:
            draws.append(new)
        return old if old is not None and (old.shape, old.dtype) == (new.shape, new.dtype) else new

    return _wrapping(_FAST_OP, draw)


@functools.cache
def _draws_noise(op_type: str) -> bool:
    """Whether an op is seeded by its attributes, and has a shape for its only input."""
    definition = op_definition(op_type)
    is_seeded = definition and any(attribute.name == "seed2" for attribute in definition.attr)
    return bool(is_seeded) and [x.name for x in definition.input_arg] in (
        ["shape"],
        ["shape", "minval", "maxval"],
    )


@contextlib.contextmanager
def drawing_aside() -> Iterator[None]:
    """Seed the stateful random ops apart from the program's, whose streams then do not advance.

    Their state lies in kernels, which are cached by their seeds and cannot be wound back.
    """
    state = vars(context.context())
    before = {name: state[name] for name in ("_seed", "_rng") if name in state}
    generator = random.Random(None if state["_seed"] is None else f"aside {state['_seed']}")
    state.update(_seed=generator.getrandbits(30), _rng=generator)
    try:
        yield
    finally:
        del state["_rng"]
        state.update(before)


# Keras and its data


def map_with_logits(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """`function(x)`, which also maps and keeps the logits that Keras's cross entropies read."""
    result = function(x)
    if hasattr(x, "_keras_logits"):
        result._keras_logits = function(x._keras_logits)
    return result


def reads_logits_from_graph(x: tf.Tensor) -> bool:
    """Whether Keras's cross entropies find x's logits only by looking at the op that made it."""
    is_unmarked = tf.is_symbolic_tensor(x) and not hasattr(x, "_keras_logits")
    return is_unmarked and x.op.type in ("Sigmoid", "Softmax")


def optional_of(value: Any, spec: Any) -> tf.experimental.Optional:
    """An Optional whose type is `spec`, which may know less of the shapes than `value` does."""
    optional = tf.experimental.Optional.from_value(value)
    optional._element_spec = spec
    return optional
