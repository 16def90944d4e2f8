"""A row at the sizes that `benchmarks/rules.py` times."""

import dataclasses
import inspect

import numpy as np
import tensorflow as tf

from tests.support.row import ELEMENTWISE_OPS, Constrained, Row, uniform

DOZEN, MILLION = 12, 10**6


def sized(row, count):
    """Rows of about `count` elements that each time one op; none if the row cannot grow."""
    if callable(row.grow):
        return list(row.grow(count))
    if row.grow:
        return [_redrawn(row, row.grow) if count > DOZEN else row]
    if row.corner or not ELEMENTWISE_OPS.issuperset(row.ops):
        return []
    row = _redrawn(row, [(count,) if np.ndim(x) else () for x in row.args])
    if len(row.ops) == 1:
        return [row]
    return [dataclasses.replace(row, op=op, f=raw(op)) for op in row.ops]


def raw(op, **attributes):
    """The op as a function of its inputs in order."""
    function = getattr(tf.raw_ops, op)
    names = [name for name in inspect.signature(function).parameters if name not in attributes]
    return lambda *inputs: function(**dict(zip(names, inputs, strict=False)), **attributes)


def use(op, args, integers=(), label="", **attributes):
    """A row for an op whose float inputs come first."""
    return Row(op, raw(op, **attributes), args, label, integers=integers)


def matrix(count):
    """The shape of a matrix with rows of 100, or of 4 if it is small."""
    width = 100 if count > DOZEN else 4
    return count // width, width


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def indices(*shape, below):
    return np.random.default_rng([below, *shape]).integers(below, size=shape, dtype=np.int32)


def _redrawn(row, shapes):
    def draw(x, shape, seed):
        if isinstance(x, Constrained):
            return x.draw(*shape) if x.draw else Constrained(np.resize(x.value, shape), x.onto)
        if np.iscomplexobj(x):
            return draw(np.real(x), shape, seed) + 1j * draw(np.imag(x), shape, seed + 50)
        return uniform(*shape, low=np.min(x), high=np.max(x), seed=seed)

    pairs = enumerate(zip(row.args, shapes, strict=True))
    return dataclasses.replace(row, args=[draw(x, shape, seed) for seed, (x, shape) in pairs])
