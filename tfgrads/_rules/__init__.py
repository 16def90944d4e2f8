"""Our gradient rules. Importing this package declares those of every module below it."""

import importlib
import pkgutil

from tfgrads._core.rules.declare import FUNCTION_RULES, RULES

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["FUNCTION_RULES", "RULES"]
