"""A user's function, or its gradient, as a traced map from one vector to another."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls import closure, structures
from tfgrads._calls.convention import Target
from tfgrads._calls.layout import Layout, finest
from tfgrads._calls.trace import Trace
from tfgrads._core.control.bodies import can_run_again
from tfgrads._core.control.replay import Replay
from tfgrads._core.control.state import will_compile
from tfgrads._core.ops.steps import with_bodies
from tfgrads._core.tensors.precision import epsilon
from tfgrads._transforms.axes import as_real_point
from tfgrads._transforms.products import require_scalar
from tfgrads._transforms.sparsity import constants, rules, search


class VectorFunction:
    """`f` for arguments that are `like` these, traced once. `name` is the public function's.

    Attributes:
        like: one such argument, as a vector.
        captures: what `f` closes over, with a handle for each variable.
        shape: of the derivative, as far as the trace tells it.
        coarsest: the least precise dtype that it computes in.
    """

    def __init__(
        self, f: Callable[..., Any], like: Any, name: str, of_gradient: bool = False
    ) -> None:
        target, self.of_gradient = Target(f, _as_point(like), "like"), of_gradient
        self._like = target.x
        leaves = [tf.convert_to_tensor(x) for x in tf.nest.flatten(self._like)]
        self._layout = Layout(leaves)
        self.like = tf.stop_gradient(self._layout.join(leaves))

        def flat(target: Target, vector: tf.Tensor) -> tf.Tensor:
            y = target(target.at(self._layout.split(vector)).x)
            return _scalar(y) if of_gradient else _flattened(y, leaves)

        self._traced = target.concrete(flat, self.like, need=name)
        if not all(target.isolate):
            self._traced = self._through_the_point(target, name)
        self.captures, graph = self._traced.captured_inputs, self._traced.graph
        self._is_inlined = can_run_again(graph)
        ops = list(with_bodies(graph.get_operations()))
        # Another's rule need not be the derivative of anything.
        self.is_symmetric = of_gradient and not any(map(rules.is_foreign, ops))
        floats = [y.dtype for op in ops for y in op.outputs if y.dtype.is_floating]
        self.coarsest = max(floats, key=epsilon)
        size = self.like.shape[0]
        self.shape = tf.TensorShape([size if of_gradient else graph.outputs[0].shape[0], size])

    def vector(self, x: Any) -> tf.Tensor:
        x = structures.with_variables(structures.with_lists_joined(x))
        leaves = structures.matching(x, self._like, "x", "like")
        if any(leaf is None for leaf in leaves):
            raise TypeError(f"x must have a value for each tensor of like, got {x!r:.60}")
        return self._layout.join(leaves)

    def operands(self) -> list[tf.Tensor]:
        """What stands for the captures now."""
        variables = {id(v.handle): v for v in self._traced.variables if self._is_inlined}
        return [tf.convert_to_tensor(variables.get(id(x), x)) for x in self.captures]

    def trace(self, x: tf.Tensor, operands: Sequence[tf.Tensor]) -> Trace:
        """In the function that is being built."""
        return Trace(lambda x: [self._image(x, operands)], x, taped=False, inside=True)

    def searched(self, free: frozenset[int]) -> search.Found:
        if not self.of_gradient:
            return search.searched(self._traced, [], free)
        specs = map(tf.TensorSpec.from_tensor, (self.like, *self.operands()))
        image = tf.function(lambda x, *operands: self._image(x, operands), autograph=False)
        return search.searched(image.get_concrete_function(*specs), self.captures, free)

    def _through_the_point(self, target: Target, name: str) -> Any:
        """The trace again, in which what `f` read for itself comes from its argument."""
        traced, own = self._traced, target.stand_ins(self._layout.split(self.like))
        if not any(target.isolate) and own.keys().isdisjoint(map(id, traced.captured_inputs)):
            raise TypeError(f"f must take the point as its argument in {name}, or read it itself")
        if not can_run_again(traced.graph):
            raise ValueError(
                f"f reads its variables itself, so in {name} it must not write one, draw noise or "
                "call Python. Pass a model training=False"
            )

        def again(vector: tf.Tensor) -> tf.Tensor:
            known = {id(v.handle): v for v in traced.variables}
            known |= target.stand_ins(self._layout.split(vector))
            operands = [tf.identity(known.get(id(x), x)) for x in traced.captured_inputs]
            return Replay().run(traced.graph, [vector, *operands], traced.graph.outputs[:1])[0]

        return closure.trace([again], self.like)[0].functions[0]

    def _image(self, x: tf.Tensor, operands: Sequence[tf.Tensor]) -> tf.Tensor:
        if not self.of_gradient:
            return self._value(x, operands)
        trace = Trace(lambda x: self._value(x, operands), x, taped=False, inside=True)
        return trace.pullback(trace.ones())[0]

    def _value(self, x: tf.Tensor, operands: Sequence[tf.Tensor]) -> tf.Tensor:
        """Ops are far cheaper to differentiate than a call of them."""
        graph = self._traced.graph
        if self._is_inlined:
            decided = constants.decisions(graph) if will_compile() else {}
            instead = {op: lambda *_, y=y: tf.identity(y) for op, y in decided.items()}
            return Replay(instead=instead).run(graph, [x, *operands], graph.outputs[:1])[0]
        pairs = zip(self.captures, operands, strict=True)
        captures = [own if own.dtype == tf.resource else y for own, y in pairs]
        return _internals.call_with_captures(self._traced, [x], captures)


def traced(compute: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """A `tf.function` for arguments of fixed shapes, which does not warn of many traces."""
    function, kept = tf.function(compute, autograph=False), dict[Any, Any]()

    def call(*tensors: tf.Tensor) -> tf.Tensor:
        if (key := (will_compile(), _internals.in_save_context())) not in kept:
            kept[key] = function.get_concrete_function(*map(tf.TensorSpec.from_tensor, tensors))
        return kept[key](*tensors)

    return call


def _as_point(like: Any) -> Any:
    """A spec stands for ones."""
    for path, x in zip(structures.paths(like, "like"), tf.nest.flatten(like), strict=True):
        if isinstance(getattr(x, "shape", None), tf.TensorShape) and not x.shape.is_fully_defined():
            raise ValueError(f"{path} must have a known shape, but has {x.shape}")
    filled = lambda x: tf.ones(x.shape, x.dtype) if isinstance(x, tf.TensorSpec) else x
    point = as_real_point(tf.nest.map_structure(filled, like), argument="like")
    if not tf.nest.flatten(structures.with_variables(point)):
        raise ValueError(f"like must hold at least one tensor, got {like!r}")
    return point


def _scalar(y: Any) -> tf.Tensor:
    y = tf.convert_to_tensor(y) if isinstance(y, tf.Variable) else y
    require_scalar(y, "f")
    return tf.reshape(y, [])


def _flattened(y: Any, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    named = zip(structures.paths(y, "f(x)"), tf.nest.flatten(y), strict=True)
    leaves = {path: tf.convert_to_tensor(x) for path, x in named if x is not None}
    for path, leaf in leaves.items():
        if not leaf.dtype.is_floating:
            raise TypeError(f"{path} must have a real float dtype, but is {leaf.dtype.name}")
    if not leaves:
        raise TypeError(f"f must return at least one tensor, got {y!r:.60}")
    outputs = list(leaves.values())
    return Layout(outputs, finest([*inputs, *outputs])).join(outputs)
