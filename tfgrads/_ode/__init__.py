"""Ordinary differential equations."""

from tfgrads._ode.solve import odeint

__all__ = ["odeint"]
