"""Roots and fixed points."""

from tfgrads._solvers.roots.solve import find_root, fixed_point, implicit

__all__ = ["find_root", "fixed_point", "implicit"]
