"""Trustworthy derivatives for TensorFlow.

Importing this package changes nothing. `import tfgrads.register` switches the rules on.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tfgrads._public import *  # noqa: F403

__version__ = "0.2.0"

_SUBMODULES = (
    "callbacks",
    "distribute",
    "estimators",
    "layers",
    "linalg",
    "random",
    "sparse",
    "testing",
)


def _load_exports() -> None:
    """Only now, which keeps `import tfgrads` free."""
    public = vars(_importlib.import_module(f"{__name__}._public"))
    exports = {name: x for name, x in public.items() if not name.startswith("_")}
    globals().update(exports, __all__=sorted(exports))


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "__all__" or not name.startswith("_"):
        _load_exports()
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    _load_exports()
    return sorted({*globals(), *_SUBMODULES})
