"""Variables, and the state of TensorFlow's random ops."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._internals.modules import (
    EagerTensor,
    auto_control_deps_utils,
    context,
    op_definition,
    resource_variable_ops,
)
from tfgrads._internals.observers import FAST_OP, SLOW_OP, Hook

_READ = Hook.on(resource_variable_ops.gen_resource_variable_ops, "read_variable_op")

ONLY_READING = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
)


@contextlib.contextmanager
def observing_writes(observe: Callable[[tf.Tensor], None]) -> Iterator[None]:
    """Call `observe(handle)` before an eager op or function call that may change a resource."""

    def look(op_type: Any, inputs: Sequence[Any]) -> None:
        for x in inputs:
            is_handle = type(x) is EagerTensor and x.dtype is tf.resource
            if is_handle and tf.compat.as_str(op_type) not in ONLY_READING:
                observe(x)

    def fast(run: Callable[..., Any], *arguments: Any) -> Any:
        look(arguments[1], arguments[3:])
        return run(*arguments)

    def slow(run: Callable[..., Any], *arguments: Any) -> Any:
        look(arguments[2], arguments[3])
        return run(*arguments)

    with FAST_OP.wrapped(fast), SLOW_OP.wrapped(slow):
        yield


def reading_variables_here() -> contextlib.AbstractContextManager[None]:
    """A loop that is traced in this block has its variables read in the graph around it."""
    graph = tf.compat.v1.get_default_graph()

    def read(run: Callable[..., tf.Tensor], handle: tf.Tensor, *others: Any) -> tf.Tensor:
        if tf.executing_eagerly() or tf.is_symbolic_tensor(handle):
            return run(handle, *others)
        with graph.as_default(), tf.control_dependencies(None):
            value = run(handle, *others)
        return tf.identity(value)

    return _READ.wrapped(read)


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """The dtype behind a variable's handle. None for other resources, such as tables."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    return tf.as_dtype(data.shape_and_type[0].dtype) if data and data.shape_and_type else None


def written_variables(function: Any, outside: str | None = None) -> list[tf.Variable]:
    """The variables that a concrete function may change, outside the name scope `outside`."""
    writes = {
        id(handle)
        for op in function.graph.get_operations()
        if outside not in op.name.split("/")
        for handle in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
    }
    written = {id(outer) for outer, inner in function.graph.captures if id(inner) in writes}
    return [v for v in variables_in(function) if id(v.handle) in written]


def variables_in(function: Any) -> list[tf.Variable]:
    """Those of a concrete function, with each replica's copy of a distributed one."""
    return [part for v in function.variables for part in getattr(v, "values", [v])]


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

    return FAST_OP.wrapped(draw)


@functools.cache
def is_seeded_by_attributes(op_type: str) -> bool:
    """Whether an op draws noise from a stream that lies in its kernel."""
    definition = op_definition(op_type)
    return bool(definition) and any(attribute.name == "seed2" for attribute in definition.attr)


@functools.cache
def _draws_noise(op_type: str) -> bool:
    """Whether an op is seeded by its attributes, and has a shape for its only input."""
    inputs = is_seeded_by_attributes(op_type) and [x.name for x in op_definition(op_type).input_arg]
    return inputs in (["shape"], ["shape", "minval", "maxval"])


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
