"""Bessel functions and the named integrals. tests/rules/math checks them against mpmath."""

import numpy as np
import tensorflow as tf

from tests.support.row import SINGLE_AND_DOUBLE, Row

POSITIVE = np.array([0.3, 0.995, 2.6])
SIGNED = np.array([-1.3, 0.005, 2.6])
WITH_HALF = ("float16", *SINGLE_AND_DOUBLE)
NO_XLA_KERNEL = {"xla": "XLA has no CPU kernel for this op"}
IS_OLD = tuple(map(int, tf.__version__.split(".")[:2])) < (2, 22)


def row(names, x, dtypes=WITH_HALF, compiles=False):
    ops = tuple(names.split())
    f = lambda x: tf.stack([getattr(tf.raw_ops, op)(x=x) for op in ops])
    return Row(ops, f, [x], dtypes=dtypes, skip={} if compiles else NO_XLA_KERNEL)


ROWS = [
    row("BesselI0 BesselI1", SIGNED, compiles=not IS_OLD),
    row("BesselI0e BesselI1e", SIGNED, compiles=True),
    row("BesselJ0 BesselJ1", SIGNED),
    row("BesselK0 BesselK1", POSITIVE),
    row("BesselK0e BesselK1e", POSITIVE),
    row("BesselY0 BesselY1", POSITIVE),
    row("Dawsn", SIGNED, SINGLE_AND_DOUBLE),
    row("Spence Expint", POSITIVE, SINGLE_AND_DOUBLE),
    row("FresnelCos FresnelSin", SIGNED, SINGLE_AND_DOUBLE),
]
