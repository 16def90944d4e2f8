"""Awkward but valid uses of the array ops: odd index dtypes, ranks, axes and empty tensors."""

import math

import keras
import numpy as np
import tensorflow as tf

from tests.support.row import RELEASE, Row, permutation, uniform

ops = tf.raw_ops
i16, i32, i64 = np.int16, np.int32, np.int64
HAS_POLICY = "bad_indices_policy" in (ops.GatherNd.__doc__ or "")


def corner(op, label, f, shapes, integers=(), without=""):
    """`without` names the modes in which the forward op itself does not run."""
    args = [uniform(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    skip = dict.fromkeys(without.split(), "the forward op does not run")
    return Row(op, f, args, label, integers=list(integers), skip=skip, corner=True)


def none(*shape, dtype=i32):
    return np.zeros(shape, dtype)


def gather(name, shape, indices, axis, batch_dims=0, **options):
    f = lambda x, i, a: ops.GatherV2(params=x, indices=i, axis=a, batch_dims=batch_dims)
    return corner("GatherV2", name, f, [shape], [indices, axis], **options)


def gather_nd(name, shape, indices, without="", **policy):
    f = lambda x, i: tf.gather_nd(x, i, **policy)
    return corner("GatherNd", name, f, [shape], [indices], without)


GATHERS = [
    gather("rows", (3, 2), i16([[2, 0], [2, 2]]), i64(0)),
    gather("scalar", (3, 2), i32(1), i32(0)),
    gather("scalar-column", (3, 2), i64(1), i32(-1)),
    gather("first-from-the-end", (3, 2), i32([1, 1]), i32(-2)),
    gather("middle", (2, 3, 2), i16([[2, 0], [2, 2]]), i64(1)),
    gather("batched", (2, 2, 3, 2), i64([[[2], [2]], [[0], [1]]]), i32(2), 1),
    gather("batched-twice", (2, 2, 3), i16([[2, 2], [0, 1]]), i32(-1), 2),
    gather("negative-batch", (2, 3), i32([[2, 2], [0, 1]]), i32(1), -1),
    gather("int16-offsets-overflow", (3, 20000), i16([[5], [19999], [19999]]), i32(1), 1),
    gather("no-indices", (3, 2), none(0), i32(0)),
    gather("no-columns", (3, 2), none(2, 0), i32(1)),
    gather("empty-rows", (0, 3), i32([1, 1]), i32(1)),
    gather("empty-batch", (0, 3), none(0, 2), i32(1), 1),
    gather("rank-9", (2, 1, 1, 1, 3, 1, 1, 1, 2), i32([2, 2]), i32(4)),
    corner("Gather", "v1", lambda x, i: ops.Gather(params=x, indices=i), [(3, 2)], [i64([[2, 2]])]),
    gather_nd("rows", (3, 2), i16([[2], [2]])),
    gather_nd("elements", (3, 2), i16([[[2, 1]], [[2, 1]]])),
    gather_nd("one-element", (3, 2), i64([2, 1])),
    gather_nd("one-row", (3, 2), i32([2])),
    gather_nd("whole", (3, 2), none(2, 0)),
    gather_nd("none", (3, 2), none(0, 2)),
    gather_nd("empty", (0, 2), none(0, 2)),
    gather_nd("depth-7", (2,) * 7, i32([[1, 0, 1, 1, 0, 0, 1]])),
]


def scatters(name, shape, indices, without="", **policy):
    updates = indices.shape[:-1] + shape[indices.shape[-1] :]
    for op in ("Update", "Add", "Sub", "Max", "Min"):
        raw = getattr(ops, f"TensorScatter{op}")
        f = lambda x, u, i, raw=raw: raw(tensor=x, indices=i, updates=u, **policy)
        yield corner(f"TensorScatter{op}", name, f, [shape, updates], [indices], without)
    f = lambda u, i: tf.scatter_nd(i, u, np.array(shape, indices.dtype), **policy)
    yield corner("ScatterNd", name, f, [updates], [indices], without)


SCATTERS = [
    *scatters("duplicates", (3, 2), i64([[[2], [0]], [[2], [2]]])),
    next(scatters("few", (20, 10), i32([[7, 1], [1, 7], [7, 1]]))),
    *scatters("none", (3, 2), none(0, 2)),
]
if HAS_POLICY:
    IGNORE = {"bad_indices_policy": "IGNORE"}
    SCATTERS += scatters("ignored", (2, 2), i32([[0, 2], [1, 0], [-1, 1], [1, 0]]), **IGNORE)
    SCATTERS += [
        next(scatters("few-ignored", (20, 10), i32([[1, 0], [0, 10], [2, -10]]), **IGNORE))
    ]
    # Under XLA, the forward op of older releases clamps a bad index.
    IGNORE["without"] = "xla" if RELEASE < (2, 22) else ""
    GATHERS += [
        gather_nd("ignored-rows", (3, 2), i64([[3], [0], [-1]]), **IGNORE),
        gather_nd("ignored-elements", (3, 2), i32([[0, 2], [1, 0], [-1, 1]]), **IGNORE),
    ]


def strided(x, begin, end, strides):
    return tf.strided_slice(x, begin, end, strides, new_axis_mask=2, shrink_axis_mask=4)


def overwrite(name, shape, value, bounds, without="xla", **masks):
    def f(x, value, begin, end, strides):
        bounds = {"begin": begin, "end": end, "strides": strides}
        return ops.TensorStridedSliceUpdate(input=x, value=value, **bounds, **masks)

    return corner("TensorStridedSliceUpdate", name, f, [shape, value], list(bounds), without)


def concat(name, shapes, axis, then=lambda y: y):
    return corner("ConcatV2", name, lambda *a: then(tf.concat(a[:-1], a[-1])), shapes, [axis])


def look_up(y):
    return tf.gather(y, [2, 0, 2])


def updated(x, update, start):
    return keras.ops.slice_update(x, start, update)


SLICES = [
    corner("Slice", "int64", tf.slice, [(3, 4)], i64([[1, 1], [2, -1]])),
    corner("Slice", "scalar", tf.slice, [()], none(2, 0)),
    corner("Slice", "empty", tf.slice, [(3, 0)], i32([[3, 0], [0, 0]])),
    corner("XlaDynamicUpdateSlice", "", updated, [(3, 4), (2, 2)], [i32([1, 1])]),
    corner("XlaDynamicUpdateSlice", "clamped", updated, [(3, 4), (2, 2)], [i32([-1, 3])]),
    corner("Slice", "rank-8", tf.slice, [(2,) * 8], i32([[1, 0] * 4, [1] * 7 + [2]])),
    corner(
        "StridedSlice", "int16", strided, [(4, 3)], i16([[3, 0, 1], [0, 0, 2], [-2, 1, 1]]), "xla"
    ),
    corner("StridedSlice", "int64", strided, [(4, 3)], i64([[1, 0, -1], [1, 0, 0], [1, 1, 1]])),
    overwrite("plain", (4, 3), (2, 3), i64([[3], [1], [-1]]), without=""),
    overwrite("scalar", (4, 3), (), i32([[1], [3], [1]])),
    overwrite("leading-ones", (4, 3), (1, 1, 2, 1), i32([[1], [3], [1]])),
    overwrite("empty", (4, 3), (3,), i32([[1], [1], [1]])),
    overwrite(
        "all-masks",
        (3, 2, 3, 4),
        (2, 1, 1),
        i32([[9, 0, 0, 1, 2], [2, 0, 0, 2, 9], [1, 1, 1, 1, -1]]),
        begin_mask=1,
        ellipsis_mask=2,
        new_axis_mask=4,
        shrink_axis_mask=8,
        end_mask=16,
    ),
    concat("int64", [(2, 1), (2, 0), (2, 3)], i64(-1)),
    concat("many", [(1,)] * 17, i64(0)),
    concat("rank-9", [(2,) + (1,) * 7 + (2,)] * 2, i32(8)),
    concat("sparse-rows", [(1, 2), (0, 2), (2, 2)], i64(-2), look_up),
    concat("sparse-columns", [(3, 2), (3, 1)], i64(1), look_up),
    corner(
        "SplitV",
        "int64",
        lambda x, n, a: tf.split(x, n, a, num=2)[1],
        [(2, 3)],
        [i64([1, -1]), i32(-1)],
    ),
    corner("Unpack", "empty", lambda x: tf.unstack(x, 2, -1)[1], [(0, 2)]),
]

REPEATS = [
    corner("Tile", "int64", tf.tile, [(2, 1, 3)], [i64([2, 3, 1])]),
    corner("Tile", "no-copies", tf.tile, [(2, 3)], [i32([0, 2])]),
    corner("Tile", "scalar", tf.tile, [()], [none(0)]),
    corner("Tile", "rank-7", tf.tile, [(2, 1) * 3 + (2,)], [i32([2] * 7)]),
    corner("Tile", "sparse", lambda x, m: look_up(tf.tile(x, m)), [(2, 2)], [i32([2, 2])]),
    corner("BroadcastTo", "int64", tf.broadcast_to, [(2, 1)], [i64([3, 2, 2])]),
    corner("BroadcastTo", "empty", tf.broadcast_to, [(1, 2)], [i32([0, 2])]),
    corner("BroadcastTo", "ones", tf.broadcast_to, [()], [i32([1, 1])]),
    corner("BroadcastTo", "same", tf.broadcast_to, [(1, 2)], [i32([1, 2])]),
    corner("Fill", "int64", lambda x, shape: tf.fill(shape, x), [()], [i64([2, 3])]),
    corner("Fill", "empty", lambda x, shape: tf.fill(shape, x), [()], [i32([0])]),
]


def pad(x, constant, paddings):
    return ops.PadV2(input=x, paddings=paddings, constant_values=constant)


def diagonals(version, k, band, **align):
    """The three diagonal ops on a batch of 3 × 4 matrices."""
    make, read, write = (
        getattr(ops, f"Matrix{n}{version}") for n in ("Diag", "DiagPart", "SetDiag")
    )
    name, k = "-".join([*map(str, np.ravel(k)), *align.values()]), [i32(k)]
    size = {"num_rows": 3, "num_cols": 4}
    f = lambda d, p, k: make(diagonal=d, k=k, padding_value=p, **size, **align)
    yield corner(f"MatrixDiag{version}", name, f, [band, ()], k, without="dynamic")
    f = lambda x, p, k: read(input=x, k=k, padding_value=p, **align)
    yield corner(f"MatrixDiagPart{version}", name, f, [(2, 3, 4), ()], k)
    f = lambda x, d, k: write(input=x, diagonal=d, k=k, **align)
    yield corner(
        f"MatrixSetDiag{version}",
        name,
        f,
        [(2, 3, 4), band],
        k,
        without="dynamic" if len(band) > 2 else "",
    )


PADS = [
    corner("PadV2", "int64", pad, [(2, 3), ()], [i64([[1, 0], [2, 1]])]),
    corner("PadV2", "empty", pad, [(0, 3), ()], [i32([[1, 0], [0, 0]])]),
    corner("PadV2", "scalar", pad, [(), ()], [none(0, 2)]),
    corner("Pad", "empty", tf.pad, [(0, 3)], [i64([[1, 0], [0, 2]])]),
    corner(
        "MirrorPad",
        "int64",
        lambda x, p: tf.pad(x, p, "REFLECT"),
        [(2, 3)],
        [i64([[1, 1], [2, 0]])],
    ),
    corner(
        "MirrorPad",
        "empty",
        lambda x, p: tf.pad(x, p, "SYMMETRIC"),
        [(0, 3)],
        [i32([[0, 0], [3, 1]])],
    ),
    *diagonals("V2", [-2, 2], (2, 5, 3)),
    *diagonals("V3", [-2, 2], (2, 5, 3), align="LEFT_RIGHT"),
    *diagonals("V3", [2, 3], (2, 2, 2), align="RIGHT_RIGHT"),
    *diagonals("V3", -1, (2, 2)),
    corner("MatrixDiagV3", "empty", lambda d, p: tf.linalg.diag(d, padding_value=p), [(2, 0), ()]),
    corner("MatrixDiagPartV3", "empty", tf.linalg.diag_part, [(2, 0, 3)]),
    corner("MatrixDiagPart", "tall", lambda x: ops.MatrixDiagPart(input=x), [(2, 3, 2)]),
    corner(
        "MatrixSetDiag", "tall", lambda x, d: ops.MatrixSetDiag(input=x, diagonal=d), [(3, 2), (2,)]
    ),
    corner("MatrixBandPart", "int64", tf.linalg.band_part, [(2, 3, 2)], i64([-1, 0])),
]


def top_k(name, shape, k, index_type, without=""):
    f = lambda x, k: tf.math.top_k(x, k, index_type=index_type)[0]
    return corner("TopKV2", name, f, [shape], [k], without)


def shuffle(x):
    return tf.random.experimental.stateless_shuffle(x, [1, 2])


def unique(x, axis):
    return ops.UniqueWithCountsV2(x=x, axis=axis, out_idx=tf.int64)[0]


SELECTIONS = [
    corner("Transpose", "negative", tf.transpose, [(2, 3, 4)], [i64(permutation(-1, 0, -2))]),
    corner("Transpose", "scalar", lambda x, p: ops.Transpose(x=x, perm=p), [()], [none(0)]),
    corner(
        "Transpose", "rank-9", tf.transpose, [(2, 3) + (2,) * 7], [i32([8, 1, 3, 0, 7, 2, 6, 4, 5])]
    ),
    top_k("int16", (3, 20000), i32(2), tf.int16),
    top_k("int64", (2, 2, 4), i64(3), tf.int64),
    top_k("none", (2, 4), i32(0), tf.int32),
    top_k("empty", (0, 4), i32(2), tf.int32),
    corner("UniqueWithCountsV2", "columns", unique, [(2, 3, 2)], [i64([-2])], "xla"),
    corner("UniqueWithCountsV2", "no-axis", unique, [(3,)], [none(0)], "xla"),
    corner("Unique", "empty", lambda x: tf.unique(x)[0], [(0,)], without="xla"),
    *(
        corner("StatelessShuffle", f"{len(s)}d-{math.prod(s)}", shuffle, [s], without="xla")
        for s in [(7,), (7, 2), (), (0, 2)]
    ),
    corner("Reshape", "empty", tf.reshape, [(0, 3)], [i64([3, 0, 2])]),
    corner("ExpandDims", "int64", tf.expand_dims, [(2, 0)], [i64(-1)]),
    corner("ReverseV2", "int64", tf.reverse, [(2, 3)], [i64([-1])]),
    corner(
        "ReverseSequence",
        "batch-last",
        lambda x, n: tf.reverse_sequence(x, n, 0, 1),
        [(3, 2)],
        [i32([0, 3])],
    ),
    corner(
        "SpaceToBatchND",
        "int64",
        tf.space_to_batch,
        [(1, 3, 2)],
        [i64([2]), i64([[0, 1]])],
        "unranked",
    ),
    corner(
        "BatchToSpaceND",
        "int64",
        tf.batch_to_space,
        [(2, 2, 1)],
        [i64([2]), i64([[0, 1]])],
        "unranked",
    ),
]


def image(name, shape, window, strides, rates, padding):
    sizes = [[1, *pair, 1] for pair in (window, strides, rates)]
    return corner(
        "ExtractImagePatches", name, lambda x: tf.image.extract_patches(x, *sizes, padding), [shape]
    )


def volume(name, shape, window, strides, padding):
    sizes = [[1, *triple, 1] for triple in (window, strides)]
    f = lambda x: tf.extract_volume_patches(x, *sizes, padding)
    return corner("ExtractVolumePatches", name, f, [shape], without="xla")


PATCHES = [
    image("dilated", (2, 7, 6, 2), (3, 2), (2, 3), (2, 3), "SAME"),
    image("gaps", (1, 8, 7, 1), (1, 2), (4, 4), (1, 1), "SAME"),
    image("valid", (2, 6, 5, 1), (3, 2), (2, 1), (1, 2), "VALID"),
    image("no-patches", (1, 2, 5, 1), (3, 2), (1, 1), (1, 1), "VALID"),
    image("no-images", (0, 3, 3, 2), (2, 2), (1, 1), (1, 1), "SAME"),
    image("padded-tiles", (2, 5, 7, 2), (3, 4), (3, 4), (1, 1), "SAME"),
    image("cropped-tiles", (2, 17, 18, 1), (4, 3), (4, 3), (1, 1), "VALID"),
    volume("gaps", (1, 8, 7, 3, 2), (1, 2, 3), (4, 4, 2), "SAME"),
    volume("large", (2, 9, 9, 8, 3), (2, 2, 2), (1, 2, 1), "VALID"),
    volume("tiles", (2, 4, 7, 4, 2), (2, 3, 2), (2, 3, 2), "SAME"),
]

ROWS = GATHERS + SCATTERS + SLICES + REPEATS + PADS + SELECTIONS + PATCHES
