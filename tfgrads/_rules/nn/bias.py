"""Adding a bias to each channel. These ops keep stock's rules."""

from typing import Any

import tensorflow as tf

from tfgrads._core.ops import Labelled, Site, Wiring, bounds, by_labels
from tfgrads._core.ops.bounds import sums
from tfgrads._core.ops.records import ALL, FIRST
from tfgrads._core.ops.stack import Stack, with_trailing_axes
from tfgrads._core.ops.stacking import by_elements, mend_pfor, stacks
from tfgrads._core.ops.steps import Step
from tfgrads._core.tensors.broadcasting import accumulate


def _by_channel(site: Site) -> Wiring:
    rank = len(site.shape_of(0))
    labels = lambda x: range(rank) if x.ndim == rank else [site.step.channel_axis % rank]
    return by_labels(*(Labelled(x, labels(x)) for x in (site.results, site.sources)))


@stacks("BiasAdd", linear=ALL, uses_all=True, bounds=bounds.added, reads=_by_channel)
def bias_add(step: Step, x: Any, bias: Any) -> Any:
    bias = with_trailing_axes(bias, x.shape.rank - 1 - step.channel_axis % x.shape.rank)
    return by_elements(Step("AddV2", step.inputs, step.outputs), x, bias)


@stacks("BiasAddGrad", linear=FIRST, uses_all=True, bounds=sums, reads=_by_channel)
def bias_gradient(step: Step, g: Stack) -> tf.Tensor:
    others = [axis + 1 for axis in range(g.shape.rank) if axis != step.channel_axis % g.shape.rank]
    return accumulate(g.values, others)


mend_pfor("BiasAdd", "BiasAddGrad")  # With channels first, its converters are for rank 4 alone.
