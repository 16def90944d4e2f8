"""The chain rule's product, in which a selection absorbs infinity and NaN, and no other zero does.

It differs from the plain product only where that is NaN, so every finite derivative is the same.
The gradient's flow says whether it needs a mask at all. If it may, an eager rule looks at the
slope, and a graph asks `provenance`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.bounds import SINGULAR, Known, Origin
from tfgrads._core.rules.flow import (
    CURVATURE,
    DROPS,
    EXPONENTIAL,
    KINKED,
    LOGGED,
    POLE,
    ROOTED,
    SATURATED,
    SPARED,
    VANISHES,
    Flow,
    accidents,
    aside,
    carried,
    carrying,
    flow_of,
    is_marked,
)
from tfgrads._core.rules.masks import is_mask, mark, mask_product, one_sided_product
from tfgrads._core.rules.passage import current
from tfgrads._core.rules.passes import innermost
from tfgrads._core.rules.provenance import known, may_be_kink
from tfgrads._core.rules.setting import Absorb, is_absorbing, setting
from tfgrads._core.tensors.broadcasting import have_one_static_shape
from tfgrads._core.tensors.inspection import may_be_infinite, may_be_zero
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import cast
from tfgrads._core.tensors.predicates import is_finite, is_nonzero, logical_or
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._core.tensors.sparse import densify

_ops = tf.raw_ops
Product = Callable[[], tf.Tensor]
_SPARES_POLES = "_tfgrads_spares_poles"  # Marks a mask that stops only what is finite.
_OF_A_VALUE = "_tfgrads_has_no_pole"  # Marks a product whose slope is infinite only if an input is.


def times(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """slope · g, for a slope that may have poles, and whose zeros may be the minimum of a kink."""
    return _at_kinks(slope, g, _at_poles, LOGGED)


def times_steep(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """For a slope that may have poles, and is 0 only at infinity, as a logarithm's is."""
    return _at_poles(slope, g, LOGGED)


def times_saturating(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """For a bounded function's slope, which is finite unless its input is NaN."""
    facts = _passing(g, VANISHES, SATURATED)
    return one_sided_product(slope, g) if facts & DROPS else _ops.Mul(x=g, y=slope)


def times_value(factor: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """For a slope that is infinite only where an input is, as a product's or a square's."""
    if known_now(factor).is_ordinary:
        return _ops.Mul(x=g, y=factor)
    return _at_kinks(factor, g, _at_overflows, 0)


def times_exponential(slope: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """For a slope that overflows with the value. Under a bounded function, so do all the next."""
    facts = _passing(g, 0)
    if facts & (SATURATED | LOGGED) == SATURATED and _may_be_infinite(slope):
        with aside():
            is_needed = is_finite(slope) | is_nonzero(g)
        slope = keep_where(is_needed, slope)
    return _at_overflows(slope, g, SATURATED | EXPONENTIAL)


def times_root(
    slope: tf.Tensor, g: tf.Tensor, value: tf.Tensor | None = None, root: tf.Tensor | None = None
) -> tf.Tensor:
    """For a slope that may be infinite where the `value` is finite, which then makes a kink.

    With no `value`, that is finite wherever it is defined. A `root` is a value that is 0 there.
    """
    is_steep = lambda: tf.math.is_inf(tf.abs(slope))
    if _may_be_infinite(slope) and (root is None or _may_be_kink(root)):
        _note_kinks(is_steep if value is None else lambda: is_steep() & is_finite(value), g)
    if value is None:
        return _at_poles(slope, g, LOGGED | ROOTED, is_root=True)
    return _at_kinks(slope, g, _at_poles, LOGGED | ROOTED)


def times_as_kernel(
    kernel: Callable[..., tf.Tensor],
    out: tf.Tensor,
    g: tf.Tensor,
    factors: Callable[[], Sequence[tf.Tensor]],
    tail: int,
) -> tf.Tensor:
    """For the slopes that any zero absorbs in stock's `kernel`, though not under XLA.

    That is often right, as for x √x, and programs count on it. Only a higher derivative could
    tell when it is not, as that of a square does. The slope is the product of the `factors`.
    """
    is_root = bool(tail & ROOTED)
    if is_root and _may_be_kink(out):
        _note_kinks(lambda: tf.equal(out, 0), g)
    facts = _passing(g, 0)
    is_fused = have_one_static_shape(out, g) and not g.dtype.is_complex
    is_fused = is_fused and is_absorbing() and not facts & DROPS
    is_loud = setting() is Absorb.NEVER or (is_absorbing() and is_compiling())
    squares = _flow(g).squares if is_root and is_absorbing() and _may_vanish(out) else ()
    if (is_loud and not (is_fused or squares)) or (facts & SPARED and not is_root):
        return functools.reduce(lambda g, x: _at_poles(x, g, tail, is_root), factors(), g)
    _passing(g, VANISHES | (0 if is_root else _pole_in(out)), tail)
    if is_fused and not (squares and is_loud):
        result = kernel(y=out, dy=g)
    else:
        result = functools.reduce(lambda g, x: one_sided_product(x, g), factors(), g)
    undone = [keep_where(tf.equal(out, 0), cast(u, g.dtype) * share) for u, share in squares]
    return sum(undone, result)


def times_mask(
    mask: tf.Tensor, g: tf.Tensor, *, always: bool = False, moves: bool = False
) -> tf.Tensor:
    """For a factor whose zeros select. With `always`, they do so under every setting.

    If it `moves`, this pass meets any pole before it, so at the next order all zeros of g select.
    """
    if known_now(mask).is_ordinary or not (always or is_absorbing()):
        return _ops.Mul(x=g, y=mask)
    here, facts, given = current(), _passing(g, _pole_in(mask), always=always), g
    if here:
        here.drop()
        if hasattr(mask, _SPARES_POLES) and not here.is_probe:
            mask = keep_where(is_finite(g), mask, 1)
    is_wild = facts & (DROPS | SATURATED) and _may_be_infinite(mask, unless=Origin.CONSTANT)
    if is_wild and facts & LOGGED and _may_be_lost(facts, mask, Origin.UNDEFINED):
        g = _spoiled(g, mask, LOGGED)
    if facts & DROPS and here and not (here.is_curvature or here.is_probe):
        if moves:
            mark([g])
        elif here.record.elementwise and not carried(g):  # The next order may move the mask.
            carrying(g, _flow(given))
    return mask_product(mask, g, is_wild=bool(is_wild))


times_guard = functools.partial(times_mask, moves=True)


def times_ratio(ratio: tf.Tensor, y: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """For a guarded x / y, whose zeros select unless an infinite y made them."""
    product = times_guard(ratio, g)
    if not may_have_pole(y):
        return product
    with aside():
        is_far = tf.math.is_inf(tf.abs(y))
    return tf.where(is_far, times_value(ratio, g), product)


def times_unmasked(x: tf.Tensor, g: tf.Tensor, product: tf.Tensor | None) -> tf.Tensor:
    """For the other factor of a `MulNoNan`. If that is a gradient, what was dropped stays so."""
    flow = carried(x)
    facts = flow.facts if flow and not flow.facts & CURVATURE else 0
    if is_mask(x) or facts & (DROPS | VANISHES) == DROPS:
        return times_guard(x, g, always=True)
    if not (flow and facts & DROPS) or _internals.is_in_backward_function(x):
        return _times_undefined(x, g, product)
    with aside():
        is_lost = accidents(x, flow)
    lost = _times_undefined(x, dropping(~is_lost, g), product)
    return lost + times_mask(replace_where(is_lost, x), g, always=True)


def _times_undefined(x: tf.Tensor, g: tf.Tensor, product: tf.Tensor | None) -> tf.Tensor:
    """NaN stands in x at kinks. Any zero absorbs that."""
    facts = _passing(g, VANISHES | _pole_in(x), always=True)
    is_slope = facts & LOGGED or not hasattr(product, _OF_A_VALUE)
    if is_slope and _may_be_lost(facts, x, Origin.UNDEFINED):
        g = _spoiled(g, x)
    return one_sided_product(x, g)


def bounded(g: tf.Tensor) -> tf.Tensor:
    """The gradient of an input in which the op is bounded."""
    _passing(g, 0, SATURATED)
    return g


def logged(g: tf.Tensor) -> tf.Tensor:
    """The gradient of an input in which the op grows without bound, and ever more slowly."""
    _passing(g, VANISHES, LOGGED)
    return g


def squaring(g: tf.Tensor, inputs: int = 1) -> tf.Tensor:
    """The gradient of a square, whose base is the op's first `inputs`."""
    if (here := current()) and not here.is_probe:
        here.squares = {index: [(g, 1 / inputs)] for index in range(inputs)}
    return g


def dropping(is_dropped: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    if here := current():
        here.drop()
    return replace_where(is_dropped, g)


def shifted(x: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """The gradient of x in exp(x − shift), which is 0 at −∞, as in a masked log-sum-exp.

    A tape does not keep the input of `exp`, whose rule could not tell that from an underflow.
    It is no selection: the −∞ may be a logarithm's, whose tangent must stay loud.
    """
    facts = _passing(g, 0)
    if facts & (EXPONENTIAL | POLE) != EXPONENTIAL | POLE or not _may_be_infinite(x):
        return g
    with aside():
        is_masked = tf.equal(tf.math.real(x), -math.inf) & ~is_finite(g)
        mask = tf.cast(~is_masked, g.dtype)
    setattr(mask, _SPARES_POLES, True)
    if (here := current()) and facts & DROPS:
        here.marks[DROPS].append(lambda: is_masked)
    return one_sided_product(g, mask)


def over_unless_zero(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y, and 0 where y is 0."""
    if not _may_vanish(y):
        return over(g, y)
    facts = _passing(g, VANISHES)
    if here := current():
        here.drop()
    if facts & DROPS and _may_be_infinite(y):
        return times_ratio(_ops.DivNoNan(x=tf.constant(1, y.dtype), y=y), y, g)
    if facts & DROPS:
        mark([g])
    return _ops.DivNoNan(x=g, y=y)


def over(g: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """g / y."""
    facts = _passing(g, 0)
    if known_now(y).is_ordinary:
        return _ops.RealDiv(x=g, y=y)
    if not facts & DROPS:
        _passing(g, VANISHES | (POLE if _may_vanish(y) else 0))
        return _ops.RealDiv(x=g, y=y)
    is_last = tf.executing_eagerly() and not _internals.is_followed([g, y])
    if is_last and not may_be_infinite(quotient := _ops.RealDiv(x=g, y=y)):
        _passing(g, VANISHES | POLE)
        return quotient
    if y.dtype.is_complex:  # The reciprocal of a tiny one overflows in its kernel.
        with aside():
            is_idle = ~(support(g) | (is_finite(y) & is_nonzero(y)))
        _passing(g, VANISHES | POLE)
        return g / replace_where(is_idle, y, 1)
    return _at_poles(_ops.Reciprocal(x=y), g, 0)


def saturating(
    kernel: Callable[[tf.Tensor], tf.Tensor], like: tf.Tensor, g: tf.Tensor, slope: Product
) -> tf.Tensor:
    """`times_saturating`, by stock's fused kernel wherever that needs no mask."""
    facts = _passing(g, 0)
    if have_one_static_shape(like, g) and not (facts & DROPS and may_be_infinite(like)):
        _passing(g, VANISHES, SATURATED)
        return kernel(g)
    return times_saturating(slope(), g)


def gated(
    kernel: Callable[[tf.Tensor], tf.Tensor], like: tf.Tensor, g: tf.Tensor, is_open: Product
) -> tf.Tensor:
    """`kernel(g)`, which multiplies by 0 or 1, and would turn a gated infinity into NaN."""
    if here := current():
        here.drop()
    if like.shape.is_compatible_with(g.shape) and not (is_absorbing() and _may_be_infinite(g)):
        return kernel(g)
    return one_sided_product(g, tf.cast(is_open(), g.dtype))


def without_kinks(g: tf.Tensor, is_flat: Product) -> tf.Tensor:
    """g, less the infinities of roots where a slope and all its derivatives are 0."""
    if not _passing(g, 0) & KINKED:
        return g
    with aside():
        is_excused = is_marked(_flow(g), KINKED) & is_flat()
    return replace_where(is_excused, g)


def unless_dropped(plain: Product, absorbing: Product) -> tf.Tensor:
    """Choose between two forms of a gradient that agree wherever the plain one is finite."""
    here = current()
    if not is_absorbing() or (here and not (here.facts & DROPS or here.is_probe)):
        return plain()
    is_last = tf.executing_eagerly() and not _internals.could_possibly_record()
    if is_last and not may_be_infinite(result := plain()):
        return result
    return absorbing()


def support(g: tf.Tensor) -> tf.Tensor:
    """Where nothing dropped g, within the rule that is running."""
    here = current()
    if not (here and here.first_facts & VANISHES) or here.is_probe or here.is_curvature:
        return is_nonzero(g)
    with aside():
        return is_nonzero(g) | is_marked(_flow(g), DROPS)


def known_now(x: tf.Tensor) -> Known:
    """`known`, without a search through an eager tensor's values."""
    is_cheap = not tf.executing_eagerly() or _internals.static_shape(x) == ()
    return known(x) if is_cheap else SINGULAR


def may_have_pole(x: tf.Tensor) -> bool:
    """Whether x may be infinite through a pole, which may lie in a caller."""
    here = innermost()
    has_caller = here is None or here.body is not None or here.transposes
    return _may_be_infinite(x, unless=Origin.UNDEFINED if has_caller else Origin.DATA)


def _passing(g: tf.Tensor, added: int, tail: int = 0, *, always: bool = False) -> int:
    """The facts that decide a product, after which it has `added` its own.

    `tail` says what the product makes of an infinite input.
    """
    here = current()
    if here is None:
        facts = flow_of(g).facts
    elif here.is_probe:
        return DROPS
    else:
        facts = here.facts & ~VANISHES | here.first_facts & VANISHES
        outdated = (SATURATED | LOGGED | SPARED if tail else 0) | (
            EXPONENTIAL | ROOTED if added else 0
        )
        is_bounded = facts & SATURATED and facts & DROPS and here.record.elementwise
        if tail & LOGGED and is_bounded:  # A zero that a bounded function gave stays right.
            here.marks[LOGGED].append(lambda: is_nonzero(g))
            outdated &= ~SATURATED
        here.facts = here.facts & ~outdated | added | tail
    return facts if always or is_absorbing() else 0


def _flow(g: tf.Tensor) -> Flow:
    here = current()
    return here.flow_of(g) if here else flow_of(g)


def _at_poles(slope: tf.Tensor, g: tf.Tensor, tail: int, is_root: bool = False) -> tf.Tensor:
    if known_now(slope).is_ordinary:
        return _ops.Mul(x=g, y=slope)
    facts = _passing(g, VANISHES | (0 if is_root else _pole_in(slope)), tail)
    if not facts & DROPS:
        return _ops.Mul(x=g, y=slope)
    if _may_be_lost(facts, slope, Origin.SMOOTH, is_root=bool(tail & ROOTED)):
        g = _spoiled(g, slope, at_nan=True)
    return one_sided_product(slope, g)


def _at_overflows(slope: tf.Tensor, g: tf.Tensor, tail: int) -> tf.Tensor:
    """An infinite value gives a wrong zero only under a function that grows without bound."""
    facts = _passing(g, VANISHES | _pole_in(slope), tail)
    if facts & SATURATED and not tail and may_have_pole(slope):
        _passing(g, SPARED)  # It may be a pole's, and no overflow: 1 / rsqrt(x)² is x.
    if facts & LOGGED and facts & DROPS and _may_be_lost(facts, slope, Origin.UNDEFINED):
        return one_sided_product(slope, _spoiled(g, slope, DROPS if tail else LOGGED))
    is_saturated = facts & (SATURATED | LOGGED) == SATURATED
    is_masked = facts & DROPS or (is_saturated and not known_now(slope).is_finite)
    if not is_masked:
        return _ops.Mul(x=g, y=slope)
    product = one_sided_product(slope, g)
    setattr(product, _OF_A_VALUE, True)
    return product


def _at_kinks(
    slope: tf.Tensor, g: tf.Tensor, product: Callable[..., tf.Tensor], tail: int
) -> tf.Tensor:
    """A zero slope absorbs a root's infinity. Its derivative in that slope is NaN."""
    is_kinked = _passing(g, 0) & KINKED and _flow(g).facts & KINKED and _may_vanish(slope)
    result = product(slope, g, tail)
    if not is_kinked:
        return result
    with aside():
        is_excused = is_marked(_flow(g), KINKED) & ~is_nonzero(slope)
        undefined = tf.constant(math.nan, g.dtype)
    return tf.where(is_excused, one_sided_product(g + undefined, slope), result)


def _spoiled(g: tf.Tensor, slope: tf.Tensor, fact: int = DROPS, at_nan: bool = False) -> tf.Tensor:
    """g, with NaN for each zero that the probe of `fact` marks, at an infinite slope."""
    fact = fact if _flow(g).facts & fact else DROPS
    with aside():
        is_tame = is_finite(slope) if at_nan else ~tf.math.is_inf(tf.abs(slope))
        spoiler = replace_where(logical_or(is_tame, is_nonzero(g)), densify(_flow(g).probe(fact)))
        if not tf.executing_eagerly():  # A graph's gradient would meet the probe's NaN.
            spoiler = tf.stop_gradient(spoiler)
    return _ops.AddV2(x=g, y=cast(spoiler, g.dtype))


def _note_kinks(is_steep: Product, g: tf.Tensor) -> None:
    here = current()
    if not (here and is_absorbing() and not here.is_probe):
        return
    flow, facts = _flow(g), here.facts

    def kinks() -> tf.Tensor:
        is_kink = is_steep() & is_finite(g) if facts & POLE else is_steep()
        if facts & DROPS:
            is_kink &= is_marked(flow, DROPS) if facts & VANISHES else is_nonzero(g)
        return is_kink

    here.marks[KINKED].append(kinks)
    here.facts |= KINKED


def _may_be_kink(root: tf.Tensor) -> bool:
    if tf.is_symbolic_tensor(root):
        return may_be_kink(root)
    if not may_be_zero(root):
        return False
    with aside():  # Off the host, this reads one number.
        return may_be_infinite(_ops.Reciprocal(x=root))


def _may_be_lost(facts: int, slope: tf.Tensor, unless: Origin, is_root: bool = False) -> bool:
    """Whether an accident may meet an infinite slope, and leave no other trace."""
    here = current()
    is_loud = here is not None and here.is_curvature and not is_root
    return bool(facts & VANISHES) and not is_loud and _may_be_infinite(slope, unless)


def _may_be_infinite(x: tf.Tensor, unless: Origin = Origin.SMOOTH) -> bool:
    return may_be_infinite(x) if tf.executing_eagerly() else known(x).origin > unless


def _may_vanish(x: tf.Tensor) -> bool:
    fact = known_now(x)
    return fact.low <= 0 <= fact.high


def _pole_in(slope: tf.Tensor) -> int:
    return POLE if known_now(slope).origin == Origin.SINGULAR else 0
