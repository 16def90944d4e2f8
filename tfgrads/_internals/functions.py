"""Standing in for a function that TensorFlow or Keras writes in Python.

A function gets new code in place, so every alias follows, and every name that was imported before.
Its decorators stay around it, and with them its dispatch on ragged and sparse tensors.
"""

import contextlib
import functools
import inspect
import numbers
import pkgutil
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from tfgrads._internals.modules import context, pywrap_tfe
from tfgrads._internals.observers import Hook
from tfgrads._internals.patches import PATCHES, Patch, switch_new_patches
from tfgrads._internals.tapes import possible_gradient_order

# Where a rule stands in for a part of the function, and gets that part's arguments.
_BODIES = {
    "tf.nn.ctc_loss": ["tensorflow.python.ops.ctc_ops:ctc_loss_and_grad"],
    "tf.nn.moments": ["tensorflow:compat.v1.nn.moments"],
    "tf.recompute_grad": [
        "tensorflow.python.ops.custom_gradient:_eager_mode_decorator",
        "tensorflow.python.ops.custom_gradient:_graph_mode_decorator",
    ],
    "tf.vectorized_map": ["tensorflow.python.ops.parallel_for.pfor:_convert_identity_n"],
}
_TFP_BODIES = {"tfp.distributions.Gamma": ("distributions.gamma", "_compute_partials")}
# Keras has moved its operations into a package of their own.
_KERAS_BACKENDS = ("keras.src.backend.tensorflow.ops", "keras.src.backend.tensorflow")
_KERAS_FAMILIES = ("numpy", "nn", "linalg", "math", "image", "core")
_RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))
# `tf.nn.moments` takes the variance around a mean that has passed `stop_gradient`.
MOMENTS_FIX_THE_MEAN = _RELEASE < (2, 22)
# In float64, `tf.tanh` has a custom gradient, which goes through |x|.
TANH_HAS_A_RULE = _RELEASE >= (2, 22)

_CONSTANTS = (tf.Tensor, numbers.Number, np.ndarray, str, type(None))

_rules = types.SimpleNamespace(run=lambda _, rule, /, *given, **named: rule(*given, **named))
_RULE_CALL = Hook.on(_rules, "run")


def intercept_named(name: str, rule: Callable[..., Any]) -> None:
    """`intercept` for what does the work of a public function, in those releases that have it."""
    if name.startswith("tfp."):  # It may never be imported.
        home, body = _TFP_BODIES.get(name, ("math.special", name.removeprefix("tfp.math.")))

        def once_imported(module: types.ModuleType) -> None:
            intercept(getattr(module, body, None), rule, name)
            switch_new_patches()

        wrapt.register_post_import_hook(once_imported, f"tensorflow_probability.python.{home}")
    elif name.startswith("keras.ops."):
        homes = (f"{backend}.{family}" for backend in _KERAS_BACKENDS for family in _KERAS_FAMILIES)
        functions = (found(f"{home}:{name.removeprefix('keras.ops.')}") for home in homes)
        intercept(next(filter(None, functions), None), rule, name)
    else:
        for body in _BODIES.get(name, [name.replace("tf.", "tensorflow:", 1)]):
            intercept(found(body), rule, name)


def observing_functions(observe: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """Call `observe(name)` as this thread enters a rule that stands in for a function."""

    def call(run: Callable[..., Any], name: str, /, *given: Any, **named: Any) -> Any:
        observe(name)
        return run(name, *given, **named)

    return _RULE_CALL.wrapped(call)


def is_intercepted(name: str) -> bool:
    return any(patch.name == name and patch.is_in_place for patch in PATCHES)


def found(name: str) -> Any:
    """The object `module:attribute`, or None."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def intercept(function: Any, rule: Callable[..., Any], name: str) -> None:
    """While the rules are on and `name` is not excluded, calls go to `rule(stock, *arguments)`.

    The rule gets every argument, defaults too, by position where it can. It is spared the eager
    calls that no tape sees. Anything but a plain function stays as it is.
    """
    body = inspect.unwrap(function)
    if not isinstance(body, types.FunctionType) or body.__closure__:
        return
    stock = types.FunctionType(body.__code__, body.__globals__, None, body.__defaults__)
    stock.__kwdefaults__ = body.__kwdefaults__
    Patch(body, "__code__", lambda _: _forwarding(stock, rule, name), name=name)
    # AutoGraph would compile the function anew from stock's source.
    Patch(body, "__dict__", lambda known: {**known, "autograph_info__": None}, name=name)


@functools.cache
def _forwarding(stock: types.FunctionType, rule: Callable[..., Any], name: str) -> types.CodeType:
    """Code with stock's signature. It runs among stock's globals, so it names only constants."""
    parameters = inspect.signature(stock).parameters.values()
    bare = [p.replace(default=p.empty, annotation=p.empty) for p in parameters]
    passed = ", ".join(f"{p}={p}" if p.kind is p.KEYWORD_ONLY else str(p) for p in bare)
    constants = {
        "stock": stock,
        "rule": lambda *given, **named: _rules.run(name, rule, stock, *given, **named),
        "untaped": pywrap_tfe.TFE_Py_TapeSetIsEmpty,
        "eager": context.executing_eagerly,
    }
    call = lambda constant: f"(_ := {constant!r})"
    body = f"({call('stock')} if {call('untaped')}() and {call('eager')}() else {call('rule')})"
    module = compile(f"def f{inspect.Signature(bare)}: return {body}({passed})", "", "exec")
    [code] = (x for x in module.co_consts if isinstance(x, types.CodeType))
    place = {key: getattr(stock.__code__, key) for key in ("co_name", "co_filename")}
    return code.replace(
        co_consts=tuple(constants.get(x, x) for x in code.co_consts),
        co_firstlineno=stock.__code__.co_firstlineno,
        **place,
    )


def may_be_differentiated(*arguments: Any) -> bool:
    """False if no gradient can ever be taken in any of these, as they are used now."""
    if not all(isinstance(x, _CONSTANTS) for x in arguments):
        return True
    tensors = [x for x in arguments if isinstance(x, tf.Tensor)]
    if not (tensors and context.executing_eagerly()):
        return bool(tensors)
    return possible_gradient_order(tensors) > 0
