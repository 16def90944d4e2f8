"""Solutions of equations, with their derivatives."""

from tfgrads._solvers.ode.solve import odeint
from tfgrads._solvers.roots.solve import find_root, fixed_point, implicit

__all__ = ["find_root", "fixed_point", "implicit", "odeint"]
