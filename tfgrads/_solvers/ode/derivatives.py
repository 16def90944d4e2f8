"""Giving a solve its derivatives, each of which has derivatives in turn.

In few parameters, all the partial derivatives of the next order come from one forward solve, which
every row of a Jacobian or Hessian then shares. In many, each gradient takes a backward sweep.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.closure import captured
from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import dense
from tfgrads._core.primitives.attach import Tensors, link, localize
from tfgrads._core.rules import passes
from tfgrads._core.rules.dependence import Dependence
from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Outcome, first_of, nan_unless, only_by_rule
from tfgrads._solvers.ode import backsolve, backward, forward
from tfgrads._solvers.ode.adaptive import REPORTER
from tfgrads._solvers.ode.lifts import Tangent, real_size
from tfgrads._solvers.ode.path import Path
from tfgrads._solvers.ode.system import System

Places = tuple[int, ...]

_IN_GRADIENT = REPORTER._replace(stage="The gradient of odeint")
# Forward mode takes so many parameters of any equation, and up to the second number of a small one.
_FEW, _MOST_COLUMNS = 5, 64
# An equation is small if its rows compute under so many numbers: for a gradient, and beyond.
_MOST_WORK, _MOST_WORK_BEYOND = 2**14, 2**21
_MOST_NUMBERS = 2**24  # In the derivatives at all the times.


class Solution:
    """A system as a function of its parameters, at one value of them. It is solved at most once.

    Args:
        fixed: the places of parameters that are not the user's tensors.
        adjoint: the control of `backsolve`, if first derivatives in reverse mode come from that.
    """

    def __init__(self, system: System, fixed: Places, adjoint: Control | None = None) -> None:
        self._system, self._fixed, self._adjoint = system, fixed, adjoint
        self._kept: dict[Any, tuple[Any, Any]] = {}
        self._wider: dict[Places, tuple[Solution, Any] | None] = {}
        self._home: Any = None

    def states(self, p: Tensors) -> tf.Tensor:
        """The system's state at each time."""
        followed = [x for i, x in enumerate(p) if i not in self._fixed]
        is_nested = not self._system.lifts and _internals.possible_gradient_order(followed) > 1
        # Two tapes need not mean a second derivative, so that comes early only where it is safe.
        is_twice = is_nested and max(map(_internals.count_of_tapes, followed)) > 1
        order = 2 if is_twice and self._system.equation.is_smooth else 1
        compute = lambda p, taped: [only_by_rule(self._values(p, taped, order), p)]
        return self._primitive(compute, p, self._pullback, self._pushforward)[0]

    def _values(self, p: Tensors, taped: Places, order: int) -> tf.Tensor:
        """With what derivatives of this order in the parameters `taped` will need, in one solve."""
        self._home = self._home or _graph()

        def own_rows(wider: Solution, _: Any) -> tf.Tensor:
            rows = self._system.rows_in(wider._system)
            return tf.gather(wider._values(p, taped, order), rows, axis=1)

        is_early = self._system.order < order and not self._kept
        states = self._by_columns(p, taped, own_rows) if is_early else None
        if states is None:
            return self._solved(p, bool(taped) and not self._system.lifts)[0]
        self._kept[False] = _graph(), (states, ())
        return states

    def _solved(self, p: Tensors, is_swept: bool) -> tuple[tf.Tensor, Path]:
        """The states, and the path, which has entries if it is to be swept."""
        graph, found = self._kept.get(is_swept, (None, None))
        if found is not None and graph in (None, self._home, _graph()):
            return tf.nest.pack_sequence_as(found, captured(tf.nest.flatten(found)))
        system, paths = self._local(swept=() if is_swept else None), []

        def solve() -> list[tf.Tensor]:
            states, path = system.shared(forward.solve)(p)
            paths.append(path)
            outcome = _with_doubts(system, p, path, path.outcome) if system.lifts else path.outcome
            return REPORTER.enforce(outcome, [states])

        [states] = REPORTER.if_unchanged(system.equation.closure, p, solve)
        self._kept[is_swept] = _graph(), (states, paths[0])
        return states, paths[0]

    def _pullback(self, p: Tensors, upstream: Sequence[Any], wanted: Places) -> list[Any]:
        g, slopes = tf.convert_to_tensor(upstream[0]), self._slopes(p, wanted)
        if slopes is None:
            return self._gradients(p, g, wanted)
        vector = tf.einsum("trn,trcn->c", g[:, -slopes.shape[1] :], slopes)
        return _placed(Layout([p[i] for i in wanted], g.dtype).split(vector), wanted, p)

    def _pushforward(self, p: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
        moving, height = _moving(tangents), self._system.height
        given = [dense(tangents[i], p[i]) for i in moving]
        slopes = self._slopes(p, moving) if self._system.lifts else None
        if slopes is None:
            return [self._tangent(moving).states([*p, *given])[:, height:]]
        change = tf.einsum("c,trcn->trn", Layout(given, slopes.dtype).join(given), slopes)
        return [tf.pad(change, [[0, 0], [height - slopes.shape[1], 0], [0, 0]])]

    def _slopes(self, p: Tensors, wanted: Places) -> tf.Tensor | None:
        """By time, row, column and entry. Of `Rows`, nothing reads any lane but the last."""

        def slopes(wider: Solution, lookup: Any) -> tf.Tensor:
            return tf.gather(
                wider.states(p), wider._system.height - lookup.max() - 1 + lookup, axis=1
            )

        return self._by_columns(p, wanted, slopes)

    def _by_columns(
        self, p: Tensors, wanted: Places, use: Callable[["Solution", Any], tf.Tensor]
    ) -> tf.Tensor | None:
        """`use` of the next order's solution and `Rows.widened`'s table, if that way is best."""
        home = found[0]._home if (found := self._wider.get(wanted)) else None
        # An earlier pass may have solved it in a graph of its own.
        is_lost = home not in (None, self._home) and not _internals.can_read_from(home)
        if is_lost or wanted not in self._wider:
            self._wider[wanted] = None
            if not self._adjoint and _prefers_columns(self._system, p, wanted):
                specs = {i: tf.TensorSpec(p[i].shape, p[i].dtype) for i in wanted}
                rows, lookup = self._system.rows.widened(specs)
                system = self._system.changed(lifts=(*rows.tangents, rows))
                self._wider[wanted] = Solution(system, self._fixed), lookup
        try:
            return use(*found) if (found := self._wider[wanted]) else None
        except LookupError as error:  # It differentiates f's gradient, which a sweep need not.
            if not _internals.is_missing_rule(error):
                raise
            self._wider[wanted] = None
            return None

    def _tangent(self, moving: Places) -> "Solution":
        return Solution(
            self._system.changed(lifts=(*self._system.lifts, Tangent(moving))), self._fixed
        )

    def _gradients(self, p: Tensors, g: tf.Tensor, wanted: Places) -> list[Any]:
        """Jᵀg by a sweep, for the Jacobian J at p."""

        def pushforward(both: Tensors, tangents: Sequence[Any]) -> list[Any]:
            found = second(both, tangents[:-1], dense(tangents[-1], both[-1]), wanted)
            return [found[i] for i in wanted]

        def second(both: Tensors, tangents: Sequence[Any], dg: tf.Tensor, wanted: Places) -> Any:
            # Second derivatives commute, so this is the gradient in p of ⟨dg, y⟩ + ⟨g, J dp⟩.
            (*p, g), moving = both, _moving(tangents)
            wider = [*p, *(dense(tangents[i], p[i]) for i in moving)]
            return self._tangent(moving)._gradients(wider, tf.concat([dg, g], 1), wanted)[: len(p)]

        def pullback(both: Tensors, cotangents: Sequence[Any], again: Places) -> list[Any]:
            (*p, g), tangents = both, _placed(cotangents, wanted, both[:-1])
            in_p = tuple(i for i in again if i < len(p))
            found = second(both, tangents, tf.zeros_like(g), in_p) if in_p else [None] * len(p)
            return [*found, self._pushforward(p, tangents)[0] if len(p) in again else None]

        compute = lambda both, _: self._swept(both[:-1], both[-1], wanted)
        return _placed(self._primitive(compute, [*p, g], pullback, pushforward), wanted, p)

    def _swept(self, p: Tensors, g: tf.Tensor, wanted: Places) -> list[tf.Tensor]:
        system = self._local(swept=wanted)
        equation = system.equation
        is_backsolved = self._adjoint and not (equation.has_events or equation.switches.is_blind)

        def gradients() -> list[tf.Tensor]:
            states, path = self._solved(p, True)
            if is_backsolved:
                found, outcome = system.shared(_backsolver(self._adjoint))(p, path, states, g)
                found = backsolve.REPORTER.enforce(outcome, found)
            else:
                found, outcome = system.shared(backward.sweep)(p, path, g)
                found = _IN_GRADIENT.enforce(_with_doubts(system, p, path, outcome), found)
            return nan_unless(path.outcome.succeeded, found)  # Any error came with the solve.

        found = REPORTER.if_unchanged(equation.closure, p, gradients)
        return [shaped_like(x, p[i]) for x, i in zip(found, wanted, strict=True)]

    def _local(self, **changes: Any) -> System:
        equation = self._system.equation
        if not tf.executing_eagerly():
            equation = dataclasses.replace(equation, closure=equation.closure.localized())
        return self._system.changed(equation=equation, **changes)

    def _primitive(
        self,
        compute: Callable[[Tensors, Places], Tensors],
        inputs: Tensors,
        pullback: Callable[[Tensors, Sequence[Any], Places], Sequence[Any]],
        pushforward: Callable[[Tensors, Sequence[Any]], Sequence[Any]],
    ) -> list[tf.Tensor]:
        """`attach`, with the places of the inputs whose gradient may be wanted."""
        inputs = [localize(x) for x in inputs]
        free = [i for i in range(len(inputs)) if i not in self._fixed]
        taped = tuple(i for i in free if _internals.is_taped(inputs[i]))
        with _internals.stop_recording():
            values = compute(inputs, taped)

        def backward(wanted: Places, upstream: Sequence[Any]) -> Sequence[Any]:
            return pullback(inputs, upstream, wanted) if wanted else [None] * len(inputs)

        return link(
            values,
            inputs,
            lambda *upstream: backward(taped, upstream),
            lambda *tangents: pushforward(inputs, tangents),
            in_graph=lambda _, g: backward(tuple(i for i in free if _may_move(inputs[i])), g),
        )


def _prefers_columns(system: System, p: Tensors, wanted: Places) -> bool:
    is_known = all(p[i].shape.is_fully_defined() for i in wanted)
    is_directional = system.lifts and isinstance(system.lifts[-1], Tangent)
    if is_directional or not (is_known and system.equation.suits_forward_mode):
        return False
    columns = sum(real_size(p[i]) for i in wanted)
    rows, (times, y0, *_) = columns * system.height, system.equation.given(p)
    is_small = rows * system.equation.work <= (_MOST_WORK_BEYOND if system.lifts else _MOST_WORK)
    numbers = rows * math.prod(x.shape[0] or 1 for x in (times, y0))
    return 0 < columns <= (_MOST_COLUMNS if is_small else _FEW) and numbers <= _MOST_NUMBERS


@functools.cache
def _backsolver(control: Control) -> Callable[..., Any]:
    return functools.partial(backsolve.backsolve, control=control)


def _with_doubts(system: System, p: Tensors, path: Path, outcome: Outcome) -> Outcome:
    """The outcome of a derivative."""
    equation, doubt = system.equation, path.doubt
    if equation.has_jumps and equation.switches.hides_time and system.moves(equation.places.jumps):
        times, _, jumps, _ = equation.given(p)
        jumps = tf.sort(jumps)
        is_inside = (jumps[1:] - times[0]) * (jumps[1:] - times[-1]) <= 0
        is_tied = is_inside & (jumps[1:] - jumps[:-1] <= 2 * equation.clearance(jumps[1:]))
        doubt = doubt._replace(
            cause=first_of(doubt.cause, Cause.TIED_JUMPS.unless(~tf.reduce_any(is_tied)))
        )
    return Outcome(
        first_of(outcome.cause, doubt.cause),
        tf.where(outcome.succeeded, doubt.figure, outcome.figure),
    )


def _may_move(x: tf.Tensor) -> bool:
    """In a pass over a graph. With the rules off, its sources are not known."""
    here = passes.innermost()
    if here is None or x.graph is not (here.body or here.graph):
        return True
    return not Dependence(here.sources).is_still(x)


def _moving(tangents: Sequence[Any]) -> Places:
    return tuple(i for i, x in enumerate(tangents) if not _internals.is_unused(x))


def _placed(values: Sequence[Any], places: Places, like: Tensors) -> list[Any]:
    return list(map(dict(zip(places, values, strict=True)).get, range(len(like))))


def _graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
