"""One application of an op or of a taped rule, and walks over many."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.records import Record, record_of
from tfgrads._internals import Author

_Node = TypeVar("_Node")


@dataclasses.dataclass(eq=False)
class Step:
    """An op, of a graph or run eagerly, or a rule that Python put on the tapes.

    Attributes:
        type: the op's type. It is empty for a rule, so no function is mistaken for an op.
        function, author, backward, forward: a rule's name, who wrote it, and its maps.
        control: for the rule of a loop, a conditional or a call, its `Control`.
        is_recorded: whether tapes were recording when it ran.
        name, place: for the debuggers, what the user knows it by, and the line that ran it.
    """

    type: str
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)
    op: tf.Operation | None = None
    function: str = ""
    author: Author | None = None
    backward: Any = None
    forward: Any = None
    control: Any = None
    is_recorded: bool = True
    name: str = ""
    place: Any = None

    @classmethod
    def of(cls, op: tf.Operation) -> "Step":
        attributes = {name: op.get_attr(name) for name in _attribute_kinds(op.type) if name}
        return cls(op.type, list(op.inputs), op.outputs, attributes, op)

    @property
    def record(self) -> Record:
        return record_of(self.type)

    @property
    def is_ours(self) -> bool:
        return self.author is Author.TFGRADS

    @property
    def linear_places(self) -> Sequence[int]:
        """The places of the inputs in which it is linear, all together."""
        if self.record.factors and len(self.inputs) == 1:  # An einsum of one operand.
            return [0]
        return range(len(self.inputs))[self.record.linear]

    @property
    def channel_axis(self) -> int:
        """For an op that has a `data_format`."""
        return 1 if self.attributes["data_format"].startswith(b"NC") else -1

    @property
    def flat_attributes(self) -> tuple[Any, ...]:
        """Names and values in turn, as a tape keeps them."""
        return tuple(itertools.chain.from_iterable(self.attributes.items()))

    def run(self, inputs: Sequence[Any], **changed: Any) -> list[tf.Tensor]:
        """The same op on these inputs, eagerly or in the graph that is being built."""
        if self.type == "Const":
            return [tf.constant(tf.make_ndarray(self.attributes["value"]), self.outputs[0].dtype)]
        if self.type in ("If", "StatelessIf") and tf.executing_eagerly():
            # The op itself would wait for a second thread, which one core does not have.
            return _internals.call_plainly(functions_in(self.op)[not inputs[0]], inputs[1:])
        for function in functions_in(self.op) if self.op and not tf.executing_eagerly() else ():
            _internals.share_function(function)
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


def functions_in(op: Any) -> list[Any]:
    """The functions that a call, a conditional or a loop runs. Each has a `graph`."""
    return _internals.functions_of(op) if runs_functions(op.type) else []


def with_bodies(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """These ops, and those of the functions that they run."""
    for op in ops:
        yield op
        for function in functions_in(op):
            yield from with_bodies(function.graph.get_operations())


def effects(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """The ops, here or in the functions that they run, that draw noise or change something."""
    stateful = filter(_internals.is_stateful, with_bodies(ops))
    return [op for op in stateful if not (record_of(op.type).harmless or runs_functions(op.type))]


def runs_functions(op_type: str) -> bool:
    """Whether ops of this type are calls, conditionals or loops."""
    return any("func" in kind for kind in _attribute_kinds(op_type).values())


def is_list_op(op_type: str, inputs: Sequence[tf.Tensor]) -> bool:
    """Whether an op moves or adds the elements of lists, and so is linear in all that may vary."""
    is_generic = op_type in ("AddN", "Identity", "ZerosLike") and inputs[0].dtype == tf.variant
    return is_generic or op_type.startswith("TensorList")


def may_vary(x: Any) -> bool:
    """Whether x may have a derivative: a number, a list or a variable."""
    return x.dtype.is_floating or x.dtype.is_complex or x.dtype in (tf.variant, tf.resource)


def post_order(
    roots: Iterable[_Node], children: Callable[[_Node], Iterable[_Node]]
) -> Iterator[_Node]:
    """Each node once, after its children. A deep network would overflow Python's own stack."""
    seen: set[int] = set()
    stack: list[tuple[Any, Iterator[_Node]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if id(child) not in seen:
                seen.add(id(child))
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
