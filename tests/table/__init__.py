"""The op table: the `ROWS` of every module in this folder."""

import importlib
import pkgutil

ROWS = [
    row
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for row in getattr(importlib.import_module(module.name), "ROWS", ())
]
