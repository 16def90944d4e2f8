"""Every kind of selection, through every kind of op, before a root that no kernel forgives."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes

X, MASK = tf.constant([0.0, 1.0, 2.0]), np.float32([0, 1, 1])
WEIGHTS, FROZEN = tf.Variable(tf.eye(3)), tf.Variable(MASK, trainable=False)
sine = tf.custom_gradient(lambda y: (tf.sin(y), lambda g: g * tf.cos(y)))
as_matrices = lambda y: y[:, None, None]
convolved = lambda y, kernel: tf.nn.conv1d(y[None, :, None], as_matrices(kernel), 1, "VALID")

SELECTIONS = {
    "top_k": lambda y: tf.math.top_k(y, 2)[0],
    "reduce_max": tf.reduce_max,
    "segments": lambda y: tf.math.unsorted_segment_sum(y, [-1, 0, 0], 1),
    "divide_no_nan": lambda y: tf.math.divide_no_nan(y, MASK),
    "overwritten": lambda y: tf.tensor_scatter_nd_update(y, [[0]], [1.0]),
    "frozen variable": lambda y: FROZEN * y,
    "stopped": lambda y: y * tf.stop_gradient(y),
    "tensor array": lambda y: tf.TensorArray(y.dtype, 3).unstack(y).read(1),
}
KERNELS = {
    "matmul": lambda y: y[None] @ MASK[:, None],
    "einsum": lambda y: tf.einsum("i,i", y, tf.constant(MASK)),
    "convolution": lambda y: convolved(y, MASK),
}
# Each keeps the three elements apart, is 0 at 0, and has a slope there.
BETWEEN = {
    "custom gradient": sine,
    "silu": tf.nn.silu,
    "complex": lambda y: tf.math.imag(tf.exp(tf.complex(y, y))),
    "softmax": lambda y: tf.nn.softmax(tf.stack([y, 2 * y], 1))[:, 0] - 0.5,
    "dense": lambda y: (tf.stack([y] * 3, 1) @ WEIGHTS)[:, 0],
    "einsum": lambda y: tf.einsum("bi,ij->bj", tf.stack([y] * 3, 1), WEIGHTS)[:, 0],
    "determinant": lambda y: tf.linalg.det(as_matrices(y) + 1) - 1,
    "cholesky": lambda y: tf.linalg.cholesky(as_matrices(y) + 1)[:, 0, 0] - 1,
    "running logsumexp": lambda y: tf.math.cumulative_logsumexp(y[:, None], 1)[:, 0],
    "scan": lambda y: tf.scan(lambda _, b: b, y),
}
FIRST = ["reverse", "reverse graph", "graph reverse", "reverse dynamic"]


def is_dropped(f, steps):
    found = np.asarray(modes.mix(lambda x: tf.sin(f(x**0.25)), steps)(X))
    return found[0] == 0 and np.isfinite(found).all()


@pytest.mark.parametrize("steps", [*FIRST, "reverse reverse"])
@pytest.mark.parametrize("name", SELECTIONS)
def test_what_is_dropped_is_not_differentiated(name, steps):
    assert is_dropped(SELECTIONS[name], steps)


@pytest.mark.parametrize("steps", FIRST)
@pytest.mark.parametrize("name", KERNELS)
def test_a_fixed_matrix_selects(name, steps):
    assert is_dropped(KERNELS[name], steps)


@pytest.mark.parametrize("steps", [*FIRST, "reverse reverse"])
@pytest.mark.parametrize("name", BETWEEN)
def test_a_selection_reaches_through(name, steps):
    if (name, steps) == ("cholesky", "reverse reverse"):
        pytest.skip("the first gradient's products of matrices meet the infinity")
    assert is_dropped(lambda y: BETWEEN[name](y)[1:], steps)


@pytest.mark.parametrize("steps", FIRST)
@pytest.mark.parametrize("name", BETWEEN)
def test_so_does_an_accident(name, steps):
    f = lambda x: tf.where(x > -1, tf.square(BETWEEN[name](x**0.25)), 0)
    assert np.isnan(modes.mix(f, steps)(X)[0])


@pytest.mark.parametrize("steps", FIRST)
@pytest.mark.parametrize("name", ["dense", "einsum"])
def test_an_accident_in_one_row_does_not_undo_the_selection_of_another(name, steps):
    assert is_dropped(lambda y: tf.square(BETWEEN[name](y) - 1)[1:], steps)


@pytest.mark.parametrize("steps", FIRST)
def test_a_product_of_matrices_that_both_move_makes_accidents(steps):
    squared = lambda y: (as_matrices(y) @ as_matrices(y))[:, 0, 0]
    assert np.isnan(modes.mix(lambda x: tf.where(x > -1, squared(x**0.25), 0), steps)(X)[0])


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("steps", ["reverse", "forward", "graph reverse"])
def test_a_function_of_an_infinite_gradient_is_loud(steps, runner):
    slope = modes.mix(lambda x: -1 / tf.where(x > -1, x, 1), steps)
    f = lambda x: tf.where(x > -1, tf.math.log(slope(x)), 0)
    assert np.isnan(runner(modes.reverse(f))(X)[0])


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_a_hessian_is_spoiled_only_in_the_entry_of_the_pole(runner):
    f = lambda x: tf.reduce_sum(tf.exp(2 * tf.math.log(x)))
    found = runner(lambda x: tfgrads.hessian(f, x))(X).numpy()
    assert np.isnan(found[0, 0])
    np.testing.assert_allclose(found[1:], [[0, 2, 0], [0, 0, 2]], 1e-5)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("size", [3, 300])
def test_a_mask_that_a_function_takes_or_closes_over_selects_until_it_moves(size, runner):
    x, mask = tf.range(float(size)), tf.cast(tf.range(size) > 0, tf.float32)
    product, closure = modes.graph(lambda y, m: y * m), modes.graph(lambda y: y * mask)
    slope = lambda f: runner(modes.reverse(f))(x)[0]
    assert slope(lambda x: product(x**0.25, mask)) == slope(lambda x: closure(x**0.25)) == 0
    assert np.isnan(slope(lambda x: product(x**0.25, x**0.75)))


MASKED = {
    "branch": lambda y, m: tf.cond(y[1] > 0, lambda: y * m, lambda: y),
    "map": lambda y, m: tf.map_fn(lambda a: a[0] * a[1], (y, m), fn_output_signature=y.dtype),
    "loop": lambda y, m: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * m), (0, y))[1],
}


@pytest.mark.parametrize("steps", ["reverse graph", "graph reverse", "symbolic graph"])
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_selects_inside_control_flow_unless_it_moves(name, steps):
    f = MASKED[name]
    assert modes.mix(lambda x, m: f(x**0.25, m), steps)(X, tf.constant(MASK))[0] == 0
    assert np.isnan(modes.mix(lambda x: f(x**0.25, x**0.75), steps)(X)[0])


@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_an_infinite_bound_is_loud_only_under_a_logarithm_that_is_kept(steps):
    def f(w):
        z = (np.float32([np.inf, np.inf, 1]) - w) / w
        return tf.where([True, False, True], tf.sigmoid(z), tf.math.log(z))

    found = modes.mix(f, steps)(tf.ones([3]))
    np.testing.assert_array_equal(found, [0, np.nan, -0.25])


@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_a_logarithm_of_an_infinite_bound_is_harmless_under_a_bounded_function(steps):
    logarithm = lambda w: tf.math.log(tf.where(w > 0, (np.inf - w) / w, 1))
    assert modes.mix(lambda w: tf.where(w > 0, tf.exp(-logarithm(w)), 0), steps)(X[1:2]) == 0
    overflow = lambda x: tf.where(x > 0, 1 / tf.math.log(tf.exp(100 * x)), 0)
    assert np.isnan(modes.mix(overflow, steps)(X[1:2]))


@pytest.mark.parametrize("f", [tf.math.cumprod, tf.math.reduce_euclidean_norm, tf.nn.relu])
def test_a_second_derivative_of_what_is_dropped_whole_is_zero(f):
    dropped = lambda x: tf.where([False] * 3, f(1 / x) ** 2, 0)
    np.testing.assert_array_equal(modes.mix(dropped, "reverse reverse")(X), 0)


BINARY = {
    "multiply": tf.multiply,
    "divide": tf.divide,
    "pow": tf.pow,
    "atan2": tf.atan2,
    "xlogy": tf.math.xlogy,
    "xdivy": tf.math.xdivy,
    "multiply_no_nan": tf.math.multiply_no_nan,
    "divide_no_nan": tf.math.divide_no_nan,
}


@pytest.mark.parametrize("steps", ["reverse reverse", "reverse reverse graph", "reverse " * 3])
@pytest.mark.parametrize("name", BINARY)
def test_both_operands_stay_dropped_at_higher_orders(name, steps):
    assert is_dropped(lambda y: tf.math.log(BINARY[name](y**4, tf.exp(y)) + 3)[1:], steps)


@pytest.mark.parametrize("steps", ["reverse", "reverse graph", "graph reverse"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", BINARY)
def test_an_operand_that_only_the_next_order_differentiates_stays_dropped(name, order, steps):
    kept = lambda y: lambda x: tf.sin(BINARY[name](*[x, y][::order]))[1:]
    assert is_dropped(lambda y: modes.reverse(kept(y))(X + 2), steps)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_an_accident_stays_one_when_its_mask_is_differentiated_next(runner):
    slope = lambda w: modes.reverse(lambda x: tf.where(x > 0, tf.square(x * w**0.5), 0))(X + 2)
    assert np.isnan(runner(modes.reverse(slope))(X)[0])


@pytest.mark.parametrize("steps", FIRST[:2])
@pytest.mark.parametrize("square", [tf.square, lambda y: y**2, lambda y: y * y])
def test_the_square_of_a_pole_is_no_overflow(square, steps):
    assert np.isnan(modes.mix(lambda x: 1 / (1 + square(tf.math.rsqrt(x))), steps)(X)[0])


@pytest.mark.parametrize("steps", [*FIRST, "reverse xla"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.float64])
@pytest.mark.parametrize("square", [tf.square, lambda y: y**2, lambda y: y * y])
def test_a_square_undoes_a_root(square, dtype, steps):
    found = modes.mix(lambda x: tf.sin(3 * square(tf.sqrt(x))), steps)(tf.cast(X, dtype))
    np.testing.assert_allclose(found, 3 * np.cos(3 * np.float64(X)), 20 * np.finfo(dtype.name).eps)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_pole_that_only_the_last_order_meets_is_loud(order, runner):
    """The derivative in x is a multiple of w."""
    f = lambda w: lambda x: tf.where(x > -1, (x + w**0.5) ** (order + 2), 0)
    in_x = lambda w: modes.mix(f(w), "reverse " * order)(X)
    assert np.isnan(runner(modes.reverse(in_x))(X)[0])


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_so_is_one_off_the_diagonal_of_a_hessian(runner):
    f = lambda x: (x[0] + x[1] ** 0.5) ** 3
    slope = modes.reverse(f)
    assert np.isnan(runner(modes.reverse(lambda x: slope(x)[0]))(tf.zeros([2]))[1])
    found = runner(lambda x: tfgrads.hessian(f, x))(tf.zeros([2])).numpy()
    assert found[0, 0] == 0 and np.isnan(found[0, 1])


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_variable_is_no_mask_for_tf_gradients(is_nested):
    v = tf.Variable(0.0)
    slope = lambda: tf.gradients(v**0.25 * v**0.75, v)[0]
    assert np.isnan(modes.graph(lambda: tf.cond(v < 1, slope, slope) if is_nested else slope())())


@pytest.mark.parametrize("steps", [*FIRST, "forward"])
def test_a_power_of_zero_whose_exponent_moves_is_loud(steps):
    assert not np.isfinite(modes.mix(lambda x: x**x, steps)(X)[0])
    assert not np.isfinite(modes.mix(lambda x: x ** (1 + x), f"{steps} reverse")(X)[0])
    assert not np.isfinite(modes.mix(lambda x: (x * x) ** x, steps)(X)[0])
    assert not np.isfinite(tfgrads.jvp(lambda x: (x * x) ** x, X, tf.ones([3]))[1][0])
    assert modes.mix(lambda x: x ** tf.zeros([3]), steps)(X)[0] == 0


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_a_weight_of_zero_is_loud_in_a_tangent_and_a_mask_of_minus_infinity_is_not(runner):
    logsumexp = lambda *terms: tf.reduce_logsumexp(tf.stack(terms), 0)
    tangent = lambda f: runner(lambda x: tfgrads.jvp(f, x, tf.ones([3]))[1])(X)[0]
    assert np.isnan(tangent(lambda w: logsumexp(tf.math.log(w), w)))
    assert np.isnan(tangent(lambda w: tf.exp(logsumexp(tf.math.log(w), tf.math.log(w)))))
    assert tangent(lambda x: logsumexp(logsumexp(x - np.inf, x - np.inf), x)) == 1
    curvature = modes.mix(lambda w: tf.tanh(logsumexp(tf.math.log(w))), "reverse reverse")
    assert np.isnan(runner(curvature)(X)[0])


@pytest.mark.parametrize("steps", [*FIRST, "forward"])
@pytest.mark.parametrize("name", ["xlogy", "xdivy", "divide_no_nan"])
def test_a_guard_does_not_select_by_an_infinite_divisor(name, steps):
    f = lambda x: BINARY[name](tf.constant([2.0, 0, 2]), 1 / x)[::2]
    assert np.isnan(modes.mix(f, steps)(X)[0])
    called = modes.graph(lambda y: BINARY[name](2.0, y))
    assert np.isnan(modes.mix(lambda x: called(1 / x)[::2], steps)(X)[0])
    assert np.isnan(tfgrads.directional_derivatives(f, X, tf.ones([3]), 2)[2][0])


@pytest.mark.parametrize("steps", [*FIRST, "forward"])
@pytest.mark.parametrize("name", ["xdivy", "divide_no_nan"])
def test_a_guarded_quotient_is_bounded_in_its_divisor(name, steps):
    assert modes.mix(lambda x: BINARY[name](2.0, 1 + tf.exp(100 - x)), steps)(X)[0] == 0


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("root", [lambda w: w**0.5, lambda w: tf.acos(1 - w)])
def test_a_pole_is_loud_at_the_third_order_though_only_other_slopes_are_kept(root, runner):
    """The second derivative in x[0] is 12 times the square of the root."""
    in_first = lambda f: lambda x: modes.reverse(f)(x)[0]
    curvature = in_first(in_first(lambda x: (x[0] + root(x[1])) ** 4))
    assert np.isnan(runner(modes.reverse(curvature))(tf.zeros([2]))[1])


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_a_tangent_that_vanished_stays_an_accident_through_a_primitive(runner):
    f = lambda x: tf.math.log(tf.math.cumprod(x * x))
    assert np.isnan(runner(lambda x: tfgrads.jvp(f, x, tf.ones([3]))[1])(X)[0])
