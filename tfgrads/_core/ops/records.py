"""One record for each op, which is declared beside its rule and checked by the op table.

A record only saves time, or sharpens a diagnosis. An op without one is taken to have poles, goes
through its gradient rule in Taylor mode and for its sparsity, and runs once for each row.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from tfgrads._core.ops.bounds import Bounds, Known, hull, no_pole

# Sets of an op's inputs.
NONE, FIRST, ALL = slice(0), slice(1), slice(None)


class Kinks(enum.Enum):
    """Where an op is finite and yet not smooth."""

    UNKNOWN = enum.auto()
    NOWHERE = enum.auto()
    AT_ZERO = enum.auto()  # Of any input.
    AT_TIES = enum.auto()  # Of its first input with another.
    AT_TIED_SPECTRA = enum.auto()  # Its first output holds eigenvalues or singular values.


@dataclasses.dataclass(frozen=True)
class Record:
    """What holds of an op, whichever rule it has.

    Attributes:
        elementwise: each element of its result reads the same element of each broadcast input.
        linear: the inputs in which it is linear, all together, over the reals.
        factors: the inputs in each of which it is linear while the others are fixed.
        fused: for a kernel that multiplies a gradient by a slope, the place of that gradient.
        selects: each element of its result is a copy of an element of an input.
        uses_all: every element of its inputs reaches its result, as in any elementwise op.
        root: its slope may be infinite where its value is finite.
        saturates: it is bounded as its last input grows in one direction at least.
        costly: its rule takes far longer than a pass over its tensors.
        flat: its derivative is zero, or is meant to be.
        whole: the float inputs that hold whole numbers, and so have no derivative.
        guards: it gives some points a value apart, on purpose.
        reads_only_shape: its result does not depend on the values of its inputs.
        bounds: of its results. By default an op that selects or mixes has the obvious ones.
        gives: what is known of its result, if that comes from no float input.
        overflows: ordinary values can make its result infinite.
        mixes: it is a product of matrices or the like, which no mask protects from an infinity.
        counts: the inputs through which `bounds` holds for integers too.
        harmless: it is stateful, but changes nothing.
        draws: it is stateful because it draws noise, in the shape that its first input gives.
        stacking: runs it for many rows at once; see `stacking`. An elementwise op needs none.
        moves: it only copies the floats among these inputs, beside zeros, to places that the
            other inputs decide. By default these are the linear inputs of an op that selects.
        reads: tells which elements each result depends on; see `wiring`. An elementwise op needs
            none, and one that moves needs it only for indices that depend on data.
    """

    elementwise: bool = False
    linear: slice = dataclasses.field(default_factory=lambda: NONE)
    factors: tuple[int, ...] = ()
    fused: int | None = None
    selects: bool = False
    uses_all: bool = False
    root: bool = False
    saturates: bool = False
    costly: bool = False
    kinks: Kinks = Kinks.UNKNOWN
    flat: bool = False
    whole: slice = dataclasses.field(default_factory=lambda: NONE)
    guards: bool = False
    reads_only_shape: bool = False
    bounds: Bounds | None = None
    gives: Known | None = None
    overflows: bool = False
    mixes: bool = False
    counts: slice = dataclasses.field(default_factory=lambda: NONE)
    harmless: bool = False
    draws: bool = False
    stacking: Callable[..., Any] | None = None
    moves: slice = dataclasses.field(default_factory=lambda: NONE)
    reads: Callable[..., Any] | None = None


RECORDS: dict[str, Record] = {}
_UNKNOWN = Record()


def record_of(op_type: str) -> Record:
    return RECORDS.get(op_type, _UNKNOWN)


def describe(*op_names: str, **facts: Any) -> None:
    """Declare the record of these ops. A rule's decorator takes the same facts."""
    implied = hull if facts.get("selects") else no_pole if facts.get("mixes") else None
    costly = bool(facts.get("factors") and not facts.get("elementwise"))
    moves = facts.get("linear", NONE) if facts.get("selects") else NONE
    record = Record(**{"bounds": implied, "costly": costly, "moves": moves, **facts})
    for name in op_names:
        if RECORDS.setdefault(name, record) is not record:
            raise ValueError(f"op {name!r} is described twice")
