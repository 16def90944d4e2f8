"""Every row of the op table, against independent references and in every mode."""

import functools

import pytest

import tfgrads
from tests.support import beside_stock, checks, edges
from tests.support.checks import CHECKS
from tests.support.problem import Problem
from tests.support.settings import without_op_tracebacks
from tests.table import ROWS

BY_NAME = {row.name: row for row in ROWS}


@pytest.fixture(autouse=True, scope="module")
def rules_on():
    """Once for all rows, as a switch takes longer than many a check."""
    with tfgrads.enabled(), without_op_tracebacks():
        yield


def marks(row, check):
    wanted = {"every_release": differs_by_release(row, check), "slow": is_slow(row, check)}
    return [getattr(pytest.mark, name) for name in wanted if wanted[name]]


def differs_by_release(row, check):
    """What a tape keeps, and which kernels exist, differ between releases for any op."""
    eager = [checks.first_order, checks.narrower_dtypes]
    eager += [] if row.compiles_kernels else [checks.higher_orders]
    traced = [checks.xla, checks.unranked] if not (row.label or row.compiles_kernels) else []
    return check in eager + traced


def is_slow(row, check):
    """Whatever compiles: XLA's check, and each trace of a rule that runs compiled kernels."""
    eager = [checks.runs_the_op, checks.first_order, checks.higher_orders, checks.narrower_dtypes]
    eager += [checks.again_with_rules_off, beside_stock.without_absorbing]
    return check not in eager if row.compiles_kernels else check is checks.xla


@functools.lru_cache(maxsize=1)
def problem_of(name):
    return Problem(BY_NAME[name])


@pytest.mark.parametrize(
    ("row_name", "check"),
    [
        pytest.param(row.name, check, id=f"{row.name}-{check.__name__}", marks=marks(row, check))
        for row in ROWS
        for check in CHECKS
        if checks.applies(check, row)
    ],
)
def test_row(row_name, check):
    checks.run(check, problem_of(row_name))


@pytest.mark.every_release
@pytest.mark.parametrize("dtype", edges.TOLERANCES)
@pytest.mark.parametrize("row_name", [row.name for row in ROWS if row.exact])
def test_edges_and_tails_to_third_order(row_name, dtype):
    edges.check(BY_NAME[row_name], dtype)


def test_every_registered_op_has_a_row():
    assert set(tfgrads.registered_ops()) - {op for row in ROWS for op in row.ops} == set()


def test_rows_have_distinct_names_and_skip_real_checks():
    assert [row.name for row in ROWS if BY_NAME[row.name] is not row] == []
    assert {name for row in ROWS for name in row.skip} <= {check.__name__ for check in CHECKS}
