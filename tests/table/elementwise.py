"""Elementwise ops. Binary rows broadcast both operands."""

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support.row import (
    COMPLEX,
    REAL,
    RELEASE,
    SINGLE_AND_DOUBLE,
    Row,
    complex_uniform,
    uniform,
)

UNIT = uniform(2, 3, low=-0.8, high=0.8)
POSITIVE = uniform(2, 3)
SIGNED = POSITIVE * [1, -1, 1]
# Older tapes keep only the output of Elu and Selu, which rounds a smaller input to 0.
BELOW_ZERO = -1e-20 if RELEASE >= (2, 22) else -1e-3
PAIR = (uniform(2, 1), uniform(3))
NEAR_ONE = 1 - 2.0**-20
QUOTIENTS = [(0, 1.5), (1e-20, 2e-20), (1e20, 2e20), (-3, 1e-9)]


def unary(op, exact, points, x=SIGNED, dtypes=REAL, inverse=None, is_complex=False, **attrs):
    raw = getattr(tf.raw_ops, op)
    keyword = "features" if op in ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus") else "x"
    f = lambda x: raw(**{keyword: x}, **attrs)
    points = [(point,) for point in points]
    yield Row(op, f, [x], dtypes=dtypes, exact=exact, points=points, from_output=inverse)
    if is_complex:
        yield Row(op, f, [complex_uniform(3)], "complex", COMPLEX)


def binary(op, exact, points, args=PAIR, dtypes=REAL, is_complex=False, skip=None):
    f = lambda x, y: getattr(tf.raw_ops, op)(x=x, y=y)
    yield Row(op, f, args, dtypes=dtypes, exact=exact, points=points, skip=skip or {})
    if is_complex:
        yield Row(op, f, [complex_uniform(2, 1), complex_uniform(3)], "complex", COMPLEX)


def divide(x, y):
    return x / y


def truncated(x, y):
    return x - y * int(x / y)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def selu(x):
    return 1.0507009873554805 * x if x > 0 else 1.7580993408473768 * mp.expm1(x)


def ndtri(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def clip(t, low, high):
    return tf.raw_ops.ClipByValue(t=t, clip_value_min=low, clip_value_max=high)


def fused(op):
    return lambda g, x: getattr(tf.raw_ops, op)(gradients=g, features=x)


def fused_on_output(op):
    return lambda y, g: getattr(tf.raw_ops, op)(y=y, dy=g)


def holomorphic(op, exact, points, **options):
    return unary(op, exact, points, is_complex=True, **options)


REMAINDERS = {"args": (uniform(2, 1, low=3, high=9) * [[1], [-1]], uniform(3))}
NO_XLA_KERNEL = {"xla": "XLA has no complex ClipByValue"}

ROWS = [
    *binary("Add", lambda x, y: x + y, [(0, 0)], is_complex=True),
    *binary("AddV2", lambda x, y: x + y, [(0, 1e30)], is_complex=True),
    *binary("Sub", lambda x, y: x - y, [(0, 0)], is_complex=True),
    *binary("Mul", lambda x, y: x * y, [(0, 0), (1e-30, 1e30)], is_complex=True),
    *binary("MulNoNan", lambda x, y: x * y, [(0, 0), (2, 0), (0, 2)], is_complex=True),
    *binary("Div", divide, QUOTIENTS, is_complex=True),
    *binary("RealDiv", divide, QUOTIENTS, is_complex=True),
    *binary("DivNoNan", divide, QUOTIENTS, is_complex=True),
    *binary("Xdivy", divide, QUOTIENTS, is_complex=True),
    *binary("Xlogy", lambda x, y: x * mp.log(y), [(0, 1.5), (2, 1e-9), (3, 1)], is_complex=True),
    *binary("Xlog1py", lambda x, y: x * mp.log1p(y), [(0, 1.5), (2, 1e-20)], is_complex=True),
    *binary("FloorMod", lambda x, y: x - y * mp.floor(x / y), [(1, 0.1), (-7, 2)], **REMAINDERS),
    *binary("Mod", truncated, [(1, 0.1), (-7, 2)], dtypes=SINGLE_AND_DOUBLE, **REMAINDERS),
    *binary("TruncateMod", truncated, [(1, 0.1), (7, -2)], dtypes=SINGLE_AND_DOUBLE, **REMAINDERS),
    *binary("Pow", mp.power, [(1, 2), (2, 0), (2, 1), (1e-6, 0.5), (1e6, -2)], is_complex=True),
    *binary("SquaredDifference", lambda x, y: (x - y) ** 2, [(1, 1), (1e9, 0)], is_complex=True),
    *binary("Maximum", max, [(1, 2), (1e30, 0)]),
    *binary("Minimum", min, [(1, 2), (1e30, 0)]),
    *binary(
        "Atan2",
        lambda x, y: mp.atan2(y, x),
        [(1e-20, 2e-20), (1e20, 1.5), (0, 1), (-300, 200), (1e-9, 3e-9)],
    ),
    Row("NextAfter", tf.math.nextafter, PAIR),
    Row("ClipByValue", clip, [SIGNED, -0.2, 1.0], dtypes=REAL),
    Row("ClipByValue", clip, [SIGNED, UNIT / 4, UNIT + 1.3], "elementwise", REAL),
    Row(
        "ClipByValue",
        clip,
        [np.array([3 + 0.5j, -2 - 2j, 0.5 + 4j]), 0j, 1 + 1j],
        "complex",
        COMPLEX,
        skip=NO_XLA_KERNEL,
    ),
    Row("Complex", tf.complex, PAIR),
    Row("ComplexAbs", tf.abs, [complex_uniform(3)], dtypes=COMPLEX),
    Row("Angle", tf.math.angle, [complex_uniform(3)], dtypes=COMPLEX),
    *unary("Sign", mp.sign, [-2, 1e-30], is_complex=True),
    *unary("Abs", abs, [-1e-30, 1e30]),
    *holomorphic("Square", lambda x: x * x, [0, 1e-20, -1e18]),
    *holomorphic("Sqrt", mp.sqrt, [1e-30, 1e-9, 1e9, 1e30], x=POSITIVE),
    *holomorphic("Rsqrt", lambda x: x**-0.5, [1e-20, 1e-9, 1e9, 1e20], x=POSITIVE),
    *holomorphic("Reciprocal", lambda x: 1 / x, [1e-15, -1e-6, 1e6, 1e15]),
    *holomorphic("Inv", lambda x: 1 / x, [1e-15, -1e-6, 1e6, 1e15]),
    *holomorphic("Exp", mp.exp, [-80, 0, 80]),
    *holomorphic("Expm1", mp.expm1, [-80, 0, 1e-20, 80]),
    *holomorphic("Log", mp.log, [1e-30, 1e-9, 1, 1e9, 1e30], x=POSITIVE),
    *holomorphic("Log1p", mp.log1p, [-NEAR_ONE, 0, 1e9, 1e30], x=POSITIVE),
    *holomorphic("Sigmoid", sigmoid, [-60, 0, 9], inverse=lambda y: mp.log(y / (1 - y))),
    *holomorphic("Tanh", mp.tanh, [-2, 0, 1e-20, 2.5], inverse=mp.atanh),
    *holomorphic("Sin", mp.sin, [0, 1e-20, 1000]),
    *holomorphic("Cos", mp.cos, [0, 1e-20, 1000]),
    *holomorphic("Tan", mp.tan, [0, 1e-20, 1.5707], x=UNIT),
    *holomorphic("Asin", mp.asin, [-NEAR_ONE, 0, 1e-20, 0.5, NEAR_ONE], x=UNIT),
    *holomorphic("Acos", mp.acos, [-NEAR_ONE, 0, 1e-20, 0.5, NEAR_ONE], x=UNIT),
    *holomorphic("Atan", mp.atan, [0, 1e-20, 2, -1e6, 1e10, 1e18]),
    *holomorphic("Sinh", mp.sinh, [0, 1e-20, -80]),
    *holomorphic("Cosh", mp.cosh, [0, 1e-20, -80]),
    *holomorphic("Asinh", mp.asinh, [0, 1e-20, -1e9, 1e30], inverse=mp.sinh),
    *holomorphic("Acosh", mp.acosh, [2 - NEAR_ONE, 1e9, 1e30], x=1 + POSITIVE, inverse=mp.cosh),
    *holomorphic("Atanh", mp.atanh, [-NEAR_ONE, 0, 1e-20, 0.5, NEAR_ONE], x=UNIT),
    *unary("Erf", mp.erf, [0, 1e-20, -8]),
    *unary("Erfc", mp.erfc, [0, 1e-20, 8]),
    *unary("Erfinv", mp.erfinv, [0, 1e-20, NEAR_ONE], UNIT, SINGLE_AND_DOUBLE, mp.erf),
    *unary("Ndtri", ndtri, [1e-9, 0.5, NEAR_ONE], POSITIVE / 2, SINGLE_AND_DOUBLE, mp.ncdf),
    *unary("Relu", lambda x: max(x, 0), [-1e-30, 1e30]),
    *unary("Relu6", lambda x: min(max(x, 0), 6), [-1, 1e-30, 7], x=5 * SIGNED),
    *unary("LeakyRelu", lambda x: max(x, x / 4), [-1e30, 1e-30], alpha=0.25),
    *unary("Elu", lambda x: x if x > 0 else mp.expm1(x), [-2, BELOW_ZERO, 1e30]),
    *unary("Selu", selu, [-2, BELOW_ZERO, 1e30]),
    *unary("Softplus", lambda x: mp.log1p(mp.exp(x)), [-80, -20, 0, 20, 80]),
    *(
        Row(op, fused(op), [UNIT, 5 * SIGNED], dtypes=REAL, grow=[(10**6,)] * 2)
        for op in ("ReluGrad", "Relu6Grad", "SoftplusGrad")
    ),
    *(
        Row(op, fused_on_output(op), [UNIT, SIGNED], dtypes=REAL, grow=[(10**6,)] * 2)
        for op in ("SigmoidGrad", "TanhGrad")
    ),
    *(
        Row(op, fused_on_output(op), [POSITIVE, SIGNED], dtypes=REAL, grow=[(10**6,)] * 2)
        for op in ("SqrtGrad", "RsqrtGrad", "ReciprocalGrad")
    ),
    Row(
        "InvGrad",
        fused_on_output("InvGrad"),
        [POSITIVE, SIGNED],
        dtypes=REAL,
        skip={"xla": "it has no XLA kernel"},
    ),
]
