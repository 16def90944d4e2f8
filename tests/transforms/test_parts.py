"""Rows that run a part at a time under XLA, beside the closed forms for a small network."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import tfgrads
from tests.support import modes
from tfgrads._transforms.rows import parts

pytestmark = pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="for a CPU")
rng = np.random.default_rng(0)
EXAMPLES, WIDTH = 16, 16
ROW_BYTES = EXAMPLES * WIDTH * 8


class Network:
    """sin(sin(x A) B) C."""

    def __init__(self, inputs, outputs, examples=EXAMPLES):
        shapes = (examples, inputs), (inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)
        x, self.a, self.b, self.c = (rng.normal(size=shape) / 3 for shape in shapes)
        self.x = tf.constant(x)

    def __call__(self, x):
        return tf.sin(tf.sin(x @ self.a) @ self.b) @ self.c

    def exact(self, x):
        """Plain ops, which a tape can differentiate for a reference."""
        u = x @ self.a
        v = tf.sin(u) @ self.b
        dv = tf.einsum("ki,ni,ij->nkj", self.a, tf.cos(u), self.b)
        ddv = (-tf.sin(u) * np.sum(self.a**2, 0)) @ self.b
        return {
            "jacobian": tf.einsum("nkj,nj,jo->nok", dv, tf.cos(v), self.c),
            "laplacian": (tf.cos(v) * ddv - tf.sin(v) * tf.reduce_sum(dv**2, 1)) @ self.c,
        }

    def transformed(self, name, **options):
        return lambda x: getattr(tfgrads, name)(self, x, 1, **options)


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """The size of the parts of each loop, on one core with room for three rows."""
    found, part_size = [], parts._part_size

    def noted(*arguments):
        size = part_size(*arguments)
        found.extend([size] if size else [])
        return size

    monkeypatch.setattr(parts, "_part_size", noted)
    monkeypatch.setattr(parts, "_cores", lambda: 1)
    monkeypatch.setattr(parts, "_BYTES_PER_CORE", 3 * ROW_BYTES)
    with tfgrads.enabled():
        yield found


def trace(f, x, run=modes.xla):
    traced = run(f)
    traced.get_concrete_function(x)
    return traced


def mix(f, steps, x):
    """`modes.mix`, where XLA's function is traced before any tape is open."""
    inner, _, outer = steps.partition("xla")
    return modes.mix(trace(modes.mix(f, inner), x), outer)(x)


@pytest.mark.parametrize(("count", "size"), [(5, None), (6, 3), (7, 3), (8, 2)])
@pytest.mark.parametrize("way", ["rows", "columns", "sum"])
def test_values(way, count, size, sizes):
    net = Network(12, count) if way == "rows" else Network(count, 12)
    name = "laplacian" if way == "sum" else "jacobian"
    assert_allclose(modes.xla(net.transformed(name))(net.x), net.exact(net.x)[name], 1e-9)
    assert sizes == [size] * bool(size)


def test_within_chunks(sizes):
    net = Network(13, 14)
    found = modes.xla(net.transformed("jacobian", chunk_size=7))(net.x)
    assert_allclose(found, net.exact(net.x)["jacobian"], 1e-9)
    assert sizes == [3]


def test_several_leaves(sizes):
    net = Network(6, 12)
    f = lambda x: [net(x), tf.argmax(x, 1), 2 * net(x)]
    once, _, twice = modes.xla(lambda x: tfgrads.jacobian(f, x, 1))(net.x)
    assert_allclose([once, twice / 2], [net.exact(net.x)["jacobian"]] * 2, 1e-9)
    assert sizes == [3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps", ["xla reverse", "symbolic xla", "xla forward", "xla reverse reverse", "xla jacobian"]
)
@pytest.mark.parametrize("name", ["jacobian", "laplacian"])
def test_the_result_is_differentiable(name, steps, sizes):
    net = Network(7, 8)
    expected = modes.mix(lambda x: net.exact(x)[name], steps.replace("xla", "graph"))(net.x)
    assert_allclose(mix(net.transformed(name), steps, net.x), expected, 1e-8)
    assert sizes


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["xla reverse", "symbolic xla", "xla forward"])
@pytest.mark.parametrize("is_selected", [False, True])
def test_only_a_selection_absorbs_through_the_loop(is_selected, steps, sizes):
    net, zero = Network(6, 8), tf.zeros([], tf.float64)

    def f(t):
        slopes = net.transformed("jacobian")(net.x + tf.sqrt(t))
        change = slopes - tf.stop_gradient(slopes)
        return tf.reduce_sum(tf.where(t > 0, slopes, 0) if is_selected else change * change)

    found = mix(f, steps, zero)
    assert found == 0 if is_selected else not np.isfinite(found)
    assert sizes


@pytest.mark.parametrize(("cores", "least", "expected"), [(2, 12, [6]), (2, 13, []), (3, 0, [])])
def test_each_core_takes_its_share(cores, least, expected, sizes, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_SHARED_BYTES", least * ROW_BYTES)
    monkeypatch.setattr(parts, "_cores", lambda: cores)
    net = Network(12, 13)
    trace(net.transformed("jacobian"), net.x)
    assert sizes == expected


@pytest.mark.parametrize(("examples", "expected"), [(4, [4]), (3, [])])
def test_a_part_is_as_large_as_the_shared_matrix(examples, expected, sizes, monkeypatch):
    monkeypatch.setattr(parts, "_BYTES_PER_CORE", 1)
    net = Network(8, 9, examples)
    trace(net.transformed("jacobian"), net.x)
    assert sizes == expected


@pytest.mark.parametrize(("outputs", "expected"), [(WIDTH, [3]), (WIDTH + 1, [])])
def test_a_result_that_is_wider_than_the_products_is_not_copied(outputs, expected, sizes):
    net = Network(6, outputs)
    trace(net.transformed("jacobian"), net.x)
    assert sizes == expected


@pytest.mark.slow
def test_a_saved_model_keeps_the_derivative(sizes, tmp_path):
    net, module = Network(6, 8), tf.Module()
    module.f = trace(net.transformed("laplacian"), net.x)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    expected = modes.reverse(lambda x: net.exact(x)["laplacian"])(net.x)
    assert_allclose(modes.reverse(loaded.f)(net.x), expected, 1e-8)
    assert sizes


def test_where_a_loop_would_not_pay(sizes):
    net = Network(6, 6)
    trace(net.transformed("jacobian"), net.x, modes.graph)
    trace(modes.reverse(net.transformed("jacobian")), net.x)
    trace(lambda x: tfgrads.laplacian(lambda x: tf.sin(x @ net.a) @ net.c, x, 1), net.x)
    solved = lambda x: tf.linalg.triangular_solve(net.b, net(x))
    trace(lambda x: tfgrads.jacobian(solved, x), net.x)
    assert not sizes
