"""The op table drives the transforms, with their rows side by side.

Each row becomes a function of three numbers, which move its arguments along fixed directions. The
reference is a tape for each entry, which the table's own checks compare with differences.
"""

import contextlib
import functools
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import checks, modes
from tests.support.compare import largest
from tests.support.problem import Problem, weights
from tests.support.settings import without_op_tracebacks
from tests.table import ROWS
from tfgrads._transforms.rows import mapping
from tfgrads._transforms.rows.plan import CannotVectorize

BY_NAME = {row.name: row for row in ROWS}
COUNT = 3  # The table's most common size, so that a swapped axis keeps its shape.
# An eager tape does not keep what the second derivative needs, and raises.
FIRST_ORDER_ONLY = {"CTCLoss"}
# XLA compiles these ops only for arguments that it knows.
CONSTANT_UNDER_XLA = {"MatrixDiagV3", "Range"}
# These hold lists, loops, state or more than five axes, so their rows run one after another.
LOOPED = re.compile(
    "TensorList|.*-(rank|depth)-[6-9]|ResourceGather$|DeepCopy|ExtractImagePatches-many|Conv-3d"
    "|MatrixSquareRoot|CropAndResize$|ResizeBicubicGrad$|Qr-full|Cumprod$|Sum-negative|SegmentSumV2"
)


@pytest.fixture(autouse=True, scope="module")
def rules_on():
    with tfgrads.enabled(), without_op_tracebacks(), mock.patch.object(mapping, "FEW_ROWS", 0):
        yield


class Restricted(Problem):
    """A row on a subspace of its arguments."""

    def __init__(self, row):
        super().__init__(row)
        self.origin = tf.zeros([COUNT], tf.float64)
        self._axes = [self._vectors(x, 11 + i, COUNT) for i, x in enumerate(self.args)]
        self._views = [self._vectors(y, 23 + i, COUNT + 1) for i, y in enumerate(self.values)]

    def _vectors(self, like, seed, count):
        return np.stack([weights(like, seed + 100 * k).ravel() for k in range(count)])

    def at(self, t):
        pairs = zip(self.args, self._axes, strict=True)
        steps = [(x, tf.matmul(tf.cast(t[None], x.dtype), axes)) for x, axes in pairs]
        return [x + tf.reshape(step, x.shape) for x, step in steps]

    def f(self, t, count=COUNT):
        """So many mixtures of the outputs and their squares."""
        pairs = zip(self.row.outputs(*self.at(t)), self._views, strict=True)
        terms = [tf.matmul(v[:count], tf.reshape(y + y * y / 2, [v.shape[1], 1])) for y, v in pairs]
        return tf.add_n([tf.cast(tf.math.real(term[:, 0]), tf.float64) for term in terms])

    def loss(self, t):
        return self.f(t, 1)[0]

    def entries(self, f):
        return np.stack(
            [modes.reverse(lambda t, k=k: f(t)[k])(self.origin) for k in range(len(f(self.origin)))]
        )

    @functools.cached_property
    def jacobian(self):
        return self.entries(functools.partial(self.f, count=COUNT + 1))

    @functools.cached_property
    def hessian(self):
        return self.entries(modes.reverse(self.loss))


@functools.lru_cache(maxsize=1)
def problem_of(name):
    return Restricted(BY_NAME[name])


@contextlib.contextmanager
def refusals():
    reasons = []
    note = lambda self, reason: reasons.append(reason)
    with mock.patch.object(CannotVectorize, "__init__", note):
        yield reasons


def rows(p):
    return tfgrads.jacobian(p.f, p.origin), lambda: p.jacobian[:COUNT]


def columns(p):
    return tfgrads.jacobian(functools.partial(p.f, count=COUNT + 1), p.origin), lambda: p.jacobian


def hessian(p):
    return tfgrads.hessian(p.loss, p.origin), lambda: p.hessian


def taylor(p):
    v = np.array([0.7, -1.1, 0.4])
    along = tfgrads.directional_derivatives(p.loss, p.origin, v, 2)
    found = tf.stack([*along[1:], tfgrads.laplacian(p.loss, p.origin)])
    return found, lambda: np.array([p.jacobian[0] @ v, v @ p.hessian @ v, np.trace(p.hessian)])


def examples(p):
    points, origin = 1e-3 * np.cos(np.arange(COUNT**2)).reshape(COUNT, COUNT), tf.identity(p.origin)
    found = tfgrads.per_example_gradients(lambda t: p.loss(origin + t), origin, points)
    return found, lambda: np.stack([modes.reverse(p.loss)(tf.constant(t)) for t in points])


def cases():
    for row in ROWS:
        if "first_order" in row.skip and "higher_orders" in row.skip and row.corner:
            continue  # It draws anew at each call, or has no gradient.
        is_plain = not (row.label or row.corner or row.compiles_kernels)
        yield row, rows, modes.eager, not row.compiles_kernels
        yield row, columns, modes.eager, False
        yield row, examples, modes.graph, False
        if row.name not in FIRST_ORDER_ONLY:
            yield row, taylor, modes.eager, is_plain
            yield row, hessian, modes.eager, False
        if is_plain and "xla" not in row.skip and row.name not in CONSTANT_UNDER_XLA:
            yield row, rows, modes.xla, False


@pytest.mark.parametrize(
    ("row_name", "transform", "run"),
    [
        pytest.param(
            row.name,
            transform,
            run,
            id=f"{row.name}-{transform.__name__}-{run.__name__}",
            marks=[] if is_quick else [pytest.mark.slow],
        )
        for row, transform, run, is_quick in cases()
    ],
)
def test_row(row_name, transform, run):
    p, references = problem_of(row_name), []

    def computed():
        found, reference = transform(p)
        references.append(reference)
        return found

    with refusals() as reasons:
        found = run(computed)()
    noise = 64 * p.eps * largest(p.jacobian)
    checks.run(lambda _, close: close(found, references[0](), noise=noise), p)
    if transform in (rows, columns) and run is modes.eager and not LOOPED.match(row_name):
        assert not reasons
