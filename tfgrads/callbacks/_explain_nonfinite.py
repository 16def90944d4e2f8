"""The callback that stops `fit` before a step that is not finite, and says why."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from tfgrads._explain.findings import Finding, printed
from tfgrads.callbacks._diagnosis import diagnose
from tfgrads.callbacks._steps import StepGuard

_MOST_ROWS_PRINTED = 10


@dataclasses.dataclass(frozen=True, repr=False)
class StepReport:
    """The first training step that was not finite.

    Attributes:
        epoch, step: counted from 0, as Keras counts them for callbacks.
        rows: those of `batch` in which the fault began; none if it belongs to no row.
        findings: as `explain_gradient`'s, with the kinds "data", "variable", "loss" and "error".
        op, filename, lineno: those of the first finding.
    """

    epoch: int
    step: int
    rows: list[int]
    batch: Any
    findings: list[Finding]

    @property
    def op(self) -> str | None:
        return self.findings[0].op

    @property
    def filename(self) -> str:
        return self.findings[0].filename

    @property
    def lineno(self) -> int:
        return self.findings[0].lineno

    def __repr__(self) -> str:
        lines = [
            f"Training stopped at epoch {self.epoch}, step {self.step} (counted from 0). "
            "The weights and the optimizer are as before that step."
        ]
        if self.rows:
            more = len(self.rows) - _MOST_ROWS_PRINTED
            rows = f"{self.rows[:_MOST_ROWS_PRINTED]}" + f" and {more} more" * (more > 0)
            lines.append(f"Offending rows of the batch: {rows}.")
        return "\n".join(lines + printed(self.findings))


class ExplainNonFinite(keras.callbacks.Callback):
    """Stop at the first step whose loss or gradient is not finite, undo that step, and explain it.

    The weights, the optimizer and all other variables are left as they were before the step. A
    step that a `LossScaleOptimizer` skips because its scale was too large is no fault.

    Attributes:
        report: None after a healthy run. Else it has the `epoch`, the `step`, the `rows` of the
            `batch`, and `findings` with the op and your source line. It is also printed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.report: StepReport | None = None
        self._epoch = 0
        self._weights: list[Any] | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"ExplainNonFinite needs Keras's tensorflow backend, not {keras.backend.backend()}"
            )
        self.report = self._weights = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # For one call only, so that a `fit` which is interrupted leaves the model as it was.
        original = self.model.train_function
        if getattr(original, "func", None) == self._train:
            original = original.args[0]
        self._install(functools.partial(self._train, original, batch))

    def on_train_end(self, logs: Any = None) -> None:
        if self._weights is not None:
            self.model.set_weights(self._weights)
        self._weights = None

    def _stop(self) -> None:
        self.model.stop_training = True
        print(f"\n{self.report}", flush=True)
        # `fit` ends by overwriting the weights with their moving averages.
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self._weights = self.model.get_weights() if getattr(optimizer, "use_ema", False) else None

    def _install(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self.model, "train_function", function)  # Keras's tracking is slow.

    def _train(self, original: Callable[..., Any], first: int, iterator: Any) -> Any:
        self._install(original)
        # It is traced once for as long as Keras keeps its own function.
        if "tfgrads_stepper" not in vars(original):
            vars(original)["tfgrads_stepper"] = StepGuard(self.model)
        stepper, done, logs = vars(original)["tfgrads_stepper"], 0, None
        while attempt := stepper.run(iterator, self.model.steps_per_execution - done):
            done, logs = done + attempt.steps, attempt.logs
            if not attempt.is_finite:
                found = diagnose(self.model, attempt)
                self.report = StepReport(self._epoch, first + done - 1, *found) if found else None
                if found:
                    attempt.undo()
                    self._stop()
                    break
                stepper.let_through(attempt)
        if logs is None:
            raise StopIteration
        return logs
