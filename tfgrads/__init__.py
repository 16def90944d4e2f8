"""Trustworthy derivatives for TensorFlow.

Importing this package changes nothing. `import tfgrads.register` switches the rules on.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tfgrads._functions.guarded import (
        clip_by_value_preserve_gradient,
        log1psquare,
        sqrt_with_finite_grads,
    )
    from tfgrads._switch import disable, enable, enabled, is_enabled, override, registered_ops

__all__ = [
    "clip_by_value_preserve_gradient",
    "disable",
    "enable",
    "enabled",
    "is_enabled",
    "log1psquare",
    "override",
    "registered_ops",
    "sqrt_with_finite_grads",
]

# Each name loads on first use, which keeps `import tfgrads` free.
_EXPORTS = {
    "_functions.guarded": "clip_by_value_preserve_gradient log1psquare sqrt_with_finite_grads",
    "_switch": "disable enable enabled is_enabled override registered_ops",
    "_functions.normal": "log_ndtr ndtr ndtri",
    "_functions.laplace": "log_cdf_laplace",
    "_functions.saturating": "sigmoid tanh",
    "_functions.gamma": "log_igamma log_igammac",
    "_functions.von_mises": "von_mises_cdf",
    "_authoring": "custom_gradient custom_jvp register_arithmetic",
    "_transforms": "diag_jacobian hessian hvp jvp value_and_gradient vjp",
    "_explain": "explain_gradient",
    "_ode": "odeint",
}
_SUBMODULES = ("distribute", "estimators", "layers", "random", "testing")


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names.split():
            globals()[name] = getattr(_importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
