"""A traced residual F(θ, x), and the maps that differentiating it leads to."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._calls.structures import filled
from tfgrads._calls.trace import Trace
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._numerics.systems import krylov
from tfgrads._numerics.systems.vectors import least_units, limits, uneven
from tfgrads._transforms.matrices import jacobians
from tfgrads._transforms.sparsity import constants, search
from tfgrads._transforms.sparsity.compression import Compression

# Builds ops, from a closure and tensors that begin with its parameters.
Map = Callable[[Closure, Tensors], list[tf.Tensor]]

# A map is the key under which its trace is kept, so equal arguments must give the same object.
partial_map = functools.cache(functools.partial)


def value(closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    """F(θ, x)."""
    *parameters, x = tensors
    return [shaped_like(closure.bind(parameters)[0](x), x)]


def product(transposed: bool, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    """J v or Jᵀ v from (θ, x, v), for J = ∂F/∂x."""
    *parameters, x, v = tensors
    trace = _in_unknowns(closure, parameters, x)
    return trace.pullback([v]) if transposed else trace.pushforward([v])


def linear_residual(transposed: bool, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    """J v − b or Jᵀ v − b from (θ, x, b, v)."""
    *point, b, v = tensors
    return [product(transposed, closure, [*point, v])[0] - b]


def pullback(
    function: Map, count: int, used: tuple[int, ...], closure: Closure, tensors: Tensors
) -> list[tf.Tensor]:
    """From the function's `count` tensors and a cotangent for each result that is `used`."""
    trace = Trace(functools.partial(function, closure), list(tensors[:count]), taped=False)
    given = dict(zip(used, tensors[count:], strict=True))
    found = trace.pull([given.get(i) for i in range(len(trace.outputs))])
    return filled(found, closure.values(trace.inputs))


def pushforward(function: Map, count: int, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    """From the function's `count` tensors and a tangent for each."""
    trace = Trace(functools.partial(function, closure), list(tensors[:count]), taped=False)
    return trace.pushforward(tensors[count:])


def runnable(function: Map, closure: Closure) -> Callable[..., list[tf.Tensor]]:
    """The map on the values of its tensors, eagerly too."""
    return closure.in_graph(function, lambda *tensors: function(closure, closure.operands(tensors)))


class Residual:
    """F and its Jacobian as functions of x alone. Eagerly, each is traced once."""

    def __init__(self, closure: Closure, parameters: Tensors, eps: float, grain: float = 0) -> None:
        self._closure, self._parameters = closure, parameters
        self.eps = eps  # The rounding unit of the least precise dtype.
        self.grain = grain  # The share of x that is known to round away in the residual.
        bound = lambda function: functools.partial(runnable(function, closure), *parameters)
        single = lambda run: lambda *vectors: run(*vectors)[0]
        self.value, self.matrix = single(bound(value)), single(bound(_matrix))
        self.pulled = single(bound(partial_map(product, True)))  # Jᵀ v, from x and v.
        self.pushed = single(bound(partial_map(product, False)))
        # From x and its other arguments, `krylov.solve_in_units` for J (False) or Jᵀ (True).
        self.iterated = {flag: bound(partial_map(_iterated, flag)) for flag in (False, True)}

    def traced(self, search: Callable[..., Any], option: Hashable) -> Callable[[tf.Tensor], Any]:
        """`search(self, x, option)` in a graph, which eager calls of one equation share."""
        closure, eps = self._closure, self.eps
        run = lambda x, *parameters: search(Residual(closure, parameters, eps), x, option)
        return lambda x: closure.in_graph((search, option, eps), run)(x, *self._parameters)

    def compression(self) -> Compression:
        """J's entries are never differentiated, so the constants that they use need no guard."""
        [function] = self._closure.functions
        found = search.searched(function, [], constants.followed(function.captured_inputs))
        return Compression.of(found.pattern, False, found.is_transposable)

    def entries(self, compression: Compression, x: tf.Tensor) -> tf.Tensor:
        return runnable(_Entries(compression), self._closure)(*self._parameters, x)[0]

    def left(self, x: tf.Tensor) -> tf.Tensor:
        """The residual at a root. Where that is 0 it may have been rounded, or have underflowed."""
        value, lost = self.value(x), limits(x)[1] + self.grain * tf.abs(x)
        return tf.where(tf.equal(value, 0) & tf.not_equal(x, 0), lost, value)

    def response(self, x: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        """A unit for each equation: about its change if the entries move by these sizes."""
        moves = sizes * (uneven(x) - 0.5), sizes * (uneven(x, 0.7548776662466927) - 0.5)
        return least_units(tf.maximum(*(tf.abs(self.pushed(x, v)) for v in moves)))


def _iterated(transposed: bool, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    *point, b, rtol, rows, columns = tensors
    times = lambda v: product(transposed, closure, [*point, v])[0]
    return krylov.solve_in_units(times, b, rtol, rows, columns)


def _matrix(closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    *parameters, x = tensors
    return jacobians(_in_unknowns(closure, parameters, x))


@dataclasses.dataclass(frozen=True)
class _Entries:
    """A map that is equal for equal patterns, and that no cache keeps alive."""

    compression: Compression

    def __call__(self, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
        *parameters, x = tensors
        return [self.compression.values(_in_unknowns(closure, parameters, x))]


def _in_unknowns(closure: Closure, parameters: Tensors, x: tf.Tensor) -> Trace:
    return Trace(lambda x: value(closure, [*parameters, x]), x, taped=False)
