"""A traced residual F(θ, x), and the maps that differentiating it leads to."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._calls.structures import filled
from tfgrads._calls.trace import Trace
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._numerics.systems import krylov
from tfgrads._transforms.matrices import jacobians

Tensors = Sequence[tf.Tensor]
# Builds ops, from a closure and tensors that begin with its parameters.
Map = Callable[[Closure, Tensors], list[tf.Tensor]]

# A map is the key under which its trace is kept, so equal arguments must give the same object.
oriented = functools.cache(functools.partial)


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


@functools.cache
def pullback_of(function: Map, count: int, used: tuple[int, ...]) -> Map:
    """From the function's `count` tensors and a cotangent for each result that is `used`."""

    def pullback(closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
        trace = Trace(functools.partial(function, closure), list(tensors[:count]), taped=False)
        given = dict(zip(used, tensors[count:], strict=True))
        found = trace.pull([given.get(i) for i in range(len(trace.outputs))])
        return filled(found, closure.values(trace.inputs))

    return pullback


@functools.cache
def pushforward_of(function: Map, count: int) -> Map:
    """From the function's `count` tensors and a tangent for each."""

    def pushforward(closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
        trace = Trace(functools.partial(function, closure), list(tensors[:count]), taped=False)
        return trace.pushforward(tensors[count:])

    return pushforward


def runnable(function: Map, closure: Closure) -> Callable[..., list[tf.Tensor]]:
    """The map on the values of its tensors, eagerly too."""
    return closure.in_graph(function, lambda *tensors: function(closure, closure.operands(tensors)))


class Residual:
    """F and its Jacobian as functions of x alone. Eagerly, each is traced once."""

    def __init__(self, closure: Closure, parameters: Tensors, eps: float) -> None:
        self.eps = eps  # The rounding unit of the least precise dtype.

        def of_x(function: Map) -> Callable[..., tf.Tensor]:
            run = runnable(function, closure)
            return lambda *vectors: run(*parameters, *vectors)[0]

        self.value, self.matrix = of_x(value), of_x(_matrix)
        self.pulled = of_x(oriented(product, True))  # Jᵀ v, from x and v.

        @functools.cache
        def iterative_solver(transposed: bool) -> Callable[..., list[tf.Tensor]]:
            run = runnable(oriented(_iterated, transposed), closure)
            return functools.partial(run, *parameters)

        # Its functions map x, b and rtol to `krylov.solve`'s results for J or Jᵀ.
        self.iterative_solver = iterative_solver


def _iterated(transposed: bool, closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    *point, b, rtol = tensors
    return list(krylov.solve(lambda v: product(transposed, closure, [*point, v])[0], b, rtol))


def _matrix(closure: Closure, tensors: Tensors) -> list[tf.Tensor]:
    *parameters, x = tensors
    return jacobians(_in_unknowns(closure, parameters, x))


def _in_unknowns(closure: Closure, parameters: Tensors, x: tf.Tensor) -> Trace:
    return Trace(lambda x: value(closure, [*parameters, x]), x, taped=False)
