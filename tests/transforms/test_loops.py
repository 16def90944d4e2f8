"""Every transform through every kind of control flow, against the same steps taken one by one."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.loops import DIRECTION, EXAMPLES, POINT, PROGRAMS, WEIGHT, expected, total

V = tf.constant(DIRECTION)


def per_example(f, _):
    return tfgrads.per_example_gradients(total(f), WEIGHT, tf.constant(EXAMPLES))


def trained(bend):
    """The gradient in the weight of a second derivative along V."""

    def gradient(f, x):
        with tf.GradientTape() as tape:
            y = bend(total(f), x)
        return modes.dense(tape.gradient(y, WEIGHT), WEIGHT)

    return gradient


# Each transform of a function at a point, and its value from the references of a program.
TRANSFORMS = {
    "jacobian": (tfgrads.jacobian, lambda known: known("jacobian")),
    "jvp": (lambda f, x: tfgrads.jvp(f, [x], [V])[1], lambda known: known("series")[1]),
    "hessian": (lambda f, x: tfgrads.hessian(total(f), x), lambda known: known("hessian")),
    "hvp": (lambda f, x: tfgrads.hvp(total(f), x, V), lambda known: known("hessian") @ DIRECTION),
    "gauss_newton": (
        lambda f, x: tfgrads.gauss_newton_product(f, tf.nn.l2_loss, x, V),
        lambda known: known("jacobian").T @ known("series")[1],
    ),
    "per_example": (per_example, lambda known: known("examples")),
    "series": (
        lambda f, x: tf.stack(tfgrads.directional_derivatives(f, x, V, 3)),
        lambda known: known("series"),
    ),
    "laplacian": (tfgrads.laplacian, lambda known: known("laplacian")),
    "trained_hessian": (
        trained(lambda f, x: tf.einsum("i,ij,j", V, tfgrads.hessian(f, x), V)),
        lambda known: known("bend in weight"),
    ),
    "trained_series": (
        trained(lambda f, x: tfgrads.directional_derivatives(f, x, V, 2)[2]),
        lambda known: known("bend in weight"),
    ),
}
# What runs the transform, and what runs the function.
PLACES = {
    "graph": (modes.graph, modes.eager),
    "called": (modes.eager, modes.graph),
    "xla": (modes.xla, modes.eager),
}


def check(name, transform, outer, inner):
    (apply, reference), f = TRANSFORMS[transform], inner(PROGRAMS[name])
    found = outer(lambda x: apply(f, x))(tf.constant(POINT))
    assert_close(found, reference(lambda what: expected(name, what)), 1e-11)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_all(name, transform, place):
    check(name, transform, *PLACES[place])
