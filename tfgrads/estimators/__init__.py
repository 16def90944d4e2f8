"""Monte Carlo estimates whose gradients are unbiased too."""

from tfgrads.estimators._expectation import expectation
from tfgrads.estimators._vimco import vimco

__all__ = ["expectation", "vimco"]
