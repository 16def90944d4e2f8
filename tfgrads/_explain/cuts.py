"""Why a gradient is None."""

from collections.abc import Iterator

import tensorflow as tf

from tfgrads._core.ops.steps import Step
from tfgrads._core.rules import registry
from tfgrads._explain import remedies
from tfgrads._explain.backward import Backward, carries_gradient, has_rule
from tfgrads._explain.examination import Examination
from tfgrads._explain.findings import Finding
from tfgrads._explain.values import describe_error

_CUT = "None gradient for {arguments}: the path is cut by {op}"
_NO_PATH = "None gradient for {arguments}: no path reaches the output"


def cuts(backward: Backward) -> Iterator[Finding]:
    """The first cut on each path from an argument without a gradient, and any rule that raises."""
    trace = backward.trace
    raising = {
        *backward.errors,
        *(s for s in backward.upstream if s.is_recorded and not has_rule(s)),
    }
    steps = trace.leading_to_output()
    for name, source in trace.sources.items():
        is_none, found = backward.gradient(source) is None, False
        connected = {id(source)}
        for step in steps if is_none or raising else ():
            positions = [i for i, x in enumerate(step.inputs) if id(x) in connected]
            reasons = [why_cut(backward, step, position) for position in positions]
            if None in reasons:
                connected.update(id(y) for y in step.outputs if carries_gradient(y))
            for reason in filter(None, reasons if is_none or step in raising else ()):
                found = True
                yield Finding.at(step, "none", _CUT, *reason, name)
        if is_none and not found:
            yield _no_path(trace, name)


def why_cut(backward: Backward, step: Step, position: int) -> tuple[str, str] | None:
    """Why no gradient passes to this input, and a remedy."""
    if step.type == "StopGradient" and step.name != step.type:
        return f"{step.name} passes no gradient to this argument.", "expect None."
    if step.type == "StopGradient":
        return "tf.stop_gradient passes no gradient.", "remove it, or expect None."
    if not any(map(carries_gradient, step.outputs)):
        dtype: tf.DType = step.outputs[0].dtype
        kind = "an integer dtype" if dtype.is_integer else "a dtype"
        verb = "casts to" if step.type == "Cast" else "gives"
        return f"It {verb} {dtype.name}, {kind} that carries no gradient.", remedies.for_cut(step)
    if not step.is_recorded:
        return "It ran while recording was stopped.", "move it to where tapes record."
    if not has_rule(step):
        return f"{step.type} has no gradient rule, so a tape raises LookupError.", remedies.NO_RULE
    if step in backward.errors:
        return f"Its rule raises {describe_error(backward.errors[step])}", remedies.NO_RULE
    if step.backward is None and registry.lookup(step.type) is None:
        detail = f"{step.type} has no gradient rule: it is marked as not differentiable."
        return detail, remedies.for_cut(step)
    if step in backward.downstream and backward.downstream[step][position] is None:
        return f"Its rule gives no gradient for its input {position}.", remedies.for_cut(step)
    return None


def _no_path(trace: Examination, name: str) -> Finding:
    detail = "The output does not depend on it through TensorFlow ops."
    remedy = "check that f uses it, and not by way of NumPy, Python numbers or assign."
    if not trace.returns_tensors:
        detail = "f returns no tensor, and NumPy arrays and Python numbers carry no gradient."
        remedy = "return the loss as a tensor, as model(x) does and model.predict does not."
    filename, lineno, _ = trace.place
    return Finding("none", None, filename, lineno, detail, remedy, (name,), headline=_NO_PATH)
