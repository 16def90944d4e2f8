"""Every op that could have a gradient has a rule, a row or a reason."""

import importlib
import inspect
import re

import pytest

import tfgrads
from docs import make_ops
from tests.support import surface
from tests.support.row import RELEASE
from tests.table import ROWS
from tfgrads import _internals
from tfgrads._core.rules import registry

TABLED = {op for row in ROWS for op in row.ops}
WITHOUT_GRADIENT = make_ops.without_gradient()


def registered_in(module):
    source = inspect.getsource(importlib.import_module(f"tensorflow.python.ops.{module}"))
    return set(re.findall(r'(?:RegisterGradient|NotDifferentiable)\(\s*"(\w+)"', source))


@pytest.mark.parametrize(
    ("module", "specimen"),
    [
        ("math_grad", "MatMul"),
        ("array_grad", "Shape"),
        ("random_grad", "RandomGamma"),
        ("image_grad", "RGBToHSV"),
        ("sparse_grad", "SparseAdd"),
        ("signal.fft_ops", "IRFFT"),
    ],
)
def test_every_stock_op_has_a_row_or_a_reason(module, specimen):
    registered = registered_in(module)
    assert specimen in registered
    assert sorted(registered - TABLED - set(WITHOUT_GRADIENT)) == []


@pytest.mark.every_release
def test_every_float_op_without_a_gradient_has_a_rule_or_a_reason():
    groups = surface.sorted_out(WITHOUT_GRADIENT)
    assert {"HSVToRGB", "RFFT3D", "SparseConcat"} <= set(groups["rule"])
    assert "MatMul" not in surface.without_stock_gradient()
    assert groups[None] == []


def test_ops_that_are_said_to_raise_have_no_entry():
    said_to_raise = [op for op, reason in WITHOUT_GRADIENT.items() if "gradient raises" in reason]
    assert said_to_raise
    assert [op for op in said_to_raise if op in _internals.gradient_entries()] == []


def test_no_op_has_both_a_reason_and_a_gradient():
    assert sorted(set(WITHOUT_GRADIENT) & {*TABLED, *tfgrads.registered_ops()}) == []


def test_every_tabled_op_has_a_rule():
    assert sorted(op for op in TABLED if not registry.lookup(op)) == []


def test_every_rule_is_for_a_real_op_and_says_what_differs():
    ops = tfgrads.registered_ops()
    assert [op for op in ops if not _internals.op_definition(op)] == []
    assert [op for op in ops if not make_ops.difference(op)] == []


@pytest.mark.skipif(RELEASE != (2, 22), reason="the page counts the ops of one release")
def test_the_page_of_ops_is_current():
    current = make_ops.PAGE.read_text(encoding="utf-8") == make_ops.page()
    assert current, "run `python -m docs.make_ops`"
