"""Write docs/ops.md from the rules and the op table: `python -m docs.make_ops`."""

import importlib
import inspect
import pathlib
import pkgutil
import textwrap

from tests import table
from tfgrads._rules import RULES

PAGE = pathlib.Path(__file__).with_name("ops.md")

INTRODUCTION = """\
# Ops

Every op in TensorFlow's math, array and random gradient modules, and every other op that tfgrads
has a rule for. `python -m docs.make_ops` writes this page from the rules and the op table in
`tests/table/`, which checks each differentiable op against finite differences, to third order and
in every mode that the op runs in.

"Zeros absorb" means that an exact zero in the chain rule cancels an infinity or a NaN.
[Limits](limits.md) shows the price of that, and what no rule can reach.
"""


def without_gradient() -> dict[str, str]:
    """The `WITHOUT_GRADIENT` entries of every module of the op table."""
    modules = pkgutil.iter_modules(table.__path__, f"{table.__name__}.")
    return {
        op: reason
        for module in modules
        for op, reason in getattr(
            importlib.import_module(module.name), "WITHOUT_GRADIENT", {}
        ).items()
    }


def difference(op: str) -> str:
    """What differs from stock: the first line of the rule's docstring."""
    return (inspect.getdoc(RULES[op]) or "").partition("\n")[0]


def page() -> str:
    ours = {op: difference(op) for op in RULES}
    stock = sorted({op for row in table.ROWS for op in row.ops} - set(ours))
    reasons = {op: f"{why[0].upper()}{why[1:]}" for op, why in without_gradient().items()}
    sections = [
        INTRODUCTION,
        f"## tfgrads' rule ({len(ours)} ops)\n",
        _table("what differs from stock", ours),
        f"## TensorFlow's rule ({len(stock)} ops)\n",
        "Nothing differs: stock's rule passes the op table, and stays in place.\n",
        textwrap.fill(", ".join(f"`{op}`" for op in stock), 100) + "\n",
        f"## No gradient ({len(reasons)} ops)\n",
        _table("why", {op: why.rstrip(".") + "." for op, why in reasons.items()}),
    ]
    return "\n".join(sections)


def _table(heading: str, lines: dict[str, str]) -> str:
    rows = [f"| `{op}` | {_escaped(lines[op])} |\n" for op in sorted(lines)]
    return "".join([f"| op | {heading} |\n| --- | --- |\n", *rows])


def _escaped(text: str) -> str:
    return text.replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
