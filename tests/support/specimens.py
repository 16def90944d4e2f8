"""Each distinct use of an op that the table's rows, and their gradients, make."""

import collections
import dataclasses
import functools

import numpy as np
import tensorflow as tf

from tests.support.problem import Problem
from tests.table import ROWS
from tfgrads import _internals
from tfgrads._core.ops.records import RECORDS
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules.withheld import collected

# Of the uses that only a gradient makes. Those of a row's own op are all kept.
MOST_INCIDENTAL = 8


@dataclasses.dataclass
class Specimen:
    """An op that ran eagerly, and the row in which it did."""

    row: str
    step: Step

    def __repr__(self):
        shapes = [x.shape.as_list() for x in self.inputs]
        return f"{self.step.type} of {shapes} with {self.step.attributes}, from row {self.row}"

    @property
    def inputs(self):
        return list(self.step.inputs)

    @property
    def floats(self):
        return [i for i, x in enumerate(self.inputs) if x.dtype.is_floating or x.dtype.is_complex]

    def run(self, changed):
        """The results, with other values for some inputs, by their place."""
        return self.step.run([changed.get(i, x) for i, x in enumerate(self.inputs)])

    def traced(self, inputs):
        """The same op on these tensors of a graph."""
        return Step.of(self.step.run(inputs)[0].op)


@functools.cache
def specimens():
    own, incidental = collections.defaultdict(dict), collections.defaultdict(dict)
    for row in ROWS:

        def note(op, inputs, attributes, outputs, row=row):
            named = dict(zip(attributes[::2], attributes[1::2], strict=True))
            if op not in RECORDS or not all(map(_can_be_read, tf.nest.flatten(inputs))):
                return
            step = Step(op, tf.nest.flatten(inputs), tf.nest.flatten(outputs or ()), named)
            (own if op in row.ops else incidental)[op].setdefault(
                _key(step), Specimen(row.name, step)
            )

        with collected(), _internals.reading_variables_apart(), _internals.observing_ops(note):
            problem = Problem(row)
            if not row.compiles_kernels:
                assert problem.expected
    return {
        op: [*own[op].values(), *_spread(list(incidental[op].values()))]
        for op in {*own, *incidental}
    }


def _can_be_read(x):
    return _internals.variable_dtype(x) if x.dtype == tf.resource else x.dtype != tf.variant


def _key(step):
    settings = [x.numpy().tolist() for x in step.inputs if x.dtype.is_integer]
    return repr([step.attributes, [(x.shape, x.dtype) for x in step.inputs], settings])


def _spread(found):
    """A few, from the lowest rank to the highest."""
    found.sort(key=lambda s: [x.shape.rank for x in (*s.step.outputs, *s.inputs)])
    places = np.linspace(0, len(found) - 1, min(len(found), MOST_INCIDENTAL))
    return [found[round(place)] for place in places]
