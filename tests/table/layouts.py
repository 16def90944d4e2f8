"""Negative axes, each data format, high ranks and sizes that coincide, where rows get mixed up."""

import tensorflow as tf

from tests.support.row import Row, uniform
from tests.table.arrays import together

ops = tf.raw_ops
SQUARE, CUBE = uniform(3, 3), uniform(3, 3, 3)
TABLE = tf.Variable(SQUARE, trainable=False)


def corner(op, f, args, label, **options):
    return Row(op, f, args, label, corner=True, **options)


def rolls(x):
    shifted = [tf.roll(x, 1, -1), tf.roll(x, [1, -1], [-3, 1]), tf.signal.fftshift(x, -2)]
    return together(*shifted)


def along_negative_axes(x):
    parts = tf.split(x, 3, -2)[1], tf.split(x, [2, 1], -3)[0], tf.unstack(x, 3, -2)[2]
    joined = tf.concat([x, x * x], -3), tf.stack([x, x * x], -4), tf.expand_dims(x, -4)
    return together(*parts, *joined, tf.reverse(x, [-3, -1]), tf.squeeze(x[:, :1], -2))


def reduced_along_negative_axes(x):
    reduced = tf.reduce_sum(x, [-3, 1]), tf.reduce_max(x, -2), tf.reduce_prod(x, -3, True)
    return together(*reduced, tf.cumsum(x, -2, reverse=True), tf.math.cumprod(x, -3))


def gathers(x):
    index = tf.constant([[2, 0, 2], [1, 1, 0], [0, 2, 1]])
    along = tf.gather(x, index, axis=-2), tf.gather(x, index, axis=-1, batch_dims=-1)
    return together(*along, tf.gather(x, index, axis=2, batch_dims=2), tf.gather_nd(x, index))


def segments(x):
    ids = tf.constant([[0, 2, -1], [2, 2, 0], [0, 0, 2]])
    picked = tf.sparse.segment_sum(x, [2, 0, 2], [0, 0, 2])
    padded = tf.sparse.segment_mean(x, [1, 0, 1], [0, 1, 1], num_segments=3)
    return together(tf.math.unsorted_segment_sum(x, ids, 3), picked, padded)


def bias_add(data_format):
    return lambda x, bias: ops.BiasAdd(value=x, bias=bias, data_format=data_format)


def depthwise(x, kernel):
    return tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME")


def stock_kernels(g, x):
    below_zero = (ops.EluGrad, ops.SeluGrad)
    return together(
        *(kernel(gradients=g, outputs=-x / 4) for kernel in below_zero),
    )


def constants_beside(x):
    """Ops that pass no gradient on, but have a record."""
    held, seed = tf.stop_gradient(x), [1, 2]
    is_odd = ops.IsNan(x=held) | ops.IsInf(x=held)
    ops.Assert(condition=~tf.reduce_any(is_odd), data=["x is not finite"])
    sizes = ops.ShapeN(input=[x, x])[0][0] + ops.Size(input=x) + ops.Rank(input=x)
    noise = [
        tf.random.uniform([]),
        tf.random.normal([]),
        tf.random.truncated_normal([]),
        tf.random.poisson([], 2.0),
        tf.random.stateless_uniform([], seed),
        tf.random.stateless_normal([], seed),
        tf.random.stateless_poisson([], seed, 2.0, tf.float32),
        ops.HSVToRGB(images=tf.fill([2, 3], 0.3))[0, 0],
    ]
    steps = ops.TruncateDiv(x=held, y=tf.ones_like(x) / 3) + ops.PreventGradient(input=held * 0)
    read = TABLE, TABLE.sparse_read([2, 0, 2]), TABLE.gather_nd([[1, 0], [2, 2]])
    others = (
        *read,
        ops.VariableShape(input=TABLE.handle),
        sizes,
        tf.argmin(held, -2),
        tf.add_n(noise) > 100,
        steps,
    )
    return x * tf.add_n([tf.reduce_sum(tf.cast(y, x.dtype)) for y in others])


RANK_FIVE = [uniform(2, 1, 2, 1, 2), uniform(1, 2, 1, 2, 1)]

ROWS = [
    Row("Roll", rolls, [CUBE], "negative-axes"),
    corner(
        ("Split", "SplitV", "Unpack", "ConcatV2", "Pack", "ExpandDims", "ReverseV2", "Squeeze"),
        along_negative_axes,
        [CUBE],
        "negative-axes",
    ),
    corner(
        ("Sum", "Max", "Prod", "Cumsum", "Cumprod"),
        reduced_along_negative_axes,
        [CUBE],
        "negative-cube",
    ),
    corner(("GatherV2", "GatherNd"), gathers, [CUBE], "cube"),
    corner(
        ("UnsortedSegmentSum", "SparseSegmentSum", "SparseSegmentMeanWithNumSegments"),
        segments,
        [CUBE],
        "cube",
        skip={"xla": "the sparse ops have no XLA kernel"},
    ),
    corner(
        ("MatMul", "Einsum"),
        lambda a, b: (tf.matmul(a, b, True, True), tf.einsum("ij,ji->i", a, b)),
        [SQUARE, SQUARE.T**2],
        "square",
    ),
    Row("BiasAdd", bias_add("NHWC"), [CUBE, uniform(3)]),
    *(
        corner(
            "BiasAdd",
            bias_add("NCHW"),
            [uniform(*shape), uniform(3)],
            f"channels-first-{len(shape)}",
        )
        for shape in [(3, 3, 3), (2, 3, 3, 3), (2, 3, 3, 1, 3)]
    ),
    corner("Mul", tf.multiply, RANK_FIVE, "alternating"),
    corner("SelectV2", lambda x, y: tf.where(x > y, x, y * y), RANK_FIVE, "alternating"),
    corner("BroadcastTo", lambda x: tf.broadcast_to(x, [2] * 5), RANK_FIVE[:1], "alternating"),
    corner("DepthwiseConv2dNative", depthwise, [uniform(3, 3, 3, 3), uniform(2, 2, 3, 3)], ""),
    corner(
        "Conv3D",
        lambda x, k: tf.nn.conv3d(x, k, [1] * 5, "VALID"),
        [uniform(3, 2, 3, 2, 3), uniform(1, 2, 2, 3, 3)],
        "",
    ),
    corner("AvgPool", lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"), [uniform(3, 3, 3, 3)], ""),
    corner(
        ("EluGrad", "SeluGrad"),
        stock_kernels,
        [SQUARE - 1, SQUARE],
        "",
    ),
    corner(
        "Mul",
        constants_beside,
        [SQUARE],
        "constants",
        skip={"xla": "the Poisson samplers have no XLA kernel"},
    ),
]
