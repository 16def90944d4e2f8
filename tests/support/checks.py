"""What every row of the op table must pass. A check takes the problem and its `close`."""

import contextlib
import types
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import forwardprop  # noqa: TID251
from tensorflow.python.ops.parallel_for import pfor  # noqa: TID251

import tfgrads
from tests.support import beside_stock, modes, placement
from tests.support.compare import assert_close, largest
from tests.support.problem import in_graph, on_tape, products, wide

# Relative errors in double and in single precision.
BETWEEN_MODES = (1e-9, 2e-4)
AGAINST_DIFFERENCES = (1e-6, 5e-4)
STOCK_IS_RIGHT = (1e-6, 1e-2)
NARROWER = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 2e-5, "complex64": 2e-5}
# Larger arguments are moved along one direction, not entry by entry.
MOST_ENTRIES = 40


def runs_the_op(p, close):
    traced = modes.graph(p.row.outputs).get_concrete_function(*p.args).graph.as_graph_def()
    assert set(p.row.ops) <= {node.op for node in placement.nodes_of(traced)}


def first_order(p, close):
    step, upstream = 2.0**-17 if p.is_double else 2.0**-8, p.upstream(p.values)
    roundings = 4 if p.is_double else 1
    noise = roundings * p.eps / step * np.linalg.norm(products(p.values, upstream))

    def compare(i, probes):
        slopes, differences = [], []
        for probe in probes:
            along = [probe if k == i else 0 for k in range(len(p.args))]
            changes = _differences(p, p.row.outputs, step, along)
            differences.append(products(changes, upstream).sum())
            slopes.append(products([p.expected[0][i]], [probe]).sum())
        close(np.array(slopes), np.array(differences), AGAINST_DIFFERENCES, noise)

    for i, gradient in enumerate(p.expected[0]):
        assert gradient.shape == p.args[i].shape
        compare(i, _probes(p.directions[i], p.row.corner))
        if not p.is_double:  # Along a random direction, the slope may cancel down to the noise.
            compare(i, [np.sign(wide(gradient)) * np.abs(p.directions[i])])
    if len(p.values) > 1:
        _each_output(p, close)


def _differences(p, f, step, directions=None):
    """The derivative of f's tensors along the directions, by central differences.

    Single precision needs a long step, so there Richardson's rule removes the error in step².
    """

    def central(h):
        ahead, behind = f(*p.moved(h, directions)), f(*p.moved(-h, directions))
        return tf.nest.map_structure(lambda a, b: (wide(a) - wide(b)) / (2 * h), ahead, behind)

    if p.is_double:
        return central(step)
    extrapolated = lambda near, far: (4 * near - far) / 3
    return tf.nest.map_structure(extrapolated, central(step), central(2 * step))


def _each_output(p, close):
    """An output that nothing uses has zeros, or nothing, as its upstream gradient."""

    def alone(i):
        pulled_back = lambda *x: ([p.row.outputs(*x)[i]], [p.upstream(p.values)[i]], None)
        return on_tape(pulled_back, p.args)[0]

    shares = zip(*map(alone, range(len(p.values))), strict=True)
    close([sum(share) for share in shares], p.expected[0])


def _probes(direction, just_one):
    if just_one or direction.size > MOST_ENTRIES:
        return [direction]
    entries = np.eye(direction.size).reshape(direction.size, *direction.shape)
    return [*entries, *(1j * entries if direction.dtype.kind == "c" else ())]


def higher_orders(p, close):
    step, roundings = (2.0**-19, 16) if p.is_double else (2.0**-8, 2)
    differences = _differences(p, p.orders(2), step)
    for k, actual in enumerate(p.orders(3)(*p.args)[1:]):
        noise = roundings * p.eps / step * largest(p.expected[: k + 1])
        close(actual, differences[k], AGAINST_DIFFERENCES, noise)


def graph(p, close):
    # `xla` traces the second order on a tape, and `session` runs it through Grappler.
    is_covered = applies(xla, p.row) and applies(session, p.row) and not p.row.compiles_kernels
    count = 1 if is_covered else len(p.expected)
    close(modes.graph(p.orders(count))(*p.args), p.expected[:count])


def xla(p, close):
    # It compiles all kernels again, inline. A complex twin's second order is left to `graph`.
    count = 1 if p.row.compiles_kernels or p.row.is_complex_twin else len(p.expected)
    close(modes.xla(p.orders(count))(*p.args), p.expected[:count])


def dynamic(p, close):
    traced = modes.with_unknown_sizes(p.orders(1), p.args)
    close(traced(*p.args), p.expected[:1])
    _can_run_on_gpu(p, traced.graph.as_graph_def())


def _can_run_on_gpu(p, first):
    """Where the op has a GPU kernel, so has all that its gradients confine to one device."""
    own = [node for node in placement.nodes_of(first) if node.op in p.row.ops]
    if placement.confined(first) and any(map(placement.runs_on_gpu, own)):
        both = modes.with_unknown_sizes(p.orders(len(p.expected)), p.args).graph.as_graph_def()
        stranded = {node.op for node in placement.confined(both) if not placement.runs_on_gpu(node)}
        assert not stranded, f"no GPU kernel, inside control flow that is not lowered: {stranded}"


def unranked(p, close):
    close(modes.unranked(p.orders(1))(*p.args, *map(tf.constant, p.row.integers)), p.expected[:1])


def session(p, close):
    count = 1 if p.row.compiles_kernels else 2  # Each session compiles them anew.
    close(modes.session(p.orders(count, in_graph))(*p.args), p.expected[:count])


def forward(p, close):
    """Tangents of the op, and of its backward pass."""

    def pulled_back(*args):
        outputs = p.row.outputs(*args)
        return outputs, p.upstream(outputs), None

    def with_tangents(f):
        with tf.autodiff.ForwardAccumulator(p.args, list(map(tf.constant, p.directions))) as acc:
            values = f(*p.args)
        return values, [modes.dense(acc.jvp(x), x) for x in values]

    _, tangents = with_tangents(p.row.outputs)
    slopes = products(p.expected[0], p.directions)
    _same_sum(close, products(tangents, p.upstream(p.values)), slopes)
    with tracing_tangents_only_of(p.row.ops):
        close(with_tangents(lambda *args: on_tape(pulled_back, args)[0]), p.expected)


def tracing_tangents_only_of(ops):
    """TensorFlow traces a function for each op's tangent. The other ops' own rows check theirs."""
    trace = forwardprop.tracing_compilation.call_function
    without_tangent = lambda x: x if x is None else tf.constant(x.numpy(), x.dtype)

    def call_function(args, tracing_options):
        op, attributes, *tensors, use_batch = args
        dtypes = [x.dtype for x in tf.nest.flatten(tensors) if x is not None]
        needs_graph = "Gather" in op or {tf.resource, tf.variant} & set(dtypes)
        if op in ops or needs_graph or not tf.executing_eagerly():
            return trace(args, tracing_options=tracing_options)
        tensors = tf.nest.map_structure(without_tangent, tensors)
        tangents = tracing_options.python_function(op, attributes, *tensors, use_batch)
        return [x if x is None else tf.convert_to_tensor(x) for x in tangents]

    stand_in = types.SimpleNamespace(call_function=call_function)
    return mock.patch.object(forwardprop, "tracing_compilation", stand_in)


def _same_sum(close, terms, expected):
    """Each sum is joined by the size of the terms, since it may cancel."""
    size = np.linalg.norm(expected)
    close(np.array([terms.sum(), size]), np.array([expected.sum(), size]))


def jacobian(p, close):
    """Through pfor, which must not fall back to a loop where stock's gradient needs none."""
    gradients, looped = _through_pfor(p)
    close(gradients, p.expected[0])
    if looped:
        stock_loops = True
        with tfgrads.enabled(False), contextlib.suppress(Exception):
            gradients, looped_too = _through_pfor(p)
            close(gradients, p.expected[0], STOCK_IS_RIGHT)
            stock_loops = looped_too
        assert stock_loops, f"pfor loops over {looped}, and over nothing on stock"


def _through_pfor(p):
    with tf.GradientTape() as tape:
        tape.watch(p.args)
        pairs = zip(p.row.outputs(*p.args), p.upstream(p.values), strict=True)
        parts = [tf.reshape(tf.math.real(y * np.conj(u)), [-1]) for y, u in pairs]
        parts = tf.concat([tf.cast(part, parts[0].dtype) for part in parts], 0)
    with mock.patch.object(pfor, "_fallback_converter", wraps=pfor._fallback_converter) as loop:
        blocks = tape.jacobian(parts, p.args, unconnected_gradients="zero")
    looped = {call.args[0].op_type for call in loop.call_args_list}
    return [wide(block).sum(0) for block in blocks], looped


def narrower_dtypes(p, close):
    def gradients(args):
        def pulled_back(*args):
            outputs = p.row.outputs(*args)
            pairs = zip(p.weights, outputs, strict=True)
            return outputs, [tf.cast(tf.constant(w), y.dtype) for w, y in pairs], None

        return on_tape(pulled_back, args)[0]

    for dtype in p.row.dtypes[:-1]:
        args = p.row.tensors(dtype)
        actual = gradients(args)
        assert [g.dtype for g in actual] == [x.dtype for x in args]
        expected = gradients([tf.cast(x, like.dtype) for x, like in zip(args, p.args, strict=True)])
        close(actual, expected, [NARROWER[dtype]] * 2, NARROWER[dtype] / 10 * largest(expected))


def again_with_rules_off(p, close):
    """Our gradient, built at an upstream gradient of 0, differentiated by stock's rules."""
    upstream = list(map(tf.zeros_like, p.values))
    with tf.GradientTape() as tape:
        tape.watch(p.args)
        outputs = p.row.outputs(*p.args)
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(upstream)
        first = list(map(modes.dense, tape.gradient(outputs, p.args, upstream), p.args))
    directions = list(map(tf.constant, p.directions))
    tangents = lambda: list(map(modes.dense, outer.gradient(first, upstream, directions), upstream))
    expected = tangents()
    with tfgrads.enabled(False):
        close(tangents(), expected)
    slopes = products(p.expected[0], p.directions)
    _same_sum(close, products(expected, p.upstream(p.values)), slopes)


CHECKS = [
    runs_the_op,
    first_order,
    higher_orders,
    graph,
    xla,
    dynamic,
    unranked,
    session,
    forward,
    jacobian,
    narrower_dtypes,
]
FOR_OUR_RULES = [again_with_rules_off, *beside_stock.CHECKS]
CHECKS += FOR_OUR_RULES
FOR_CORNERS = [runs_the_op, first_order, xla, dynamic, unranked, *beside_stock.CHECKS[:2]]
# An elementwise rule treats shapes alike in every dtype, so its real row is enough for these.
ABOUT_SHAPES = [dynamic, unranked, session]


def applies(check, row):
    if check.__name__ in row.skip or (row.corner and check not in FOR_CORNERS):
        return False
    if check in ABOUT_SHAPES and row.is_complex_twin:
        return False
    return check not in FOR_OUR_RULES or not set(row.ops).isdisjoint(tfgrads.registered_ops())


def run(check, p):
    allowed = p.row.tolerance
    is_allowed = allowed and (not allowed.checks or check.__name__ in allowed.checks)

    def close(actual, expected, tolerances=BETWEEN_MODES, noise=0.0):
        rtol = max(tolerances[not p.is_double], allowed.relative if is_allowed else 0)
        # A gradient that is exactly 0 holds the rounding errors of those beside it.
        assert_close(actual, expected, rtol, noise + 16 * p.eps * largest(expected))

    check(p, close)
