"""CTC loss past the first order, against the sum over its paths."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close

pytestmark = pytest.mark.every_release

LOGITS, DIRECTION = np.random.default_rng(0).normal(size=(2, 2, 4, 3)).astype("f")
LABELS, COUNTS, LENGTHS = np.array([[1, 1], [2, 0]], "i"), [2, 1], [4, 3]


def exact(t):
    def likelihood(i):
        rows = [
            [mp.exp(float(z) + t * float(d)) for z, d in zip(*pair, strict=True)]
            for pair in zip(LOGITS[i], DIRECTION[i], strict=True)
        ]
        spelled = lambda path: [label for label, _ in itertools.groupby(path) if label]
        paths = itertools.product(range(3), repeat=LENGTHS[i])
        chance = lambda path: mp.fprod(
            row[k] / sum(row) for row, k in zip(rows, path, strict=False)
        )
        return sum(chance(path) for path in paths if spelled(path) == list(LABELS[i, : COUNTS[i]]))

    return -mp.log(likelihood(0) * likelihood(1))


@pytest.mark.parametrize(
    "steps",
    [
        "reverse reverse",
        "reverse reverse graph",
        "graph reverse reverse",
        "reverse forward graph",
        "forward graph",
        "reverse " * 3,
    ],
)
@pytest.mark.parametrize("labels", [LABELS, tf.sparse.from_dense(LABELS)], ids=["dense", "sparse"])
def test_in_every_mode(labels, steps):
    counts = COUNTS if labels is LABELS else None
    loss = lambda z: tf.nn.ctc_loss(labels, z, counts, LENGTHS, False, blank_index=0)
    actual = modes.mix(lambda t: tf.reduce_sum(loss(LOGITS + t * DIRECTION)), steps)(
        tf.constant(0.0)
    )
    assert_close(actual, float(mp.diff(exact, 0, modes.order_of(steps))), 1e-4)
