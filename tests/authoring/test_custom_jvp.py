import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.support import modes
from tfgrads import custom_jvp, hessian, jvp, value_and_gradient

X, Y = np.array([0.3, -0.4]), np.array([0.5, 0.2])


@custom_jvp
def exponential(x, y, *, rate=2):
    return tf.stop_gradient(tf.exp(rate * x + 3 * y))


@exponential.defjvp
def exponential_jvp(primals, tangents):
    (x, y, rate), (dx, dy, _) = primals, tangents
    out = exponential(y=y, x=x, rate=rate)
    return out, out * (rate * dx + 3 * dy)


@pytest.mark.parametrize(
    "steps", [s for s in modes.FIRST_ORDER + modes.SECOND_ORDER if s != "jacobian reverse"]
)
def test_rule_holds_in_every_mix_of_modes(steps):
    actual = modes.mix(exponential, steps, [0, 1])(tf.constant(X), tf.constant(Y))
    assert_allclose(actual, (2 if steps in modes.FIRST_ORDER else 6) * np.exp(2 * X + 3 * Y), 1e-13)


def test_transforms_follow_the_rule(either_switch):
    assert_allclose(jvp(exponential, (0.0, 0.0), (1.0, 1.0)), [1, 5])
    assert_allclose(hessian(lambda v: exponential(v[0], v[1]), [0.0, 0.0]), [[4, 6], [6, 9]])


def test_saved_model(tmp_path):
    args = tf.constant(X), tf.constant(Y)
    loaded = modes.saved_and_loaded(exponential, args, tmp_path)
    assert_allclose(modes.reverse(loaded, 1)(*args), 3 * np.exp(2 * X + 3 * Y), 1e-13)


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
@pytest.mark.parametrize("steps", ["reverse", "forward", "graph reverse"])
def test_structures_and_variables(make, steps):
    w, passed = make(3.0), make(2.0)
    f = custom_jvp(lambda p: {"y": w * p["a"], "count": tf.size(p["a"])})
    f.defjvp(lambda p, t: (f(*p), {"y": 10 * t[0]["a"], "count": None}))
    assert modes.mix(lambda a: f({"a": a})["y"], steps)(tf.constant(2.0)) == 10
    assert_allclose(value_and_gradient(lambda: f({"a": passed})["y"], passed, w)[1], [10, 2])


@pytest.mark.parametrize("steps", ["reverse", "forward", "forward forward"])
def test_rule_may_use_a_tape(steps):
    f = custom_jvp(lambda x: tf.stop_gradient(tf.exp(x)))
    f.defjvp(lambda primals, tangents: jvp(tf.exp, primals, tangents))
    assert_allclose(modes.mix(f, steps)(tf.constant(X)), np.exp(X), 1e-13)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (None, ValueError, r"call f.defjvp\(rule\) first"),
        (lambda p, t: t[0], TypeError, "rule of f must return a pair"),
        (lambda p, t: (p, t + t), ValueError, "returned 2 tangents"),
        (lambda p, t: (p, t[0][0]), ValueError, r"of f gives for its output has shape \(\)"),
        (lambda p, t: (p, p[0]), ValueError, "must be linear in the tangent"),
    ],
)
def test_bad_rules(rule, error, message):
    @custom_jvp
    def f(x):
        return x

    if rule:
        f.defjvp(rule)
    with pytest.raises(error, match=message):
        modes.reverse(f)(tf.constant(X))


def test_body_and_rule_read_variables_inside_a_conditional():
    w = tf.Variable(3.0)
    scaled = custom_jvp(lambda x: x * w)
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), 2 * w * tangents[0]))
    f = modes.graph(lambda x: tf.cond(x > 0, lambda: scaled(x), lambda: x))
    x = tf.constant(0.5)
    assert_allclose(value_and_gradient(lambda: f(x), x, w)[1], [6, 0.5])
