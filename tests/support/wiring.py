"""Checking what an op's record says that its results read, against the op itself."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import tensorflow as tf

from tests.support.problem import wide
from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable as is_float
from tfgrads._core.ops.records import RECORDS
from tfgrads._core.tensors.precision import epsilon
from tfgrads._transforms.sparsity import facts
from tfgrads._transforms.sparsity.patterns import Pattern, identity
from tfgrads._transforms.sparsity.steps import Application


def reads(specimen, record):
    """Nudging one element at a random point changes no result outside the declared pattern.

    That holds with each input of another kind unknown, and with a third of a factor known to be 0.
    """
    rng, floats = np.random.default_rng(0), specimen.floats
    if not floats or sum(x.shape.num_elements() for x in specimen.inputs) > 20_000:
        return
    inputs = [
        x * tf.cast(1 + rng.random(x.shape) / 64, x.dtype) if is_float(x) else x
        for x in specimen.inputs
    ]
    hidden = [None, *(i for i, x in enumerate(inputs) if x.dtype.is_integer or x.dtype.is_bool)]
    with mock.patch.dict(RECORDS, {specimen.step.type: record}):
        for place in floats[:4]:
            assert_covered(specimen, inputs, place, hidden, rng)
        for other, place in itertools.permutations(record.factors, 2):
            if other in floats and place in floats:
                mask = tf.cast(rng.random(inputs[other].shape) > 1 / 3, inputs[other].dtype)
                masked = [x * mask if i == other else x for i, x in enumerate(inputs)]
                assert_covered(specimen, masked, place, [None], rng, constant=other)


def assert_covered(specimen, inputs, place, hidden, rng, constant=None):
    x, size = inputs[place], inputs[place].shape.num_elements()
    try:
        before = specimen.step.run(inputs)
    except tf.errors.InvalidArgumentError:  # The point is outside its domain.
        return
    columns, changes = rng.permutation(size)[:12], []
    for j in columns:
        nudge = tf.reshape(tf.cast(tf.one_hot(j, size), x.dtype), x.shape) * epsilon(x.dtype) ** 0.3
        after = specimen.step.run(
            [x + nudge * x if i == place else y for i, y in enumerate(inputs)]
        )
        changes.append(
            [is_changed(a, b) if is_float(a) else None for a, b in zip(after, before, strict=True)]
        )
    with _internals.scratch_graph():
        step = dataclasses.replace(specimen.traced(inputs), outputs=before)
    # The other results of a normalization may be memory that was never written.
    count = 3 if step.type.startswith("FusedBatchNorm") else None
    for unknown in hidden:
        operands = [
            facts.Fact(tuple(y.shape))
            if i == unknown or (is_float(y) and i != constant)
            else facts.constant(y)
            for i, y in enumerate(inputs)
        ]
        operands[place] = facts.Fact(tuple(x.shape), pattern=Pattern.of(identity(size)))
        application = Application(step, operands)
        for index, (y, result) in enumerate(zip(before[:count], application.results, strict=False)):
            if not is_float(y):
                assert result.value is None or np.array_equal(result.value, y), specimen
                continue
            assert result.support is None or not wide(y)[~result.support].any(), specimen
            if (terms := application.terms(index, [place])) is not None and size:
                found = Pattern(result.height, lambda terms=terms: terms).matrix(size)
                changed = np.stack([change[index] for change in changes], 1)
                assert not (changed & ~found[:, columns].toarray()).any(), (
                    specimen,
                    place,
                    unknown,
                )


def is_changed(a, b):
    eps, a, b = epsilon(a.dtype), wide(a).ravel(), wide(b).ravel()
    with np.errstate(invalid="ignore"):
        return abs(a - b) > 4 * eps * np.max(abs(b), where=np.isfinite(b), initial=0)
