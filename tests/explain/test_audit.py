import random
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.explain.lines import line_of
from tests.support.registry import registry
from tfgrads import _internals, audit

log = tf.math.log


def ours(report):
    """The findings that the rules do not mend."""
    return [finding for finding in report.findings if not finding.kind.startswith("stock")]


def masked_log(x):
    logarithm = log(x)  # here
    return tf.where(x > 0, x * logarithm, 0.0)


def steep_then_flat(x):
    return tf.sqrt(tf.cos(x) * x * x)  # here


def remainder(x):
    return x + tf.raw_ops.NextAfter(x1=x, x2=x) * tf.raw_ops.TruncateMod(x=x, y=2.0)  # here


def tridiagonal_eigenvalue(x):
    return tf.linalg.eigh_tridiagonal(x, x[1:] / 4)[1]  # here


def tridiagonal_eigenvector(x):
    return tf.linalg.eigh_tridiagonal(x, x[1:] / 4, eigvals_only=False)[1][0, 0] ** 2  # here


def mixture(w):
    logarithms = log(w)  # here
    return tf.reduce_logsumexp(logarithms + log(tf.constant([3, 1], w.dtype)))


def dropping_log(w):
    return tf.where(w == 0, tf.cast(-np.inf, w.dtype), log(w))


def guarded_mixture(w):
    logarithms = tf.where(w == 0, tf.cast(-np.inf, w.dtype), log(w))  # here
    return tf.reduce_logsumexp(logarithms + log(tf.constant([3, 1], w.dtype)))


def sinc(x):
    quotient = tf.sin(x) / x  # here
    return tf.where(x == 0, tf.ones_like(x), quotient)


def guarded_sinc(x):
    at_zero = x == 0  # here
    safe = tf.where(at_zero, tf.ones_like(x), x)
    return tf.where(at_zero, tf.ones_like(x), tf.sin(safe) / safe)


def matern(x):
    r = 3**0.5 * tf.sqrt(tf.reduce_sum(x * x))  # here
    return (1 + r) * tf.exp(-r)


def floored_matern(x):
    squared = tf.maximum(x * x, 1e-30)  # here
    r = 3**0.5 * tf.sqrt(squared)
    return (1 + r) * tf.exp(-r)


def whitening(a):
    w, v = tf.linalg.eigh(a)  # here
    return v * tf.math.rsqrt(w) @ tf.transpose(v) * tf.constant([[1, 2], [3, 4]], a.dtype)


def shrinking(a):
    s, u, v = tf.linalg.svd(a)  # here
    return u * s**2 @ tf.transpose(v) * tf.constant([[1, 2], [3, 4]], a.dtype)


def clipped_entropy(x):
    p = tf.sigmoid(x)  # here
    return log(1 - p + 1e-7)


def overflowing(x):
    growth = tf.exp(x)  # here
    return log(1 + growth)


def in_python(x):
    return tf.py_function(lambda x: x**3, [x], x.dtype) + x**2  # here


def hot(x):
    return x + tf.one_hot(1, 3, on_value=x)  # here


def through_numpy(x):
    return x + tf.numpy_function(np.sin, [x], x.dtype)  # here


def curved(x):
    return x**1.5  # here


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("f", "x", "kind", "op", "text"),
    [
        (masked_log, [0.0, 0.5], "stock nan", "Log", "Stock gives nan and tfgrads 0,"),
        (steep_then_flat, 0.0, "stock nan", "Sqrt", "the rule of Mul"),
        (remainder, 3.0, "stock raises", "TruncateMod", "LookupError"),
    ],
)
def test_names_where_stock_differs(f, x, kind, op, text, either_switch):
    rules = registry(_internals.registered_function)
    report = audit(f, tf.constant(x))
    [finding] = report.findings
    assert (finding.kind, finding.op) == (kind, op)
    assert (finding.filename, finding.lineno) == (__file__, line_of(f))
    assert text in str(report)
    assert ("import tfgrads.register" in finding.remedy) != either_switch
    assert tfgrads.is_enabled() == either_switch
    assert registry(_internals.registered_function) == rules


@pytest.fixture
def stock_rule(monkeypatch):
    """Give stock a rule with a known fault, whichever faults this release has."""
    tfgrads.disable()

    def replace(op, rule):
        entries = _internals.gradient_entries()
        monkeypatch.setitem(entries, op, {**entries[op], "type": rule})

    return replace


def two_sines(x, y):
    first = tf.sin(x)
    return first + 3 * tf.sin(y) + y


def test_sizes_each_line_by_its_own_effect(stock_rule):
    stock_rule("Sin", lambda op, g: 2 * g * tf.cos(op.inputs[0]))
    found = {f.arguments: f for f in audit(two_sines, 0.0, 0.0).findings}
    assert {f.kind for f in found.values()} == {"stock wrong"}
    assert found["args[0] (x)",].effect == pytest.approx(1 / 2)
    assert found["args[1] (y)",].effect == pytest.approx(3 / 7)
    assert "Stock gives 7 and tfgrads 4" in found["args[1] (y)",].detail


def test_a_missing_path(stock_rule):
    stock_rule("Sin", None)
    report = audit(two_sines, 0.0, 0.0)
    assert [f.kind for f in report.findings] == ["stock none"] * 2
    assert "Stock gives None and tfgrads 1" in str(report)
    assert "Stock gives 1 and tfgrads 4" in str(report)


def test_a_fault_of_second_order_shows_at_that_order_or_under_an_inner_gradient(stock_rule):
    stock_rule("Sin", lambda op, g: g * tf.cos(tf.stop_gradient(op.inputs[0])))

    def f(x):
        return x * tf.sin(x)  # here

    assert audit(f, 1.0).findings == []
    [second] = audit(f, 1.0, order=2).findings
    [inner] = audit(lambda x: tfgrads.value_and_gradient(f, x)[1], 1.0).findings
    assert (second.op, second.order, second.lineno) == ("Sin", 2, line_of(f))
    assert (inner.op, inner.order, inner.lineno) == ("Sin", 1, line_of(f))


MISSED = pytest.mark.xfail(raises=AssertionError, strict=True, reason="only three are followed")


@pytest.mark.parametrize("depth", [3, pytest.param(4, marks=MISSED)])
def test_a_fault_shows_under_many_inner_gradients(depth, stock_rule):
    def truncated(op, g):
        """The cosine's series, so that sin's derivatives are right up to order `depth`."""
        at = tf.stop_gradient(op.inputs[0])
        term, total = g, 0
        for k in range(depth):
            total += term * tf.cos(at + k * np.pi / 2)
            term *= (op.inputs[0] - at) / (k + 1)
        return total

    stock_rule("Sin", truncated)
    f = tf.sin
    for _ in range(depth):
        f = lambda x, f=f: tfgrads.value_and_gradient(f, x)[1]
    assert [(found.op, found.order) for found in audit(f, 1.0).findings] == [("Sin", 1)]


@pytest.mark.parametrize("count", [3, 4])
def test_at_most_three_ops_are_blamed_for_a_limit(count):
    quotients = [  # Findings on one line would be merged.
        lambda x: x * x / x,
        lambda x: 2 * x * x / x,
        lambda x: 3 * x * x / x,
        lambda x: 4 * x * x / x,
    ]
    f = lambda x: sum(tf.where(x == 0, 0.0, each(x)) for each in quotients[:count])
    found = ours(audit(f, tf.constant(0.0)))
    assert [(finding.kind, finding.op) for finding in found] == [("absorbed", "RealDiv")] * 3


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(
    ("f", "x", "order", "kind", "op", "limit"),
    [
        (guarded_mixture, [0, 1], 1, "absorbed", "Log", 3),
        (sinc, 0, 2, "absorbed", "RealDiv", -1 / 3),
        (guarded_sinc, 0, 2, "absorbed", "Equal", -1 / 3),
        (floored_matern, 0, 2, "absorbed", "Maximum", -3),
        (whitening, np.eye(2), 1, "tied", "SelfAdjointEigV2", None),
        (shrinking, np.eye(2), 1, "tied", "Svd", None),
    ],
)
def test_flags_limits_and_ties(f, x, order, kind, op, limit, dtype):
    x = tf.constant(x, dtype)
    [finding] = ours(audit(f, x, order=order))
    assert (finding.kind, finding.op, finding.order) == (kind, op, order)
    assert finding.lineno == line_of(f)
    assert finding.effect > 0.1
    if limit is not None:
        assert float(finding.detail.split()[-1].rstrip(".")) == pytest.approx(limit, 0.1)
    if order > 1:
        assert ours(audit(f, x)) == []


@pytest.mark.parametrize(
    ("f", "x", "order", "limit"),
    [
        (lambda w: tf.reduce_logsumexp(dropping_log(w) + log([1e-3, 1])), [0.0, 1], 1, 1e-3),
        (
            lambda w: tf.exp(dropping_log(tf.stack([w[0], 1 - w[0] - w[1]]))) * [5, 1],
            [0.0, 1.0],
            1,
            4,
        ),
        (lambda x: tf.math.divide_no_nan(1 - tf.cos(x), x), 0.0, 1, 0.5),
        (lambda x: sinc(300 * x), 0.0, 2, -30000),
        (lambda x: sinc(x / 10), 0.0, 2, -1 / 300),
    ],
)
def test_finds_limits_that_are_small_cornered_or_on_another_scale(f, x, order, limit):
    [finding] = ours(audit(f, tf.constant(x), order=order))
    assert (finding.kind, finding.order) == ("absorbed", order)
    assert float(finding.detail.split()[-1].rstrip(".")) == pytest.approx(limit, 0.25)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.where(x == 0, tf.zeros_like(x), x * log(x)),
        lambda x: tf.exp(-((1000 * x) ** 2)),
        lambda x: tf.where(x == 0, 1 - (1000 * x) ** 2 / 6, tf.sin(1000 * x) / (1000 * x)),
        lambda x: tf.where(x == 0, 1 - (x / 100) ** 2 / 6, tf.sin(x / 100) / (x / 100)),
    ],
)
def test_a_chosen_value_a_narrow_peak_and_a_right_series_are_no_limits(f, dtype):
    assert ours(audit(f, tf.constant(0, dtype), order=2)) == []


@pytest.mark.parametrize("seed", [0, 1])
def test_many_kinks_do_not_add_up_to_a_limit(seed):
    random = np.random.default_rng(seed)
    x, w, v = (random.normal(size=s).astype("f") / 4 for s in [(48, 8), (8, 64), (64, 64)])
    x[32:] = 0

    def loss(w, b, v):
        hidden = tf.maximum(x @ w + b, 0.0) @ v
        return tf.reduce_sum((tf.where(hidden > 0, hidden, 0.1 * hidden) - 1) ** 2)

    assert audit(loss, w, tf.zeros(64), v, order=2).findings == []


@pytest.mark.parametrize(
    "wrapped",
    [tf.recompute_grad, lambda f: lambda x: tf.vectorized_map(f, x)],
    ids=["own", "traced"],
)
def test_sees_stock_differ_inside_a_call(wrapped, either_switch):
    report = audit(wrapped(lambda x: tf.sqrt(x * x)), tf.constant([0.0, 1.0]))
    assert [finding.kind for finding in report.findings] == ["stock nan"]


@pytest.mark.parametrize(
    ("f", "x", "order", "kind", "op"),
    [
        (clipped_entropy, [1.0, 20.0], 1, "saturated", "Sigmoid"),
        (overflowing, 100.0, 1, "nan", "Exp"),
        (mixture, [0.0, 1.0], 1, "nan", "Log"),
        (matern, 0.0, 2, "nan", "Sqrt"),
        (through_numpy, 1.0, 1, "none", "PyFunc"),
        (curved, 0.0, 2, "inf", "Pow"),
    ],
)
def test_flags_what_no_rule_mends(f, x, order, kind, op, either_switch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        [finding] = ours(audit(f, tf.constant(x), order=order))
    assert (finding.kind, finding.op, finding.order) == (kind, op, order)
    assert finding.lineno == line_of(f)


@pytest.mark.parametrize(
    ("f", "x", "order", "kind", "op"),
    [
        (hot, 1.0, 1, "stock none", "OneHot"),
        (in_python, 2.0, 2, "stock wrong", "EagerPyFunc"),
        (tridiagonal_eigenvalue, [1.0, 2.0, 4.0], 1, "stock wrong", "tf.linalg.eigh_tridiagonal"),
        (tridiagonal_eigenvector, [1.0, 2.0, 4.0], 1, "stock wrong", "tf.linalg.eigh_tridiagonal"),
    ],
)
def test_flags_what_only_the_forward_pass_can_mend(f, x, order, kind, op, either_switch):
    [finding] = [
        found for found in audit(f, tf.constant(x), order=order).findings if found.op == op
    ]
    assert (finding.kind, finding.order, finding.lineno) == (kind, order, line_of(f))


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (masked_log, [0.0, 0.5, -1.0]),
        (lambda x: tf.nn.relu(x) + tf.abs(x) + tf.maximum(x, 0.0) ** 2, [0.0, 1.0]),
        (lambda x: tf.sqrt(tf.nn.relu(x)), [-1.0, 1.0]),
        (lambda x: tf.reduce_sum(log(tf.linalg.eigvalsh(x))), np.eye(2)),
    ],
)
def test_selections_kinks_and_symmetric_losses_are_no_limits(f, x):
    assert ours(audit(f, tf.constant(x))) == []


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tf.nn.softmax(x + tf.constant([0, -np.inf, 0])) * x,
        lambda x: tf.reduce_logsumexp(tf.where([True, False, True], x, -np.inf)),
        lambda x: tfgrads.logsumexp([1.0, 2.0, 3.0], x),
        lambda x: tf.tanh(10 * x),
        lambda x: x + tf.round(x) + tf.stop_gradient(x),
        lambda x: x * tf.linalg.eigh_tridiagonal([1.0, 2.0, 4.0], [0.5, 0.3]),
        lambda x: x * tf.stop_gradient(tf.linalg.eigh_tridiagonal(x, x[1:])),
        lambda x: log(tf.where(x > 0, x, 1.0)),
        lambda x: tf.py_function(tf.square, [x], tf.float32),
    ],
)
def test_quiet_when_all_is_well(f):
    report = audit(f, tf.constant([0.0, 1.0, 2.0]))
    assert (report.findings, report.notes) == ([], ())
    assert str(report).startswith("No findings")


def mlp(x):
    x = keras.layers.BatchNormalization()(keras.layers.Dense(16)(keras.layers.Flatten()(x)))
    return keras.layers.Dropout(0.2)(keras.layers.Dense(16, "tanh")(keras.layers.ReLU()(x)))


def cnn(x):
    x = keras.layers.Conv2D(4, 3, padding="same", activation="relu")(x[..., None])
    return keras.layers.Flatten()(keras.layers.MaxPool2D()(x))


def transformer(x):
    attended = keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization()(x + attended)
    return keras.layers.GlobalAveragePooling1D()(keras.layers.Dense(8, "gelu")(x))


@pytest.mark.parametrize("body", [mlp, cnn, transformer])
def test_healthy_models_have_no_findings_and_are_left_alone(body):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 8))
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(body(inputs)))
    x, labels = np.random.default_rng(0).normal(size=(4, 6, 8)).astype("f"), np.arange(4) % 3
    x[:, :3] = 0  # Padding puts units exactly on their kinks.
    before = [v.numpy() for v in model.variables]
    loss = lambda: keras.losses.SparseCategoricalCrossentropy()(labels, model(x, training=True))
    report = audit(loss, model)
    assert (report.findings, report.notes) == ([], ())
    np.testing.assert_equal([v.numpy() for v in model.variables], before)


@pytest.mark.every_release
def test_sees_through_noise_and_leaves_random_state_alone():
    def draws(is_audited):
        keras.utils.set_random_seed(1)
        generator, calls = tf.random.Generator.from_seed(1), tf.Variable(0)

        def noise():
            ours = tf.random.normal([2]) + tf.random.uniform([2], seed=3) + generator.normal([2])
            return ours + np.random.rand() + random.random() + float(calls.assign_add(1))

        if is_audited:
            report = audit(
                lambda w: tf.reduce_logsumexp(dropping_log(w) + noise() / 9), tf.constant([0.0, 1])
            )
            assert [finding.kind for finding in ours(report)] == ["absorbed"]
        return noise()

    np.testing.assert_array_equal(draws(True), draws(False))


def test_takes_what_value_and_gradient_takes():
    w = tf.Variable([0.0, 1.0])
    reports = [
        audit(lambda: mixture(w), w),
        audit(lambda: mixture(w), [w]),
        audit(lambda: mixture(w)),
        audit(lambda w, scale: scale * mixture(w), [w, 2.0]),
        audit(lambda *, p: (mixture(p["w"]), "aux"), p={"w": w.numpy()}, has_aux=True),
        audit(tf.function(mixture, jit_compile=True), w, output_gradients=2.0, unconnected="zero"),
    ]
    assert [[finding.op for finding in ours(report)] for report in reports] == [["Log"]] * 6
    np.testing.assert_array_equal(w, [0, 1])


def test_says_what_it_could_not_examine():
    w = tf.constant([0.0, 1.0])
    assert "closes over args[0]" in str(audit(lambda: mixture(w), w))
    concrete = tf.function(tf.square).get_concrete_function(w)
    assert "cannot be seen" in str(audit(lambda x: concrete(x), w))


def test_bad_input():
    with pytest.raises(ValueError, match="order must be"):
        audit(tf.sin, 1.0, order=0)
    with pytest.raises(TypeError, match="got int32"):
        audit(tf.square, tf.constant(1))
    with pytest.raises(TypeError, match="must be callable"):
        audit(1.0, 1.0)
    with pytest.raises(RuntimeError, match=r"outside tf\.function"):
        tf.function(lambda x: audit(tf.square, x))(1.0)
    with pytest.raises(ZeroDivisionError):
        audit(lambda x: 1 / 0, 1.0)
    assert tfgrads.is_enabled()
    assert not tf.config.functions_run_eagerly()


def numpy_inside(x):
    return x**2 + tf.py_function(lambda x: x.numpy() ** 3, [x], x.dtype)  # here


def cube_with_slope_by(call):
    @tf.custom_gradient
    def cube(x):
        return x**3, lambda g: g * call(lambda x: 3 * np.asarray(x) ** 2, [x], x.dtype)

    return lambda x: x**2 + cube(x)


def test_a_py_function_that_leaves_tensorflow(either_switch):
    [finding] = ours(audit(numpy_inside, 2.0))
    assert (finding.kind, finding.op, finding.order) == ("none", "EagerPyFunc", 1)
    assert finding.lineno == line_of(numpy_inside)


@pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function])
def test_a_second_derivative_that_python_drops(call, either_switch):
    assert not audit(cube_with_slope_by(call), 2.0).findings
    [finding] = ours(audit(cube_with_slope_by(call), 2.0, order=2))
    assert (finding.kind, finding.op, finding.order) == ("none", "cube", 2)


def decay(k):
    rate = lambda t, y: -tf.sqrt(k * k) * y
    return tfgrads.odeint(rate, 1.0, [0.0, 2.0])[-1]  # here


def test_a_solver_is_named_by_the_users_line():
    assert not audit(decay, 0.5).findings
    [finding] = audit(decay, 0.0).findings
    assert (finding.kind, finding.op) == ("stock nan", "odeint")
    assert (finding.filename, finding.lineno) == (__file__, line_of(decay))
    [finding] = audit(lambda start: tfgrads.implicit(lambda x: x - 1, start), 1.0).findings
    assert (finding.kind, finding.op) == ("none", "implicit")
