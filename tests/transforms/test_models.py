"""Every transform takes a model for its trainable variables, and SciPy gets at them."""

import keras
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(12, 2)), rng.normal(size=12)
DESIGN = np.c_[X, np.ones(12)]


class Module(tf.Module):
    def __init__(self):
        self.a, self.b = tf.Variable(np.zeros((2, 1))), tf.Variable(np.zeros(1))
        self.frozen = tf.Variable(np.ones(1), trainable=False)

    def __call__(self, x):
        return tf.exp(x @ self.a + self.b) * self.frozen


def in_keras():
    layer = keras.layers.Dense(1, "exponential", dtype="float64")
    return keras.Sequential([keras.Input([2], dtype="float64"), layer])


@pytest.fixture(params=[Module, in_keras])
def model(request):
    """A Poisson regression, whose derivatives are known."""
    model = request.param()
    for variable, value in zip(model.trainable_variables, ([[0.3], [-0.2]], [0.1]), strict=True):
        variable.assign(np.array(value))
    return model


def rates(model):
    return model(tf.constant(X))[:, 0]


def loss(model):
    return tf.reduce_sum(rates(model) - Y**2 * tf.math.log(rates(model)))


def exact(w=(0.3, -0.2, 0.1)):
    rate = np.exp(DESIGN @ w)
    return rate, rate[:, None] * DESIGN, DESIGN.T * rate @ DESIGN


def flat(x):
    return np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(x)])


def columns(blocks, rows):
    return np.hstack([np.reshape(block, (rows, -1)) for block in blocks])


V = [np.array([[1.0], [2.0]]), np.array([-1.0])]


@pytest.mark.parametrize("run", [modes.eager, modes.graph])
@pytest.mark.parametrize("takes_model", [True, False])
@pytest.mark.every_release
def test_every_transform(model, run, takes_model):
    of = lambda f: f if takes_model else lambda: f(model)
    squares = lambda y: tf.reduce_sum(y**2) / 2
    one = lambda x: model(x[None])[0, 0]
    found = run(
        lambda: {
            "jvp": tfgrads.jvp(of(rates), model, V)[1],
            "vjp": tfgrads.vjp(of(rates), model)[1](Y),
            "hvp": tfgrads.hvp(of(loss), model, V),
            "gauss": tfgrads.gauss_newton_product(of(rates), squares, model, V),
            "jacobian": tfgrads.jacobian(of(rates), model),
            "hessian": tfgrads.hessian(of(loss), model),
            "diagonal": tfgrads.diag_jacobian(of(lambda m: tfgrads.hvp(loss, m, V)), model),
            "series": tfgrads.directional_derivatives(of(rates), model, V, 3)[3],
            "laplacian": tfgrads.laplacian(of(loss), model),
            "examples": tfgrads.per_example_gradients(one, model, X),
        }
    )()
    (rate, jacobian, hessian), v = exact(), flat(V)
    assert_close(found["jvp"], jacobian @ v, 1e-12)
    assert_close(flat(found["vjp"]), Y @ jacobian, 1e-12)
    assert_close(flat(found["hvp"]), hessian @ v, 1e-12)
    assert_close(flat(found["gauss"]), jacobian.T @ jacobian @ v, 1e-12)
    assert_close(columns(found["jacobian"], 12), jacobian, 1e-12)
    rows = [columns(row, size) for row, size in zip(found["hessian"], (2, 1), strict=True)]
    assert_close(np.vstack(rows), hessian, 1e-12)
    assert_close(flat(found["diagonal"]), rate * (DESIGN @ v) @ DESIGN**2, 1e-12)
    assert_close(found["series"], rate * (DESIGN @ v) ** 3, 1e-12)
    assert_close(found["laplacian"], np.trace(hessian), 1e-12)
    assert_close(columns(found["examples"], 12), jacobian, 1e-12)


def test_a_model_beside_a_tensor(model):
    f = lambda x: loss(x["model"]) * x["scale"]
    found = tfgrads.hvp(f, {"model": model, "scale": np.float64(2)}, {"model": V, "scale": 0.0})
    assert_close(flat(found["model"]), 2 * exact()[2] @ flat(V), 1e-12)
    assert_close(found["scale"], (exact()[0] - Y**2) @ DESIGN @ flat(V), 1e-12)


@pytest.mark.parametrize("takes_model", [True, False])
def test_sparse_derivatives(model, takes_model):
    of = lambda f: f if takes_model else lambda: f(model)
    jacobian = tfgrads.sparse.jacobian(of(rates), model)
    hessian = tfgrads.sparse.hessian(of(loss), model)
    assert_close(tf.sparse.to_dense(jacobian(model)), exact()[1], 1e-12)
    assert_close(tf.sparse.to_dense(hessian(V)), exact(flat(V))[2], 1e-12)
    model.trainable_variables[1].assign([0.5])
    assert_close(tf.sparse.to_dense(hessian(model)), exact([0.3, -0.2, 0.5])[2], 1e-12)


def test_a_sparse_hessian_of_an_embedding():
    layer = keras.layers.Embedding(50, 2)
    layer.build()
    hessian = tfgrads.sparse.hessian(lambda m: tf.reduce_sum(m(np.array([3, 3, 7])) ** 2), layer)
    assert hessian(layer).values.numpy().tolist() == [4, 4, 2, 2]


def test_a_sparse_derivative_refuses_a_model_that_writes():
    layer = keras.layers.BatchNormalization()
    layer.build([None, 2])
    with pytest.raises(ValueError, match="must not write"):
        tfgrads.sparse.jacobian(lambda m: m(X.astype("f"), training=True), layer)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, m: tfgrads.value_and_gradient(f, m),
        lambda f, m: tfgrads.hessian(f, m),
        lambda f, m: tfgrads.per_example_gradients(lambda _: f(m), m, X),
    ],
)
def test_a_model_that_is_not_built(call):
    with pytest.raises(ValueError, match="was not built"):
        call(lambda m: tf.reduce_sum(m(X)), keras.layers.Dense(1))


def test_flatten_restores_structure_dtypes_and_derivatives():
    x = {"b": (tf.constant([1 + 2j], tf.complex64), tf.Variable(3.0, dtype=tf.float64))}
    x["a"] = tf.constant([[4, 5]], tf.float16)
    vector, restore = tfgrads.flatten(x)
    assert (vector.dtype, vector.numpy().tolist()) == (tf.float64, [4, 5, 1, 2, 3])
    for found, leaf in zip(*map(tf.nest.flatten, (restore(2 * vector.numpy()), x)), strict=True):
        assert found.dtype == leaf.dtype
        np.testing.assert_equal(found.numpy(), 2 * leaf.numpy())
    slopes = modes.graph(lambda v: tfgrads.jacobian(lambda v: restore(v)["b"][1] ** 2, v))(vector)
    assert slopes.numpy().tolist() == [0, 0, 0, 0, 6]
    with pytest.raises(ValueError, match=r"vector must be real and of shape \(5,\)"):
        restore(np.ones(4))
    with pytest.raises(TypeError, match=r"x\[1\] must have a float or complex dtype"):
        tfgrads.flatten([vector, tf.constant(1)])
    with pytest.raises(ValueError, match="build it"):
        tfgrads.flatten(keras.layers.Dense(1))


def test_flatten_takes_a_sparse_gradient():
    table = tf.Variable([1.0, 2.0, 3.0])
    _, gradient = tfgrads.value_and_gradient(lambda: tf.gather(table, [2, 2]), table)
    assert tfgrads.flatten([gradient])[0].numpy().tolist() == [0, 0, 2]


def weights_loss(w):
    predictor = X @ w["kernel"] + w["bias"]
    return tf.reduce_sum(tf.exp(predictor) - Y[:, None] ** 2 * predictor)


@pytest.mark.parametrize("form", ["model", "closure", "traced", "tensors", "closed-over tensors"])
@pytest.mark.every_release
def test_the_operator_serves_scipy_from_one_trace(model, form):
    kernel, bias = map(tf.convert_to_tensor, model.trainable_variables)
    f, x = {
        "model": (loss, model),
        "closure": (lambda: loss(model), model.trainable_variables),
        "traced": (tf.function(loss), model),
        "tensors": (lambda x: weights_loss({"kernel": x[0], "bias": x[1]}), [kernel, bias]),
        "closed-over tensors": (
            lambda: weights_loss({"kernel": kernel, "bias": bias}),
            [kernel, bias],
        ),
    }[form]
    operator, hessian = tfgrads.hessian_operator(f, x), exact()[2]
    model.trainable_variables[1].assign([9.0])  # The operator keeps its point.
    assert isinstance(operator, scipy.sparse.linalg.LinearOperator)
    assert_close(operator @ np.eye(3), hessian, 1e-12)
    assert_close(operator.T @ (1j * flat(V)), 1j * hessian @ flat(V), 1e-12)
    top = scipy.sparse.linalg.eigsh(operator, 1, return_eigenvectors=False)
    assert_close(top, np.linalg.eigvalsh(hessian)[-1:], 1e-10)
    solution, _ = scipy.sparse.linalg.cg(operator, flat(V))
    assert_close(solution, np.linalg.solve(hessian, flat(V)), 1e-5)
    assert_close(operator.at(flat(V)) @ np.eye(3), exact(flat(V))[2], 1e-12)
    assert_close(operator @ np.eye(3), hessian, 1e-12)


@pytest.mark.parametrize("method", ["Newton-CG", "trust-constr", "trust-ncg"])
def test_minimize_calls_f_once_for_all_its_hessians(model, method):
    calls = []
    operator = tfgrads.hessian_operator(lambda m: calls.append(1) or loss(m), model)
    value = lambda w: (np.sum(exact(w)[0] - Y**2 * (DESIGN @ w)), (exact(w)[0] - Y**2) @ DESIGN)
    start = tfgrads.flatten(model)[0]
    hessp = lambda w, v: operator.at(w) @ v
    given = {"hessp": hessp} if method == "trust-ncg" else {"hess": operator.at}
    result = scipy.optimize.minimize(value, start, jac=True, method=method, **given)
    assert result.success and np.abs(value(result.x)[1]).max() < 1e-4
    assert len(calls) == 1


def test_the_operator_holds_seeded_noise_fixed_and_changes_no_state():
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input([2]), *layers])
    f = lambda m: tf.reduce_sum(tf.sin(m(X, training=True)))
    before = [v.numpy() for v in model.variables]
    operator = tfgrads.hessian_operator(f, model)
    v, restore = tfgrads.flatten(model)
    first, second = operator @ v.numpy(), operator @ v.numpy().astype(float)
    np.testing.assert_equal([v.numpy() for v in model.variables], before)
    np.testing.assert_equal(first, second)
    assert_close(first, flat(tfgrads.hvp(f, model, restore(v))), 1e-4)


def test_what_the_operator_refuses(model):
    with pytest.raises(ValueError, match="draws new noise"):
        tfgrads.hessian_operator(lambda x: tf.nn.dropout(x, 0.5) ** 2, 1.0)
    with pytest.raises(ValueError, match="f must return a real scalar"):
        tfgrads.hessian_operator(rates, model)
    with pytest.raises(TypeError, match="needs a function that"):
        tfgrads.hessian_operator(lambda x: x * x * x.numpy(), 1.0)
    with pytest.raises(ValueError, match="would count twice"):
        tfgrads.hessian_operator(lambda both: loss(both[0]), [model, model])
    with pytest.raises(RuntimeError, match="serves SciPy"):
        modes.graph(lambda: tfgrads.hessian_operator(loss, model))()


def test_a_model_with_nothing_to_train():
    f, layer = lambda m: m(tf.constant(1.0)), keras.layers.ReLU()
    assert tfgrads.jacobian(f, layer) == tfgrads.hessian(f, layer) == []
