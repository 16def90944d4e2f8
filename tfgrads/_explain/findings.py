"""What `explain_gradient` returns, and how it prints."""

import dataclasses
import linecache
from collections.abc import Iterable

_MOST_PRINTED = 5
_HEADLINES = {
    "nan": "NaN gradient for {arguments}: it began in {op}",
    "inf": "Infinite gradient for {arguments}: it began in {op}",
    "none": "None gradient for {arguments}: the path is cut by {op}",
    "absorbed": "A zero absorbed an infinity or NaN in {op}, so the gradient is a convention there",
}
_NO_PATH = "None gradient for {arguments}: no path reaches the output"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One place where a gradient went wrong.

    Attributes:
        kind: "nan", "inf", "none" or "absorbed".
        op: the op's type or the function's name; None where no path reaches the output.
        filename, lineno: your line that ran the op, or else that called `explain_gradient`.
        detail: what happened there, with the values.
        arguments: those whose gradient it affects.
    """

    kind: str
    op: str | None
    filename: str
    lineno: int
    detail: str
    remedy: str
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        arguments = ", ".join(self.arguments[:3])
        if len(self.arguments) > 3:
            arguments += f" and {len(self.arguments) - 3} more"
        headline = _HEADLINES[self.kind] if self.op else _NO_PATH
        source = linecache.getline(self.filename, self.lineno).strip()
        lines = [
            headline.format(arguments=arguments, op=self.op) + ".",
            f"{self.filename}:{self.lineno}: {source}".removesuffix(": ") if self.op else "",
            self.detail,
            f"Remedy: {self.remedy}",
        ]
        return "\n  ".join(filter(None, lines))


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The `findings` about one gradient, which are none if all is well."""

    findings: list[Finding]
    output_is_nan: bool = False

    @classmethod
    def of(cls, findings: Iterable[Finding], output_is_nan: bool) -> "Explanation":
        """Merge the findings of one kind for one op on one line."""
        merged: dict[object, Finding] = {}
        for finding in findings:
            key = finding.kind, finding.op, finding.filename, finding.lineno
            first = merged.get(key, finding)
            arguments = tuple(dict.fromkeys(first.arguments + finding.arguments))
            merged[key] = dataclasses.replace(first, arguments=arguments)
        return cls(list(merged.values()), output_is_nan)

    def __repr__(self) -> str:
        lines = [str(finding) for finding in self.findings[:_MOST_PRINTED]]
        if len(self.findings) > _MOST_PRINTED:
            lines.append(f"There are {len(self.findings) - _MOST_PRINTED} more in .findings.")
        lines = lines or ["No findings: every gradient is finite."]
        return "\n".join(lines + ["The output itself holds NaN."] * self.output_is_nan)
