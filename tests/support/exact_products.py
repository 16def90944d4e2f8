"""Derivatives of sums of products in exact arithmetic."""

import itertools

import mpmath as mp
import numpy as np


def derivative(terms, x, order=1):
    """All derivatives of one order of Σ weight · Π x[members], for (weight, members) in `terms`."""
    values = [mp.mpmathify(value) for value in np.ravel(x).tolist()]
    result = np.full([len(values)] * order, mp.mpf(0), object)
    for weight, members in terms:
        for chosen in itertools.permutations(members, order):
            result[chosen] += weight * mp.fprod(values[k] for k in members if k not in chosen)
    kind = complex if np.iscomplexobj(x) else float
    return result.astype(kind).reshape(np.shape(x) * order)


def of_groups(labels):
    """The terms of Σ (k + 1) · (the product of the elements labelled k)."""
    labels = np.ravel(labels)
    return [(int(k) + 1, np.flatnonzero(labels == k).tolist()) for k in set(labels) if k >= 0]


def of_running(length, exclusive=False, reverse=False):
    """The terms of Σ (k + 1) · cumprod(x)[k]."""
    if reverse:
        return [(k + 1, range(k + exclusive, length)) for k in range(length)]
    return [(k + 1, range(k + 1 - exclusive)) for k in range(length)]
