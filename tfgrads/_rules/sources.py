"""Arguments, variables and assertions. They keep stock's rules."""

from tfgrads._core.ops import FINITE, Known, Origin, describe

describe("Placeholder", gives=Known(Origin.DATA))
describe("ReadVariableOp", gives=FINITE, harmless=True, uses_all=True)
describe("VariableV2", gives=FINITE)
describe("VariableShape", "Assert", harmless=True)
