"""Derivatives of functions of nested structures."""

from tfgrads._transforms.examples import clipped_gradient, per_example_gradients
from tfgrads._transforms.flat import flatten, hessian_operator
from tfgrads._transforms.gradient import value_and_gradient
from tfgrads._transforms.matrices import diag_jacobian, hessian, jacobian
from tfgrads._transforms.products import gauss_newton_product, hvp, jvp, vjp
from tfgrads._transforms.taylor.directions import directional_derivatives, laplacian

__all__ = [
    "clipped_gradient",
    "diag_jacobian",
    "directional_derivatives",
    "flatten",
    "gauss_newton_product",
    "hessian",
    "hessian_operator",
    "hvp",
    "jacobian",
    "jvp",
    "laplacian",
    "per_example_gradients",
    "value_and_gradient",
    "vjp",
]
