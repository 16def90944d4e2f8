"""Finding where a gradient went wrong."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._core.arguments import without_autograph
from tfgrads._core.subject import Subject
from tfgrads._explain import cuts, nonfinite
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Explanation
from tfgrads._explain.trace import Trace

__all__ = ["explain_gradient"]


@without_autograph
def explain_gradient(f: Callable[..., Any], *args: Any) -> Explanation:
    """Run `f(*args)` and the gradient of the sum of its outputs, and say what is wrong with it.

    The result prints as a few lines for each of its `.findings`. An `f` with no parameters is
    called as `f()`; with no `args` either, every trainable variable that it reads is examined.
    `f` runs once, with every `tf.function` running eagerly.
    """
    subject = Subject("explain_gradient", f, args)
    trace = Trace(subject)
    if not trace.sources:
        found = ", ".join(x.dtype.name for x in tf.nest.flatten(subject.args) if tf.is_tensor(x))
        raise TypeError(
            "explain_gradient needs a float or complex argument or variable, since others have "
            f"no gradient; got {found or 'none'}"
        )
    backward = Backward(trace)
    findings = [*nonfinite.origins(backward), *cuts.cuts(backward), *nonfinite.absorbed(backward)]
    return Explanation.of(findings, output_is_nan=any(map(nonfinite.has_nan, trace.outputs)))
