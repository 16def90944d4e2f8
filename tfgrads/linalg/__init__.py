"""Matrix functions whose derivatives no rule for `tf.linalg` can mend.

Each takes a batch [..., m, n] of float32, float64, complex64 or complex128 matrices, and carries
its own derivatives, with the rules on or off. A matrix that is not finite gives NaN, and harms no
other.
"""

from tfgrads.linalg._functions import expm, matrix_function, pinv, singular_value_function

__all__ = ["expm", "matrix_function", "pinv", "singular_value_function"]
