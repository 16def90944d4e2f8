"""Write docs/ops.md from the rules and the op table: `python -m docs.make_ops`."""

import importlib
import inspect
import pathlib
import pkgutil
import textwrap
from collections.abc import Callable, Hashable

import tensorflow as tf

from tests import table
from tests.support import surface
from tfgrads._rules import FUNCTION_RULES, RULES

PAGE = pathlib.Path(__file__).with_name("ops.md")

INTRODUCTION = """\
# Ops

Every op and function that tfgrads has a rule for, the ops whose stock rule it has checked, and
every op that is left without a gradient. `python -m docs.make_ops` writes this page from the rules
and the op table in `tests/table/`, which checks them against finite differences.

"Selections absorb" means that what a selection drops gets a gradient of 0, whatever its slope.
[Kinks](kinks.md) says what selects, and [limits](limits.md) what no rule can reach.
"""

FUNCTIONS = """\
Each has one rule for all its ops, under every name that it goes by, and `exclude=` takes the names
below. Its values, signature, errors and dispatch are stock's. `tests/sweep/` looks for others that
need one, among the public functions of TensorFlow and Keras.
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


def census() -> str:
    """What became of the ops for which stock has no gradient."""
    groups = surface.sorted_out(without_gradient())
    names = {"rule": "have a rule above", "reason": "stand in the next table"}
    release = ".".join(tf.__version__.split(".")[:2])
    opening = (
        f"TensorFlow {release} has {sum(map(len, groups.values()))} ops that can take and return "
        "floats, and that have no gradient or are marked as not differentiable. "
        "`tests/test_surface.py` lists them, and fails for any that this page leaves out."
    )
    rows = {names.get(kind, kind): str(len(ops)) for kind, ops in groups.items() if kind}
    lists = (f"Ops that {kind}: {_listed(groups[kind])}." for kind in surface.KINDS)
    first, *others = (textwrap.fill(text, 100) + "\n" for text in (opening, *lists))
    return "\n".join([first, _table("ops that", "how many", rows), *others])


def difference(name: str) -> str:
    """What differs from stock: the first line of the rule's docstring."""
    return (inspect.getdoc((RULES | FUNCTION_RULES)[name]) or "").partition("\n")[0]


def page() -> str:
    ours = {op: difference(op) for op in RULES}
    functions = {name: difference(name) for name in FUNCTION_RULES}
    stock = sorted({op for row in table.ROWS for op in row.ops} - set(ours))
    reasons = {
        op: f"{why[0].upper()}{why[1:].rstrip('.')}." for op, why in without_gradient().items()
    }
    sections = [
        INTRODUCTION,
        f"## tfgrads' rule ({len(ours)} ops)\n",
        _table("ops", "what differs from stock", _grouped(ours, RULES.get)),
        "## Functions written in Python\n",
        FUNCTIONS,
        _table("functions", "what differs from stock", _grouped(functions, FUNCTION_RULES.get)),
        f"## TensorFlow's rule ({len(stock)} ops)\n",
        "Nothing differs: stock's rule passes the op table, and stays in place.\n",
        textwrap.fill(_listed(stock), 100) + "\n",
        "## No silent drop\n",
        census(),
        f"## No gradient ({len(reasons)} ops)\n",
        _table("ops", "why each has none", _grouped(reasons, reasons.get)),
    ]
    return "\n".join(sections)


def _grouped(texts: dict[str, str], key: Callable[[str], Hashable]) -> dict[str, str]:
    """Each text once, after all the ops that share its key."""
    groups: dict[Hashable, list[str]] = {}
    for op in sorted(texts):
        groups.setdefault(key(op), []).append(op)
    return {_listed(ops): texts[ops[0]] for ops in groups.values()}


def _listed(ops: list[str]) -> str:
    return ", ".join(f"`{op}`" for op in ops)


def _table(left: str, right: str, lines: dict[str, str]) -> str:
    rows = [f"| {name} | {_escaped(text)} |\n" for name, text in lines.items()]
    return "".join([f"| {left} | {right} |\n| --- | --- |\n", *rows])


def _escaped(text: str) -> str:
    return text.replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
