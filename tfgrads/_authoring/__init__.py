"""Writing your own derivatives."""

from tfgrads._authoring.arithmetic import register_arithmetic
from tfgrads._authoring.forward import custom_jvp
from tfgrads._authoring.reverse import custom_gradient

__all__ = ["custom_gradient", "custom_jvp", "register_arithmetic"]
