"""Finding the pattern of a traced function, by running it on what is known at every point.

Constants are computed, so indices and masks are known. An op's record tells what its results read.
Without one its gradient rule is searched in the same way, and what that leaves open is dense.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._core.control.bodies import Control, slopes
from tfgrads._core.control.replay import walk
from tfgrads._core.ops.steps import Step, may_vary, post_order, runs_functions
from tfgrads._core.primitives.attach import author_of_link
from tfgrads._core.rules import registry
from tfgrads._core.rules.flow import is_number
from tfgrads._core.rules.passage import listed
from tfgrads._core.tensors.sparse import densify
from tfgrads._transforms.sparsity import loops, patterns
from tfgrads._transforms.sparsity.facts import (
    Fact,
    Items,
    anything_of,
    as_output,
    constant,
    dense_terms,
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
        is_linear: whether its gradient is linear in the upstream one, and so can be transposed.
    """

    pattern: Matrix
    relied: frozenset[int] = frozenset()
    is_linear: bool = True


def searched(
    function: Any, given: Sequence[tf.Tensor], free: frozenset[int], place: int = 0
) -> Found:
    """For a concrete function's first result, in the argument at this place.

    The inputs after that are `given`, and then captured. They count as constants if they are made
    of constants, but for those whose identity is among `free`.
    """
    graph = function.graph
    with _internals.aside_eagerly():
        width = graph.inputs[place].shape.num_elements()
        search, arguments = _Search(width), [Fact(static_shape(x)) for x in graph.inputs]
        arguments[place] = Fact(
            arguments[place].shape, pattern=Pattern.of(patterns.identity(width))
        )
        for i, x in enumerate([*given, *function.captured_inputs], place + 1):
            if id(x) not in free and (value := value_of(x)) is not None:
                arguments[i] = constant(value, frozenset([id(x)]))
        [y] = search.function(graph, arguments, graph.outputs[:1])
        if y.shape is None:
            raise ValueError("f must return tensors whose shapes do not depend on the data")
        pattern = y.pattern.matrix(width) if y.pattern else patterns.empty(y.height, width)
    return Found(pattern, frozenset(search.relied), search.is_linear)


def value_of(x: tf.Tensor) -> Any:
    """An eager tensor with the value of x, if that is computed from constants alone."""

    def sources(y: tf.Tensor) -> Sequence[tf.Tensor]:
        if not tf.is_symbolic_tensor(y):
            return ()
        if y.op.type == "Placeholder":
            return [outer for outer, inner in getattr(y.graph, "captures", ()) if inner is y]
        return () if runs_functions(y.op.type) or _internals.is_stateful(y.op) else y.op.inputs

    facts: dict[int, Fact] = {}
    for y in post_order([x], sources):
        given, value = [facts[id(z)] for z in sources(y)], None
        if y.dtype in (tf.resource, tf.variant):
            value = None
        elif not tf.is_symbolic_tensor(y):
            value = y
        elif y.op.type == "Placeholder":
            value = given[0].value if given else None
        elif len(given) == len(y.op.inputs) and (values := folded(Step.of(y.op), given)):
            value = values[y.value_index]
        facts[id(y)] = Fact(static_shape(y if value is None else value), value)
    return facts[id(x)].value


class _Search:
    """In a rule, which is linear, it follows the values of the upstream gradient and not slopes."""

    def __init__(self, width: int, is_rule: bool = False) -> None:
        self.width, self._is_rule = width, is_rule
        self.relied: set[int] = set()
        self.is_linear = True
        self._step = functools.cache(Step.of)
        self._constants = functools.cache(lambda op: [constant(*self._step(op).run([]))])
        self._rule = functools.cache(_traced_rule)

    def function(
        self, graph: Any, arguments: Sequence[Any], results: Sequence[tf.Tensor]
    ) -> list[Any]:
        known = dict(
            zip(map(id, graph.inputs), map(as_output, arguments, graph.inputs), strict=True)
        )
        self._note(arguments)
        plain: dict[int, Any] = {}  # For the rules, which are read later and must hold no pattern.
        plain.update((key, _without_pattern(x)) for key, x in known.items())

        def run(op: tf.Operation, operands: list[Any], live: list[int]) -> Sequence[Any]:
            found = list(map(as_output, self._op(op, operands, live, plain), op.outputs))
            plain.update(zip(map(id, op.outputs), map(_without_pattern, found), strict=True))
            self._note(found)
            return found

        return walk(graph, known, results, run)

    def _note(self, facts: Sequence[Any]) -> None:
        for x in facts:
            if isinstance(x, Fact) and x.support is not None:
                self.relied |= x.origins

    def _op(
        self, op: tf.Operation, operands: list[Any], live: list[int], plain: Mapping[int, Any]
    ) -> Sequence[Any]:
        if op.type == "Const" and op.outputs[0].dtype != tf.variant:
            return self._constants(op)
        if control := Control.of(op):
            return self._control(control, operands, live)
        step = self._step(op)
        if (
            any(x.dtype == tf.variant for x in (*step.inputs, *step.outputs))
            and op.type != "IdentityN"
        ):
            found = through_list_op(step, operands)
            return found or [
                anything_of(operands * may_vary(y), static_shape(y)) for y in op.outputs
            ]
        if op.type == "IdentityN" and self._is_rule:
            return operands
        is_custom = op.type == "IdentityN" or registry.is_overridden(op.type)
        places = [i for i, x in enumerate(operands) if patterns_in([x])]
        if not is_custom:
            places = [i for i in places if self._is_followed(step, i)]
        if self._is_rule and places and not _is_linear(step, places):
            self.is_linear = False
        is_plain = all(isinstance(x, Fact) for x in operands)
        if is_plain and not places and (values := folded(step, operands)):
            origins = frozenset().union(*(x.origins for x in operands))
            return [constant(y, origins) for y in values]
        application = None if op.type == "IdentityN" else Application(step, operands)
        results = (
            application.results
            if application
            else [Fact(getattr(x, "shape", None)) for x in operands]
        )
        shapes = [y.shape for y in results]

        def terms(index: int) -> list[Term]:
            found = application.terms(index, places) if application and not is_custom else None
            if found is None and not self._is_rule and is_plain and shapes[index] is not None:
                found = self._by_rule(op, index, shapes, operands, plain)
            if found is None:
                found = dense_terms(results[index].height, patterns_in(operands[i] for i in places))
            return found

        return [
            dataclasses.replace(x, pattern=Pattern(x.height, functools.partial(terms, i)))
            if places and is_differentiable(y)
            else x
            for i, (x, y) in enumerate(zip(results, op.outputs, strict=True))
        ]

    def _is_followed(self, step: Step, place: int) -> bool:
        if self._is_rule or step.record.reads_only_shape:
            return not step.record.reads_only_shape
        return not step.record.flat and place in slopes(step.op)

    def _control(self, control: Control, operands: list[Any], live: list[int]) -> list[Any]:
        operands = [Fact(None) if x is None else x for x in operands]
        if control.kind == "While":
            return loops.through_loop(control, operands, live, self.function, self.width)
        graphs, given = list(control.graphs), operands[control.skipped :]
        if control.skipped and (choice := operands[0].value) is not None and not choice.shape.rank:
            index = int(choice) if control.kind == "Case" else int(not choice)
            graphs = [graphs[index if 0 <= index < len(graphs) else -1]]
        found = [self.function(x, given, [x.outputs[i] for i in live]) for x in graphs]
        by_place = dict(zip(live, map(_either, *found), strict=True))
        return [by_place.get(i, Fact(None)) for i in range(len(control.outputs))]

    def _by_rule(
        self,
        op: tf.Operation,
        index: int,
        shapes: Sequence[Any],
        operands: Sequence[Fact],
        plain: Mapping[int, Any],
    ) -> list[Term] | None:
        """The transpose of the pattern that its gradient has in the upstream gradient."""
        if (rule := self._rule(op)) is None:
            return None
        graph, gradients = rule
        height = Fact(shapes[index]).height
        seed = Fact(shapes[index], pattern=Pattern.of(patterns.identity(height)))
        arguments = [seed if i == index else zeros(x) for i, x in enumerate(shapes)]
        for outer, _ in graph.captures:
            value = None if id(outer) in plain else value_of(outer)
            own = (
                Fact(static_shape(outer))
                if value is None
                else constant(value, frozenset([id(outer)]))
            )
            arguments.append(plain.get(id(outer), own))
        places = [i for i, g in enumerate(gradients) if g is not None and operands[i].pattern]
        search = _Search(height, is_rule=True)
        found = search.function(graph, arguments, [gradients[i] for i in places])
        self.relied |= search.relied
        if (has_foreign_rule(op) or op.type == "EagerPyFunc") and not search.is_linear:
            self.is_linear = False
            return None
        pairs = [(operands[i], g) for i, g in zip(places, found, strict=True) if g.pattern]
        if any(x.shape is None or x.shape != g.shape for x, g in pairs):
            return None
        with contextlib.suppress(patterns.TooDenseError):
            return [Term([g.pattern.matrix(height).T.tocsr()], [x.pattern]) for x, g in pairs]  # type: ignore[list-item]
        return None


def _either(*things: Any) -> Any:
    """Of the branches of a conditional. The one that did not run leaves its Optionals empty."""
    return joined(*(x for x in things if x is not None))


def _without_pattern(x: Any) -> Any:
    return dataclasses.replace(x, pattern=None) if isinstance(x, Fact) else Items(None, Fact(None))


def _is_linear(step: Step, places: Sequence[int]) -> bool:
    alone = [*step.record.factors, step.record.fused]
    linear = [*step.linear_places, *range(len(step.inputs))[step.record.moves]]
    return set(places) <= set(linear) or (len(places) == 1 and places[0] in alone)


def has_foreign_rule(op: tf.Operation) -> bool:
    """Whether its rule is neither TensorFlow's nor ours."""
    if _internals.has_custom_rule(op):
        return author_of_link(op) == _internals.Author.USER
    return registry.is_overridden(op.type)


def _traced_rule(op: tf.Operation) -> tuple[Any, list[Any]] | None:
    """A graph whose arguments are the upstream gradients, and its gradient for each input."""
    with op.graph.as_default(), _internals.resume_recording(), _internals.scratch_graph() as graph:
        given = [tf.compat.v1.placeholder(y.dtype, y.shape) for y in op.outputs]
        upstream = [g if is_differentiable(g) else None for g in given]
        try:
            found = _internals.graph_rule(op)(*upstream)
        except LookupError:  # Computing the derivative will say so.
            return None
        found = listed(found)
        gradients = [tf.identity(densify(g)) if is_number(g) else None for g in found]
    graph.inputs = [*given, *(inner for _, inner in graph.captures)]
    graph.outputs = [g for g in gradients if g is not None]
    return graph, gradients
