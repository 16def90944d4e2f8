"""Array ops. Where stock's rule stays, one row often runs several ops."""

import functools

import numpy as np
import tensorflow as tf

from tests.support.row import COMPLEX, REAL, Row, complex_uniform, permutation, uniform
from tests.table import large
from tfgrads._core.primitives.attach import attach

ops = tf.raw_ops
MATRIX, CUBE = uniform(3, 2), uniform(2, 3, 2)
PIXELS = uniform(1, 2, 2, 1)
# The name that makes TensorFlow create a new variable each time that the op runs.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
NO_XLA = {"xla": "the op has no XLA kernel"}
STRAIGHT_THROUGH = dict.fromkeys(
    ["first_order", "higher_orders"], "the rule is the identity's on purpose, for training"
)


def together(*tensors):
    return tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)


def gathers(x):
    return together(
        ops.Gather(params=x, indices=[1, 1]),
        tf.gather(x, [[1], [1]]),
        tf.gather(x, [[2, 2], [0, 1]], axis=1, batch_dims=1),
        tf.gather(x, [1, 0, 1], axis=-1),
    )


def gathers_nd(x):
    return together(tf.gather_nd(x, [[1], [1]]), tf.gather_nd(x, [[0, 2], [1, 0], [0, 2]]))


def variable_holding(x):
    """The handle of a new variable, whose gradient is x's."""

    def store(x):
        handle = ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name=ANONYMOUS)
        with tf.control_dependencies([ops.AssignVariableOp(resource=handle, value=x)]):
            return [tf.identity(handle)]

    return attach(store, [x], lambda _, upstream: [tf.convert_to_tensor(upstream[0])])[0]


def variable_gathers(x):
    read = {"resource": variable_holding(x), "dtype": x.dtype}
    return together(
        ops.ResourceGather(indices=[2, 2, 0], **read),
        ops.ResourceGatherNd(indices=[[1], [1]], **read),
        ops.ResourceGatherNd(indices=[[1, 0], [1, 0]], **read),
    )


def scatter_adds(x, updates):
    at = {"indices": [[2], [0], [2]], "updates": updates}
    return together(
        ops.ScatterNd(shape=[3, 2], **at),
        ops.TensorScatterAdd(tensor=x, **at),
        ops.TensorScatterSub(tensor=x, **at),
    )


def scatter(op, first="tensor"):
    return lambda x, u: getattr(ops, op)(**{first: x}, indices=[[2], [0], [2]], updates=u)


def overwrite(x, value):
    bounds = {"begin": [0, 1], "end": [0, 3], "strides": [1, 1], "begin_mask": 1, "end_mask": 1}
    return ops.TensorStridedSliceUpdate(input=x, value=value, **bounds)


def slices(x):
    bounds = {"begin": [1], "end": [4], "strides": [2]}
    spread = ops.StridedSliceGrad(shape=[4, 3, 2], dy=x, **bounds)
    return together(tf.slice(x, [0, 1, 0], [1, -1, 2]), x[1, None, ::-2], spread)


def concats(x, y):
    joined = ops.Concat(concat_dim=0, values=[x, x * 2])
    return together(tf.concat([x, y], -1), joined, tf.gather(tf.concat([y, x], 1), [2, 2]))


def splits(x):
    unpacked = tf.stack(tf.unstack(x, 2, axis=2)[::-1], 1)
    return together(unpacked, tf.split(x, 2)[1], tf.split(x, [1, 2], 1)[1])


def repeats(x, value):
    return together(tf.tile(x, [2, 3]), tf.broadcast_to(x, [2, 2, 3]), tf.fill([2, 2], value))


def pads(x, value):
    paddings = [[1, 0], [1, 1]]
    return together(
        ops.Pad(input=x, paddings=paddings),
        ops.PadV2(input=x, paddings=paddings, constant_values=value),
    )


def mirrors(x):
    paddings = [[1, 0], [0, 1]]
    return together(
        tf.pad(x, paddings, "REFLECT"),
        tf.pad(x, paddings, "SYMMETRIC"),
        ops.MirrorPadGrad(input=x, paddings=paddings, mode="SYMMETRIC"),
    )


def plain_diagonals(x, diagonal):
    return together(
        ops.Diag(diagonal=diagonal),
        ops.DiagPart(input=x[:2]),
        ops.MatrixDiag(diagonal=x),
        ops.MatrixDiagPart(input=x),
        ops.MatrixSetDiag(input=x, diagonal=diagonal),
        ops.MatrixBandPart(input=x, num_lower=1, num_upper=0),
    )


def bands(version, x, band, value, **align):
    make, read, write = (getattr(ops, op) for op in band_ops(version))
    band, options = tf.ensure_shape(band, [3, 2]), {"k": [-1, 1], **align}
    return together(
        make(diagonal=band, num_rows=-1, num_cols=-1, padding_value=value, **options),
        read(input=x, padding_value=value, **options),
        write(input=tf.ensure_shape(x, [3, 2]), diagonal=band, **options),
    )


def band_ops(version):
    return tuple(f"Matrix{name}{version}" for name in ("Diag", "DiagPart", "SetDiag"))


def identities(x):
    x = tf.compat.v1.placeholder_with_default(tf.identity(x), None)
    return tf.identity_n([x, x * 2])[1]


def checked(x):
    return ops.CheckNumericsV2(tensor=ops.CheckNumerics(tensor=x, message=""), message="")


def reshapes(x):
    return tf.squeeze(tf.expand_dims(tf.reshape(x, [2, 1, -1]), -1), [1])


def reversals(x):
    x = tf.reverse_sequence(tf.reverse(x, [-1]), [2, 3], seq_axis=1)
    return ops.Reverse(tensor=x, dims=[True, False, False])


def blocks(x):
    margins, square = [[1, 1], [0, 2]], {"block_size": 2}
    batch = ops.SpaceToBatch(input=x, paddings=margins, **square)
    space = ops.BatchToSpaceND(input=batch, block_shape=[2, 2], crops=[[0, 0], [0, 0]])
    deep = ops.SpaceToDepth(input=space, **square)
    space = ops.DepthToSpace(input=deep * 2, **square)
    batch = ops.SpaceToBatchND(input=space, block_shape=[2, 2], paddings=[[0, 2], [0, 0]])
    return ops.BatchToSpace(input=batch, crops=[[1, 0], [0, 1]], **square)


def quantized(x):
    limits = {"input_min": tf.constant(-2, x.dtype), "input_max": tf.constant(2, x.dtype)}
    return together(
        ops.QuantizeAndDequantizeV2(input=x, **limits),
        ops.QuantizeAndDequantizeV3(input=x, num_bits=8, **limits),
    )


def uniques_with_counts(x):
    """Each value occurs twice, so that the function is smooth at its ties."""
    rows, values = tf.concat([x, x], 0), together(x, x)
    return together(
        ops.UniqueWithCounts(x=values)[0],
        ops.UniqueWithCountsV2(x=rows, axis=[0])[0],
    )


def uniques(x):
    rows = tf.concat([x, x], 0)
    return tf.gather(ops.Unique(x=together(rows))[0], [5, 1]) * ops.UniqueV2(x=rows, axis=[0])[0][1]


def without_nines(x):
    nine = tf.constant([9], x.dtype)
    return ops.ListDiff(x=tf.concat([nine, x], 0), y=nine)[0]


def largest(x):
    return tf.math.top_k(x, 2, index_type=tf.int64)[0]


def nearly_largest(x):
    return tf.math.approx_max_k(x, 2)[0]


def image_patches(x):
    return tf.image.extract_patches(x, [1, 2, 2, 1], [1, 1, 2, 1], [1, 2, 1, 1], "SAME")


def many_patches(x):
    image = tf.tile(x, [1, 26, 26, 1])
    patches = tf.image.extract_patches(image, [1, 2, 2, 1], [1, 1, 2, 1], [1, 1, 1, 1], "SAME")
    return patches[:, -3:, :2]


def volume_patches(x):
    return tf.extract_volume_patches(x, [1, 2, 1, 2, 1], [1] * 5, "SAME")


def complex_mix(x):
    picked = tf.tensor_scatter_nd_update(x, [[1], [1]], tf.gather(tf.tile(x, [2, 1]), [0, 5]))
    padded = ops.PadV2(input=picked, paddings=[[1, 0], [0, 0]], constant_values=x[0, 1])
    return ops.ConjugateTranspose(x=padded, perm=permutation(-1, 0))


def names(text):
    return tuple(text.split())


PAIR = [MATRIX, uniform(3, 2, seed=1)]
BAND = [*PAIR, 0.7]

ROWS = [
    Row(names("GatherV2 Gather"), gathers, [CUBE], dtypes=REAL, grow=large.gathers),
    Row("GatherNd", gathers_nd, [CUBE], dtypes=REAL, grow=large.gathers_nd),
    Row(
        names("ResourceGather ResourceGatherNd"),
        variable_gathers,
        [MATRIX],
        skip=dict.fromkeys(["xla", "forward"], "it cannot make a variable; see test_lookups.py"),
        grow=large.variable_gathers,
    ),
    Row(
        names("ScatterNd TensorScatterAdd TensorScatterSub"),
        scatter_adds,
        PAIR,
        dtypes=REAL,
        grow=large.scatters("ScatterNd", "TensorScatterAdd", "TensorScatterSub"),
    ),
    Row(
        "ScatterNdNonAliasingAdd",
        scatter("ScatterNdNonAliasingAdd", "input"),
        PAIR,
        skip=NO_XLA,
        grow=large.scatters("ScatterNdNonAliasingAdd"),
    ),
    *(
        Row(op, scatter(op), PAIR, dtypes=REAL, grow=large.scatters(op))
        for op in names("TensorScatterUpdate TensorScatterMax TensorScatterMin")
    ),
    Row(
        "TensorStridedSliceUpdate",
        overwrite,
        [CUBE, uniform(2, 2, 2)],
        dtypes=REAL,
        grow=large.overwrites,
    ),
    Row(
        names("Slice StridedSlice StridedSliceGrad"), slices, [CUBE], dtypes=REAL, grow=large.slices
    ),
    Row(
        names("ConcatV2 Concat"), concats, [MATRIX, uniform(3, 1)], dtypes=REAL, grow=large.concats
    ),
    Row(names("Split SplitV Pack Unpack"), splits, [CUBE], dtypes=REAL),
    Row(
        names("Tile BroadcastTo Fill"),
        repeats,
        [uniform(2, 1), 0.7],
        dtypes=REAL,
        grow=large.repeats,
    ),
    Row(names("PadV2 Pad"), pads, [MATRIX, 0.7], dtypes=REAL, grow=large.pads),
    Row(names("MirrorPad MirrorPadGrad"), mirrors, [MATRIX], dtypes=REAL, grow=large.mirrors),
    Row(
        names("Diag DiagPart MatrixDiag MatrixDiagPart MatrixSetDiag MatrixBandPart"),
        plain_diagonals,
        [MATRIX, uniform(2)],
    ),
    Row(band_ops("V2"), functools.partial(bands, "V2"), BAND, dtypes=REAL, grow=large.bands("V2")),
    Row(
        band_ops("V3"),
        functools.partial(bands, "V3", align="LEFT_RIGHT"),
        BAND,
        dtypes=REAL,
        grow=large.bands("V3"),
    ),
    Row(names("Identity IdentityN PlaceholderWithDefault"), identities, [MATRIX]),
    Row(names("CheckNumerics CheckNumericsV2"), checked, [MATRIX], skip=NO_XLA),
    Row("Snapshot", lambda x: ops.Snapshot(input=x), [MATRIX]),
    Row(
        names("DeepCopy GuaranteeConst"),
        lambda x: ops.DeepCopy(x=ops.GuaranteeConst(input=x)),
        [MATRIX],
        skip=NO_XLA,
    ),
    Row(names("Reshape ExpandDims Squeeze"), reshapes, [MATRIX]),
    Row(
        "Transpose",
        lambda x: tf.transpose(x, permutation(-1, 0, 1)),
        [CUBE],
        dtypes=REAL,
        grow=large.transposes("Transpose"),
    ),
    Row(names("ReverseV2 Reverse ReverseSequence"), reversals, [CUBE]),
    Row(
        "DynamicPartition",
        lambda x: tf.dynamic_partition(x, [1, 0, 1, 0, 1], 2),
        [uniform(5, 2)],
        skip={"xla": "the shapes follow the values"},
    ),
    Row(
        names("SpaceToBatch SpaceToBatchND BatchToSpace BatchToSpaceND SpaceToDepth DepthToSpace"),
        blocks,
        [PIXELS],
    ),
    Row(
        names("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3"),
        quantized,
        [MATRIX],
        skip=STRAIGHT_THROUGH,
    ),
    Row(names("Unique UniqueV2"), uniques, [MATRIX]),
    Row(names("UniqueWithCounts UniqueWithCountsV2"), uniques_with_counts, [MATRIX], skip=NO_XLA),
    Row("ListDiff", without_nines, [uniform(3)], skip=NO_XLA),
    Row(
        "StatelessShuffle",
        lambda x: tf.random.experimental.stateless_shuffle(x, [1, 2]),
        [uniform(5, 2)],
        skip=NO_XLA,
    ),
    Row("TopKV2", largest, [np.array([[0.4, 1.5, 0.9], [1.2, 0.3, 0.7]])], grow=large.largest),
    Row(
        "ApproxTopK",
        nearly_largest,
        [uniform(2, 3)],
        dtypes=["float32"],
        grow=large.nearly_largest,
        skip={"unranked": "the op needs a known rank"},
    ),
    Row(
        "ExtractImagePatches",
        image_patches,
        [uniform(2, 3, 3, 1)],
        dtypes=REAL,
        grow=large.image_patches,
    ),
    Row("ExtractImagePatches", many_patches, [uniform(1, 2, 2, 2)], "many"),
    Row(
        "ExtractVolumePatches",
        volume_patches,
        [uniform(1, 2, 1, 3, 2)],
        skip=NO_XLA,
        grow=large.volume_patches,
    ),
    Row(
        names("ConjugateTranspose PadV2 Tile GatherV2 TensorScatterUpdate"),
        complex_mix,
        [complex_uniform(3, 2)],
        "complex",
        COMPLEX,
        grow=large.transposes("ConjugateTranspose", 1 + 1j),
    ),
]

_ONLY_SHAPE = "the result depends on the input's shape alone"
_INTEGERS = "the result is made of integers"
_QUANTIZER = "a backward kernel that only masks the gradient; stock stops at first order"

WITHOUT_GRADIENT = {
    **dict.fromkeys(names("Shape ShapeN Rank Size ZerosLike OnesLike"), _ONLY_SHAPE),
    **dict.fromkeys(names("BroadcastGradientArgs ConcatOffset InvertPermutation"), _INTEGERS),
    **dict.fromkeys(names("Const _EagerConst"), "a constant"),
    **dict.fromkeys(
        (f"FakeQuantWithMinMax{kind}Gradient" for kind in ("Args", "Vars", "VarsPerChannel")),
        _QUANTIZER,
    ),
    "EditDistance": "it counts edits between sequences of symbols",
    "PreventGradient": "its purpose is to raise an error",
    "QuantizeAndDequantize": "TensorFlow no longer runs it",
    "RefIdentity": "it runs only on reference variables, where it shares `Identity`'s rule",
    "StopGradient": "its purpose is to have none",
}
