"""One application of an op, which can be run again on other inputs, and walks over many."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads import _internals
from tfgrads._internals import functions_of, share_function

_Node = TypeVar("_Node")


@dataclasses.dataclass(eq=False)
class Step:
    """An op of a graph, or one that ran eagerly."""

    type: str
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    attributes: dict[str, Any]
    functions: Sequence[Any] = ()

    @classmethod
    def of(cls, op: tf.Operation) -> "Step":
        kinds = _attribute_kinds(op.type)
        attributes = {name: op.get_attr(name) for name in kinds}
        functions = functions_of(op) if runs_functions(op.type) else ()
        return cls(op.type, list(op.inputs), op.outputs, attributes, functions)

    @property
    def flat_attributes(self) -> tuple[Any, ...]:
        """Names and values in turn, as a tape keeps them."""
        return tuple(itertools.chain.from_iterable(self.attributes.items()))

    def run(self, inputs: Sequence[Any], **changed: Any) -> list[tf.Tensor]:
        """The same op on these inputs, eagerly or in the graph that is being built."""
        if self.type == "Const":
            return [tf.constant(tf.make_ndarray(self.attributes["value"]), self.outputs[0].dtype)]
        for function in () if tf.executing_eagerly() else self.functions:
            share_function(function)
        input_names, attribute_names = _keywords(self.type)
        attributes, remaining = self.attributes | changed, iter(inputs)
        keywords = {new: attributes[name] for name, new in attribute_names.items()}
        for keyword, length_name in input_names.items():
            if length_name:
                length = attributes[length_name]
                count = length if isinstance(length, int) else len(length)
                keywords[keyword] = list(itertools.islice(remaining, count))
            else:
                keywords[keyword] = next(remaining)
        results = getattr(tf.raw_ops, self.type)(**keywords)
        return tf.nest.flatten(results) if self.outputs else []


def runs_functions(op_type: str) -> bool:
    """Whether ops of this type are calls, conditionals or loops."""
    return any("func" in kind for kind in _attribute_kinds(op_type).values())


def post_order(
    roots: Iterable[_Node],
    children: Callable[[_Node], Iterable[_Node]],
    key: Callable[[_Node], Hashable] = id,
) -> Iterator[_Node]:
    """Each node once, after its children. A deep network would overflow Python's own stack."""
    seen: set[Hashable] = set()
    stack: list[tuple[Any, Iterator[_Node]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if key(child) not in seen:
                seen.add(key(child))
                stack.append((child, iter(children(child))))
                break
        else:
            node, _ = stack.pop()
            if stack:
                yield node


@functools.cache
def _attribute_kinds(op_type: str) -> dict[str, str]:
    definition = _internals.op_definition(op_type)
    return {a.name: a.type for a in definition.attr} if definition else {"": "func"}


@functools.cache
def _keywords(op_type: str) -> tuple[dict[str, str], dict[str, str]]:
    """How `tf.raw_ops` calls each input, with the attribute of its length, and each attribute.

    It renames a few, and leaves out the attributes that the inputs imply.
    """
    definition = _internals.op_definition(op_type)
    inputs = definition.input_arg
    implied = {name for x in inputs for name in (x.type_attr, x.number_attr, x.type_list_attr)}
    given = [a for a in definition.attr if a.name not in implied]
    given.sort(key=lambda attribute: attribute.HasField("default_value"))
    keywords = list(inspect.signature(getattr(tf.raw_ops, op_type)).parameters)
    return (
        {new: x.number_attr or x.type_list_attr for new, x in zip(keywords, inputs, strict=False)},
        {a.name: new for new, a in zip(keywords[len(inputs) :], given, strict=False)},
    )
