"""How each kind of step turns the derivatives of its inputs into those of its outputs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense, fresh, is_differentiable
from tfgrads._calls.trace import Transposed
from tfgrads._core.control import lists
from tfgrads._core.ops.bounds import FINITE, Known, Origin
from tfgrads._core.ops.records import NONE
from tfgrads._core.ops.steps import Step, is_list_op, may_vary, runs_functions
from tfgrads._core.rules import registry
from tfgrads._core.rules.absorbing import known_now, over
from tfgrads._core.rules.flow import aside, carrying, whole
from tfgrads._core.rules.masks import masked_product, one_sided_product
from tfgrads._core.rules.passage import Passage
from tfgrads._core.rules.provenance import assume, known
from tfgrads._core.rules.setting import is_absorbing
from tfgrads._core.tensors.broadcasting import static_plan
from tfgrads._core.tensors.inspection import may_be_infinite
from tfgrads._core.tensors.predicates import is_finite, is_nonzero
from tfgrads._core.tensors.selection import replace_where
from tfgrads._internals import Author
from tfgrads._switch import is_enabled
from tfgrads._transforms.taylor.series import Expansion, Opaque, Series
from tfgrads._transforms.taylor.terms import Term, as_term, leibniz, scaled, total

Terms = Sequence[Term | None]
_SIGNS = {"Add": (1, 1), "AddV2": (1, 1), "Sub": (1, -1)}


def expand(series: Series, step: Step) -> Expansion:
    if step.author:
        return _taped(series, step)
    if is_list_op(step.type, step.inputs):
        return Expansion(
            list(filter(may_vary, step.inputs)), lambda k: _listed_terms(series, step, k)
        )
    has_variants = any(x.dtype == tf.variant for x in (*step.inputs, *step.outputs))
    if has_variants or runs_functions(step.type) or "PyFunc" in step.type:
        raise Opaque(step.type)
    if step.type not in _internals.gradient_entries():
        raise LookupError(f"gradient registry has no entry for: {step.type}")
    if registry.is_overridden(step.type):
        if series.linear_only:
            raise Opaque(step.type)
    elif step.type in ("Identity", "IdentityN", "ReadVariableOp"):
        return Expansion(step.inputs, lambda k: [series.term(x, k) for x in step.inputs])
    elif operand := series.weighted_operand(step):
        return _multiple(series, operand)
    elif places := step.linear_places:
        return Expansion([step.inputs[i] for i in places], lambda k: _linear(series, step, k))
    elif len(places := step.record.factors) == 2:
        return Expansion([step.inputs[i] for i in places], lambda k: [_product(series, step, k)])
    elif step.type == "RealDiv":
        return Expansion(step.inputs, lambda k: [_quotient(series, step, k)])
    elif step.record.elementwise and all(x.dtype.is_floating for x in step.inputs):
        return _elementwise(series, step)
    return _through_gradient(series, step, lambda g: _apply_rule(series, step, step.inputs, g))


def _taped(series: Series, step: Step) -> Expansion:
    if step.author is Author.COPY and len(step.inputs) == 1:
        return _multiple(series, Term(1, step.inputs[0]))
    makes_handle = any(y.dtype in (tf.resource, tf.variant) for y in step.outputs)
    is_unknown = step.author is Author.FUNCTION and not (
        step.control and step.control.kind == "Call"
    )
    if is_unknown or makes_handle or (series.linear_only and not step.is_ours):
        raise Opaque(step.function)
    if (forward := step.forward) is None or not all(map(is_differentiable, step.inputs)):
        return _through_gradient(series, step, lambda g: step.backward(*g))
    push = lambda tangents: forward(*map(dense, tangents, step.inputs))
    return _through_tangent(series, step, step.inputs, push)


def _multiple(series: Series, of: Term) -> Expansion:
    return Expansion([of.tensor], lambda k: [scaled(series.term(of.tensor, k), of.weight)])


def _linear(series: Series, step: Step, k: int) -> Terms:
    places = step.linear_places
    terms = {i: term for i in places if (term := series.term(step.inputs[i], k))}
    if not terms:
        return [None] * len(step.outputs)
    if step.type == "AddN" or (step.type == "BiasAdd" and 1 not in terms):
        return [total(terms.values())]
    if step.type in _SIGNS and len(terms) == 1:
        [(place, (weight, x))] = terms.items()
        return [Term(weight * _SIGNS[step.type][place], _broadcast(x, step, place))]
    weights = {term.weight for term in terms.values()}
    if len(weights) == 1:
        [weight], found = weights, {i: term.tensor for i, term in terms.items()}
    else:
        weight, found = 1, {i: series.derivative(step.inputs[i], k) for i in terms}
    inputs = [dense(found.get(i), x) if i in places else x for i, x in enumerate(step.inputs)]
    return [Term(weight, y) for y in step.run(inputs)]


def _listed_terms(series: Series, step: Step, k: int) -> Terms:
    found = [series.derivative(x, k) for x in step.inputs]
    if all(d is None for d in found):
        return [None] * len(step.outputs)
    otherwise = lambda x: lists.zeros_like(x) if may_vary(x) else x
    inputs = [otherwise(x) if d is None else d for x, d in zip(step.inputs, found, strict=True)]
    return list(map(as_term, step.run(inputs)))


def _product(series: Series, step: Step, k: int) -> Term | None:
    left, right = step.record.factors
    a, b = series.of(step.inputs[left]), series.of(step.inputs[right])
    if step.type == "Mul" or (step.type == "MulNoNan" and is_enabled()):
        if step.type == "MulNoNan" or not series.varies(step.inputs[right]):
            return leibniz(_times, a, b, k, last=lambda x, mask: _gated(mask, x))
        first = _times if series.varies(step.inputs[left]) else _gated
        return leibniz(first, a, b, k, last=lambda x, value: _times(value, x))

    def multiply(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return step.run([{left: x, right: y}.get(i, z) for i, z in enumerate(step.inputs)])[0]

    return leibniz(multiply, a, b, k, commutes=False)


def _quotient(series: Series, step: Step, k: int) -> Term | None:
    """Leibniz's rule for a = y b, solved for y⁽ᵏ⁾."""
    (a, b), [y] = step.inputs, step.outputs
    lower = lambda j: series.term(y, j) if j < k else None
    rest, top = leibniz(_times, lower, series.of(b), k), series.term(a, k)
    if rest and not series.varies(a):
        rest = Term(rest.weight, _unless_masked(a, rest.tensor))
    if rest and top:
        top = Term(top.weight, _broadcast(top.tensor, step, 0))
    top = total([top, scaled(rest, -1)])
    return top and Term(top.weight, (over if is_enabled() else tf.realdiv)(top.tensor, b))


def _elementwise(series: Series, step: Step) -> Expansion:
    """y′ = Σ slope · x′, where the slopes are what the rule makes of a gradient of ones."""
    [y], place = step.outputs, step.record.fused
    if place is not None and series.weight_of(step.inputs[place]) != 1:
        g, ones = step.inputs[place], series.ones_like(y)
        [slope] = step.run([ones if i == place else x for i, x in enumerate(step.inputs)])
        terms = series.of(slope), series.of(g)
        first = _gated if step.record.linear != NONE else _times
        return Expansion([g, slope], lambda k: [leibniz(first, *terms, k)])
    same = series.seen.setdefault(_identity(series, step, place), y)
    if same is not y:
        return _multiple(series, Term(1, same))
    stretches = lambda x: place is None and series.varies(x)
    inputs = [_broadcast(x, step, i) if stretches(x) else x for i, x in enumerate(step.inputs)]
    rule = lambda g: _apply_rule(series, step, inputs, [g])
    passage = Passage(rule, [carrying(ones := series.ones_like(y), whole(ones))], step.record)
    slopes = passage.call([ones])
    product = _gated if step.record.selects or passage.selects else _times
    pairs = [(s, x) for s, x in zip(slopes, inputs, strict=False) if s is not None]

    def share(slope: tf.Tensor, x: tf.Tensor, k: int) -> Term | None:
        if weight := series.weight_of(slope):
            return scaled(series.term(x, k), weight)
        return leibniz(product, series.of(slope), series.of(x, 1), k - 1)

    return Expansion([x for _, x in pairs], lambda k: [total(share(*pair, k) for pair in pairs)])


def _identity(series: Series, step: Step, ones_place: int | None) -> Hashable:
    """Two elementwise steps that agree in this compute the same."""
    terms = [series.term(x, 0) for i, x in enumerate(step.inputs) if i != ones_place]
    operands = [(weight, id(x)) for weight, x in filter(None, terms)]
    return step.type, repr(step.attributes), *operands


def _through_gradient(
    series: Series, step: Step, backward: Callable[[list[Any]], Any]
) -> Expansion:
    def gradients(upstream: list[Any]) -> list[Any]:
        pairs = zip(upstream, step.outputs, strict=True)
        found = _listed(backward([tf.zeros_like(y) if y.dtype.is_integer else g for g, y in pairs]))
        return [g if series.varies(x) else None for g, x in zip(found, step.inputs, strict=False)]

    push = Transposed(gradients, step.outputs, f"the gradient of {step.type or step.function}")
    inputs = [None if g is None else x for x, g in zip(step.inputs, push.outputs, strict=False)]
    return _through_tangent(series, step, inputs, push.pull)


def _through_tangent(
    series: Series,
    step: Step,
    inputs: Sequence[Any],
    push: Callable[[list[Any]], Sequence[Any]],
) -> Expansion:
    tangents: list[Any] = []

    def shifted(x: Any) -> Any:
        u = x if x is None else fresh(series.derivative(x, 1))
        if u is not None:
            series.give(u, series.of(x, 1))
        return u

    def at(k: int) -> Terms:
        if not tangents:
            given = list(map(shifted, inputs))
            found = [None] * len(step.outputs) if all(u is None for u in given) else push(given)
            tangents.extend(dense(t, None) for t in found)
        return [as_term(t) if k == 1 or t is None else series.term(t, k - 1) for t in tangents]

    return Expansion([x for x in inputs if x is not None], at)


def _apply_rule(series: Series, step: Step, inputs: Any, upstream: list[Any]) -> list[Any]:
    skipped = [i for i, x in enumerate(inputs) if not series.varies(x)]
    op = step.type, list(inputs), step.flat_attributes, list(step.outputs)
    found = _listed(_internals.apply_rule(op, skipped, upstream))
    return [None if i in skipped else g for i, g in enumerate(found)]


def _listed(gradients: Any) -> Sequence[Any]:
    return gradients if isinstance(gradients, list | tuple) else [gradients]


def _times(slope: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """With the rules on, a derivative of zero absorbs. `singular` knows where it should not."""
    if not (is_enabled() and is_absorbing()):
        return tf.multiply(slope, x)
    if tf.executing_eagerly() or not (known(x).is_finite and _is_never_infinite(known(slope))):
        return one_sided_product(slope, x)
    return assume(tf.multiply(slope, x), FINITE)


def _gated(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """For a factor whose zeros select."""
    if not (is_enabled() and is_absorbing()) or (not tf.executing_eagerly() and known(x).is_finite):
        return _times(mask, x)
    return masked_product(mask, x)


def _unless_masked(mask: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    is_finite_now = not may_be_infinite(x) if tf.executing_eagerly() else known(x).is_finite
    if is_finite_now or known_now(mask).is_ordinary or not (is_enabled() and is_absorbing()):
        return x
    with aside():
        is_stopped = ~(is_nonzero(mask) | is_finite(x))
    return replace_where(is_stopped, x)


def _is_never_infinite(fact: Known) -> bool:
    return fact.origin <= Origin.UNDEFINED


def _broadcast(x: tf.Tensor, step: Step, place: int) -> tf.Tensor:
    """An operand of an elementwise step, or its derivative, in the shape of the output."""
    shapes = [_internals.static_shape(z) for z in step.inputs]
    if static_plan(shapes.pop(place), shapes) == (0, []):
        return x
    return tf.broadcast_to(x, tf.shape(step.outputs[0]))
