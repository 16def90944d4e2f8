"""Telling an ill-conditioned problem from a bad formula."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.callbacks import has_parameters
from tfgrads._calls.structures import dense, is_differentiable, unwrapped
from tfgrads._calls.subject import Subject
from tfgrads._core.tensors.precision import in_double
from tfgrads._explain.examination import Examination
from tfgrads._explain.state import variables_preserved

_DOUBLE = (tf.float64, tf.complex128)


@without_autograph
def condition_numbers(f: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """The relative condition number |x f′ / f| of a scalar `f` in each element of each argument.

    No formula can keep more digits than the dtype's, less the base-10 logarithm of this. It is
    computed in float64, so `f` must accept that and stay in it. Where `f` is 0 it is not finite.
    """
    if callable(f) and has_parameters(f):
        args = tf.nest.map_structure(_widened_argument, args)
    subject = Subject("condition_numbers", f, args, real=tf.float64)
    if not subject.sources:
        raise subject.nothing_to_differentiate()
    for name, x in zip(subject.names, subject.sources, strict=True):
        if x.dtype not in _DOUBLE:
            raise TypeError(f"f reads {name} itself, so it must be float64, but is {x.dtype.name}")
    with variables_preserved():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(subject.sources)
            y = _scalar_in_double(subject)
        gradients = map(dense, tape.gradient(y, subject.sources), subject.sources)
    pairs = zip(subject.sources, gradients, strict=True)
    return subject.arranged([tf.abs(x) * (tf.abs(slope) / tf.abs(y)) for x, slope in pairs])


def _widened_argument(x: Any) -> Any:
    x = unwrapped(x)
    if not tf.is_tensor(x) and getattr(getattr(x, "dtype", None), "kind", "") in ("f", "c", "V"):
        x = tf.constant(x)
    return in_double(x) if is_differentiable(x) and x.dtype not in _DOUBLE else x


def _scalar_in_double(subject: Subject) -> tf.Tensor:
    try:
        trace = Examination.of(subject)
    except tf.errors.InvalidArgumentError as error:
        if not _internals.is_mixed_with_double(error):
            raise
        raise TypeError(f"f must compute in float64, but mixes dtypes: {error.message}") from error
    if len(trace.outputs) != 1 or trace.outputs[0].shape.num_elements() != 1:
        shapes = ", ".join(str(y.shape) for y in trace.outputs)
        raise ValueError(f"f must return a scalar, but returned shape {shapes or None}")
    dependent = trace.descendants(list(trace.sources.values()))
    for step in trace.leading_to_output():
        narrow = [y for y in step.outputs if is_differentiable(y) and y.dtype not in _DOUBLE]
        if narrow and any(id(x) in dependent and x.dtype in _DOUBLE for x in step.inputs):
            raise TypeError(
                f"f must compute in float64, but drops to {narrow[0].dtype.name} "
                f"at {step.place.filename}:{step.place.lineno}"
            )
    [y] = trace.outputs
    if y.dtype not in _DOUBLE:
        raise TypeError(f"f must compute in float64, but returned {y.dtype.name}")
    return tf.reshape(y, [])
