"""Keras 3 callbacks."""

from tfgrads.callbacks._explain_nonfinite import ExplainNonFinite

__all__ = ["ExplainNonFinite"]
