"""Every op in TensorFlow's math, array and random gradient modules is accounted for."""

import importlib
import inspect
import re

import pytest

import tfgrads
from docs import make_ops
from tests.table import ROWS
from tfgrads import _internals
from tfgrads._core import registry

TABLED = {op for row in ROWS for op in row.ops}
WITHOUT_GRADIENT = make_ops.without_gradient()


def registered_in(module):
    source = inspect.getsource(importlib.import_module(f"tensorflow.python.ops.{module}"))
    return set(re.findall(r'(?:RegisterGradient|NotDifferentiable)\(\s*"(\w+)"', source))


@pytest.mark.parametrize(
    ("module", "specimen"),
    [("math_grad", "MatMul"), ("array_grad", "Shape"), ("random_grad", "RandomGamma")],
)
def test_every_stock_op_has_a_row_or_a_reason(module, specimen):
    registered = registered_in(module)
    assert specimen in registered
    assert sorted(registered - TABLED - set(WITHOUT_GRADIENT)) == []


def test_no_op_has_both_a_reason_and_a_gradient():
    assert sorted(set(WITHOUT_GRADIENT) & {*TABLED, *tfgrads.registered_ops()}) == []


def test_every_tabled_op_has_a_rule():
    assert sorted(op for op in TABLED if not registry.lookup(op)) == []


def test_every_rule_is_for_a_real_op_and_says_what_differs():
    ops = tfgrads.registered_ops()
    assert [op for op in ops if not _internals.op_definition(op)] == []
    assert [op for op in ops if not make_ops.difference(op)] == []


def test_the_page_of_ops_is_current():
    current = make_ops.PAGE.read_text(encoding="utf-8") == make_ops.page()
    assert current, "run `python -m docs.make_ops`"
