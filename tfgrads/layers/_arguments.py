"""Checking a layer's settings, and keeping them as the plain numbers that a config can hold."""

import math
import numbers
from typing import Any


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.60}")
    if not (0 < float(value) < math.inf or (or_zero and value == 0)):
        kind = "not negative" if or_zero else "positive"
        raise ValueError(f"{name} must be finite and {kind}, got {value!r}")
    return float(value)
