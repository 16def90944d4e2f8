"""Monte Carlo estimates whose gradients are unbiased too."""

from tfgrads.estimators._estimators import expectation, vimco

__all__ = ["expectation", "vimco"]
