import numpy as np
import pytest
import scipy.special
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


def product_and_length(x, y):
    return x * y, tf.zeros_like(y) + tf.cast(tf.size(y), y.dtype)


# By the size of the input, the length of the vectors that the kernel sees.
LENGTHS = {64: 64, 65: 1024, 1024: 1024, 1025: 8192, 8192: 8192}
IN_PIECES = {8193: 8192, 2**18: 8192, 2**18 + 1: 2**17, 2**22: 2**17, 2**22 + 1: 2**21}
IN_ONE_CALL = {8193: 2**14, 2**14: 2**14, 2**14 + 1: 2**15}


@pytest.mark.parametrize("runner", ["", "graph", "dynamic"])
def test_both_sides_of_each_bucket(runner):
    run = modes.mix(compiled(product_and_length), runner)
    for size, length in (LENGTHS | (IN_ONE_CALL if runner == "dynamic" else IN_PIECES)).items():
        x = np.arange(size, dtype=np.float32)
        product, lengths = run(tf.constant(x), tf.constant(x[::-1]))
        np.testing.assert_array_equal(product, x * x[::-1])
        np.testing.assert_array_equal(lengths, np.full(size, length))


@pytest.mark.parametrize(
    ("runner", "size", "seen"),
    [("graph", 1024, 1024), ("graph", 1025, 1), ("", 8192, 8192), ("", 8193, 1)],
)
def test_the_first_size_at_which_a_number_stays_one(runner, size, seen):
    x = np.arange(size, dtype=np.float32)
    kernel = compiled(lambda x, y: x * y + tf.cast(tf.size(y), y.dtype), broadcasts=True)
    found = modes.mix(kernel, runner)(tf.constant(x), tf.constant(3.0))
    np.testing.assert_array_equal(found, 3 * x + seen)


@pytest.mark.parametrize("runner", ["", "graph"])
def test_a_special_function_on_both_sides_of_each_bucket(runner):
    slope = modes.mix(modes.reverse(tf.math.digamma), runner)
    for size in (64, 65, 1024, 1025, 8192, 8193):
        x = np.linspace(0.1, 30, size)
        np.testing.assert_allclose(slope(tf.constant(x)), scipy.special.polygamma(1, x), 1e-13)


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
