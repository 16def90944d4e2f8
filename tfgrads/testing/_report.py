"""What `check_gradients` returns, and how it prints."""

import dataclasses

from tfgrads._core.ops.steps import Step

_MOST_PRINTED = 8


@dataclasses.dataclass(frozen=True)
class Failure:
    """One derivative that could not be confirmed.

    Attributes:
        kind: "wrong", "none", "not differentiable", "unresolved" or "error".
        argument, element: where; the element is None if only a projection shows the failure.
        modes: those that agree on `computed`.
        expected: the finite-difference value.
        op, filename, lineno: the op at fault and your line that ran it, if one op is.
    """

    kind: str
    order: int
    message: str
    argument: str | None = None
    element: tuple[int, ...] | None = None
    modes: tuple[str, ...] = ()
    computed: float | None = None
    expected: float | None = None
    op: str | None = None
    filename: str | None = None
    lineno: int | None = None

    def blaming(self, step: Step | None) -> "Failure":
        if step is None:
            return self
        filename, lineno, layer = step.place
        op = f"{step.name} (layer {layer})" if layer else step.name
        message = f"{self.message}. At fault: {op}, at {filename}:{lineno}"
        return dataclasses.replace(
            self, message=message, op=step.name, filename=filename, lineno=lineno
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict `ok`, the `failures`, and `notes` on what was not checked.

    Attributes:
        is_partial: rounding hid a derivative that is not zero, but too small to fail the check.
    """

    order: int
    modes: tuple[str, ...]
    failures: list[Failure]
    notes: list[str]
    is_partial: bool = False

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            verdict = "No fault seen" if self.is_partial else "Gradients agree"
            lines = [f"{verdict} up to order {self.order} in modes {', '.join(self.modes)}."]
        else:
            is_open = all(failure.kind == "unresolved" for failure in self.failures)
            verdict = "is inconclusive" if is_open else "failed"
            lines = [f"Gradient check {verdict} at order {self.order}:"]
            lines += [failure.message for failure in self.failures[:_MOST_PRINTED]]
            lines += ["and more, in .failures"] * (len(self.failures) > _MOST_PRINTED)
        return "\n  ".join([*lines, *(f"Note: {note}" for note in self.notes)])
