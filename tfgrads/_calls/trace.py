"""One call of a function, from which the transforms, the debuggers and the solvers all start."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import filled, fresh, is_differentiable, packed
from tfgrads._core.control import adoption
from tfgrads._core.ops.steps import Step, may_vary, post_order, with_bodies
from tfgrads._core.rules import passes
from tfgrads._internals import Author, serial_number

_T = TypeVar("_T")
Run = Callable[[Step, list[Any]], Sequence[Any]]


class Trace:
    """`f(x)` for a structure x. It runs once, as it always does: eagerly, or into the graph.

    Args:
        isolate: for each leaf, or for all, whether `f` gets a copy, so that no other use of it is
            differentiated.
        persistent: allow more than one pullback.
        taped: if not, the graph that is being built is differentiated, by `tf.gradients`.
        observed: note the steps that tapes see, so that `maker` can tell how a tensor was made.
        inside: give the loops, conditionals and calls of `f` derivatives that are made of the same,
            so that rows, series and higher orders go inside them.

    Attributes:
        inputs, outputs: the leaves of what `f` was given, and of its `output`.
        steps: those that were noted, in the order in which they ran.
    """

    watches_variables = False

    def __init__(
        self,
        f: Callable[[Any], Any],
        x: Any,
        *,
        isolate: Sequence[bool] | bool = True,
        persistent: bool = False,
        taped: bool = True,
        observed: bool = False,
        inside: bool = False,
    ) -> None:
        leaves = tf.nest.flatten(x)
        copied = [isolate] * len(leaves) if isinstance(isolate, bool) else isolate
        self._anew = lambda: Trace(
            f, x, isolate=isolate, persistent=True, observed=observed, inside=inside
        )
        self._inside = adoption.inside if inside else contextlib.nullcontext
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._first_op = self._graph.num_operations() if self._graph else 0
        self.steps: list[Step] = []
        self._makers: dict[int, Step] = {}
        self._start = serial_number(tf.constant(0)) if observed else 0
        self._tape = tf.GradientTape(persistent, self.watches_variables) if taped else None
        self.inputs = [fresh(x) if copy else x for x, copy in zip(leaves, copied, strict=True)]
        with self._tape or contextlib.nullcontext(), self._inside():
            self.watch(self.inputs)
            with self._observing() if observed else contextlib.nullcontext():
                self.output = tf.nest.map_structure(_as_tensor, f(packed(x, self.inputs)))
                self.outputs = self._targets(tf.nest.flatten(self.output))

    def ops(self) -> list[tf.Operation]:
        """All that its graph has gained since the trace began."""
        return self._graph.get_operations()[self._first_op :] if self._graph else []

    def again(self, use: Callable[["Trace"], _T]) -> _T:
        """`use(trace)` for a further pass. If a rule can run only once, `f` is called anew."""
        with contextlib.suppress(RuntimeError):  # The error of a tape that is not persistent.
            return use(self)
        return use(self._anew())

    def watch(self, tensors: Sequence[Any]) -> None:
        if self._tape is not None:
            self._tape.watch(list(filter(_is_source, tensors)))

    def watched_variables(self) -> Sequence[tf.Variable]:
        return () if self._tape is None else self._tape.watched_variables()

    def ones(self) -> list[Any]:
        """The cotangents that differentiate the sum of the outputs."""
        return [tf.ones_like(y) if is_differentiable(y) else None for y in self.outputs]

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        """A gradient or None for each input, given a cotangent or None for each output."""
        return self.pull_between(self.outputs, self.inputs, cotangents)

    def pull_between(
        self, outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Any]:
        """`pull`, between any tensors of the trace."""
        pairs = zip(outputs, cotangents, strict=True)
        used = [(y, g) for y, g in pairs if not (y is None or g is None)]
        sources = list(filter(_is_source, inputs))
        if not (used and sources):
            return [None] * len(inputs)
        targets, upstream = map(list, zip(*used, strict=True))
        if self._tape is None:
            with _internals.resume_recording():  # A custom gradient may open a tape.
                found = iter(tf.gradients(targets, sources, upstream))
        else:
            found = iter(self._tape.gradient(targets, sources, upstream))
        return [next(found) if _is_source(x) else None for x in inputs]

    def pullback(self, cotangents: Sequence[Any]) -> list[Any]:
        """`pull`, with a dense tensor for each input that has a derivative."""
        return filled(self.pull(cotangents), self.inputs)

    def pushforward(self, tangents: Sequence[Any]) -> list[Any]:
        """A tangent for each output: the pullback is linear, and this is its transpose.

        Unlike a ForwardAccumulator it follows `tf.custom_gradient`, and traces no eager op.
        """
        taped = self._tape is not None
        transposed = Transposed(self.pull, self.outputs, "the gradient of f", taped=taped)
        return transposed.pullback(tangents)

    def rerun(self, inputs: Sequence[Any], kept: Iterable[tuple[Any, Any]], run: Run) -> "Rerun":
        """The tensors of a trace in a graph, at other inputs and with some values `kept`."""
        return Rerun([*zip(self.inputs, inputs, strict=True), *kept], run)

    def maker(self, x: tf.Tensor) -> Step | None:
        """The step whose rule counts for x; None if x is older than the trace, or went unseen."""
        if id(x) not in self._makers and tf.is_symbolic_tensor(x) and self.is_within(x):
            step = Step.of(x.op)
            for y in step.outputs:
                self._makers.setdefault(id(y), step)
        return self._makers.get(id(x))

    def is_within(self, x: tf.Tensor) -> bool:
        """Whether x was made since the observed trace began, and is not one of its inputs."""
        return serial_number(x) > self._start and not any(x is y for y in self.inputs)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A block whose ops join the trace, so that derivatives can be differentiated again."""
        again = _internals.recording_again(self._tape) if self._tape else contextlib.nullcontext()
        with self._observing(), again, self._inside():
            yield

    def _targets(self, outputs: list[Any]) -> list[Any]:
        # A tape miscounts targets that repeat, or that are also its sources.
        return outputs if self._tape is None else list(map(fresh, outputs))

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        is_eager = tf.executing_eagerly()
        ops = _internals.observing_ops(self._note_op) if is_eager else contextlib.nullcontext()
        with ops, _internals.observing_records(self._note_rule):
            yield

    def _note_op(self, op_type: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        named = dict(zip(attributes[::2], attributes[1::2], strict=True))
        step = Step(op_type, tf.nest.flatten(inputs), tf.nest.flatten(outputs or ()), named)
        if self._keeps(step):
            self._note(step)

    def _note_rule(
        self, name: Any, outputs: Any, inputs: Any, backward: Any, forward: Any = None
    ) -> None:
        step = Step("", list(inputs), list(outputs), backward=backward, forward=forward)
        step.author = _internals.author_of(name, backward)
        step.control = adoption.being_recorded() if step.author is Author.FUNCTION else None
        step.function = name.value if isinstance(name, Author) else tf.compat.as_str(name)
        if self._keeps(step):
            self._note(step)

    def _keeps(self, step: Step) -> bool:
        if step.author is None:
            return any(map(_internals.is_taped, step.inputs))
        return step.author is not Author.BODY

    def _note(self, step: Step) -> None:
        self.steps.append(step)
        self._makers.update(dict.fromkeys(map(id, step.outputs), step))


class Transposed(Trace):
    """A linear map whose arguments are shaped like `like`, so that `pull` is its transpose."""

    def __init__(
        self,
        linear: Callable[[list[Any]], Sequence[Any]],
        like: Sequence[Any],
        name: str,
        taped: bool = True,
    ) -> None:
        ones = [tf.ones_like(x) if is_differentiable(x) else None for x in like]
        self._name, dropping, ran = name, _internals.backward_ops_without_gradient(), list[str]()
        noting = _internals.observing_ops(lambda op_type, *_: ran.append(op_type))
        with noting if dropping and tf.executing_eagerly() else contextlib.nullcontext():
            super().__init__(lambda x: list(linear(x)), ones, taped=taped)
        ran += (op.type for op in with_bodies(self.ops() if dropping else ()))
        for op_type in filter(dropping.__contains__, ran):
            raise LookupError(f"{name} cannot be transposed, as {op_type} has no gradient")

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        pulled = passes.transposed(functools.partial(super().pull, cotangents))
        if all(g is None for g in pulled) and tf.executing_eagerly():
            # Only a map that is zero may be unconnected to its argument.
            for y, g in zip(self.outputs, cotangents, strict=True):
                if y is not None and g is not None and (abs(y.numpy()) > 0).any():
                    raise ValueError(
                        f"{self._name} cannot be transposed: it must be linear in the tangent or "
                        "upstream gradient, through TensorFlow ops that have gradients"
                    )
        return pulled


class Rerun:
    """A graph's tensors, computed on demand from the values given to some, by `run` for each op."""

    def __init__(self, given: Iterable[tuple[tf.Tensor, Any]], run: Run) -> None:
        self._values, self._run = {id(x): value for x, value in given}, run

    def __call__(self, x: tf.Tensor) -> Any:
        self.run(self._missing([x]))
        return self._values[id(x)]

    def run(self, ops: Iterable[tf.Operation]) -> None:
        for op in post_order(ops, lambda op: self._missing(op.inputs)):
            results = self._run(Step.of(op), [self._values[id(x)] for x in op.inputs])
            self._values.update(zip(map(id, op.outputs), results, strict=True))

    def _missing(self, tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
        return [x.op for x in tensors if id(x) not in self._values]


def _is_source(x: Any) -> bool:
    return isinstance(x, tf.Tensor | tf.Variable) and may_vary(x)


def _as_tensor(y: Any) -> Any:
    """A leaf of what `f` returned. A variable is read while the tape can see it."""
    return y if y is None or isinstance(y, tf.Tensor) else tf.convert_to_tensor(y)
