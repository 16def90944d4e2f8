import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, settings
from tfgrads._core.primitives.compiled import BUCKETS, compiled

sum_and_product = compiled(lambda x, y: (x + y, x * y))


@pytest.mark.parametrize("runner", [None, *modes.RUNNERS])
@pytest.mark.parametrize("shapes", [((), ()), ((2, 1), (3,)), ((0, 2), ()), ((70_001,), (1,))])
def test_arguments_broadcast(runner, shapes):
    x, y = (np.random.default_rng(0).uniform(size=shape) for shape in shapes)
    found = modes.mix(sum_and_product, runner or "")(tf.constant(x), tf.constant(y))
    for actual, expected in zip(found, (x + y, x * y), strict=True):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("runner", ["", "graph", "dynamic"])
def test_a_number_beside_long_vectors_is_not_broadcast_first(runner):
    with_length = compiled(lambda x, y: x * y + tf.cast(tf.size(x), x.dtype), broadcasts=True)
    y = np.arange(20_000.0).reshape(2, -1)
    found = modes.mix(with_length, runner)(tf.constant(3.0, tf.float64), tf.constant(y))
    np.testing.assert_array_equal(found, 3 * y + 1)


@pytest.mark.parametrize("runner", ["", "graph"])
def test_new_sizes_run_at_lengths_that_are_compiled_already(runner):
    length = compiled(lambda x: tf.zeros_like(x) + tf.cast(tf.size(x), x.dtype))
    sizes = [8193, 10_000, 20_001, 70_000, 300_000, 1_000_000]
    found = [np.unique(modes.mix(length, runner)(tf.zeros(size))).tolist() for size in sizes]
    assert found == [[BUCKETS[-1]]] * 4 + [[16 * BUCKETS[-1]]] * 2


@pytest.mark.every_release
@pytest.mark.parametrize("runner", ["", "dynamic", "xla"])
def test_a_vectorized_map_calls_the_kernel_on_the_whole_batch(runner):
    """pfor itself has no rule for the Bitcast."""
    kernel = compiled(lambda x, y: tf.bitcast(tf.bitcast(x, tf.int64), tf.float64) * y)
    x, y = np.arange(24.0).reshape(2, 4, 3), np.array([1.0, 2, 3])
    mapped = lambda f: lambda x: tf.vectorized_map(f, x, fallback_to_while_loop=False)
    nested = mapped(mapped(lambda row: kernel(row, tf.constant(y))))
    np.testing.assert_array_equal(modes.mix(nested, runner)(tf.constant(x)), x * y)


@pytest.mark.every_release
@pytest.mark.parametrize("runner", ["", "graph"])
def test_a_kernel_first_traced_under_check_numerics_works_then_and_afterwards(runner):
    guarded = modes.mix(compiled(lambda x: tf.where(x > 0, 1 / x, 0 * x)), runner)
    x = tf.constant([0.0, 2.0])
    with settings.checking_numerics():
        np.testing.assert_array_equal(guarded(x), [0, 0.5])
    np.testing.assert_array_equal(guarded(x), [0, 0.5])


@pytest.mark.every_release
@pytest.mark.parametrize("jit_compile", [True, False])
def test_the_switch_says_whether_kernels_need_xla(jit_compile):
    def f(x):
        return tf.math.digamma(x) + tf.math.igamma(2.0, x)

    x = tf.constant([0.5, 3.0])
    with tfgrads.enabled(jit_compile=jit_compile):
        function = modes.graph(modes.reverse(f)).get_concrete_function(x)
        found = function(x)
    assert ("_XlaMustCompile" in _true_attributes(function)) == jit_compile
    with tfgrads.enabled(False):
        np.testing.assert_allclose(found, modes.reverse(f)(x), 1e-5)


def _true_attributes(function):
    library = function.graph.as_graph_def().library.function
    return {name for called in library for name, value in called.attr.items() if value.b}
