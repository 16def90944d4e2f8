"""What `ExplainNonFinite` keeps, and how it prints."""

import dataclasses
from typing import Any

from tfgrads._explain.findings import Finding, printed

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
