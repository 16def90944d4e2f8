"""Checking gradients against finite differences."""

from tfgrads.testing._check import TestCase, assert_gradients, check_gradients
from tfgrads.testing._condition import condition_numbers

__all__ = ["TestCase", "assert_gradients", "check_gradients", "condition_numbers"]
