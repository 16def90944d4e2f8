"""Random compositions of ops agree across modes, and with finite differences.

Outputs that cannot be judged are masked by `tf.where`, so their infinities and NaNs must be
absorbed. TFGRADS_SEEDS=0:5000 runs a longer range of seeds.
"""

import os

import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.programs import Program

FIRST, END = map(int, os.environ.get("TFGRADS_SEEDS", "0:30").split(":"))
BATCH = 30  # Forward mode traces each op again for every test.
MARKS = [] if "TFGRADS_SEEDS" in os.environ else [pytest.mark.slow]  # Seeds asked for always run.


class Judge:
    def __init__(self, seed):
        self.program = program = Program(seed)
        self.message = f"seed {seed}: {program}"
        self.inputs = list(map(tf.constant, program.inputs))
        self.directions = [tf.constant(program.random.normal(size=x.shape)) for x in self.inputs]
        self.weights = program.random.normal(size=program.finite.shape)

    def loss(self, mask, *inputs):
        return tf.reduce_sum(tf.where(mask, self.program(*inputs), 0) * self.weights)

    def gradients(self, f, mask, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = f(mask, *inputs)
        return list(map(modes.dense, tape.gradient(y, inputs), inputs))

    def reverse(self, f):
        def slope(mask, *inputs):
            pairs = zip(self.gradients(f, mask, *inputs), self.directions, strict=True)
            return sum(tf.reduce_sum(g * v) for g, v in pairs)

        return slope

    def forward(self, f, mask):
        with tf.autodiff.ForwardAccumulator(self.inputs, self.directions) as accumulator:
            y = f(mask, *self.inputs)
        return modes.dense(accumulator.jvp(y), y)

    def assert_close(self, actual, expected, slack=0.0):
        """Terms of size 1 may cancel, and leave their rounding errors."""
        assert_close(actual, expected, 5e-9, 1e-11 + slack, self.message)

    def assert_differences_agree(self, f, mask):
        def difference(step):
            pairs = list(zip(self.inputs, self.directions, strict=True))
            ahead, behind = (f(mask, *(x + h * v for x, v in pairs)) for h in (step, -step))
            return float(ahead - behind) / (2 * step)

        coarse, fine = difference(2e-6), difference(1e-6)
        rounding = 1e-7 * (1 + abs(fine) + abs(float(f(mask, *self.inputs))))
        self.assert_close(
            self.reverse(f)(mask, *self.inputs), fine, 2 * abs(coarse - fine) + rounding
        )

    def check(self):
        finite, smooth = self.program.finite, self.program.smooth
        gradients = lambda *inputs: self.gradients(self.loss, finite, *inputs)
        expected = gradients(*self.inputs)
        for runner in (modes.graph, modes.xla):
            for actual, eager in zip(runner(gradients)(*self.inputs), expected, strict=True):
                self.assert_close(actual, eager)
        slope = self.reverse(self.loss)
        self.assert_close(self.forward(self.loss, finite), slope(finite, *self.inputs))
        self.assert_differences_agree(self.loss, smooth)
        self.assert_differences_agree(slope, smooth)


@pytest.mark.parametrize("start", [pytest.param(k, marks=MARKS) for k in range(FIRST, END, BATCH)])
def test_modes_agree(start):
    judges = [Judge(seed) for seed in range(start, min(start + BATCH, END))]
    for judge in judges:
        judge.check()


def test_the_programs_reach_every_kind_of_output():
    programs = [Program(seed) for seed in range(30)]
    assert np.mean([p.smooth.mean() for p in programs]) > 0.25
    assert sum((p.finite & ~p.smooth).any() for p in programs) >= 5
    assert sum(np.isnan(p(*p.inputs)).any() and p.finite.any() for p in programs) >= 5
