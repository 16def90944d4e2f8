"""A row of the op table."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
REAL = ("float16", "bfloat16", "float32", "float64")
SINGLE_AND_DOUBLE = ("float32", "float64")
COMPLEX = ("complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Row:
    """One use of an op, at a point where it is smooth.

    Attributes:
        op: the op's name, which `f` must really run; a tuple if `f` covers several.
        f: maps tensors to one tensor. Arguments that have no gradient are closed over.
        args: float or complex values. The suite runs them in the widest of `dtypes`.
        label: tells several rows of one op apart.
        dtypes: in each of these, the gradient must match the widest one's.
        exact: an elementwise `f` in mpmath, to check against at `points`, to third order.
        points: edges and tails, each a tuple of arguments.
        from_output: the inverse of `exact`, for ops whose tape keeps only the rounded output.
        skip: checks that TensorFlow itself cannot run for this op, each with the reason.
        compiles_kernels: each new derivative takes seconds to compile.
    """

    op: str | tuple[str, ...]
    f: Callable
    args: Sequence
    label: str = ""
    dtypes: Sequence[str] = SINGLE_AND_DOUBLE
    exact: Callable | None = None
    points: Sequence = ()
    from_output: Callable | None = None
    skip: Mapping[str, str] = dataclasses.field(default_factory=dict)
    compiles_kernels: bool = False

    @property
    def ops(self):
        return (self.op,) if isinstance(self.op, str) else self.op

    @property
    def name(self):
        return "-".join(filter(None, (self.ops[0], self.label)))

    def tensors(self, dtype=None):
        """The arguments at the precision of `dtype`; complex ones stay complex."""
        real = tf.as_dtype(dtype or self.dtypes[-1]).real_dtype
        paired = tf.complex128 if real == tf.float64 else tf.complex64
        arrays = map(np.asarray, self.args)
        return [
            tf.cast(tf.constant(x + 0.0), paired if x.dtype.kind == "c" else real) for x in arrays
        ]


def permutation(*axes):
    """With its negative axes, except on releases whose forward op aborts the process for them."""
    return list(axes) if RELEASE >= (2, 22) else [axis % len(axes) for axis in axes]


def uniform(*shape, low=0.3, high=1.7, seed=0):
    """Reproducible values that are distinct, and differ between shapes and seeds."""
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def complex_uniform(*shape, seed=0):
    return uniform(*shape, seed=seed) + 1j * uniform(*shape, low=-0.9, high=0.9, seed=seed + 100)
