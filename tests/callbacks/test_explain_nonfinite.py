import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.explain.lines import line_of
from tests.support.process import python
from tfgrads.callbacks import ExplainNonFinite

BATCH = 4
EAGER, TRACED, COMPILED = {"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}


class Root(keras.layers.Layer):
    """Its value is finite at 0, and its gradient is not."""

    def build(self, shape):
        self.shift = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return tf.sqrt(x + self.shift - tf.stop_gradient(self.shift))  # here


def data(count=22):
    random = np.random.default_rng(0)
    return random.uniform(1, 2, (count, 3)).astype("f"), random.normal(size=(count, 1)).astype("f")


def small(*layers, optimizer="sgd", loss="mse", dtype=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1, dtype=dtype)])
    model.compile(optimizer, loss, **{**TRACED, **options})
    return model


def stateful(**options):
    layers = Root(), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2, seed=0)
    return small(*layers, optimizer=keras.optimizers.Adam(0.01), **options)


def fit(model, *arrays, **options):
    callback = ExplainNonFinite()
    options = {"batch_size": BATCH if len(arrays) > 1 else None, "shuffle": False, **options}
    model.fit(*arrays, callbacks=[callback], verbose=0, **options)
    return callback.report


def state(model):
    return [v.numpy() for v in (*model.variables, *model.optimizer.variables)]


def assert_same_state(model, other):
    for actual, expected in zip(state(model), state(other), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [
        EAGER,
        pytest.param(TRACED, marks=pytest.mark.every_release),
        COMPILED,
        {"steps_per_execution": 4},
    ],
    ids=str,
)
def test_stops_before_the_step_and_names_its_cause(options, capsys):
    x, y = data()
    x[21, 1] = 0
    model, reference = stateful(**options), stateful(**options)
    report = fit(model, x, y, epochs=2)
    reference.fit(x[:20], y[:20], batch_size=BATCH, shuffle=False, verbose=0)
    assert_same_state(model, reference)
    assert (report.epoch, report.step, report.rows, report.op) == (0, 5, [1], "Sqrt")
    assert (report.filename, report.lineno) == (__file__, line_of(Root))
    np.testing.assert_array_equal(report.batch[0], x[20:])
    assert str(report) in capsys.readouterr().out
    assert len(model.history.history["loss"]) == 1


@pytest.mark.parametrize("options", [TRACED, {"steps_per_execution": 4}], ids=str)
def test_a_healthy_run_is_unchanged(options, capsys):
    model, reference = small(**options), small(**options)
    assert fit(model, *data(), epochs=2) is None
    original = model.train_function
    reference.fit(*data(), batch_size=BATCH, shuffle=False, verbose=0, epochs=2)
    assert_same_state(model, reference)
    assert model.history.history == reference.history.history
    assert type(original) is type(reference.train_function)
    assert capsys.readouterr().out == ""


def test_a_later_epoch_of_a_pipeline_of_unknown_length():
    x, y = data(8)
    passes = iter([x, np.where(np.arange(8)[:, None] == 6, np.float32(np.nan), x)])
    specs = tf.TensorSpec([3]), tf.TensorSpec([1])
    examples = lambda: zip(next(passes, x), y, strict=True)
    pipeline = tf.data.Dataset.from_generator(examples, output_signature=specs).batch(BATCH)
    report = fit(small(), pipeline, epochs=3)
    assert (report.epoch, report.step, report.rows) == (1, 1, [2])


@pytest.mark.parametrize(
    ("part", "value", "text"),
    [(0, np.nan, "NaN in the input data: x"), (1, np.inf, "Infinity in the input data: y")],
)
def test_names_bad_data_with_its_index(part, value, text, either_switch):
    arrays = data(8)
    arrays[part][2, 0] = value
    model = small(keras.layers.BatchNormalization(), **EAGER)
    before = model.get_weights()
    report = fit(model, *arrays)
    [finding] = report.findings
    assert (report.step, report.rows, finding.kind) == (0, [2], "data")
    assert text in str(report)
    assert f"[2, 0] is {value}" in str(report)
    np.testing.assert_equal(model.get_weights(), before)
    assert model.optimizer.iterations == 0


@pytest.mark.parametrize(("count", "rest"), [(10, ""), (11, " and 1 more")])
def test_ten_rows_are_printed(count, rest):
    x, y = data(12)
    x[:count, 0] = np.nan
    report = fit(small(**EAGER), x, y, batch_size=12)
    assert report.rows == list(range(count))
    assert f"rows of the batch: {list(range(10))}{rest}." in str(report)


def test_a_normalization_that_spreads_bad_data_is_not_blamed():
    x, y = data(8)
    x[1, 2] = np.nan
    report = fit(small(keras.layers.BatchNormalization(), **EAGER), x, y)
    assert (report.rows, [finding.kind for finding in report.findings]) == ([1], ["data"])


def overflowing(target, logit):
    return tf.math.log(1 + tf.exp(target + logit))  # here


def overflowing_apart(target, logit):
    return tf.exp(target) + logit  # here


@pytest.mark.parametrize(
    ("loss", "kind", "remedy"),
    [(overflowing, "nan", "tf.math.softplus(x)"), (overflowing_apart, "loss", "log space")],
)
def test_an_infinite_loss_with_a_finite_gradient_or_not(loss, kind, remedy):
    x, y = data(8)
    y[[5, 7]] = 200
    report = fit(small(loss=loss, **EAGER), x, y)
    assert (report.step, report.rows, report.op) == (1, [1, 3], "Exp")
    assert (report.findings[0].kind, report.lineno) == (kind, line_of(loss))
    assert remedy in report.findings[0].remedy


def test_a_spoiled_variable_and_moving_averages():
    model = small(optimizer=keras.optimizers.SGD(use_ema=True), **EAGER)
    model.weights[1].assign([np.nan])
    before = model.get_weights()
    assert fit(model, *data(8)).findings[0].kind == "variable"
    np.testing.assert_equal(model.get_weights(), before)


def test_a_loss_scalers_skipped_step_is_no_fault():
    def scaled():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**17)
        return small(Root(), optimizer=optimizer, dtype="mixed_float16")

    x, y = data()
    model, reference = scaled(), scaled()
    assert fit(model, x, y) is None
    reference.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    assert_same_state(model, reference)
    assert 0 < model.optimizer.iterations.numpy() < 6
    x[2, 0] = 0
    report = fit(model, x, y)
    assert (report.step, report.rows, report.op) == (0, [2], "Sqrt")
    assert_same_state(model, reference)


@pytest.mark.parametrize("options", [EAGER, TRACED], ids=str)
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_loss_scaler_that_is_not_built_yet(options, is_faulty):
    def scaled():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**17)
        model = keras.Sequential([Root(), keras.layers.Dense(1, dtype="mixed_float16")])
        keras.utils.set_random_seed(0)
        model.compile(optimizer, "mse", **options)
        model.layers[1].kernel_initializer = keras.initializers.Ones()
        assert not optimizer.built
        return model

    x, y = data()
    model, reference = scaled(), scaled()
    if is_faulty:
        x[2, 0] = 0
        report = fit(model, x, y)
        assert (report.step, report.rows, report.op) == (0, [2], "Sqrt")
        assert model.optimizer.dynamic_scale.numpy() == 2.0**17
        return
    assert fit(model, x, y) is None
    reference.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    assert_same_state(model, reference)
    assert model.optimizer.dynamic_scale.numpy() < 2.0**17


class Masked(keras.layers.Layer):
    """A softmax of logits with −∞ among them, which an inner tape differentiates too."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        masked = lambda y: y + tf.constant([0, 0, -np.inf])
        if self.inner == "remat":
            # The weight stays outside, since stock may read it again after it has been updated.
            return tf.nn.softmax(keras.remat(masked)(x * self.scale))
        with tf.GradientTape() as tape:
            logits = masked(x * self.scale)
        return tf.nn.softmax(logits) + tape.gradient(logits, self.scale) / 100


@pytest.mark.parametrize("options", [EAGER, TRACED], ids=str)
@pytest.mark.parametrize("inner", ["remat", "tape"])
def test_an_inner_tapes_target_is_no_loss(inner, options, either_switch):
    if inner == "remat" and not hasattr(keras, "remat"):
        pytest.skip("This Keras has no remat")
    x, y = data(8)
    model, reference = (small(Root(), Masked(inner), **options) for _ in range(2))
    assert fit(model, x, y) is None
    reference.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0)
    assert_same_state(model, reference)
    x[6, 0] = 0
    report = fit(model, x, y)
    assert (report.step, report.rows, report.op) == (1, [2], "Sqrt")


def test_a_step_of_ones_own_with_two_updates():
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = tf.Variable(1.0), tf.Variable(1.0)

        def call(self, x):
            return x

        def train_step(self, x):
            with tf.GradientTape(persistent=True) as tape:
                healthy = self.first**2
                loss = tf.reduce_sum(tf.math.log(self.second * x))  # here
            self.first.assign_sub(0.25 * tape.gradient(healthy, self.first))
            self.second.assign_sub(0.01 * tape.gradient(loss, self.second))
            return {"healthy": healthy}

    model = Twice()
    model.compile(**TRACED)
    report = fit(model, np.float32([1, 1, 1, 1, 1, 1, -1, 1]), batch_size=BATCH)
    assert (report.step, report.rows, report.op, report.lineno) == (1, [2], "Log", line_of(Twice))
    assert model.first.numpy() == 0.5


def test_a_fault_that_only_xla_makes():
    tfgrads.disable()
    masked = lambda y, z: tf.where(y > 0, tf.sqrt(y * tf.exp(z)), 0.0)
    report = fit(small(loss=masked, **COMPILED), *data(4))
    assert report.op == "Sqrt"
    assert "under jit_compile" in str(report)


def test_a_label_out_of_range_which_xla_makes_nan():
    x, labels = data(8)[0], np.array([0, 0, 0, 0, 0, 0, 3, 0])
    model = keras.Sequential([keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **COMPILED)
    report = fit(model, x, labels)
    assert (report.step, report.rows, report.findings[0].kind) == (1, [2], "error")
    assert report.op == "SparseSoftmaxCrossEntropyWithLogits"
    assert model.optimizer.iterations.numpy() == 1
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_a_finite_gradient_whose_sum_overflows_is_no_fault():
    model = small(loss=lambda _, z: 1e38 * z, optimizer=keras.optimizers.SGD(0.0))
    model.set_weights([np.zeros((3, 1)), np.zeros(1)])
    assert fit(model, *data(8)) is None
    assert model.optimizer.iterations.numpy() == 2


@pytest.mark.parametrize(
    "options", [{"gradient_accumulation_steps": 2}, {"use_ema": True, "clipnorm": 1.0}], ids=str
)
def test_sparse_updates_and_a_layer_that_writes_its_weights(options):
    def model():
        keras.utils.set_random_seed(0)
        normalized = keras.layers.SpectralNormalization(keras.layers.Dense(1))
        layers = keras.layers.Embedding(5, 2), keras.layers.Flatten(), normalized
        made = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
        made.compile(keras.optimizers.Adam(0.1, **options), "mse", **TRACED)
        return made

    x, y = np.arange(32).reshape(16, 2) % 5, data(16)[1]
    y[13] = np.nan
    guarded, reference = model(), model()
    assert fit(guarded, x, y).step == 3
    for start in range(0, 12, BATCH):
        reference.train_on_batch(x[start : start + BATCH], y[start : start + BATCH])
    assert_same_state(guarded, reference)
    assert "apply" not in vars(guarded.optimizer)


REPLICAS = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from tests.callbacks.test_explain_nonfinite import *
x, y = data(8)
x[7, 0] = 0
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    model = stateful()
report = fit(model, x, y)
assert (report.step, report.rows, report.op) == (1, [3], "Sqrt"), report
assert model.optimizer.iterations.numpy() == 1
assert all(np.isfinite(part).all() for v in model.weights for part in v.value.values)
with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
    model = small(Root())
assert fit(model, x, y).rows == [3]
losses = []
for callbacks in ([], [ExplainNonFinite()]):
    with strategy.scope():
        model = small()
    history = model.fit(*data(8), BATCH, 2, 0, callbacks, shuffle=False)
    losses.append(history.history["loss"])
np.testing.assert_allclose(*losses, rtol=1e-6)
"""


@pytest.mark.slow
def test_replicas():
    python("-c", REPLICAS)
