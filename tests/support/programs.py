"""Random compositions of ops, with a NumPy account of which of their outputs can be judged."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import special

HUGE, NEAR = 1e3, 1e-3


@dataclasses.dataclass(frozen=True)
class Op:
    """An elementwise op, its value and slopes in NumPy, and its distance from a kink or pole."""

    run: Callable
    value: Callable
    slopes: Callable
    margin: Callable = lambda *x: 1.0
    selects: bool = False


def unary(run, value, slope, margin=lambda x: 1.0):
    return Op(run, value, lambda x: [slope(x)], margin)


def zero_at_zero(x, y):
    return np.where(x == 0, 0, y)


itself, gap, divisor = (lambda x: x), (lambda x, y: x - y), (lambda x, y: y)
ELEMENTWISE = {
    "add": Op(tf.add, np.add, lambda x, y: (1, 1)),
    "subtract": Op(tf.subtract, np.subtract, lambda x, y: (1, -1)),
    "multiply": Op(tf.multiply, np.multiply, lambda x, y: (y, x)),
    "divide": Op(tf.divide, np.divide, lambda x, y: (1 / y, -x / y / y), divisor),
    "maximum": Op(tf.maximum, np.maximum, lambda x, y: (x >= y, y >= x), gap, True),
    "minimum": Op(tf.minimum, np.minimum, lambda x, y: (x <= y, y <= x), gap, True),
    "xlogy": Op(
        tf.math.xlogy, special.xlogy, lambda x, y: (np.log(y), zero_at_zero(x, x / y)), divisor
    ),
    "pow": Op(tf.pow, np.power, lambda x, y: (y * x ** (y - 1), x**y * np.log(x)), lambda x, y: x),
    "atan2": Op(
        tf.atan2,
        lambda y, x: np.where((y == 0) & (x <= 0), np.nan, np.arctan2(y, x)),  # Its jump.
        lambda y, x: (x / (x * x + y * y), -y / (x * x + y * y)),
        lambda y, x: np.hypot(y, np.maximum(x, 0)),
    ),
    "squared_difference": Op(
        tf.math.squared_difference, lambda x, y: (x - y) ** 2, lambda x, y: (x - y, y - x)
    ),
    "sqrt": unary(tf.sqrt, np.sqrt, lambda x: 0.5 / np.sqrt(x), itself),
    "rsqrt": unary(tf.math.rsqrt, lambda x: x**-0.5, lambda x: -0.5 * x**-1.5, itself),
    "log": unary(tf.math.log, np.log, np.reciprocal, itself),
    "log1p": unary(tf.math.log1p, np.log1p, lambda x: 1 / (1 + x), lambda x: 1 + x),
    "abs": unary(tf.abs, np.abs, np.sign, itself),
    "relu": Op(tf.nn.relu, lambda x: np.maximum(x, 0), lambda x: [x > 0], itself, True),
    "square": unary(tf.square, np.square, lambda x: 2 * x),
    "cube": unary(lambda x: x**3, lambda x: x**3, lambda x: 3 * x * x),
    "exp": unary(tf.exp, np.exp, np.exp),
    "expm1": unary(tf.math.expm1, np.expm1, np.exp),
    "sin": unary(tf.sin, np.sin, np.cos),
    "atan": unary(tf.atan, np.arctan, lambda x: 1 / (1 + x * x)),
    "asin": unary(tf.asin, np.arcsin, lambda x: (1 - x * x) ** -0.5, lambda x: 1 - x * x),
    "tanh": unary(lambda x: tf.raw_ops.Tanh(x=x), np.tanh, lambda x: np.cosh(x) ** -2),
    "erf": unary(tf.math.erf, special.erf, lambda x: np.exp(-x * x)),
    "sigmoid": unary(tf.sigmoid, special.expit, lambda x: 0.25 * np.cosh(x / 2) ** -2),
    "softplus": unary(tf.nn.softplus, lambda x: np.logaddexp(x, 0), special.expit),
    "lgamma": unary(tf.math.lgamma, special.gammaln, special.digamma, lambda x: np.maximum(x, 0)),
}
MASK = dataclasses.replace(ELEMENTWISE["multiply"], selects=True)
# Each of these folds an elementwise op along an axis; a scan keeps the partial results.
FOLDS = {
    "sum": (functools.partial(tf.reduce_sum, keepdims=True), "add"),
    "prod": (functools.partial(tf.reduce_prod, keepdims=True), "multiply"),
    "max": (functools.partial(tf.reduce_max, keepdims=True), "maximum"),
    "cumsum": (tf.cumsum, "add"),
    "cumprod": (tf.math.cumprod, "multiply"),
}


@dataclasses.dataclass(frozen=True)
class Account:
    """What is known of each element of a tensor."""

    value: np.ndarray
    unreliable: np.ndarray  # It came from a value that is not finite, or that rounding decides.
    live: np.ndarray  # A path with no zero slope leads to it.
    steep: np.ndarray  # One such path has a slope that is not finite, and no selection.
    rough: np.ndarray  # It came from a value at or near a kink.

    def fields(self):
        return np.broadcast_arrays(*vars(self).values())


def apply(op, *operands):
    values = [x.value for x in operands]
    value, margin = op.value(*values), np.abs(op.margin(*values))
    sizes = np.abs(np.broadcast_arrays(*values))
    # An exact zero is reproducible only when it comes from another, or from a constant stretch.
    cancelled = (sizes.min(0) > 0) & (np.abs(value) < NEAR) & (op is not ELEMENTWISE["relu"])
    borderline = (sizes.max(0) > 0) & (margin < NEAR) & ((margin > 0) | (sizes.min(0) > 0))
    unreliable, rough = ~(np.abs(value) < HUGE) | cancelled | borderline, ~(margin > NEAR)
    live = steep = False
    for x, slope in zip(operands, op.slopes(*values), strict=True):
        counts, is_steep = x.live & (slope != 0), ~(np.abs(slope) < HUGE)
        live, steep = live | counts, steep | (counts & is_steep)
        steep = steep | (x.steep & (counts | (not op.selects)))
        unreliable, rough = unreliable | x.unreliable, rough | x.rough | is_steep
    return Account(value, unreliable, live, steep, rough)


def fold(op, x, axis, scans):
    fields = x.fields()
    parts = (Account(*(f.take([k], axis) for f in fields)) for k in range(fields[0].shape[axis]))
    partial = list(itertools.accumulate(parts, functools.partial(apply, op)))
    kept = (part.fields() for part in (partial if scans else partial[-1:]))
    return Account(*(np.concatenate(field, axis) for field in zip(*kept, strict=True)))


def select(mask, x, y):
    return Account(*(np.where(mask, a, b) for a, b in zip(x.fields(), y.fields(), strict=True)))


class Program:
    """A function of three tensors that broadcast and hold zeros, drawn from a seed."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.inputs = [self._with_zeros(shape) for shape in ((4, 5), (4, 1), (5,))]
        self.steps, self.lines = [], []
        self._accounts = [Account(x, *np.array([False, True, False, False])) for x in self.inputs]
        with np.errstate(all="ignore"):
            for _ in range(random.integers(4, 13)):
                self._add_step()
        _, unreliable, _, steep, rough = self._accounts[-1].fields()
        self.finite = ~unreliable & ~steep
        self.smooth = self.finite & ~rough

    def __call__(self, *inputs):
        tensors = list(inputs)
        for run, operands in self.steps:
            tensors.append(run(*(tensors[k] for k in operands)))
        return tensors[-1]

    def __str__(self):
        return "; ".join(self.lines)

    def _with_zeros(self, shape):
        values = self.random.uniform(0.2, 2, shape)
        return values * self.random.choice([1, 0, -1], shape, p=[0.6, 0.2, 0.2])

    def _add_step(self):
        random, last = self.random, len(self._accounts) - 1
        operands = [last, *random.integers(0, last + 1, 1)]
        random.shuffle(operands)
        x, kind = self._accounts[last], random.uniform()
        if kind < 0.15:
            name, mask = "where", random.uniform(size=(4, 5)) < 0.6
            run = functools.partial(tf.where, mask)
            account = select(mask, *(self._accounts[k] for k in operands))
        elif kind < 0.25:
            name, operands, mask = "mask", [last], self._with_zeros((5,))
            run = functools.partial(tf.multiply, y=mask)
            account = apply(MASK, x, Account(mask, *np.zeros(4, bool)))
        elif kind < 0.4:
            name, operands = random.choice(list(FOLDS)), [last]
            (function, op), axis = FOLDS[name], int(random.integers(x.fields()[0].ndim))
            run = functools.partial(function, axis=axis)
            account = fold(ELEMENTWISE[op], x, axis, scans=name.startswith("cum"))
        else:
            name = random.choice(list(ELEMENTWISE))
            op = ELEMENTWISE[name]
            operands = operands if op.slopes.__code__.co_argcount == 2 else [last]
            run, account = op.run, apply(op, *(self._accounts[k] for k in operands))
        self.steps.append((run, operands))
        self._accounts.append(account)
        self.lines.append(f"x{last + 1} = {name}({', '.join(f'x{k}' for k in operands)})")
