"""What the tools that examine a gradient return, and how it prints."""

import dataclasses
import linecache
from collections.abc import Iterable

from tfgrads._core.ops.steps import Step

_MOST_PRINTED = 5


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place where a gradient went wrong.

    Attributes:
        kind: one of those that the manual lists for the tool.
        op: the op's type or the function's name; None where no op is at fault.
        filename, lineno: your line that ran the op, or else that called the tool.
        detail: what happened there, with the values.
        arguments: those whose gradient it affects.
        layer: the built-in Keras layer that ran the op.
        order: the lowest order of derivative that it affects.
        effect: for `audit`, the largest change in a derivative, relative to the largest element
            of that derivative; infinite where the result is missing or not finite.
    """

    kind: str
    op: str | None
    filename: str
    lineno: int
    detail: str
    remedy: str
    arguments: tuple[str, ...] = ()
    layer: str | None = None
    order: int = 1
    effect: float = float("inf")
    headline: str = dataclasses.field(default="", repr=False)

    @classmethod
    def at(
        cls, step: Step, kind: str, headline: str, detail: str, remedy: str, *arguments: str
    ) -> "Finding":
        """The headline may refer to {op}, {arguments} and {derivative}."""
        filename, lineno, layer = step.place
        return cls(
            kind, step.name, filename, lineno, detail, remedy, arguments, layer, headline=headline
        )

    def sized(self, order: int, effect: float = float("inf")) -> "Finding":
        return dataclasses.replace(self, order=order, effect=effect)

    def __str__(self) -> str:
        arguments = ", ".join(self.arguments[:3])
        if len(self.arguments) > 3:
            arguments += f" and {len(self.arguments) - 3} more"
        op = f"{self.op} (layer {self.layer})" if self.layer else self.op
        derivative = "gradient" if self.order == 1 else f"derivative of order {self.order}"
        source = linecache.getline(self.filename, self.lineno).strip()
        lines = [
            self.headline.format(arguments=arguments, op=op, derivative=derivative) + ".",
            f"{self.filename}:{self.lineno}: {source}".removesuffix(": ") if self.op else "",
            self.detail,
            f"Remedy: {self.remedy}",
        ]
        return "\n  ".join(filter(None, lines))


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The `findings` about one gradient, which are none if all is well, and `notes`."""

    findings: list[Finding]
    output_is_nan: bool = False
    notes: tuple[str, ...] = ()
    all_clear: str = "No findings: every gradient is finite."

    def __repr__(self) -> str:
        lines = printed(self.findings) or [self.all_clear]
        lines += ["The output itself holds NaN."] * self.output_is_nan
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding of each kind for one op on one line: the first, with every argument."""
    found: dict[object, Finding] = {}
    for finding in findings:
        key = finding.kind, finding.op or finding.detail, finding.filename, finding.lineno
        first = found.get(key, finding)
        arguments = tuple(dict.fromkeys(first.arguments + finding.arguments))
        found[key] = dataclasses.replace(first, arguments=arguments)
    return list(found.values())


def printed(findings: list[Finding]) -> list[str]:
    lines = [str(finding) for finding in findings[:_MOST_PRINTED]]
    if len(findings) > _MOST_PRINTED:
        lines.append(f"There are {len(findings) - _MOST_PRINTED} more in .findings.")
    return lines
