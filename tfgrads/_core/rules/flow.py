"""What a gradient has passed through, which tells the zeros that absorb from those that do not.

A zero is *dropped* if a selection made it, and an *accident* if arithmetic did. The two look the
same, so a gradient carries a `Flow`. Its facts mostly settle the matter. Where they do not, a probe
does: the same rules run again on NaN, which only a selection stops.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.steps import post_order
from tfgrads._core.rules.masks import or_zero
from tfgrads._core.rules.provenance import known
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.selection import filled_like
from tfgrads._core.tensors.sparse import densify

GRADIENTS = (tf.Tensor, tf.IndexedSlices)
Square = tuple[tf.Tensor, float]  # g and w, for the share 2 w g x of the gradient of x.
_ATTRIBUTE, _MARKS = "_tfgrads_flow", "_tfgrads_marks"


class Fact(enum.IntEnum):
    """What may have happened to a gradient. A set of them is an int, which is quick."""

    DROPS = 1  # A selection made zeros.
    VANISHES = 2  # A slope of zero made accidents.
    KINKED = 4  # A root made infinities that a zero slope may absorb.
    POLE = 8  # Something else made infinities.
    SATURATED = 16  # An infinite value gets a zero here, which is its right gradient.
    LOGGED = 32  # An infinite value gets a zero here, from a function that grows without bound.
    EXPONENTIAL = 64  # The last slope was an exponential's.
    ROOTED = 128  # The last slope was a root's.
    CURVATURE = 256  # In a graph, it comes from an op that a rule made: see `Passage`.
    SPARED = 512  # Under a bounded function, the last slope may have been an infinite value.


DROPS, VANISHES, KINKED, POLE, SATURATED, LOGGED, EXPONENTIAL, ROOTED, CURVATURE, SPARED = map(
    int, Fact
)
UNKNOWN = DROPS | VANISHES | POLE | LOGGED


class Flow:
    """The facts of one gradient, and its probes, which are computed when first asked for.

    The probe for DROPS is NaN where nothing dropped the gradient, and that for KINKED where a root
    made it infinite. Both are 0 elsewhere. Where a bounded function and an unbounded one share a
    gradient, that for LOGGED marks the latter's part. `compute(fact)` may read those of `sources`.

    If only squares of its tensor gave the gradient, `squares` lists them, for a root to undo.
    """

    __slots__ = "_compute", "_like", "_probes", "_sources", "depth", "facts", "squares"

    def __init__(
        self, g: Any, facts: int, compute: Callable[[int], Any], sources: Sequence["Flow"] = ()
    ) -> None:
        self.facts = facts
        # Eagerly, a flow keeps no more alive than a probe could need.
        is_eager = type(g) is _internals.EagerTensor
        self._like = (_internals.static_shape(g), g.dtype) if is_eager else g
        self._compute: Callable[[int], Any] | None = None
        self._sources: Sequence[Flow] = ()
        self._probes: dict[int, Any] = {}
        self.depth = 1
        self.squares: Sequence[Square] = ()
        if facts & (DROPS | KINKED):
            self._compute, self._sources = compute, sources
            self.depth += max([source.depth for source in sources], default=0)

    @property
    def dtype(self) -> tf.DType:
        return self._like[1] if isinstance(self._like, tuple) else self._like.dtype

    def probe(self, fact: int) -> Any:
        if self._is_all_logged(fact):
            return self.probe(DROPS)
        missing = lambda flows: [flow for flow in flows if flow._lacks(fact)]
        children = lambda flow: missing(flow._sources) if flow.facts & fact else ()
        for flow in post_order(missing([self]), children):
            with aside(flow._like):
                found = flow._compute(fact) if flow._compute and flow.facts & fact else None
                flow._probes[fact] = flow._filled(fact) if found is None else found
        return self._probes[fact]

    def _is_all_logged(self, fact: int) -> bool:
        return fact == LOGGED and bool(self.facts & LOGGED and ~self.facts & (SATURATED | DROPS))

    def _lacks(self, fact: int) -> bool:
        return fact not in self._probes and not self._is_all_logged(fact)

    def has_probe(self, fact: int) -> bool:
        return fact in self._probes

    def settle(self) -> None:
        """Compute the probes now, and let go of the past."""
        self.probe(DROPS), self.probe(KINKED)
        self._compute, self._sources, self.depth = None, (), 0

    def with_kinks(self, g: Any, kinks: Callable[[], Any], *sources: "Flow") -> "Flow":
        """The same flow of g, with `kinks()` as its probe for KINKED."""
        compute = lambda fact: kinks() if fact == KINKED else self.probe(fact)
        return Flow(g, self.facts | KINKED, compute, [self, *sources])

    def _filled(self, fact: int) -> Any:
        value = math.nan if fact == DROPS else 0
        if isinstance(self._like, tuple):
            shape, dtype = self._like
            return tf.broadcast_to(tf.constant(value, dtype), shape)
        if not is_number(self._like):
            return self._like if fact == DROPS else tf.zeros_like(self._like)
        return _by_values(lambda g: filled_like(g, value), self._like)


@contextlib.contextmanager
def aside(like: Any = None) -> Iterator[None]:
    """A block for masks, which no tape or debugger sees. It builds in the graph of `like`."""
    graph = getattr(like, "graph", None) if tf.is_symbolic_tensor(like) else None
    is_elsewhere = graph is not None and graph is not tf.compat.v1.get_default_graph()
    home = graph.as_default() if graph and is_elsewhere else contextlib.nullcontext()
    with home, _internals.stop_recording(), _internals.unchecked():
        yield


def carrying(g: Any, flow: Flow | None) -> Any:
    """g, which now has this flow."""
    if flow is None and isinstance(g, tf.IndexedSlices):
        vars(g).pop(_ATTRIBUTE, None)  # Its attributes go into a pickle.
    elif isinstance(g, GRADIENTS):
        setattr(g, _ATTRIBUTE, flow)
    return g


def carried(g: Any) -> Flow | None:
    """The flow that g was given, or that a graph shows."""
    flow = getattr(g, _ATTRIBUTE, None)
    if flow is None and not hasattr(g, _ATTRIBUTE) and tf.is_symbolic_tensor(g):
        shares = list(g.op.inputs) if g.op.type in ("AddN", "Identity") else []
        if any(map(carried, shares)):
            flow = flow_of(shares[0]) if len(shares) == 1 else joined(g, shares)
        carrying(g, flow)
    return flow


def flow_of(g: Any) -> Flow:
    """A gradient from outside the pass selects by its zeros, as an unused output's does."""
    return carried(g) or trusted(g)


def trusted(g: Any) -> Flow:
    is_large = type(g) is _internals.EagerTensor and _internals.static_shape(g) != ()
    if not is_number(g):
        facts = DROPS
    elif is_large or not isinstance(g, tf.Tensor):
        facts = DROPS | POLE
    else:
        facts = (0 if known(g).is_ordinary else DROPS) | (0 if known(g).is_finite else POLE)
    is_kept = lambda: not is_number(g) or _internals.is_unused(g)
    return Flow(g, facts, lambda _: g if is_kept() else _by_values(_nan_unless_zero, g))


def for_the_function(g: Any, flow: Flow) -> Flow:
    """A flow that leaves the ops of an earlier backward pass, which has met any pole ahead."""
    if not flow.facts & CURVATURE:
        return flow
    if not flow.facts & DROPS:
        return Flow(g, flow.facts & ~CURVATURE, flow.probe, [flow])
    compute = lambda fact: (trusted(g) if fact == DROPS else flow).probe(fact)
    return Flow(
        g, flow.facts & ~(CURVATURE | VANISHES), compute, [flow] * bool(flow.facts & KINKED)
    )


def whole(g: Any, facts: int = 0) -> Flow:
    """The flow of a gradient of which nothing was dropped."""
    return Flow(g, facts & ~DROPS, lambda _: None)


def joined(total: Any, shares: Sequence[Any]) -> Flow:
    """The flow of a sum of gradients. A share that is not finite by itself spoils any kink."""
    flows = list(map(flow_of, shares))
    if facts_of(flows) & CURVATURE and not all(flow.facts & CURVATURE for flow in flows):
        flows = list(map(for_the_function, shares, flows))
    facts = facts_of(flows)
    if not all(flow.facts & DROPS for flow in flows):
        facts &= ~DROPS
    kept = list(zip(shares, flows, strict=True)) if facts & KINKED else []

    def compute(fact: int) -> Any:
        probes = [flow.probe(fact) for flow in flows if flow.facts & fact]
        distinct = list({id(probe): probe for probe in probes}.values())
        if len(distinct) == 1 and len(probes) == len(flows):
            return distinct[0]
        if any(hasattr(probe, _MARKS) for probe in distinct):
            marks = functools.reduce(tf.logical_or, map(_marks, distinct))
            probe = nan_where(marks, distinct[0].dtype)
        else:
            probe = tf.add_n(list(map(densify, distinct)))
        if fact != KINKED:
            return probe
        return or_zero(functools.reduce(tf.logical_and, (is_tame(*k) for k in kept)), probe)

    joint = Flow(total, facts, compute, flows)
    if all(flow.squares for flow in flows):
        joint.squares = [square for flow in flows for square in flow.squares]
    return joint


def facts_of(flows: Iterable[Flow | None]) -> int:
    facts = 0
    for flow in flows:  # A loop is quickest, and every eager op comes here.
        facts |= flow.facts if flow else 0
    return facts


def is_marked(flow: Flow, fact: int) -> tf.Tensor:
    """Where a probe is NaN."""
    return _marks(flow.probe(fact))


def _marks(probe: Any) -> tf.Tensor:
    return getattr(probe, _MARKS) if hasattr(probe, _MARKS) else ~is_finite(densify(probe))


def is_tame(g: Any, flow: Flow) -> tf.Tensor:
    """Where g is finite, or at a kink."""
    finite = is_finite(densify(g))
    return finite | is_marked(flow, KINKED) if flow.facts & KINKED else finite


def accidents(g: Any, flow: Flow) -> tf.Tensor:
    """Where g is zero though nothing dropped it."""
    is_zero = tf.logical_not(is_nonzero(densify(g)))
    return is_zero & is_marked(flow, DROPS) if flow.facts & DROPS else is_zero


def nan_where(condition: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    probe = or_zero(condition, tf.constant(math.nan, dtype))
    setattr(probe, _MARKS, condition)  # A probe that is only read back is never computed.
    return probe


def is_number(g: Any) -> bool:
    """Not None, a tensor list or the like."""
    return isinstance(g, GRADIENTS) and (g.dtype.is_floating or g.dtype.is_complex)


def _nan_unless_zero(g: tf.Tensor) -> tf.Tensor:
    return nan_where(is_nonzero(g), g.dtype)


def _by_values(function: Callable[[tf.Tensor], tf.Tensor], g: Any) -> Any:
    if isinstance(g, tf.IndexedSlices):
        return tf.IndexedSlices(function(g.values), g.indices, g.dense_shape)
    return function(g)
