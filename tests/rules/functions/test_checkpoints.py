"""`tf.recompute_grad` gives the derivatives of the run that made its result."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tfgrads import _internals

pytestmark = pytest.mark.every_release

X = np.linspace(0.5, 1.5, 32)
REVERSE = ["reverse", "reverse graph", "graph reverse", "symbolic graph"]


def noises():
    generator, layer = tf.random.Generator.from_seed(1), keras.layers.Dropout(0.5, dtype="float64")
    seeds = keras.random.SeedGenerator(2)
    dropout = lambda x: tf.nn.dropout(x, 0.5)
    noisy, pure = modes.graph(dropout), modes.graph(lambda x: 2 * x)
    yes = lambda x: tf.reduce_sum(x) > 0
    return {
        "dropout": dropout,
        "seeded": lambda x: tf.nn.dropout(x, 0.5, seed=3),
        "twice": lambda x: dropout(dropout(x) + x),
        "generator": lambda x: x * generator.normal(x.shape, dtype=x.dtype),
        "layer": lambda x: layer(x, training=True),
        "seed generator": lambda x: x * keras.random.uniform(x.shape, dtype="float64", seed=seeds),
        "gamma": lambda x: x * tf.random.gamma(x.shape, 2, dtype=x.dtype),
        "function": noisy,
        "layer in a function": modes.graph(lambda x: layer(x, training=True)),
        "two functions": lambda x: noisy(pure(x)),
        "new function": lambda x: modes.graph(dropout)(x),
        "branch": lambda x: tf.cond(yes(x), lambda: dropout(x), lambda: x),
        "nested": lambda x: dropout(tf.recompute_grad(dropout)(x)),
    }


def less_its_slope(block, power):
    """block(x) − c xᵖ, where c is what the noise made of xᵖ. All its derivatives are 0."""

    def f(x):
        y = tf.recompute_grad(lambda x: block(x**power))(x)
        return y - tf.stop_gradient(y / x**power) * x**power

    return f


@pytest.mark.parametrize("steps", [*REVERSE, "forward", "jacobian", "reverse reverse"])
@pytest.mark.parametrize("name", list(noises()))
def test_noise_is_repeated(name, steps):
    f = modes.mix(less_its_slope(noises()[name], 3), steps)
    for _ in range(2):
        np.testing.assert_allclose(f(tf.constant(X)), 0, atol=1e-12)


@pytest.mark.parametrize("name", ["dropout", "generator", "layer"])
def test_noise_is_repeated_under_xla(name):
    f = modes.mix(less_its_slope(noises()[name], 3), "reverse xla")
    np.testing.assert_allclose(f(tf.constant(X)), 0, atol=1e-12)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
@pytest.mark.parametrize("name", ["dropout", "seeded", "generator", "layer", "function"])
def test_the_noise_is_that_of_the_plain_function(name, runner):
    def draws(wrap):
        keras.utils.set_random_seed(0)
        f = wrap(noises()[name])
        step = runner(lambda x: modes.reverse(f)(x))
        return [step(tf.constant(X)) for _ in range(3)]

    np.testing.assert_array_equal(draws(tf.recompute_grad), draws(lambda f: f))


def trained(wrap, runner):
    """Two steps of a block that is built by its first call, and what they leave behind."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]

    def block(x):
        for layer in layers:
            x = layer(x)
        return tf.tanh(x)

    class Model(keras.Model):
        def call(self, x):
            return wrap(block)(x)

    model = Model()
    model.layers_held, model.built = layers, True

    @runner
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True) ** 3)
        return tape.gradient(loss, model.trainable_variables)

    x = tf.constant(X.reshape(8, 4), tf.float32)
    return [*step(x), *step(x * x), *(v.numpy() for v in model.variables)]


@pytest.mark.skipif(not hasattr(keras, "remat"), reason="older Keras has no remat")
@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_a_keras_block_updates_its_state_once_and_stays_in_training(runner):
    for actual, expected in zip(
        *(trained(f, runner) for f in (keras.remat, lambda f: f)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_weights_that_the_first_call_draws_are_not_taken_for_noise():
    weights = []

    def block(x):
        weights.extend([] if weights else [tf.Variable(tf.random.uniform(x.shape, dtype=x.dtype))])
        return tf.nn.dropout(x * weights[0], 0.5)

    np.testing.assert_allclose(
        modes.reverse(less_its_slope(block, 2))(tf.constant(X)), 0, atol=1e-12
    )


def in_a_loop(x):
    return tf.while_loop(
        lambda i, _: i < 3, lambda i, y: (i + 1, y * x), (0, x), maximum_iterations=3
    )[1]


QUARTICS = {
    "plain": lambda x: tf.exp(4 * tf.math.log(x)),
    "function": lambda x: modes.graph(lambda y: y * y * y)(x + 0) * x,
    "custom": lambda x: tf.custom_gradient(lambda y: (y**2, lambda g: 2 * y * g))(x * x) + 0,
    "nested": lambda x: tf.recompute_grad(lambda y: (y + 0) ** 2)(x * x) + 0,
}


@pytest.mark.parametrize("steps", [*modes.FIRST_ORDER, *modes.SECOND_ORDER, "reverse " * 3])
@pytest.mark.parametrize("name", QUARTICS)
def test_every_mode(name, steps):
    expected = [4 * X**3, 12 * X**2, 24 * X][modes.order_of(steps) - 1]
    assert_close(
        modes.mix(tf.recompute_grad(QUARTICS[name]), steps)(tf.constant(X)), expected, 1e-13
    )


@pytest.mark.parametrize("steps", [*REVERSE, "reverse xla", "reverse reverse graph"])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_loops(where, steps):
    around = tf.recompute_grad(lambda x: in_a_loop(x + 0) + 0)
    inside = lambda x: tf.map_fn(tf.recompute_grad(QUARTICS["plain"]), x)
    expected = [4 * X**3, 12 * X**2][modes.order_of(steps) - 1]
    assert_close(modes.mix(locals()[where], steps)(tf.constant(X)), expected, 1e-13)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_the_transforms(runner):
    f, x = lambda x: tf.reduce_sum(tf.recompute_grad(QUARTICS["plain"])(x)), tf.constant(X)
    assert_close(runner(lambda x: tfgrads.hessian(f, x))(x), np.diag(12 * X**2), 1e-13)
    assert_close(runner(lambda x: tfgrads.hvp(f, x, x))(x), 12 * X**3, 1e-13)
    assert_close(runner(lambda x: tfgrads.laplacian(f, x))(x), np.sum(12 * X**2), 1e-13)


@pytest.mark.parametrize("steps", [*REVERSE, "forward"])
def test_keywords_closures_and_structures(steps):
    def f(x):
        def block(pair, *, scale, double=False, unused=None):
            return {"y": pair[0] * pair[1] * scale * x * (2 if double else 1), "n": tf.size(x)}

        return tf.recompute_grad(block)([x, 3 * x], scale=x, double=True)["y"]

    assert_close(modes.mix(f, steps)(tf.constant(X)), 24 * X**3, 1e-14)


@pytest.mark.parametrize("runner", [modes.eager, modes.graph])
def test_variables_count_as_they_were_read(runner):
    table, frozen = tf.Variable([1.0, 2, 3]), tf.Variable(2.0, trainable=False)

    @runner
    def step():
        with tf.GradientTape() as tape:
            tape.watch(frozen)
            y = tf.recompute_grad(lambda i: (tf.gather(table, i) * frozen) ** 2)(tf.constant([2]))
        table.assign_add([1.0, 1, 1])
        return tape.gradient(y, [table, frozen])

    rows, scale = step()
    assert (rows.indices.numpy(), rows.values.numpy(), scale.numpy()) == ([2], [24], 36)


def test_a_function_that_was_decorated_with_the_rules_off():
    with tfgrads.enabled(False):
        f = tf.recompute_grad(lambda x: x**3)
    assert modes.mix(f, "reverse reverse")(tf.constant(2.0)) == 12


def test_what_cannot_be_repeated_raises():
    x, losses = tf.constant(X), []
    with pytest.raises(RuntimeError, match="other values"):
        modes.reverse(tf.recompute_grad(lambda x: x * np.random.rand(32)))(x)
    with pytest.raises(RuntimeError, match=r"RandomUniform.*not the first time"):
        noisy = iter([tf.identity, noises()["dropout"]])
        modes.reverse(tf.recompute_grad(lambda x: next(noisy)(x)))(x)
    cached = []
    caching = lambda x: x * (cached or cached.append(x * x) or cached)[0]
    with pytest.raises(RuntimeError, match="side effect"):
        modes.reverse(tf.recompute_grad(caching))(x)
    leaking = tf.recompute_grad(lambda x: (losses.append(x * x), tf.sin(x))[1])
    assert_close(modes.reverse(leaking)(x), np.cos(X), 1e-15)
    with pytest.raises(RuntimeError, match="side effect"):
        modes.reverse(lambda x: leaking(x) + losses[-1])(x)
    actual = modes.mix(lambda x: leaking(x) + losses[-1], "reverse graph")(x)
    assert_close(actual, np.cos(X) + 2 * X, 1e-15)


def deep(x, wrap):
    """Four blocks of six layers."""
    layer = keras.layers.Dropout(0.1)

    def block(x):
        for _ in range(6):
            x = tf.sin(layer(x, training=True))
        return x

    for _ in range(4):
        x = wrap(block)(x)
    return x


def test_a_tape_holds_only_the_blocks_inputs():
    def held(wrap):
        x = tf.ones([777])
        with tf.GradientTape() as tape:
            tape.watch(x)
            made = []
            with _internals.FAST_OP.wrapped(lambda run, *op: noted(made, run(*op))):
                y = deep(x, wrap)
        alive = sum(ref() is not None and ref().shape == [777] for ref in made)
        assert tape.gradient(y, x) is not None
        return alive

    assert held(tf.recompute_grad) == 4
    assert held(lambda f: f) > 48


def noted(made, result):
    made.extend(weakref.ref(y) for y in tf.nest.flatten(result) if tf.is_tensor(y))
    return result


@pytest.mark.parametrize("body", ["ops", "function", "loop"])
def test_a_backward_function_takes_only_the_blocks_inputs(body):
    chain = lambda x: tf.sin(tf.sin(tf.sin(x)))
    looped = lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(y)), (0, x))[1]
    inner = {"ops": chain, "function": modes.graph(chain), "loop": looped}[body]
    block = tf.recompute_grad(inner)
    f, x = modes.graph(lambda x: block(block(x))), tf.constant(X)
    assert_close(modes.reverse(f)(x), modes.reverse(lambda x: chain(chain(x)))(x), 1e-14)
    handed = f.get_concrete_function(x).graph.outputs[1:]
    is_large = lambda y: y.shape == X.shape or (y.dtype == tf.variant and "While" in y.op.type)
    assert sum(map(is_large, handed)) == 2


@pytest.mark.parametrize("steps", REVERSE)
def test_only_a_selection_absorbs_through_a_checkpoint(steps):
    """The first logarithm is dropped, and the second meets a slope of 0 by accident."""
    block = tf.recompute_grad(lambda y: tf.where([False, True, True], tf.exp(y + 0), 0))
    f = lambda x: block(tf.recompute_grad(lambda y: y * 1)(tf.math.log(x)))
    actual = modes.mix(f, steps)(tf.constant([0.0, 0, 2]))
    np.testing.assert_allclose(actual, [0, np.nan, 1], 1e-6)


@pytest.mark.parametrize("steps", [*REVERSE, "reverse reverse"])
@pytest.mark.parametrize("inner", [modes.reverse, modes.forward])
def test_a_function_that_takes_a_gradient_of_its_own(inner, steps):
    f = tf.recompute_grad(lambda x: inner(lambda y: y**5)(x + 0) / 5)
    expected = [4 * X**3, 12 * X**2][modes.order_of(steps) - 1]
    assert_close(modes.mix(f, steps)(tf.constant(X)), expected, 1e-13)
