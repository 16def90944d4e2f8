"""The state of the gradient registry."""

from tfgrads import _internals


def registry(of=id):
    """`of(entry)` by name, but for those that come and go with traced custom gradients."""
    entries = _internals.gradient_entries().copy()
    return {name: of(entry) for name, entry in entries.items() if "CustomGradient" not in name}
