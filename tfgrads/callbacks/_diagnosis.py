"""Repeating a training step that was not finite, eagerly, to see where that began."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense, paths
from tfgrads._explain import nonfinite
from tfgrads._explain.backward import Backward
from tfgrads._explain.examination import Examination
from tfgrads._explain.findings import Finding, merged
from tfgrads._explain.nonfinite import Fault, Search
from tfgrads._explain.places import Place, current_place
from tfgrads._explain.state import all_preserved
from tfgrads._explain.values import at, bad, describe_error, first, is_float, values
from tfgrads.callbacks._steps import (
    Attempt,
    checksum,
    is_loss_scaler,
    observing_losses,
    without_optionals,
)

# A gradient that is finite at either of these loss scales only overflowed.
_SMALL_SCALES = (1.0, 2.0**-8)
_REFUSED = "The step is not finite, and when it is repeated eagerly {op} refuses its input"
_UNREPEATED = (
    "The step is finite when it is repeated eagerly. It drew other random numbers, or the fault "
    "arises only in a graph or under XLA."
)


class _Found(Exception):
    """Ends the repeated step at the first gradient that is not finite."""


class _Refusal(NamedTuple):
    """An op that raised. Where a CPU's kernel checks its input, XLA and GPUs may give NaN."""

    op: str
    arguments: Sequence[Any]
    run: Callable[..., Any]
    place: Place


def diagnose(model: keras.Model, attempt: Attempt) -> tuple[list[int], Any, list[Finding]] | None:
    """Rows, batch and findings; None if only the loss scale was too large. Changes no variable."""
    shares_of = model.distribute_strategy.experimental_local_results
    batch = without_optionals(tf.nest.map_structure(lambda x: _joined(shares_of(x)), attempt.batch))
    refusals: list[_Refusal] = []

    def note(op: str, arguments: Sequence[Any], run: Callable[..., Any]) -> None:
        refusals.append(_Refusal(op, arguments, run, current_place(diagnose).place))

    try:
        with _internals.observing_refusals(note):
            trace = _faulty_trace(model, attempt, batch)
    except tf.errors.InvalidArgumentError as error:
        if not refusals:
            raise
        rows, findings = _refused(refusals[-1], error, _size(batch))
    else:
        if trace is None:
            return None
        with all_preserved(), np.errstate(all="ignore"):
            attempt.undo()
            rows, findings = _explained(model, batch, trace)
    return sorted(rows), batch, merged(findings)


def _faulty_trace(model: keras.Model, attempt: Attempt, batch: Any) -> Examination | None:
    scaler = model.optimizer if is_loss_scaler(model.optimizer) else None
    traces = []
    for scale in _SMALL_SCALES if scaler else _SMALL_SCALES[:1]:
        with all_preserved():
            attempt.undo()
            if scaler:
                scaler.dynamic_scale.assign(scale)
            trace, checked = _repeated(model, batch)
        # The step is checked by a sum, which can overflow though its terms do not.
        if not any(bad(x).any() for x in checked) and (scaler or bad(checksum(checked))):
            return None
        traces.append(trace)
    return traces[0]


def _repeated(model: keras.Model, batch: Any) -> tuple[Examination, list[Any]]:
    """The step, and its losses and gradients, up to the first that is not finite."""
    checked: list[Any] = []
    is_replicated = model.distribute_strategy.num_replicas_in_sync > 1

    def stop_at_fault(losses: list[Any], gradients: list[Any]) -> None:
        found = [*losses, *(dense(g, None) for g in gradients)]
        checked.extend(found)
        if (is_replicated and losses) or any(bad(x).any() for x in found):
            raise _Found

    def run() -> None:
        with contextlib.suppress(_Found), observing_losses(stop_at_fault, tapes=1):
            model.train_step(batch)

    return Examination(run), checked


def _refused(refusal: _Refusal, error: Exception, size: int) -> tuple[set[int], list[Finding]]:
    def share(x: Any, row: int) -> Any:
        is_batched = isinstance(x, tf.Tensor) and x.shape.rank and x.shape[0] % size == 0
        return tf.reshape(x, [size, -1, *x.shape[1:]])[row] if is_batched else x

    def is_refused(row: int) -> bool:
        try:
            refusal.run(*(share(x, row) for x in refusal.arguments))
        except tf.errors.InvalidArgumentError:
            return True
        return False

    filename, lineno, layer = refusal.place
    remedy = "mend these examples; a label must be at least 0 and below the number of classes."
    detail = describe_error(error)
    finding = Finding(
        "error", refusal.op, filename, lineno, detail, remedy, (), layer, headline=_REFUSED
    )
    return set(filter(is_refused, range(size))), [finding]


def _explained(
    model: keras.Model, batch: Any, trace: Examination
) -> tuple[set[int], list[Finding]]:
    size = _size(batch)
    from_data = trace.descendants(tf.nest.flatten(batch, expand_composites=True))
    rows: set[int] = set()
    findings: list[Finding] = []
    inherited: list[Finding] = []
    for backward in map(Backward, trace.inner()[-1:]):
        search = Search(backward)
        faults: list[tuple[str, tuple[str, ...], Fault]] = [
            *((kind, (name,), fault) for kind, name, fault in search.in_gradients()),
            *(("loss", (), fault) for fault in search.in_outputs()),
        ]
        named = set()
        for kind, arguments, fault in faults:
            step, index = fault
            if kind != "loss" or step not in named:
                is_made_here = all(np.isfinite(at(x, step, index)).all() for x in step.inputs)
                (findings if is_made_here else inherited).append(
                    search.finding(fault, kind, *arguments)
                )
                if step not in named and id(step.outputs[0]) in from_data and is_made_here:
                    rows.update(_rows(backward, search, fault, size))
                named.add(step)
        if not faults:
            findings += nonfinite.absorbed(backward)
    if inherited or not findings:
        in_data = [(name, x) for name, x in _leaves(batch) if bad(_dense(x)).any()]
        in_variables = [(v.path, v.value) for v in model.variables if bad(v.value).any()]
        for _, x in in_data:
            rows.update(_rows_of(bad(_dense(x)), size))
        given = [_in_tensor("data", name, x, trace.place) for name, x in in_data]
        given += [_in_tensor("variable", name, x, trace.place) for name, x in in_variables[:1]]
        findings = [*given, *findings] if given else [*findings, *inherited]
    if not findings:
        remedy = "fit with run_eagerly=True, and draw noise from a keras.random.SeedGenerator."
        filename, lineno, _ = trace.place
        headline = "The loss or a gradient was not finite"
        findings = [Finding("nan", None, filename, lineno, _UNREPEATED, remedy, headline=headline)]
    return rows, findings


def _rows(backward: Backward, search: Search, fault: Fault, size: int) -> set[int]:
    step, _ = fault
    made = bad(step.outputs[0])
    used = made & (values(backward.gradient(step.outputs[0])) != 0)
    slopes = search.own_gradients(step) if step in backward.upstream else []
    steep = [bad(g) for g in slopes if is_float(g) and g.shape[:1] == step.outputs[0].shape[:1]]
    rows = {row for mask in (used, *steep) for row in _rows_of(mask, size)}
    return rows or set(_rows_of(made, size))


def _rows_of(mask: np.ndarray, size: int) -> list[int]:
    """The batch's rows that hold a true element, if the first axis is, or merges, the batch."""
    if not (size and mask.ndim and mask.size and mask.shape[0] % size == 0):
        return []
    return np.flatnonzero(mask.reshape(size, -1).any(axis=1)).tolist()


def _in_tensor(kind: str, name: str, x: Any, place: Place) -> Finding:
    found = values(_dense(x))
    has_nan = np.isnan(found).any()
    word, mask = ("NaN", np.isnan(found)) if has_nan else ("Infinity", np.isinf(found))
    index = first(mask)
    detail = f"{name}{list(index) or ''} is {found[index]:g}"
    detail += f", and {mask.sum() - 1} more are like it." if mask.sum() > 1 else "."
    where, remedy = "the input data", "clean, impute or drop these examples."
    if kind == "variable":
        where = "a variable, before this step"
        remedy = "check how it was set; if the last update overflowed, lower the learning rate."
    headline = f"{word} in {where}: {{arguments}}"
    return Finding(
        kind, None, place.filename, place.lineno, detail, remedy, (name,), headline=headline
    )


def _leaves(batch: Any) -> Iterator[tuple[str, Any]]:
    parts: Sequence[Any] = batch if isinstance(batch, tuple | list) and len(batch) <= 3 else [batch]
    for name, part in zip(("x", "y", "sample_weight"), parts, strict=False):
        named = zip(paths(part, name), tf.nest.flatten(part), strict=True)
        yield from ((path, x) for path, x in named if x is not None)


def _size(batch: Any) -> int:
    return next((x.shape[0] for _, x in _leaves(batch) if x.shape.rank), 0)


def _dense(x: Any) -> tf.Tensor:
    if isinstance(x, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(x))
    return x.to_tensor() if isinstance(x, tf.RaggedTensor) else x


def _joined(shares: Sequence[Any]) -> Any:
    """A tensor of the batch, from the shares of this host's replicas."""
    return shares[0] if len(shares) == 1 else tf.concat(shares, 0)
