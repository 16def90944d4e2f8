"""Finding the pattern of a traced function, by running it on what is known at every point.

Constants are computed, so indices and masks are known. An op's record tells what its results read.
Without one its gradient rule is searched in the same way, and what that leaves open is dense.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._core.control.bodies import Control, slopes
from tfgrads._core.control.replay import walk
from tfgrads._core.ops.steps import Step, may_vary
from tfgrads._core.rules import registry
from tfgrads._transforms.sparsity import constants, loops, patterns, rules
from tfgrads._transforms.sparsity.facts import (
    Fact,
    anything_of,
    as_output,
    constant,
    dense_terms,
    height_of,
    joined,
    patterns_in,
    static_shape,
    zeros,
)
from tfgrads._transforms.sparsity.lists import through_list_op
from tfgrads._transforms.sparsity.patterns import Matrix, Pattern, Term
from tfgrads._transforms.sparsity.steps import Application, folded


class Found(NamedTuple):
    """Of a function.

    Attributes:
        relied: the captured floats whose values gave it zeros, by identity.
        is_transposable: whether its gradient is linear in the upstream one, through sound rules.
    """

    pattern: Matrix
    relied: frozenset[int] = frozenset()
    is_transposable: bool = True


def searched(
    function: Any, given: Sequence[tf.Tensor], free: frozenset[int], place: int = 0
) -> Found:
    """For a concrete function's first result, in the argument at this place.

    The inputs after that are `given`, and then captured. They count as constants if they are made
    of constants, but for those whose identity is among `free`.
    """
    graph, later = function.graph, [*given, *function.captured_inputs]
    arguments = [Fact(static_shape(x)) for x in graph.inputs]
    with _internals.aside_eagerly():
        for i, (x, value) in enumerate(zip(later, constants.values_of(later), strict=True)):
            if id(x) not in free and value is not None:
                arguments[place + 1 + i] = constant(value, frozenset([id(x)]))
        search = _Search(arguments[place].height)
        arguments[place] = _seed(arguments[place].shape)
        [y] = search.function(graph, arguments, graph.outputs[:1])
        if y.shape is None:
            raise ValueError("f must return tensors whose shapes do not depend on the data")
        pattern = search.matrix(y)
    return Found(pattern, frozenset(search.relied), search.is_transposable)


class _Search:
    """For so many inputs. In a rule, those are the upstream gradient, whose values it follows."""

    def __init__(self, width: int, is_rule: bool = False) -> None:
        self._width, self._is_rule = width, is_rule
        self.relied: set[int] = set()
        self.is_transposable = True
        # A loop comes by the same ops again.
        self._step, self._rule = functools.cache(Step.of), functools.cache(rules.traced)
        self._constant = functools.cache(lambda op: constant(*Step.of(op).run([])))

    def matrix(self, y: Fact) -> Matrix:
        return y.pattern.matrix(self._width) if y.pattern else patterns.empty(y.height, self._width)

    def function(
        self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]
    ) -> list[Any]:
        plain: dict[int, Any] = {}  # For the rules, which are read later and must hold no pattern.

        def noted(things: Sequence[Any], tensors: Sequence[tf.Tensor]) -> list[Any]:
            found = list(map(as_output, things, tensors))
            for x, y in zip(found, tensors, strict=True):
                if isinstance(x, Fact):
                    plain[id(y)] = dataclasses.replace(x, pattern=None)
                    self.relied.update(() if x.support is None else x.origins)
            return found

        known = dict(zip(map(id, graph.inputs), noted(arguments, graph.inputs), strict=True))
        run = lambda op, operands, live: noted(self._op(op, operands, live, plain), op.outputs)
        return walk(graph, known, results, run)

    def _op(
        self, op: tf.Operation, operands: list[Any], live: list[int], plain: Mapping[int, Any]
    ) -> Sequence[Any]:
        if control := Control.of(op):
            return self._control(control, operands, live)
        if not (self._is_rule or rules.has_sound_transpose(op)) and patterns_in(operands):
            self.is_transposable = False
        if op.type == "IdentityN" and self._is_rule:
            return operands
        if any(x.dtype == tf.variant for x in (*op.inputs, *op.outputs)):
            anything = lambda y: anything_of(operands * may_vary(y), static_shape(y))
            return through_list_op(self._step(op), operands) or list(map(anything, op.outputs))
        if op.type == "Const":
            return [self._constant(op)]
        return self._on_tensors(op, operands, plain)

    def _on_tensors(
        self, op: tf.Operation, operands: list[Fact], plain: Mapping[int, Any]
    ) -> Sequence[Fact]:
        step, is_custom = self._step(op), op.type == "IdentityN" or registry.is_overridden(op.type)
        followed = range(len(operands)) if is_custom else self._followed(step)
        places = [i for i in followed if operands[i].pattern]
        if not places and (values := folded(step, operands)):
            origins = frozenset().union(*(x.origins for x in operands))
            return [constant(y, origins) for y in values]
        self.is_transposable &= not (self._is_rule and places) or rules.is_linear(step, places)
        application = Application(step, operands)

        def terms(index: int) -> list[Term]:
            found = None if is_custom else application.terms(index, places)
            if found is None and not self._is_rule:
                found = self._by_rule(op, index, application.results, operands, plain)
                self.is_transposable &= found is not None or not rules.may_be_anything(op)
            parts = patterns_in(operands[i] for i in places)
            return dense_terms(application.results[index].height, parts) if found is None else found

        def result(index: int, y: Fact) -> Fact:
            pattern = Pattern(y.height, functools.partial(terms, index))
            return dataclasses.replace(y, pattern=pattern) if may_vary(op.outputs[index]) else y

        return [result(i, y) if places else y for i, y in enumerate(application.results)]

    def _followed(self, step: Step) -> Iterable[int]:
        if self._is_rule:
            return () if step.record.reads_only_shape else range(len(step.inputs))
        return () if step.record.flat else slopes(step.op)

    def _control(self, control: Control, operands: list[Any], live: list[int]) -> list[Any]:
        operands = [Fact(None) if x is None else x for x in operands]
        if control.kind == "While":
            return loops.through_loop(control, operands, live, self.function, self._width)
        graphs, given = list(control.graphs), operands[control.skipped :]
        if control.skipped and (choice := operands[0].value) is not None and not choice.shape.rank:
            index = int(choice) if control.kind == "Case" else int(not choice)
            graphs = [graphs[index if 0 <= index < len(graphs) else -1]]
        found = [self.function(x, given, [x.outputs[i] for i in live]) for x in graphs]
        # A branch leaves empty the Optionals of the others.
        either = lambda *things: joined(*(x for x in things if x is not None))
        by_place = dict(zip(live, map(either, *found), strict=True))
        return [by_place.get(i, Fact(None)) for i in range(len(control.outputs))]

    def _by_rule(
        self,
        op: tf.Operation,
        index: int,
        results: Sequence[Fact],
        operands: Sequence[Fact],
        plain: Mapping[int, Any],
    ) -> list[Term] | None:
        """The transpose of the pattern that its gradient has in the upstream gradient."""
        is_shaped = results[index].shape is not None and is_differentiable(op.outputs[index])
        if not (is_shaped and (rule := self._rule(op))):
            return None
        upstream = [_seed(y.shape) if i == index else zeros(y.shape) for i, y in enumerate(results)]
        closed_over = [plain.get(id(x)) or rules.unseen(x) for x, _ in rule.graph.captures]
        places = [i for i, g in enumerate(rule.gradients) if g is not None and operands[i].pattern]
        search = _Search(results[index].height, is_rule=True)
        found = search.function(
            rule.graph, upstream + closed_over, [rule.gradients[i] for i in places]
        )
        self.relied |= search.relied
        pairs = [(operands[i], g) for i, g in zip(places, found, strict=True) if g.pattern]
        is_sound = search.is_transposable or not rules.may_be_anything(op)
        if is_sound and all(x.shape == g.shape and x.shape is not None for x, g in pairs):
            with contextlib.suppress(patterns.TooDenseError):
                return [Term([search.matrix(g).T.tocsr()], patterns_in([x])) for x, g in pairs]
        return None


def _seed(shape: Any) -> Fact:
    """Each element is an input of its own."""
    return Fact(shape, pattern=Pattern.of(patterns.identity(height_of(shape))))
