"""The gradient registry, and the rules that hang on a graph's ops."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from tfgrads._internals.modules import ops, unsupported
from tfgrads._internals.patches import Patch

RegistryEntry = dict[str, Any]


def gradient_entries() -> dict[str, RegistryEntry]:
    """TensorFlow's live gradient registry, by op name."""
    try:
        return ops.gradient_registry._registry
    except AttributeError as error:
        raise unsupported(error) from error


def new_entry(rule: Callable[..., Any]) -> RegistryEntry:
    """What `tf.RegisterGradient` stores, without its walk of the stack for each rule."""
    return {"type": rule, "location": _REGISTERED_AT}


_REGISTERED_AT = traceback.extract_stack(limit=1)[0]


def registered_function(entry: RegistryEntry) -> Callable[..., Any] | None:
    """The rule in an entry; None marks an op as not differentiable."""
    return entry["type"]


def stock_rule(op_type: str) -> Callable[..., Any]:
    """TensorFlow's own rule, for one of ours that builds on it. Ask before the switch is on."""
    try:
        return gradient_entries()[op_type]["type"]
    except KeyError as error:
        raise unsupported(error) from error


def is_stock_rule(rule: Callable[..., Any] | None) -> bool:
    """Whether TensorFlow wrote this function, whatever it is called. None counts as its mark."""
    home = getattr(rule, "__globals__", {}).get("__name__", "")
    return rule is None or home.startswith("tensorflow.")


def stock_entry_names() -> frozenset[str]:
    """The ops that TensorFlow itself has given a rule, or marked as having none."""
    entries = gradient_entries().items()
    return frozenset(name for name, entry in entries if is_stock_rule(registered_function(entry)))


def set_graph_gradient(op: tf.Operation, rule: Callable[..., Any]) -> None:
    """Give one graph operation a rule that takes precedence over the registry's."""
    op._gradient_function = rule


def has_graph_gradient(op: tf.Operation) -> bool:
    return op._gradient_function is not None


def is_missing_rule(error: LookupError) -> bool:
    """Whether this is TensorFlow's error for an op without a gradient."""
    return type(error) is LookupError and "gradient" in str(error)


def backward_ops_without_gradient() -> list[str]:
    """Stock marks these as constant, though each is linear in an upstream gradient."""
    quantizers = (f"FakeQuantWithMinMax{x}Gradient" for x in ("Args", "Vars", "VarsPerChannel"))
    names, entries = ("ResizeBilinearGrad", "SparseAddGrad", *quantizers), gradient_entries()
    return [name for name in names if name in entries and not registered_function(entries[name])]


def custom_rule_name(op: tf.Operation) -> str:
    """The name under which `tf.custom_gradient` registered the rule of this IdentityN."""
    return op.get_attr("_gradient_op_type").decode()


def is_wanted(op: tf.Operation, index: int) -> bool:
    """Whether anything asks for the gradient of this input. Only tapes ever say no."""
    return index not in (getattr(op, "skip_input_indices", None) or ())


def registration_patch(around: Callable[[str, Callable[[], None]], None]) -> Patch:
    """Route `tf.RegisterGradient` and `tf.no_gradient` through `around(name, register)`."""

    def subclass(registry: type) -> type:
        def register(self: Any, candidate: Any, name: str | None = None) -> None:
            original = functools.partial(cast(Any, registry).register, self, candidate, name)
            around(name or candidate.__name__, original)

        return type(registry.__name__, (registry,), {"__slots__": (), "register": register})

    return Patch(ops, "gradient_registry.__class__", subclass, with_rules=False)


def patch_tfp_gamma_slope(replace: Callable[..., tf.Tensor]) -> None:
    """Send each `RandomGammaGrad` of TensorFlow Probability's to `replace(op, alpha, sample)`."""

    def wrap(raw_op: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        @functools.wraps(raw_op)
        def slope(*args: Any, **kwargs: Any) -> tf.Tensor:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_theirs = caller.startswith("tensorflow_probability.")
            return replace(raw_op, *args, **kwargs) if is_theirs else raw_op(*args, **kwargs)

        return slope

    Patch(tf.compat.v2.raw_ops, "RandomGammaGrad", wrap)
