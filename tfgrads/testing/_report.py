"""What `check_gradients` returns, and how it prints."""

import dataclasses

_MOST_PRINTED = 8


@dataclasses.dataclass(frozen=True)
class Failure:
    """One derivative that could not be confirmed.

    Attributes:
        kind: "wrong", "none", "not differentiable" or "error".
        argument, element: where; the element is None if only a projection shows the failure.
        modes: those that agree on `computed`.
        expected: the finite-difference value.
    """

    kind: str
    order: int
    message: str
    argument: str | None = None
    element: tuple[int, ...] | None = None
    modes: tuple[str, ...] = ()
    computed: float | None = None
    expected: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict `ok`, the `failures`, and `notes` on what was not checked."""

    order: int
    modes: tuple[str, ...]
    failures: list[Failure]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            lines = [f"Gradients agree up to order {self.order} in modes {', '.join(self.modes)}."]
        else:
            lines = [f"Gradient check failed at order {self.order}:"]
            lines += [failure.message for failure in self.failures[:_MOST_PRINTED]]
            lines += ["and more, in .failures"] * (len(self.failures) > _MOST_PRINTED)
        return "\n  ".join([*lines, *(f"Note: {note}" for note in self.notes)])
