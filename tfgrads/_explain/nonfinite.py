"""Where a NaN or infinite gradient began, and where a zero absorbed one."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core import absorbing
from tfgrads._explain import remedies
from tfgrads._explain.backward import Backward
from tfgrads._explain.findings import Finding
from tfgrads._explain.trace import Step, Trace
from tfgrads._switch import is_enabled, registered_ops

# An element of a step's output; None where the step does not work element by element.
Index = tuple[int, ...] | None

# TensorFlow's own kernels for these gradients skip a zero upstream gradient, but XLA does not.
_ABSORBING_KERNELS = ("Sqrt", "Rsqrt")
_MIXING = ("MatMul", "Softmax", "Cum", "Matrix", "Cholesky", "Einsum", "Transpose", "Reverse")


def origins(backward: Backward) -> Iterator[Finding]:
    """Follow each gradient that is not finite to the steps that made it so."""
    own_faults = functools.cache(functools.partial(_own_faults, backward))
    for name, source in backward.trace.sources.items():
        total = backward.gradient(source)
        pending, seen = [source] if _bad(total).any() else [], set()
        kind = "nan" if has_nan(total) else "inf"
        while pending:
            shares = backward.shares[id(pending.pop())]
            faulty = [(s, i) for s, i in shares if _bad(backward.downstream[s][i]).any()]
            if not faulty:  # Each share is finite, and their sum overflowed.
                yield from (_finding(backward, kind, name, s, None) for s, _ in shares[:1])
            for step, position in faulty:
                own = _bad(own_faults(step)[position])
                if own.any():
                    yield _finding(
                        backward, kind, name, step, _element(backward, step, position, own)
                    )
                if (_bad(backward.downstream[step][position]) & ~own).any() and step not in seen:
                    seen.add(step)
                    pending += [y for y in step.outputs if _bad(backward.gradient(y)).any()]


def absorbed(backward: Backward) -> Iterator[Finding]:
    """The steps whose rules give NaN if zeros do not absorb."""
    ours = set(registered_ops())
    for step, gradients in backward.downstream.items():
        if not (step.is_ours or (step.backward is None and step.op in ours)):
            continue
        with absorbing.absorbing_in_this_thread(False):
            plain = backward.pull(step, backward.upstream[step])
            remedy = remedies.ABSORBED
            if step.op in _ABSORBING_KERNELS and not is_enabled():
                [g] = backward.upstream[step]
                plain = [g * backward.pull(step, [tf.ones_like(g)])[0]]
                remedy = remedies.ABSORBED_BY_KERNEL
            for position, (g, without) in enumerate(zip(gradients, plain, strict=True)):
                saved = _bad(without) & ~_bad(g)
                if g is not None and saved.any():
                    detail = _describe(backward, step, _element(backward, step, position, saved))
                    yield Finding("absorbed", step.op, step.filename, step.lineno, detail, remedy)


def has_nan(x: tf.Tensor | None) -> bool:
    return bool(np.isnan(_values(x)).any())


def _own_faults(backward: Backward, step: Step) -> list[Any]:
    """The step's gradients, had its upstream gradient been finite."""
    upstream = backward.upstream[step]
    if not any(_bad(g).any() for g in upstream):
        return backward.downstream[step]
    if not step.is_ours and (step.backward is not None or step.op == "EagerPyFunc"):
        return [None] * len(step.inputs)  # A user's rule may not be able to run twice.
    return backward.pull(step, _made_finite(upstream))


def _made_finite(upstream: Sequence[Any]) -> list[Any]:
    return [tf.where(_bad(g), tf.ones_like(g), g) if _bad(g).any() else g for g in upstream]


def _element(backward: Backward, step: Step, position: int, faulty: np.ndarray) -> Index:
    """The element of the output behind the first fault in an input's gradient."""
    if not _is_elementwise(step):
        return None
    shape = step.outputs[0].shape
    if faulty.shape != shape:  # The input was broadcast, and its gradient summed.
        if step.backward is not None:
            return None
        inputs = [tf.broadcast_to(x, shape) for x in step.inputs]
        faulty = _bad(backward.pull(step, backward.upstream[step], inputs)[position])
    return _first(faulty)


def _finding(backward: Backward, kind: str, name: str, step: Step, index: Index) -> Finding:
    step, index = _forward_origin(backward.trace, step, index)
    is_unused = step in backward.upstream and not _at(backward.upstream[step][0], step, index).any()
    remedy = remedies.for_step(
        step,
        inputs=np.concatenate([_at(x, step, index).ravel() for x in step.inputs]),
        output=_at(step.outputs[0], step, index),
        is_unused=is_unused,
    )
    detail = _describe(backward, step, index)
    return Finding(kind, step.op, step.filename, step.lineno, detail, remedy, (name,))


def _forward_origin(trace: Trace, step: Step, index: Index) -> tuple[Step, Index]:
    """The step that made the values that are not finite among this one's inputs.

    An infinite constant, such as a mask, is no fault: then it is the step that made NaN of it.
    """
    blamed = step, index
    while True:
        faults = [x for x in step.inputs if not np.isfinite(_at(x, step, index)).all()]
        if not faults:
            return step, index
        x = max(faults, key=lambda x: np.isnan(_at(x, step, index)).any())
        is_nan = np.isnan(_at(x, step, index)).any()
        if id(x) not in trace.producers:
            return blamed
        if index is None or x.shape != step.outputs[0].shape:
            index = _first(np.isnan(_values(x)) if is_nan else _bad(x))
        step = trace.producers[id(x)]
        if any(y.dtype == tf.resource for y in step.inputs):  # The fault is in a variable.
            return blamed
        index = index if _is_elementwise(step) else None
        blamed = (step, index) if is_nan else blamed


def _describe(backward: Backward, step: Step, index: Index) -> str:
    """The step's values at an element, or their ranges."""
    call = ", ".join(_show(x, step, index) for x in step.inputs[:4])
    text = f"{step.op}({call}) = {_show(step.outputs[0], step, index)}"
    if index:
        text += f" at element {list(index)}"
    if step in backward.upstream:
        text += f", with upstream gradient {_show(backward.upstream[step][0], step, index)}"
    return text + "."


def _show(x: tf.Tensor | None, step: Step, index: Index) -> str:
    if x is None or not (x.dtype.is_floating or x.dtype.is_complex):
        return "..."
    values = _at(x, step, index)
    if values.size <= 4:
        listed = ", ".join(f"{value:.6g}" for value in values.ravel())
        return f"[{listed}]" if values.ndim else listed
    finite = values[np.isfinite(values)]
    parts = [f"{finite.min():.6g} to {finite.max():.6g}"] if finite.size else []
    parts += [f"{value:g}" for value in np.unique(values[~np.isfinite(values)])]
    return f"<shape {x.shape}: {', '.join(parts)}>"


def _is_elementwise(step: Step) -> bool:
    shapes = [tuple(x.shape) for x in step.inputs]
    if len(step.outputs) != 1 or any(word in step.op for word in _MIXING):
        return False
    if any(x.dtype.is_integer or x.dtype == tf.resource for x in step.inputs):
        return False
    try:
        return np.broadcast_shapes(*shapes) == tuple(step.outputs[0].shape)
    except ValueError:
        return False


def _at(x: tf.Tensor | None, step: Step, index: Index) -> np.ndarray:
    values = _values(x)
    if index is None:
        return values
    return np.asarray(np.broadcast_to(values, step.outputs[0].shape)[index])


def _values(x: tf.Tensor | None) -> np.ndarray:
    """A float or complex tensor in double precision; anything else counts as 0."""
    if x is None or not (x.dtype.is_floating or x.dtype.is_complex):
        return np.zeros(())
    return np.asarray(x.numpy()).astype(complex if x.dtype.is_complex else float)


def _bad(x: tf.Tensor | None) -> np.ndarray:
    return ~np.isfinite(_values(x))


def _first(mask: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(np.argmax(mask), mask.shape)))
