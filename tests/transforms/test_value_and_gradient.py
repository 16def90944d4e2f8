import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from tests.support import modes
from tfgrads import value_and_gradient


def product(a, b):
    return a * b * b


def plain(structure):
    return tf.nest.map_structure(lambda x: x if x is None else np.array(x).tolist(), structure)


@pytest.mark.parametrize(
    "run", [lambda f: f, modes.graph, modes.xla, modes.unranked, modes.session]
)
def test_one_tensor_passed_twice_gets_two_gradients(run, either_switch):
    assert plain(run(lambda x: value_and_gradient(product, x, x))(tf.constant(3.0))) == (
        27,
        (9, 18),
    )


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((2.0, 3), {}, (18, (9, 12))),
        (([2.0, 3.0],), {}, (18, [9, 12])),
        (((2.0, 3.0),), {}, (18, (9, 12))),
        ((2.0,), {"b": 3.0}, (18, 9, {"b": 12})),
        ((), {"b": 3.0, "a": 2.0}, (18, {"a": 9, "b": 12})),
        ((2.0, 3.0), {"output_gradients": 2.0}, (18, (18, 24))),
        ((2.0, 3.0), {"use_gradient_tape": True, "name": "named"}, (18, (9, 12))),
    ],
)
def test_calling_conventions(args, kwargs, expected):
    assert plain(value_and_gradient(product, *args, **kwargs)) == expected


def test_lone_argument():
    assert plain(value_and_gradient(tf.square, [3.0])) == (9, [6])
    whole = value_and_gradient(tf.square, [1.0, 2.0], auto_unpack_single_arg=False)
    assert plain(whole) == ([1, 4], [2, 4])
    assert value_and_gradient(tf.square, np.ones(2))[1].dtype == tf.float64


def test_nested_arguments_and_weighted_outputs():
    Pair = collections.namedtuple("Pair", "a b")
    f = lambda x: {"p": product(*x["pair"]), "q": x["c"]}
    x = {"pair": Pair(2.0, 3.0), "c": 5.0}
    _, gradient = value_and_gradient(f, x, output_gradients={"p": 1.0, "q": 7.0})
    assert plain(gradient) == {"pair": Pair(9, 12), "c": 7}


def test_aux_is_returned_and_not_differentiated():
    result = value_and_gradient(lambda x: (x * x, {"cube": x**3, "tag": "t"}), 3.0, has_aux=True)
    assert plain(result) == ((9, {"cube": 27, "tag": "t"}), 6)


@pytest.mark.parametrize("make", [tf.constant, tf.Variable, keras.Variable])
def test_closure_counts_only_without_parameters(make):
    x = make(3.0)
    assert plain(value_and_gradient(lambda: x * x, x)) == (9, 6)
    assert plain(value_and_gradient(lambda a: a * x, x)) == (9, 3)
    assert plain(tf.function(lambda: value_and_gradient(lambda: x * x, x))()) == (9, 6)


def test_nested_calls_keep_their_perturbations_apart():
    outer = lambda x: x * value_and_gradient(lambda y: x + y, x)[1]
    assert plain(value_and_gradient(outer, 1.0)) == (1, 1)


def test_modules_and_layers_stand_for_their_variables():
    module = tf.Module()
    module.w, module.frozen = tf.Variable(2.0), tf.Variable(5.0, trainable=False)
    assert plain(value_and_gradient(lambda m, x: m.w * m.frozen * x, module, 3.0)) == (
        30,
        ((15,), 10),
    )
    layer = keras.layers.Dense(1)
    layer.build((1, 2))
    _, (kernel, bias) = value_and_gradient(lambda m: m(np.array([[3.0, 4.0]])), layer)
    assert plain([kernel, bias]) == [[[3], [4]], [1]]


def test_unconnected_arguments():
    assert plain(value_and_gradient(lambda a, b: a, 1.0, 2.0)) == (1, (1, None))
    assert plain(value_and_gradient(lambda a, b: a, 1.0, 2.0, unconnected="zero")) == (1, (1, 0))


def test_sparse_gradient_stays_sparse():
    _, gradient = value_and_gradient(lambda t: tf.gather(t, [1]), tf.Variable(tf.ones([3, 2])))
    assert isinstance(gradient, tf.IndexedSlices)
    assert_allclose(tf.convert_to_tensor(gradient), [[0, 0], [1, 1], [0, 0]])


def test_autograph_reaches_the_function():
    def branching(x):
        if x > 0:
            return x * x
        return -x

    assert plain(tf.function(lambda x: value_and_gradient(branching, x))(tf.constant(3.0))) == (
        9,
        6,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: value_and_gradient(tf.square), ValueError, "at least one argument"),
        (lambda: value_and_gradient(1.0, 1.0), TypeError, "f must be callable"),
        (lambda: value_and_gradient(tf.square, object()), TypeError, r"args\[0\] must be"),
        (lambda: value_and_gradient(tf.square, 1.0, has_aux=True), TypeError, "a pair"),
        (lambda: value_and_gradient(tf.square, 1.0, unconnected="0"), ValueError, "unconnected"),
        (
            lambda: value_and_gradient(tf.square, tf.ones(2), output_gradients=tf.ones(3)),
            ValueError,
            "output_gradients has shape",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "f", [lambda x: tf.reduce_sum(x**2), tf.function(lambda x: x**2), tf.square]
)
def test_a_list_that_f_cannot_take_unpacked_is_passed_whole(f):
    assert value_and_gradient(f, [1.0, 3.0])[1].numpy().tolist() == [2, 6]


def test_what_is_unpacked_and_what_is_not():
    a, b = tf.constant(1.0), tf.constant(3.0)
    assert list(map(float, value_and_gradient(lambda x: x[0] * x[1], (a, b))[1])) == [3, 1]
    assert list(map(float, value_and_gradient(lambda x, axis=0: x * axis, [a, b])[1])) == [3, 1]
    assert value_and_gradient(tf.reduce_prod, [1.0, 3.0])[1].numpy().tolist() == [3, 1]
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'z'"):
        value_and_gradient(lambda x, y, z: x, [a, b])
