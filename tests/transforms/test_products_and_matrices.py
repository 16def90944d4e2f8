import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.support import modes
from tfgrads import diag_jacobian, enabled, gauss_newton_product, hessian, hvp, jacobian, jvp, vjp

RUNNERS = [lambda f: f, modes.graph, modes.xla, modes.dynamic]
X = np.linspace(0.5, 1.6, 12).reshape(3, 4)
V = np.cos(7 * X)
HESSIAN = (np.diag(6 * X.ravel()) + 2).reshape(3, 4, 3, 4)


def cubic(x):
    return tf.reduce_sum(x**3) + tf.reduce_sum(x) ** 2


def mixing(x):
    return x * tf.reduce_sum(x, -1, keepdims=True)


@pytest.mark.parametrize("run", RUNNERS)
def test_against_closed_forms(run, either_switch):
    def everything(x, v):
        return {
            "jvp": jvp(mixing, (x,), (v,))[1],
            "vjp": vjp(mixing, x)[1](v)[0],
            "hvp": hvp(cubic, x, v),
            "hessian": hessian(cubic, x),
            "diagonal": diag_jacobian(mixing, x),
            "batched diagonal": diag_jacobian(mixing, x, batch_dims=1),
        }

    found = run(everything)(tf.constant(X), tf.constant(V))
    rows = lambda x: x.sum(-1, keepdims=True)
    expected = {
        "jvp": V * rows(X) + X * rows(V),
        "vjp": V * rows(X) + rows(V * X),
        "hvp": np.tensordot(HESSIAN, V),
        "hessian": HESSIAN,
        "diagonal": rows(X) + X,
        "batched diagonal": rows(X) + X,
    }
    for name, value in expected.items():
        assert found[name].shape == value.shape
        assert_allclose(found[name], value, 1e-12, err_msg=name)


@pytest.mark.parametrize("run", RUNNERS[:3])
def test_they_nest(run):
    def fourth_order(x):
        second = lambda x: tf.linalg.diag_part(hessian(lambda x: tf.reduce_sum(x**5), x))
        return jvp(lambda x: diag_jacobian(second, x), (x,), (tf.ones_like(x),))

    third, fourth = run(fourth_order)(tf.constant(X[0, :2]))
    assert_allclose(third, 60 * X[0, :2] ** 2, 1e-12)
    assert_allclose(fourth, 120 * X[0, :2], 1e-12)


@pytest.mark.parametrize("steps", ["reverse", "forward", "reverse graph", "reverse xla"])
def test_a_looped_diagonal_is_differentiable(steps):
    slope = modes.mix(lambda x: diag_jacobian(lambda x: x**3, x), steps)(tf.constant(X))
    assert_allclose(slope, 6 * X, 1e-12)


def test_nested_perturbations_stay_apart():
    outer = lambda x: x * jvp(lambda y: x + y, (x,), (1.0,))[1]
    assert jvp(outer, (1.0,), (1.0,))[1] == 1


@pytest.mark.parametrize("make", [tf.constant, tf.Variable, keras.Variable])
def test_nested_structures_and_variables(make):
    x = {"a": make(2.0), "b": make(np.array([1, 3], "float32")), "unused": make(1.0)}
    f = lambda x: x["a"] ** 2 * tf.reduce_sum(x["b"])
    blocks = hessian(f, x)
    assert blocks["a"]["a"] == 8
    assert_allclose([blocks["a"]["b"], blocks["b"]["a"]], [[4, 4], [4, 4]])
    assert_allclose(blocks["b"]["b"], np.zeros((2, 2)))
    assert blocks["unused"]["b"].shape == (2,)
    v = {"a": 1.0, "b": [1.0, 0.0], "unused": 1.0}
    assert_allclose(np.hstack(tf.nest.flatten(hvp(f, x, v))), [12, 4, 4, 0])
    assert_allclose(jvp(f, (x,), (v,)), [16, 20])
    [gradient] = vjp(f, x)[1](1.0)
    assert_allclose(np.hstack(tf.nest.flatten(gradient)), [16, 4, 4, 0])


def test_pullback_can_be_called_again():
    _, pullback = vjp(lambda a, b: (a * b, a), 2.0, 3.0)
    assert_allclose([pullback((1.0, 0.0)), pullback((0.0, 1.0))], [[3, 2], [1, 0]])


def test_jvp_of_complex_functions():
    z, t = tf.constant(1 + 2j), tf.constant(3 - 1j)
    _, tangents = jvp(lambda z: (z * z, tf.math.conj(z)), (z,), (t,))
    assert_allclose(tangents, [2 * (1 + 2j) * (3 - 1j), 3 + 1j])


def test_jvp_refuses_a_gradient_that_it_cannot_transpose():
    @tf.custom_gradient
    def opaque(x):
        return 2 * x, lambda g: tf.constant(2 * g.numpy())

    with pytest.raises(ValueError, match="cannot be transposed"):
        jvp(opaque, (1.0,), (1.0,))


def test_hvp_of_a_million_elements():
    x = tf.fill([10**6], 2.0)
    assert_allclose(hvp(lambda x: tf.reduce_sum(x**3), x, x), 24)


def test_empty_and_scalar_points():
    assert hessian(cubic, tf.zeros([0])).shape == (0, 0)
    assert diag_jacobian(tf.sin, tf.zeros([0, 2]), batch_dims=1).shape == (0, 2)
    assert hessian(cubic, 1.0) == 8
    assert_allclose(diag_jacobian(tf.square, [1.0, 2.0], batch_dims=1), [2, 4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hessian(tf.square, X), ValueError, "real scalar"),
        (lambda: hessian(cubic, tf.constant(1)), TypeError, "x must have a real float"),
        (lambda: hvp(cubic, X, V[0]), ValueError, "v has shape"),
        (lambda: hvp(cubic, X, tf.ones([3, 4])), TypeError, "v is float32"),
        (lambda: jvp(tf.add, (1.0, 2.0), (1.0,)), ValueError, "tangents must have the structure"),
        (lambda: vjp(tf.sin, X)[1](1.0), ValueError, "cotangent has shape"),
        (lambda: diag_jacobian(cubic, X), ValueError, r"f\(x\) has shape"),
        (lambda: diag_jacobian(tf.sin, X, batch_dims=3), ValueError, "batch_dims is 3"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("run", [lambda f: f, modes.graph], ids=["eager", "graph"])
def test_curvature_through_a_closure(run):
    a, b = tf.Variable([2.0]), keras.Variable(3.0)
    loss = lambda: a[0] ** 2 * b
    curvatures = lambda: (hessian(loss, [a, b]), hvp(loss, [a, b], [[1.0], 0.0]))
    found = [float(tf.squeeze(x)) for x in tf.nest.flatten(run(curvatures)())]
    assert found == [6, 4, 4, 0, 6, 4]


def test_forward_mode_over_a_hessian_in_a_graph():
    matrix = lambda x: hessian(lambda x: tf.reduce_sum(x**3), x)
    np.testing.assert_allclose(modes.mix(matrix, "forward graph")(tf.ones(2)), 6 * np.eye(2))


@pytest.mark.parametrize("run", RUNNERS)
def test_gauss_newton_product_of_a_softmax_classifier(run, either_switch):
    w = tf.Variable(X[0])
    logits = lambda: tf.sin(tf.linalg.matvec(X, w))
    found = run(lambda v: gauss_newton_product(logits, tf.reduce_logsumexp, [w], [v]))(
        tf.constant(V[0])
    )
    slopes, p = np.cos(X @ X[0])[:, None] * X, softmax(np.sin(X @ X[0]))
    assert_allclose(found, [slopes.T @ (np.diag(p) - np.outer(p, p)) @ slopes @ V[0]], 1e-10)


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
def test_a_variable_that_is_read_only_through_the_closure(run):
    w = tf.Variable(2.0)
    products = lambda: (jvp(lambda: w**3, [w], [1.0])[1], vjp(lambda: w**3, w)[1](1.0)[0])
    assert_allclose(run(products)(), [12, 12])
    assert_allclose(run(lambda: jacobian(lambda a: a * w, w))(), 2)
    with pytest.warns(UserWarning, match="reads it through its closure"):
        assert run(lambda: jvp(lambda _: w**3, ([w],), ([1.0],))[1])() == 0


def test_jvp_in_a_graph_refuses_a_backward_op_that_stock_takes_for_a_constant():
    resized, x = lambda x: tf.image.resize(x, [3, 3]), tf.ones([1, 2, 2, 1])
    tangent = lambda: tf.function(lambda: jvp(resized, x, x)[1], autograph=False)()
    with enabled(False), pytest.raises(LookupError, match="ResizeBilinearGrad"):
        tangent()
    with enabled():
        np.testing.assert_allclose(tangent(), np.ones([1, 3, 3, 1]))


def test_an_eager_jvp_drops_no_path_that_stock_cannot_transpose():
    f = lambda x: x + tf.image.resize(x * x, [3, 3])[0, 1, 1]
    x = tf.ones([1, 2, 2, 1])
    assert_allclose(jvp(f, [x], [x])[1], 3 * x, 1e-6)
    with enabled(False), pytest.raises(LookupError, match="ResizeBilinearGrad"):
        jvp(f, [x], [x])
