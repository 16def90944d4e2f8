"""Solutions of equations, with their derivatives."""

from tfgrads._solvers.ode import odeint
from tfgrads._solvers.quantiles import betaincinv, igammacinv, igammainv
from tfgrads._solvers.roots import find_root, fixed_point, implicit

__all__ = [
    "betaincinv",
    "find_root",
    "fixed_point",
    "igammacinv",
    "igammainv",
    "implicit",
    "odeint",
]
