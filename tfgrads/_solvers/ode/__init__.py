"""Ordinary differential equations."""

from tfgrads._solvers.ode.solve import odeint

__all__ = ["odeint"]
