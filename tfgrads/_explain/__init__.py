"""Finding where a gradient went wrong, and which gradients to distrust."""

from tfgrads._explain.auditing import audit
from tfgrads._explain.explaining import explain_gradient

__all__ = ["audit", "explain_gradient"]
