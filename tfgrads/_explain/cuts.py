"""Why a gradient is None."""

from collections.abc import Iterator

import tensorflow as tf

from tfgrads._core import registry
from tfgrads._explain.backward import Backward, carries_gradient, has_rule
from tfgrads._explain.findings import Finding
from tfgrads._explain.trace import Step

_SURROGATE = "use a smooth function here, or give it a surrogate rule with tfgrads.custom_gradient."


def cuts(backward: Backward) -> Iterator[Finding]:
    """The first cut on each path from an argument without a gradient, and any op without a rule."""
    trace = backward.trace
    for name, source in trace.sources.items():
        is_none, found = backward.gradient(source) is None, False
        connected = {id(source)}
        for step in trace.leading_to_output:
            positions = [i for i, x in enumerate(step.inputs) if id(x) in connected]
            reasons = [_why_cut(backward, step, position) for position in positions]
            if None in reasons:
                connected.update(id(y) for y in step.outputs if carries_gradient(y))
            raises = not has_rule(step) and any(
                backward.gradient(y) is not None for y in step.outputs
            )
            for reason in filter(None, reasons if is_none or raises else ()):
                found = True
                yield Finding("none", step.op, step.filename, step.lineno, *reason, (name,))
        if is_none and not found:
            detail = "The output does not depend on it through TensorFlow ops."
            remedy = "check that f uses it, and not by way of NumPy, Python numbers or assign."
            yield Finding("none", None, trace.filename, trace.lineno, detail, remedy, (name,))


def _why_cut(backward: Backward, step: Step, position: int) -> tuple[str, str] | None:
    """Why no gradient passes to this input, and a remedy."""
    if step.op == "StopGradient":
        return "tf.stop_gradient passes no gradient.", "remove it, or expect None."
    if not any(map(carries_gradient, step.outputs)):
        dtype: tf.DType = step.outputs[0].dtype
        kind = "an integer dtype" if dtype.is_integer else "a dtype"
        verb = "casts to" if step.op == "Cast" else "gives"
        return f"It {verb} {dtype.name}, {kind} that carries no gradient.", _SURROGATE
    if not step.is_recorded:
        return "It ran while recording was stopped.", "move it to where tapes record."
    if not has_rule(step):
        return (
            f"{step.op} has no gradient rule, so a tape raises LookupError.",
            "give it one with tfgrads.custom_gradient, or wrap it in tf.stop_gradient.",
        )
    if step.backward is None and registry.lookup(step.op) is None:
        return f"{step.op} has no gradient rule: it is marked as not differentiable.", _SURROGATE
    if step in backward.downstream and backward.downstream[step][position] is None:
        return f"Its rule gives no gradient for its input {position}.", _SURROGATE
    return None
