"""Jacobians and Hessians that are mostly zeros, and solving with them."""

from tfgrads.sparse._derivatives import hessian, jacobian
from tfgrads.sparse._solve import solve

__all__ = ["hessian", "jacobian", "solve"]
