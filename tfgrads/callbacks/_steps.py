"""Running a model's training step so that it can be undone.

The old values of the variables are held for the length of a step, so a kernel that updates one
writes to a new buffer. For the weights and the optimizer that would be most of the cost. So where
the step is known to make one update, that update waits behind a gate for the check instead.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.structures import is_differentiable, unwrapped
from tfgrads._core.tensors.precision import widen
from tfgrads._explain.state import Saved

_GATE = "tfgrads_gate"


class Attempt(NamedTuple):
    """The last of some `steps`, all finite but for perhaps that one, which `undo` takes back."""

    steps: int
    batch: Any
    logs: Any
    is_finite: bool
    undo: Callable[[], None]


class StepGuard:
    """Stands in for `model.train_function`, and honours the same options of `compile`."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._strategy = model, model.distribute_strategy
        self._written: dict[int, tf.Variable] = {}  # By id, as a trace cannot return them.
        self._is_gated = (
            getattr(model.train_step, "__func__", None) is keras.Model.train_step
            # A strategy's update cannot run inside a conditional.
            and self._strategy is tf.distribute.get_strategy()
            and not tf.distribute.has_strategy()
            and isinstance(model.optimizer, keras.optimizers.Optimizer)
            and not is_loss_scaler(model.optimizer)  # It must see the step to shrink.
        )
        traced = functools.partial(tf.function, reduce_retracing=True)
        self._step = traced(without_autograph(self._checked_step))
        self._one = traced(without_autograph(self._undoable_step), jit_compile=model.jit_compile)
        self._many = traced(without_autograph(self._loop))

    def run(self, iterator: Any, most: int) -> Attempt | None:
        """Run one step or more, up to `most`. None if there is no batch left."""
        if most < 1 or not (following := iterator.get_next_as_optional()).has_value():
            return None
        batch = following.get_value()
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            with contextlib.ExitStack() as watch:
                watch.enter_context((saved := Saved()).watching())
                # Writes stop being watched once the gradients prove finite, as watching slows every
                # op.
                logs, total = self._checked_step(batch, self._is_gated, watch.close)
            return Attempt(1, batch, logs, bool(np.isfinite(total)), saved.restore)
        if most > 1 and isinstance(iterator, tf.data.Iterator):
            steps, last, (logs, total, before) = self._many(iterator, batch, tf.constant(most))
            steps, batch = int(steps), last.get_value()
        else:
            steps, (logs, total, before) = 1, self._one(batch)
        undo = functools.partial(self._restore, before)
        return Attempt(steps, batch, logs, bool(np.isfinite(total.numpy())), undo)

    def let_through(self, attempt: Attempt) -> None:
        """Make the update of a step that the check took for a fault, if the gate held it back."""
        if self._is_gated:
            attempt.undo()
            self._checked_step(attempt.batch, is_gated=False)

    def _restore(self, before: dict[int, tf.Tensor]) -> None:
        for key, value in before.items():
            self._written[key].assign(value)

    def _loop(self, iterator: Any, first: Any, most: tf.Tensor) -> Any:
        def on(batch: Any) -> tuple[Any, Any]:
            # A last batch may be smaller, and an Optional lets a loop carry any shape.
            packed = _internals.optional_of(batch, iterator.element_spec)
            return packed, self._one(without_optionals(packed.get_value()))

        def goes_on(steps: tf.Tensor, has_more: tf.Tensor, last: Any) -> tf.Tensor:
            return has_more & (steps < most) & tf.math.is_finite(last[1][1])

        def advance(steps: tf.Tensor, has_more: tf.Tensor, last: Any) -> Any:
            following = iterator.get_next_as_optional()
            has_more = following.has_value()
            last = tf.cond(has_more, lambda: on(following.get_value()), lambda: last)
            return steps + tf.cast(has_more, steps.dtype), has_more, last

        steps, _, last = tf.while_loop(goes_on, advance, (1, True, on(first)))
        return steps, *last

    def _undoable_step(self, batch: Any) -> tuple[Any, tf.Tensor, dict[int, tf.Tensor]]:
        step = self._step.get_concrete_function(batch, self._is_gated)
        written = _internals.written_variables(step, outside=_GATE)
        self._written.update({id(v): v for v in written})
        before = {id(v): v.read_value() for v in written}
        logs, total = self._step(batch, self._is_gated)
        return logs, total, before

    def _checked_step(
        self, batch: Any, is_gated: bool, on_pass: Callable[[], None] | None = None
    ) -> tuple[Any, tf.Tensor]:
        """The logs, and a number that is finite if every loss and gradient is."""
        logs, total = self._strategy.run(
            without_autograph(self._on_replica), (without_optionals(batch), is_gated, on_pass)
        )
        total = self._strategy.reduce("SUM", total, axis=None)
        return tf.nest.map_structure(self._mean_over_replicas, logs), total

    def _mean_over_replicas(self, x: Any) -> Any:
        shares = self._strategy.experimental_local_results(x)
        return shares[0] if len(shares) == 1 else tf.reduce_mean(shares, 0)

    def _on_replica(
        self, batch: Any, is_gated: bool, on_pass: Callable[[], None] | None
    ) -> tuple[Any, tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        sums: list[tf.Tensor] = []
        passed = False

        def note(losses: list[Any], gradients: list[Any]) -> None:
            if tf.compat.v1.get_default_graph() is graph and not passed:
                sums.append(checksum([*losses, *gradients]))

        def gated(apply: Callable[..., None], grads: Any, trainable_variables: Any) -> None:
            nonlocal passed
            passed, optimizer = True, self._model.optimizer
            # `fit` needs a built optimizer after the first step, even if that step's update is
            # skipped.
            if not optimizer.built:
                with keras.name_scope(optimizer.name, caller=optimizer):
                    optimizer.build(list(trainable_variables))
                optimizer.built = True
            with tf.name_scope(_GATE):
                is_finite = tf.math.is_finite(tf.add_n(sums))
                if on_pass and is_finite:
                    on_pass()
                tf.cond(is_finite, lambda: apply(grads, trainable_variables), lambda: None)

        gate = _applying(self._model.optimizer, gated) if is_gated else contextlib.nullcontext()
        with observing_losses(note), gate:
            logs = self._model.train_step(batch)
        if not sums:  # The step took its gradients out of sight, as in a loop of its own.
            trained = [v.value for v in self._model.trainable_variables]
            sums.append(checksum([logs.get("loss") if isinstance(logs, dict) else None, *trained]))
        return logs, tf.add_n(sums)


@contextlib.contextmanager
def _applying(
    optimizer: keras.optimizers.Optimizer, wrapper: Callable[..., None]
) -> Iterator[None]:
    """A block in which `optimizer.apply` goes through a wrapper, which takes it first."""
    own = vars(optimizer).get("apply")
    vars(optimizer)["apply"] = functools.partial(wrapper, optimizer.apply)
    try:
        yield
    finally:
        del vars(optimizer)["apply"]
        vars(optimizer).update({"apply": own} if own else {})


def observing_losses(
    observe: Callable[[list[Any], list[Any]], None], tapes: int = 0
) -> contextlib.AbstractContextManager[None]:
    """Call `observe(losses, gradients)` after each gradient that a step takes in its variables.

    A target is no loss if it has weights, or if the step goes on to differentiate it: that is, if
    more than the `tapes` around the step follow it. Then it may be infinite, as masked logits are.
    """

    def note(targets: Any, upstream: Any, sources: Any, gradients: Any) -> None:
        if any(isinstance(unwrapped(x), tf.Variable) for x in sources):
            pairs = zip(targets, upstream, strict=True)
            is_last = lambda y: _internals.count_of_tapes(y) <= tapes
            observe([y for y, g in pairs if g is None and is_last(y)], gradients)

    return _internals.observing_gradients(note, in_rules=False)


def is_loss_scaler(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def checksum(tensors: Sequence[Any]) -> tf.Tensor:
    """A float32 that is finite only if all of these are. One pass is all that it costs."""
    flat = (x.values if isinstance(x, tf.IndexedSlices) else x for x in tensors)
    with _internals.stop_recording(), np.errstate(all="ignore"):
        sums = [_sum(x) for x in flat if is_differentiable(x)]
        if tf.executing_eagerly():
            return tf.constant(np.sum(sums, dtype=np.float32))
        return tf.add_n([tf.zeros([]), *sums])


def _sum(x: Any) -> Any:
    if x.dtype != tf.float32:
        total = tf.reduce_sum(widen(x))
        return tf.cast(tf.abs(total - total), tf.float32)
    on_host = _internals.host_array(x) if isinstance(x, _internals.EagerTensor) else None
    return tf.reduce_sum(x) if on_host is None else on_host.sum()  # NumPy dispatches faster.


def without_optionals(batch: Any) -> Any:
    """Keras sends an input that is None through its pipeline as an empty Optional."""
    return tf.nest.map_structure(
        lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch
    )
