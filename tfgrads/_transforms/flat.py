"""A structure as one vector, and its Hessian as an operator, as SciPy takes them."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.arguments import without_autograph
from tfgrads._calls.callbacks import calls_user_code
from tfgrads._calls.convention import Target
from tfgrads._calls.layout import Layout
from tfgrads._calls.structures import dense, packed, with_variables
from tfgrads._core.ops.steps import effects
from tfgrads._core.tensors.precision import HALF
from tfgrads._transforms.axes import as_real_point
from tfgrads._transforms.products import traced_gradient


@without_autograph
def flatten(x: Any) -> tuple[tf.Tensor, Callable[[Any], Any]]:
    """All the numbers of `x` as one real vector, and the function that restores the structure.

    The leaves follow `tf.nest`'s order, and a complex number takes two places. A model stands for
    its trainable variables, and is restored as a list of values for them.
    """
    is_slices = lambda leaf: isinstance(leaf, tf.IndexedSlices)
    x = tf.nest.map_structure(lambda leaf: dense(leaf, None) if is_slices(leaf) else leaf, x)
    x = with_variables(as_real_point(x, or_complex=True))
    leaves = _leaves(x)
    layout = Layout(leaves)
    joined = layout.join(leaves)
    shape = joined.shape

    @without_autograph
    def restore(vector: Any) -> Any:
        return packed(x, layout.split(_checked(vector, shape, layout.dtype)))

    return joined, restore


@calls_user_code
def hessian_operator(f: Callable[..., Any], x: Any) -> "HessianOperator":
    """The Hessian of a scalar `f` at `x`, as a SciPy `LinearOperator` over `flatten(x)`.

    `f` is traced once. The operator keeps the values that the variables have now.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("hessian_operator serves SciPy, so call it outside tf.function")
    return HessianOperator(f, as_real_point(x, or_complex=True))


class HessianOperator(scipy.sparse.linalg.LinearOperator):
    """Each product runs on copies of the variables. So it changes none, and their noise repeats."""

    def __init__(self, f: Callable[..., Any], given: Any) -> None:
        self._target = Target(f, given)
        leaves = _leaves(self._target.x)
        self._layout = layout = Layout(leaves)
        vector = layout.join(leaves)

        def product(target: Target, at: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
            gradient = traced_gradient(target.at(layout.split(at)))
            return layout.join(gradient.pullback(layout.split(v)))

        self._product = self._target.concrete(product, vector, vector, need="hessian_operator")
        ops = effects(self._product.graph.get_operations())
        if draw := next((op for op in ops if _internals.is_seeded_by_attributes(op.type)), None):
            raise ValueError(
                f"f draws new noise at each call ({draw.type}), so it has no one Hessian. Draw it "
                "beforehand, or from a Keras seed or a tf.random.Generator, which are held fixed"
            )
        self._written = [id(v.handle) for v in _internals.written_variables(self._product)]
        self._values = {
            id(v.handle): v.read_value() for v in _internals.variables_in(self._product)
        }
        self._move(vector)
        dtype = tf.float32 if layout.dtype in HALF else layout.dtype
        super().__init__(dtype.as_numpy_dtype, (vector.shape[0],) * 2)

    def at(self, vector: Any) -> "HessianOperator":
        """The operator at another flattened point, with no new trace. It is `minimize`'s `hess`."""
        moved = copy.copy(self)
        moved._move(_checked(vector, self._vector.shape, self._layout.dtype))
        return moved

    def _move(self, vector: tf.Tensor) -> None:
        self._vector = vector
        values = self._values | self._target.stand_ins(self._layout.split(vector))
        self._copies = {key: tf.Variable(values[key], trainable=False) for key in self._values}
        self._resets = [(self._copies[key], values[key]) for key in self._written]
        stand_ins = values | {key: v.handle for key, v in self._copies.items()}
        self._captures = [stand_ins.get(id(x), x) for x in self._product.captured_inputs]

    def _matvec(self, v: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(v):
            return self._matvec(v.real) + 1j * self._matvec(v.imag)
        for variable, value in self._resets:
            variable.assign(value)
        v = tf.constant(np.ravel(v).astype(self._layout.dtype.as_numpy_dtype))
        product = _internals.call_with_captures(self._product, [self._vector, v], self._captures)
        return product.numpy().astype(self.dtype)

    def _adjoint(self) -> "HessianOperator":
        return self


def _leaves(x: Any) -> list[tf.Tensor]:
    if not (leaves := tf.nest.flatten(x)):
        raise ValueError("x must hold a tensor or a trainable variable. If it is a model, build it")
    return list(map(tf.convert_to_tensor, leaves))


def _checked(vector: Any, shape: tf.TensorShape, dtype: tf.DType) -> tf.Tensor:
    vector = tf.convert_to_tensor(vector if tf.is_tensor(vector) else np.asarray(vector))
    if vector.dtype.is_complex or not vector.shape.is_compatible_with(shape):
        found = f"{vector.dtype.name} of shape {vector.shape}"
        raise ValueError(f"vector must be real and of shape {shape}, but is {found}")
    return tf.cast(vector, dtype)
