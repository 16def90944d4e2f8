"""Stateless samplers that are differentiable in every parameter, to any order.

Each takes the whole output `shape`, a `seed` of two integers, and parameters that broadcast to
that shape. An invalid parameter gives NaN in the elements that it reaches.
"""

from tfgrads.random._samplers import (
    beta,
    dirichlet,
    gamma,
    log_gamma,
    student_t,
    truncated_normal,
    von_mises,
)

__all__ = ["beta", "dirichlet", "gamma", "log_gamma", "student_t", "truncated_normal", "von_mises"]
