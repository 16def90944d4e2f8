"""The two linear maps between values that differ by replica and values that all replicas share."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.structures import dense, is_differentiable, packed, with_lists_joined
from tfgrads._core.primitives.attach import Tensors, attach

Map = Callable[[Any], Any]


@without_autograph
def psum(x: Any) -> Any:
    """The sum of a tensor, or of a structure of them, over the replicas, who then share it.

    Its gradient is `pbroadcast`. Outside a strategy it is the identity.
    """
    return _apply(x, _summed, psum, pbroadcast)


@without_autograph
def pbroadcast(x: Any) -> Any:
    """A shared tensor, or a structure of them, for each replica to use in its own way.

    The value is unchanged, and its gradient is `psum`. Outside a strategy it is the identity.
    """
    return _apply(x, list, pbroadcast, psum)


def _apply(x: Any, compute: Map, itself: Map, transpose: Map) -> Any:
    if not tf.distribute.has_strategy():
        return x
    if tf.distribute.in_cross_replica_context():
        raise RuntimeError(f"{itself.__name__} must be called inside strategy.run")

    def pullback(inputs: Tensors, upstream: Sequence[Any]) -> Tensors:
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            raise RuntimeError(
                f"the gradient of {itself.__name__} must be taken inside strategy.run"
            )
        return transpose(list(map(dense, upstream, inputs)))

    x = with_lists_joined(x)
    leaves = [leaf if leaf is None else tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(x)]
    floats = [leaf for leaf in leaves if is_differentiable(leaf)]
    others = [leaf for leaf in leaves if leaf is not None and not is_differentiable(leaf)]
    if floats:
        floats = attach(lambda *x: compute(x), floats, pullback, lambda _, t: itself(list(t)))
    results = {True: iter(floats), False: iter(compute(others))}
    return packed(x, [y if y is None else next(results[is_differentiable(y)]) for y in leaves])


def _summed(tensors: Tensors) -> Tensors:
    # One reduction cannot mix dtypes.
    sums = {}
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        alike = [x for x in tensors if x.dtype == dtype]
        sums[dtype] = iter(tf.distribute.get_replica_context().all_reduce("SUM", alike))
    return [next(sums[x.dtype]) for x in tensors]
