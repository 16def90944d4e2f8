"""Derivatives of functions of nested structures."""

from tfgrads._transforms.gradient import value_and_gradient
from tfgrads._transforms.matrices import diag_jacobian, hessian
from tfgrads._transforms.products import hvp, jvp, vjp

__all__ = ["diag_jacobian", "hessian", "hvp", "jvp", "value_and_gradient", "vjp"]
