"""A row of the op table, and values for its arguments.

Row(
    "SelfAdjointEigV2",
    tf.linalg.eigh,
    [positive_definite(2, 3, 3)],
    gauge_free=lambda values, vectors: (values, vectors * vectors),
    tolerance=Tolerance(1e-5, "the gaps between eigenvalues amplify rounding"),
    grow=[(100, 100, 100)],
)
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

import tfgrads
from tfgrads._core.ops.records import record_of

ELEMENTWISE_OPS = {op for op in tfgrads.registered_ops() if record_of(op).elementwise}
RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
REAL = ("float16", "bfloat16", "float32", "float64")
SINGLE_AND_DOUBLE = ("float32", "float64")
COMPLEX = ("complex64", "complex128")


@dataclasses.dataclass(frozen=True)
class Constrained:
    """An argument that must stay in a set, and the smooth map that takes it back there.

    The checks move `value` freely and hand `onto(value)` to the op. `draw(*shape)` gives another.
    """

    value: np.ndarray
    onto: Callable
    draw: Callable | None = None


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """A relative error that is allowed in the named checks, or in all, and why."""

    relative: float
    reason: str
    checks: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Row:
    """One use of an op, at a point where it is smooth.

    Attributes:
        op: the op's name, which `f` must really run; a tuple if `f` covers several.
        f: maps tensors to a tensor or to a structure of them, of which the float ones count.
        args: float or complex values, plain or `Constrained`, in the widest of `dtypes`.
        label: tells several rows of one op apart.
        dtypes: in each of these, the gradient must match the widest one's.
        exact: an elementwise `f` in mpmath, to check against at `points`, to third order.
        points: edges and tails, each a tuple of arguments.
        from_output: the inverse of `exact`, for ops whose tape keeps only the rounded output.
        skip: checks that TensorFlow itself cannot run for this op, each with the reason.
        compiles_kernels: each new derivative takes seconds to compile, so XLA and sessions get one.
        gauge_free: maps the outputs to tensors that no arbitrary sign, phase or order changes.
        tolerance: for an op that is less accurate than the checks demand.
        integers: further arguments of `f`, which some modes know only at run time.
        corner: an awkward use of an op that has a full row too. It gets first-order checks only,
            at a fifth of the cost.
        grow: how `benchmarks/rules.py` sizes the row. An elementwise `f` needs nothing. Otherwise
            it is the arguments' shapes at about a million elements; or, if `f` is tied to its
            shapes or runs several ops, a function from a count of elements (a dozen, a million)
            to a list of rows of that size with one op each.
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
    gauge_free: Callable | None = None
    tolerance: Tolerance | None = None
    integers: Sequence = ()
    corner: bool = False
    grow: Sequence | Callable | None = None

    @property
    def ops(self):
        return (self.op,) if isinstance(self.op, str) else self.op

    @property
    def name(self):
        return "-".join(filter(None, (self.ops[0], self.label)))

    @property
    def is_complex_twin(self):
        """Whether this is the complex row of an elementwise op, which has a real row too."""
        return self.label == "complex" and ELEMENTWISE_OPS.issuperset(self.ops)

    def tensors(self, dtype=None):
        """The arguments at the precision of `dtype`; complex ones stay complex."""
        real = tf.as_dtype(dtype or self.dtypes[-1]).real_dtype
        paired = tf.complex128 if real == tf.float64 else tf.complex64
        arrays = (np.asarray(x.value if isinstance(x, Constrained) else x) for x in self.args)
        return [
            tf.cast(tf.constant(x + 0.0), paired if x.dtype.kind == "c" else real) for x in arrays
        ]

    def outputs(self, *tensors):
        """The float outputs, free of gauge, as a list. `integers` may follow the arguments."""
        floats = [
            arg.onto(x) if isinstance(arg, Constrained) else x
            for arg, x in zip(self.args, tensors, strict=False)
        ]
        result = self.f(*floats, *(tensors[len(floats) :] or map(tf.constant, self.integers)))
        if self.gauge_free:
            result = self.gauge_free(*(result if isinstance(result, list | tuple) else [result]))
        return floats_in(result)


def floats_in(structure):
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [x for x in flat if x.dtype.is_floating or x.dtype.is_complex]


def on_older_releases(**skip):
    """A row's `skip`, for what TensorFlow could not run before 2.22."""
    return skip if RELEASE < (2, 22) else {}


def permutation(*axes):
    """With its negative axes, except on releases whose forward op aborts the process for them."""
    return list(axes) if RELEASE >= (2, 22) else [axis % len(axes) for axis in axes]


def uniform(*shape, low=0.3, high=1.7, seed=0):
    """Reproducible values that are distinct, and differ between shapes and seeds."""
    return np.random.default_rng([seed, *shape]).uniform(low, high, shape)


def complex_uniform(*shape, seed=0):
    return uniform(*shape, seed=seed) + 1j * uniform(*shape, low=-0.9, high=0.9, seed=seed + 100)


def positive_definite(*shape, seed=0, is_complex=False):
    """Hermitian matrices [..., n, n] whose eigenvalues are evenly spread between 1 and 3."""
    noise = (complex_uniform if is_complex else uniform)(*shape, seed=seed) - 1
    basis = np.linalg.qr(noise)[0]
    value = basis * np.linspace(1, 3, shape[-1]) @ np.conj(np.swapaxes(basis, -1, -2))
    draw = functools.partial(positive_definite, seed=seed, is_complex=is_complex)
    return Constrained(value, lambda x: (x + tf.linalg.adjoint(x)) * 0.5, draw)


def unit_norm(*shape, seed=0):
    """Real vectors of length 1 along the last axis."""
    value = uniform(*shape, seed=seed)
    return Constrained(
        value / np.linalg.norm(value, axis=-1, keepdims=True),
        lambda x: x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True)),
        functools.partial(unit_norm, seed=seed),
    )
