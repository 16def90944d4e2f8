"""Trustworthy derivatives for TensorFlow.

Importing this package changes nothing. `import tfgrads.register` switches the rules on.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from tfgrads import distribute as distribute
    from tfgrads import estimators as estimators
    from tfgrads import layers as layers
    from tfgrads import random as random
    from tfgrads import testing as testing
    from tfgrads._authoring import custom_gradient, custom_jvp, register_arithmetic
    from tfgrads._explain import explain_gradient
    from tfgrads._functions.gamma import log_igamma, log_igammac
    from tfgrads._functions.guarded import (
        clip_by_value_preserve_gradient,
        log1psquare,
        sqrt_with_finite_grads,
    )
    from tfgrads._functions.laplace import log_cdf_laplace
    from tfgrads._functions.normal import log_ndtr, ndtr, ndtri
    from tfgrads._functions.saturating import sigmoid, tanh
    from tfgrads._functions.von_mises import von_mises_cdf
    from tfgrads._ode import odeint
    from tfgrads._switch import disable, enable, enabled, is_enabled, override, registered_ops
    from tfgrads._transforms import diag_jacobian, hessian, hvp, jvp, value_and_gradient, vjp

__all__ = [
    "clip_by_value_preserve_gradient",
    "custom_gradient",
    "custom_jvp",
    "diag_jacobian",
    "disable",
    "enable",
    "enabled",
    "explain_gradient",
    "hessian",
    "hvp",
    "is_enabled",
    "jvp",
    "log1psquare",
    "log_cdf_laplace",
    "log_igamma",
    "log_igammac",
    "log_ndtr",
    "ndtr",
    "ndtri",
    "odeint",
    "override",
    "register_arithmetic",
    "registered_ops",
    "sigmoid",
    "sqrt_with_finite_grads",
    "tanh",
    "value_and_gradient",
    "vjp",
    "von_mises_cdf",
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
