"""Checks that whatever is finite and right on stock is so with us, whatever else a program does.

"Right" is our own gradient in an ordinary eager program, which the other checks vouch for. These
run in single precision, where NumPy's promotion rules bite. Stock runs only to excuse a failure.
"""

import contextlib
import functools
import itertools

import numpy as np
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import largest, wide
from tests.support.growth import DOZEN, sized
from tests.support.problem import on_tape, weights
from tests.support.row import ELEMENTWISE_OPS
from tests.support.settings import checking_numerics, numpy_behavior

RTOL = 1e-3


def check_numerics(p, close):
    use = Use(p.row)
    use.compare(checking_numerics, modes.graph, filter(use.is_finite, use.singular_cases()))


def numpy_promotion(p, close):
    use = Use(p.row)
    for mode in ("legacy", "all"):
        use.compare(functools.partial(numpy_behavior, mode), modes.dynamic)


def broadcast_upstream(p, close):
    # A row that joins several ops' outputs hides them from the upstream gradient.
    for use in map(Use, (len(p.row.ops) > 1 and sized(p.row, DOZEN)) or [p.row]):
        first, *others = use.upstream
        smaller = [first[(0,) * first.ndim], first[..., :1]] if first.ndim and first.size else []
        cases = [(use.args, [part, *others]) for part in smaller]
        use.compare(contextlib.nullcontext, modes.graph, cases, ordinary=False)


def without_absorbing(p, close):
    use = Use(p.row)
    setting = lambda: tfgrads.enabled(tfgrads.is_enabled(), absorb_zeros=False)
    use.compare(setting, None, use.singular_cases())


CHECKS = [check_numerics, numpy_promotion, broadcast_upstream, without_absorbing]


class Use:
    """A row's first gradient. A case is its arguments and upstream gradients, in NumPy."""

    def __init__(self, row):
        tensors = row.tensors("float32" if {"float32", "complex64"} & set(row.dtypes) else None)
        self.row, self.args = row, [x.numpy() for x in tensors]
        self.upstream = [weights(y, seed=i) for i, y in enumerate(row.outputs(*tensors))]

    def gradient(self, *tensors):
        args, upstream = tensors[: len(self.args)], tensors[len(self.args) :]
        return on_tape(lambda *x: (self.row.outputs(*x), upstream, None), args)[0]

    def singular_cases(self):
        """Poles, kinks and ties, with half of each upstream gradient 0, as under a `tf.where`."""
        halved = lambda x: x * (np.arange(np.size(x)).reshape(np.shape(x)) % 2).astype(x.dtype)
        points = [self.args, list(map(halved, self.args))]
        if ELEMENTWISE_OPS.issuperset(self.row.ops) and len(self.args) < 3:
            for values in itertools.product((0, 1, -4), repeat=len(self.args)):
                points.append(list(map(np.full_like, self.args, values)))
        return [(point, list(map(halved, self.upstream))) for point in points]

    def compare(self, setting, tracer, cases=(), ordinary=True):
        """At the ordinary point a rule must work even where stock has none; elsewhere, match it."""
        cases = [(self.args, self.upstream)] * ordinary + list(cases)
        rights = {i: self.attempt(self.gradient, *self.in_full(*c)) for i, c in enumerate(cases)}
        if ordinary and isinstance(rights[0], Exception):
            raise rights[0]
        # The op itself may refuse a point.
        rights = {i: right for i, right in rights.items() if not isinstance(right, Exception)}
        traces = tracer and not self.row.corner and not self.row.is_complex_twin
        for runner in [modes.eager, tracer] if traces else [modes.eager]:
            ours, stock = runner(lambda *x: self.gradient(*x)), runner(lambda *x: self.gradient(*x))
            for i, right in list(rights.items()):
                found = self.attempt(ours, *cases[i], setting)
                wrong = np.isfinite(right) & ~self.agrees(found, right)
                if not wrong.any():
                    continue
                with tfgrads.enabled(False):
                    demanded = self.agrees(self.attempt(stock, *cases[i], setting), right)
                    if i < ordinary and self.runs_under(setting, runner):
                        demanded |= ~self.agrees(self.attempt(self.gradient, *cases[i]), right)
                if (wrong & demanded).any():
                    error = found if isinstance(found, Exception) else AssertionError(found, right)
                    raise AssertionError(f"{runner.__name__} at {cases[i]}") from error
                if not demanded.any():
                    del rights[i]

    def is_finite(self, case):
        with contextlib.suppress(tf.errors.OpError):
            return all(np.isfinite(y).all() for y in self.row.outputs(*map(tf.constant, case[0])))

    def in_full(self, args, upstream):
        return args, list(map(np.broadcast_to, upstream, map(np.shape, self.upstream)))

    def attempt(self, gradient, args, upstream, setting=contextlib.nullcontext):
        """All the gradients' entries in one vector, or the exception."""
        tensors = list(map(tf.constant, [*args, *upstream]))
        try:
            with setting():
                found = gradient(*tensors)
            assert [g.dtype for g in found] == [x.dtype for x in tensors[: len(args)]]
            pairs = zip(found, args, strict=True)
            return np.concatenate([np.broadcast_to(wide(g), np.shape(x)).ravel() for g, x in pairs])
        except Exception as error:
            return error

    def runs_under(self, setting, runner):
        args = list(map(tf.constant, self.args))
        with contextlib.suppress(Exception), setting():
            outputs = runner(self.row.outputs)(*args)
            return [y.dtype for y in outputs] == [u.dtype for u in self.upstream]
        return False

    def agrees(self, found, right):
        if isinstance(found, Exception):
            return np.zeros(right.shape, bool)
        rtol = max(RTOL, self.row.tolerance.relative if self.row.tolerance else 0)
        return np.isclose(found, right, rtol, rtol * largest(right[np.isfinite(right)]))
