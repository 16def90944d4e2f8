"""A user's f, Jacobian and impulses, traced as functions of a float64 time and a state vector."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._calls.closure import Closure
from tfgrads._core.ops.records import record_of
from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.tensors.dimensions import dimensions, shaped_like
from tfgrads._core.tensors.precision import epsilon
from tfgrads._solvers.arguments import Control, State
from tfgrads._solvers.ode import resolvent
from tfgrads._solvers.ode.program import Follows, Program
from tfgrads._solvers.ode.switches import Switches
from tfgrads._switch import is_enabled


class Given(NamedTuple):
    """The tensors that a solve takes beside its closure's parameters. They come after those."""

    times: Any
    y0: Any
    jumps: Any
    doses: Any  # The times of the impulses.


@dataclasses.dataclass(frozen=True)
class UserCode:
    """Each method gives the function of that name, as one of a float64 scalar and a vector."""

    state: State
    time_dtype: tf.DType

    def f(self, f: Callable[..., Any], t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return self.state.flattened(self._call(f, t, y), "f(t, y)", "slope")

    def apply(self, apply: Callable[..., Any], i: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        after = apply(tf.cast(i, tf.int32), self.state.unpacked(y))
        return self.state.flattened(after, "apply(i, y)", "value")

    def jacobian(self, jacobian: Callable[..., Any], t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        value = self._call(jacobian, t, y)
        if value is None:
            raise TypeError("jacobian(t, y) must return a matrix, got None")
        matrix = tf.convert_to_tensor(value, dtype_hint=self.state.finest)
        if matrix.dtype != self.state.finest:
            raise TypeError(
                f"jacobian(t, y) is {matrix.dtype.name}, but must be {self.state.finest.name}"
            )
        [size], [first, *others] = dimensions(y), self.state.leaves
        shapes = [y.shape + y.shape]
        if not (others or first.dtype.is_complex):
            shapes.append(first.shape + first.shape)
        if not any(map(matrix.shape.is_compatible_with, shapes)):
            raise ValueError(f"jacobian(t, y) has shape {matrix.shape}, but must have {shapes[-1]}")
        return tf.cast(tf.reshape(matrix, [size, size]), y.dtype)

    def _call(self, function: Any, t: tf.Tensor, y: tf.Tensor) -> Any:
        return function(tf.cast(t, self.time_dtype), self.state.unpacked(y), *self.state.args)


class Programs:
    """What is read off a closure's functions, whose `names` are those of `UserCode`'s methods."""

    def __init__(self, closure: Closure, names: list[str]) -> None:
        programs = map(Program, closure.functions)
        self.by_name = dict(zip(names, programs, strict=True))
        self.switches = functools.cache(functools.partial(Switches, self.by_name["f"]))


@dataclasses.dataclass(frozen=True)
class Equation:
    """Equations that are equal, and whose closures have one fingerprint, share their traces.

    Its methods take the parameters `p`, with handles for variables, and a `mode`: a vector that
    begins with the levels of the switches.
    """

    closure: Closure = dataclasses.field(compare=False)
    programs: Programs = dataclasses.field(compare=False)
    control: Control
    time_dtype: tf.DType
    is_stiff: bool
    has_jumps: bool
    matrices: resolvent.Dense | resolvent.Sparse
    kinks: bool = False

    @property
    def switches(self) -> Switches:
        return self.programs.switches(self.kinks)

    @property
    def has_impulses(self) -> bool:
        return "apply" in self.programs.by_name

    @property
    def has_events(self) -> bool:
        return self.has_jumps or self.has_impulses or bool(self.switches.located)

    @property
    def is_forced(self) -> bool:
        """Whether f may change with the time between its events."""
        follows = self.programs.by_name["f"].results[0].node.follows
        return bool(follows & Follows.TIME) or self.switches.hides_time

    @property
    def has_root(self) -> bool:
        return any(_is_root(op) for x in self.programs.by_name.values() for op in x.ops)

    @property
    def suits_forward_mode(self) -> bool:
        """With the rules off, a root at 0 would make every tangent NaN, and few gradients."""
        is_plain = all(x.is_plain for x in self.programs.by_name.values())
        return is_plain and (is_enabled() or not self.has_root)

    @property
    def is_smooth(self) -> bool:
        """Whether a second derivative meets no trouble that the first does not."""
        first, second = map(self.programs.switches, (False, True))
        return not (self.has_root or second.is_blind or len(second.located) > len(first.located))

    @property
    def work(self) -> int:
        return self.programs.by_name["f"].work

    @property
    def places(self) -> Given:
        """Of the given tensors, among the parameters."""
        first = len(self.closure.parameter_places)
        return Given._make(range(first, first + len(Given._fields)))

    def given(self, p: Tensors) -> Given:
        return Given._make(p[i] for i in self.places)

    def clearance(self, t: tf.Tensor) -> tf.Tensor:
        """How far from an event f must be evaluated, to be on one side of it despite rounding."""
        return 4 * epsilon(self.time_dtype) * tf.abs(t) + 1e-30

    def arguments(self, t: tf.Tensor, y: tf.Tensor, p: Tensors, name: str = "f") -> Tensors:
        function = self.closure.functions[list(self.programs.by_name).index(name)]
        return [t, y, *self.closure.captures_for(function, p)]

    def slope(self, t: tf.Tensor, y: tf.Tensor, p: Tensors, mode: Any) -> tf.Tensor:
        if not self.switches.located:
            return shaped_like(self.call("f", t, y, p), y)
        build, _ = self.switches.read(self.arguments(t, y, p), mode)
        return shaped_like(build.results(self.programs.by_name["f"].results, 1)[0], y)

    def linearized(self, t: tf.Tensor, y: tf.Tensor, p: Tensors, mode: Any) -> Tensors:
        """The slope, and its derivatives in the time and in the state."""
        field = lambda t, y: self.slope(t, y, p, mode)
        if "jacobian" in self.programs.by_name:
            return [*resolvent.in_time(field, t, y), self.call("jacobian", t, y, p)]
        return self.matrices.linearized(field, t, y)

    def call(self, name: str, t: tf.Tensor, y: tf.Tensor, p: Tensors) -> tf.Tensor:
        """Ops are far cheaper to differentiate than a call of them."""
        program = self.programs.by_name[name]
        if program.is_plain:
            return program.build(self.arguments(t, y, p, name)).results(program.results, 1)[0]
        return self.closure.bind(p)[list(self.programs.by_name).index(name)](t, y)


def _is_root(op: tf.Operation) -> bool:
    """Whether its slope may be infinite where its value is finite. A whole power's is not."""
    exponent = tf.get_static_value(op.inputs[1]) if op.type == "Pow" else None
    return record_of(op.type).root and (exponent is None or bool(np.any(exponent.real % 1)))
