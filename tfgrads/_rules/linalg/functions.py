"""The matrix square root and logarithm."""

import tensorflow as tf

from tfgrads._core.ops import within_last
from tfgrads._core.rules.absorbing import unless_dropped
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._numerics.matrices.algebra import transpose
from tfgrads._numerics.matrices.frechet import derivative, logarithm_along
from tfgrads._numerics.matrices.members import is_sound, is_used, or_identity, or_nan
from tfgrads._numerics.matrices.sylvester import is_regular, solve_adjoint_sylvester


@formula("MatrixSquareRoot", costly=True, reads=within_last(2))
def square_root(out: tf.Tensor) -> Partial:
    """Right for complex matrices, and takes O(n³) time, not O(n⁶)."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        spared = lambda: or_identity(is_used(g) | is_regular(out), out)
        plain = lambda: solve_adjoint_sylvester(out, g)
        return unless_dropped(plain, lambda: solve_adjoint_sylvester(spared(), g))

    return partial


@formula("MatrixLogarithm", costly=True, holomorphic=True, reads=within_last(2))
def logarithm(a: tf.Tensor, out: tf.Tensor) -> Partial:
    """Stock has no rule."""

    def partial(g: tf.Tensor) -> tf.Tensor:
        regular = is_sound(out)
        gradient = derivative(logarithm_along, transpose(or_identity(regular, a)), [g])
        spared = lambda: or_nan(regular | ~is_used(g), gradient)
        return unless_dropped(lambda: or_nan(regular, gradient), spared)

    return partial
