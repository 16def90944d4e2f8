"""`explain_gradient`."""

from collections.abc import Callable
from typing import Any

from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.subject import Subject
from tfgrads._explain import cuts, nonfinite
from tfgrads._explain.backward import Backward
from tfgrads._explain.examination import Examination
from tfgrads._explain.findings import Explanation, Finding, merged
from tfgrads._explain.state import variables_preserved
from tfgrads._explain.values import has_nan

_INNER = "f returns no tensor, so this is about the gradients that it takes itself."


@without_autograph
def explain_gradient(f: Callable[..., Any], *args: Any) -> Explanation:
    """Run `f(*args)` and the gradient of the sum of its outputs, and say what is wrong with it.

    The result prints as a few lines for each of its `.findings`. An `f` with no parameters is
    called as `f()`; with no `args` either, every trainable variable that it reads is examined.
    `f` runs once, with every `tf.function` running eagerly, and variables are put back after it.
    If it returns no tensor, as `train_on_batch` does not, its own gradients are examined.
    """
    subject = Subject("explain_gradient", f, args)
    findings: list[Finding] = []
    with variables_preserved():
        trace = Examination.of(subject)
        inner = [] if trace.returns_tensors else trace.inner()
        if not (inner or trace.sources):
            raise subject.nothing_to_differentiate()
        for backward in map(Backward, inner or [trace]):
            findings += nonfinite.Search(backward).findings()
            findings += [*cuts.cuts(backward), *nonfinite.absorbed(backward)]
    is_nan = any(has_nan(y) for examined in inner or [trace] for y in examined.outputs)
    return Explanation(merged(findings), is_nan, (_INNER,) if inner else ())
