"""Functions that users call by name, each with a gradient of its own."""

from tfgrads._functions.distributions import (
    betaincinv,
    igammacinv,
    igammainv,
    log_cdf_laplace,
    log_igamma,
    log_igammac,
    log_ndtr,
    ndtr,
    ndtri,
    von_mises_cdf,
)
from tfgrads._functions.elementary import (
    clip_by_value_preserve_gradient,
    log1psquare,
    sigmoid,
    sqrt_with_finite_grads,
    tanh,
)
from tfgrads._functions.mixture import logsumexp

__all__ = [
    "betaincinv",
    "clip_by_value_preserve_gradient",
    "igammacinv",
    "igammainv",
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
