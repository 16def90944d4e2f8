"""Keras 3 layers. Import this module before loading a model that holds any."""

from tfgrads.layers._dense import DenseLocalReparameterization
from tfgrads.layers._summary import ActivationSummary

__all__ = ["ActivationSummary", "DenseLocalReparameterization"]

# Saved models record each layer's module, so they must not see the private ones.
ActivationSummary.__module__ = DenseLocalReparameterization.__module__ = __name__
