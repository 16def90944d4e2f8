"""Functions that users call by name, each with a gradient of its own."""

from tfgrads._functions.gamma import log_igamma, log_igammac
from tfgrads._functions.guarded import (
    clip_by_value_preserve_gradient,
    log1psquare,
    sqrt_with_finite_grads,
)
from tfgrads._functions.laplace import log_cdf_laplace
from tfgrads._functions.mixture import logsumexp
from tfgrads._functions.normal import log_ndtr, ndtr, ndtri
from tfgrads._functions.saturating import sigmoid, tanh
from tfgrads._functions.von_mises import von_mises_cdf

__all__ = [
    "clip_by_value_preserve_gradient",
    "log1psquare",
    "log_cdf_laplace",
    "log_igamma",
    "log_igammac",
    "log_ndtr",
    "logsumexp",
    "ndtr",
    "ndtri",
    "sigmoid",
    "sqrt_with_finite_grads",
    "tanh",
    "von_mises_cdf",
]
