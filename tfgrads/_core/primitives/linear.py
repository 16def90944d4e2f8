"""A linear map and its adjoint, each the other's gradient."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.ops.records import ALL, Record
from tfgrads._core.primitives.attach import Tensors, attach, localize
from tfgrads._core.tensors.sparse import densify

Map = Callable[..., tf.Tensor]
_LINEAR = Record(linear=ALL)


def linear_pair(apply: Map, adjoint: Map) -> tuple[Map, Map]:
    """The same two maps, right to any order in both modes whatever ops they are made of.

    Each is called as `(x, *settings)` with the same settings, and is linear in x over the reals.
    The settings, tensors or Python values, get no gradient.
    """

    def paired(one: Map, other: Map) -> Map:
        def function(x: tf.Tensor, *settings: Any) -> tf.Tensor:
            settings = tuple(map(localize, settings))

            def pullback(_: Tensors, upstream: Tensors) -> list[tf.Tensor]:
                return [paired(other, one)(densify(upstream[0]), *settings)]

            def pushforward(_: Tensors, tangents: Tensors) -> list[tf.Tensor]:
                return [function(tangents[0], *settings)]

            compute = lambda x: [one(x, *settings)]
            return attach(compute, [x], pullback, pushforward, record=_LINEAR)[0]

        return function

    return paired(apply, adjoint), paired(adjoint, apply)
