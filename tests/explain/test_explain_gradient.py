import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.explain.lines import line_of
from tests.support.registry import registry
from tfgrads import _internals, explain_gradient


def only(explanation):
    [finding] = explanation.findings
    return finding


def masked_root(x):
    root = tf.sqrt(x)  # here
    return tf.where(x > 0, root, 0.0)


def masked_log(x):
    logarithm = tf.math.log(x)  # here
    return tf.where(x > 0, logarithm, 0.0)


def norm(x):
    squares = tf.reduce_sum(x * x)
    return 2 * tf.sqrt(squares)  # here


def poisoned(x):
    y = tf.math.log(x)  # here
    return tf.square(tf.sin(y) * x)


def overflowing(x):
    growth = tf.exp(x)  # here
    return growth / (1 + growth) + growth


def divided(x):
    return tf.constant([1.0, 2.0]) / (x - tf.constant([0.0, 3.0]))  # here


def all_masked(x):
    logits = x + tf.constant([-np.inf, -np.inf])
    weights = tf.nn.softmax(logits)  # here
    return weights * x


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
@pytest.mark.parametrize(
    ("f", "x", "kind", "op", "text"),
    [
        (masked_log, [4.0, 0.0], "nan", "Log", "Log(0) = -inf at element [1]"),
        (masked_log, [4.0, 0.0], "nan", "Log", "import tfgrads.register"),
        (masked_root, [4.0, -1.0], "absorbed", "Sqrt", "under jit_compile"),
        (norm, [0.0, 0.0], "nan", "Sqrt", "sqrt_with_finite_grads"),
        (poisoned, [1.0, -2.0], "nan", "Log", "Log(-2) = nan"),
        (overflowing, [1.0, 200.0], "nan", "Exp", "Exp(200) = inf"),
        (divided, 3.0, "inf", "RealDiv", "RealDiv(2, 0) = inf at element [1]"),
        (all_masked, [1.0, 2.0], "nan", "Softmax", "unmasked"),
    ],
)
def test_names_the_op_line_values_and_remedy(f, x, kind, op, text, wrap):
    tfgrads.disable()
    explanation = explain_gradient(wrap(f), x)
    finding = only(explanation)
    assert (finding.kind, finding.op) == (kind, op)
    assert (finding.filename, finding.lineno) == (__file__, line_of(f))
    assert text in str(explanation)
    assert "# here" in str(explanation)


def test_a_dropped_infinity_is_not_blamed(either_switch):
    def f(x, y):
        harmless = tf.sqrt(tf.maximum(x, 0.0))
        return harmless + tf.math.log(y + 0 * tf.stop_gradient(x))  # here

    [finding] = [f for f in explain_gradient(f, -1.0, 0.0).findings if f.kind != "absorbed"]
    assert (finding.op, finding.arguments) == ("Log", ("args[1] (y)",))


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_variables_structures_and_closures(make, either_switch):
    w = make(np.array([1.0, 0.0], "float32"))
    assert only(explain_gradient(lambda p: tf.sqrt(p["w"]), {"w": w})).op == "Sqrt"
    assert only(explain_gradient(lambda: tf.sqrt(w), w)).kind == "inf"
    assert only(explain_gradient(lambda: tf.sqrt(tf.gather(w, [1])))).op == "Sqrt"


def test_a_keras_model_points_at_the_users_line():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])

    def loss(model, x):
        return model(x)  # here

    explanation = explain_gradient(loss, model, [[1.0, np.nan]])
    assert {finding.lineno for finding in explanation.findings} == {line_of(loss)}
    assert "already holds NaN" in str(explanation)


@pytest.mark.parametrize("decorator", [tf.custom_gradient, tfgrads.custom_gradient])
def test_custom_rules_are_followed(decorator):
    @decorator
    def faulty(x):
        return x + 1, lambda g: g / x

    @decorator
    def safe_root(x):
        return tf.sqrt(x), lambda g: g

    assert only(explain_gradient(lambda x: safe_root(x) + faulty(x), 0.0)).op == "faulty"


@pytest.mark.parametrize(
    ("cut", "op", "text"),
    [
        (lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32), "Cast", "int32"),
        (tf.stop_gradient, "StopGradient", "stop_gradient"),
        (tf.round, "Round", "no gradient"),
        (lambda x: tf.one_hot(tf.argmax(x), 2), "ArgMax", "int64"),
        (lambda x: x + tf.raw_ops.IgammaGradA(a=x, x=x), "IgammaGradA", "Lookup"),
        (lambda x: tf.constant(x.numpy()) + tf.ones_like(x), None, "no path reaches the output"),
    ],
)
def test_names_the_cut(cut, op, text):
    tfgrads.disable()
    explanation = explain_gradient(lambda x, y: cut(2 * x) * y, [1.0, 2.0], 3.0)
    finding = only(explanation)
    assert (finding.kind, finding.op, finding.arguments) == ("none", op, ("args[0] (x)",))
    assert finding.filename == __file__
    assert text in str(explanation)


def test_notes_where_a_zero_absorbed():
    finding = only(explain_gradient(masked_root, [4.0, 0.0]))
    assert (finding.kind, finding.op, finding.lineno) == ("absorbed", "Sqrt", line_of(masked_root))
    finding = only(explain_gradient(norm, [0.0, 0.0]))
    assert (finding.kind, finding.op) == ("absorbed", "Mul")
    assert "upstream gradient inf" in str(finding)
    masked = lambda x: 0 * tfgrads.sqrt_with_finite_grads(x)
    assert only(explain_gradient(masked, -1.0)).op == "sqrt_with_finite_grads"


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.nn.softmax(x + tf.constant([0, -np.inf, 0])) * x,
        lambda x: tf.nn.log_softmax(tf.where([True, False, True], x, -np.inf) / 2)[0],
        lambda x: tf.reduce_logsumexp(x + tf.math.log([1.0, 0.0, 1.0])),
        lambda x: x * tf.stop_gradient(x) + tf.split(x, 3)[0],
        lambda x: tf.py_function(tf.square, [x], tf.float32),
    ],
)
def test_silent_when_all_is_well(f, either_switch):
    explanation = explain_gradient(f, [1.0, 2.0, 3.0])
    assert explanation.findings == []
    assert "No findings" in str(explanation)


def test_loaded_functions_are_one_step():
    root = tf.function(tf.sqrt).get_concrete_function(tf.TensorSpec([]))
    assert only(explain_gradient(lambda x: root(x) + x, 0.0)).kind == "inf"


def test_leaves_no_state_behind():
    def state():
        recorder = _internals.record.pywrap_tfe.TFE_Py_TapeSetRecordOperation
        callbacks = list(_internals.op_callbacks.context.context().op_callbacks)
        return tf.config.functions_run_eagerly(), recorder, callbacks, registry()

    before, traced = state(), tf.function(norm)
    explain_gradient(traced, [0.0])
    with pytest.raises(ZeroDivisionError):
        explain_gradient(lambda x: 1 / 0, 1.0)
    assert state() == before
    assert traced.experimental_get_tracing_count() == 0


def test_bad_input():
    with pytest.raises(TypeError, match="got int32"):
        explain_gradient(tf.square, tf.constant(1))
    with pytest.raises(RuntimeError, match=r"outside tf\.function"):
        tf.function(lambda x: explain_gradient(tf.square, x))(1.0)


def test_ragged_and_sparse_arguments():
    ragged = tf.ragged.constant([[1.0, 0.0], [3.0]])
    assert only(explain_gradient(tf.sqrt, ragged)).op == "Sqrt"
    assert only(explain_gradient(tf.sqrt, tf.SparseTensor([[1]], [0.0], [2]))).op == "Sqrt"
    with pytest.raises(TypeError, match="got int32"):
        explain_gradient(tf.square, tf.ragged.constant([[1], []]))


def test_a_training_step_is_examined_by_its_own_gradient_and_undone():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])

    def loss(target, y):
        return tf.sqrt(y - target)  # here

    model.compile("adam", loss)
    x, before = np.float32([[1], [2]]), model.get_weights()
    assert explain_gradient(model.train_on_batch, x, x / 2).findings == []
    finding = only(explain_gradient(lambda: model.train_on_batch(x, x)))
    assert (finding.kind, finding.op, finding.lineno) == ("inf", "Sqrt", line_of(loss))
    np.testing.assert_equal(model.get_weights(), before)
    assert "returns no tensor" in str(explain_gradient(model.predict_on_batch, x))


@pytest.mark.parametrize("count", [5, 6])
def test_five_findings_are_printed(count):
    poles = tf.math.log, tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, tf.math.ndtri, tf.math.lgamma
    f = lambda args: [pole(x) for pole, x in zip(poles, args, strict=False)]
    explanation = explain_gradient(f, [tf.zeros([]) for _ in range(count)])
    assert len(explanation.findings) == count
    assert str(explanation).count("Remedy") == 5
    assert ("1 more in .findings" in str(explanation)) == (count > 5)


@pytest.mark.parametrize("count", [3, 4])
def test_three_arguments_are_named(count):
    f = lambda args: tf.sqrt(tf.add_n(args))
    finding = only(explain_gradient(f, [tf.zeros([]) for _ in range(count)]))
    assert len(finding.arguments) == count
    assert [name in str(finding) for name in finding.arguments] == [True, True, True, False][:count]
    assert ("and 1 more" in str(finding)) == (count > 3)


@pytest.mark.parametrize(("size", "text"), [(4, "[0, 1, 2, inf]"), (5, "(5,): 0 to 3, inf>")])
def test_four_values_are_listed_and_more_are_summed_up(size, text):
    x = tf.constant([*range(size - 1), np.inf])
    assert text in str(explain_gradient(tf.nn.softmax, x))


log = tf.math.log
LIMITS = {
    "mixture": (lambda w: tf.reduce_logsumexp([log(w), 0.0]), 0, "Log", "Exp", "logsumexp(x, w"),
    "normalized": (lambda w: tf.nn.softmax([log(w), 0.0])[0], 0, "Log", "Softmax", "mixture"),
    "cross entropy": (lambda z: log(1 - tf.sigmoid(z)), 30, "Log", "Sigmoid", "log_sigmoid"),
    "classes": (lambda z: log(tf.nn.softmax([z, 0.0]))[0], -200, "Log", "Softmax", "log_softmax"),
    "softplus": (lambda x: log(1 + tf.exp(x)), 100, "Exp", "Log", "softplus"),
    "Chebyshev": (lambda c: tf.cos(2 * tf.acos(c)), 1, "Acos", "Cos", "polynomial"),
    "powers": (lambda x: x * x**0.25, 0, "Pow", "Mul", "by hand"),
}


@pytest.mark.parametrize("tool", [explain_gradient, tfgrads.audit])
@pytest.mark.parametrize("name", LIMITS)
def test_names_both_halves_of_a_zero_times_infinity(name, tool, either_switch):
    f, x, steep, flat, remedy = LIMITS[name]
    finding = only(tool(f, float(x)))
    assert (finding.kind, finding.op) == ("nan", steep)
    assert f"The slope of {flat} is 0" in finding.detail
    assert remedy in finding.remedy and "import" not in finding.remedy
