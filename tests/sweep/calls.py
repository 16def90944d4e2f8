"""How to call each public function of TensorFlow and Keras on float tensors alone.

A required parameter takes its value from `SETTINGS`, and is otherwise a float tensor to vary.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

MODULES = {
    "tf.nn": tf.nn,
    "tf.math": tf.math,
    "tf.math.special": tf.math.special,
    "tf.linalg": tf.linalg,
    "tf.signal": tf.signal,
    "tf.image": tf.image,
    "tf.experimental.numpy": tf.experimental.numpy,
    "keras.ops": keras.ops,
    "keras.ops.image": keras.ops.image,
    "keras.activations": keras.activations,
    "keras.losses": keras.losses,
}

# These take no float tensor, return none, are steps, or draw anew at each call.
LEFT_OUT = re.compile(
    r"experimental_|(de)?serialize$|get$|(de|en)code|jpeg|jxl|bitwise_|logical_|.*_shift$|.*_sampler$"
    r"|random_|.*sample_distorted|.*non_max_suppression(_padded|_overlaps)?$|.*_jpeg_quality$"
    r"|(empty|eye|identity|ones|zeros|tri|finfo|issubdtype|promote_types|result_type|ix_|gcd|lcm)$"
    r"|(bartlett|blackman|hamming|hanning|kaiser|(hamming|hann|vorbis)_window|diag_indices)$"
    r"|(compute_accidental_hits|collapse_repeated|confusion_matrix|in_top_k|invert_permutation)$"
    r"|(reduce_all|reduce_any|sobol_sample|linear_to_mel_weight_matrix|multi_hot|histogram)$"
    r"|(around|round|argpartition|digitize|searchsorted|is_jpeg|extract_jpeg_shape|ctc_beam_search_decoder)$"
    r"|(generate_bounding_box_proposals|inverse_stft_window_fn|ctc_decode|arange|bincount)$"
    # These have no kernel on a CPU, or none in Keras's backend.
    r"|(i?r?fftnd|vectorize)$"
)

MATRIX, IMAGE = (3, 3), (1, 3, 3, 3)
SETTINGS = {
    **dict.fromkeys(["axis", "axis1", "source", "offset_height", "offset_width", "num_upper"], 0),
    **dict.fromkeys(["axis2", "destination", "shift", "num_lower", "strides", "stride"], 1),
    **dict.fromkeys(["ksize", "pool_size", "kernel_size", "block_size", "repeats", "k", "n"], 2),
    **dict.fromkeys(["frame_step", "sequence_stride", "output_size", "num_segments"], 2),
    **dict.fromkeys(["indices_or_sections", "target_height", "target_width"], 3),
    **dict.fromkeys(["frame_length", "sequence_length", "fft_length"], 4),
    **dict.fromkeys(["segment_ids", "indices", "ids"], np.array([0, 0, 1], "i")),
    **dict.fromkeys(["max_delta", "lower"], 0.3),
    **dict.fromkeys(["max_val", "upper"], 1.0),
    **dict.fromkeys(["size", "crop_size"], (3, 2)),
    "axes": [0],
    "central_fraction": 0.5,
    "dtype": "float32",
    "newshape": [9],
    "padding": "SAME",
    "pad_width": [[1, 0], [0, 1]],
    "perm": [1, 2, 0],
    "seed": [1, 2],
    "shape": [2, 3, 3],
}
_SCALARS = re.compile(r"(scalar|delta|.*_factor|variance_epsilon|fill_value)$")


@dataclasses.dataclass(frozen=True)
class Call:
    """`run(function, *tensors)`, and the tensors' shapes. Without `run`, as the signature asks."""

    run: Callable | None = None
    shapes: tuple = ()


def call(run, *shapes):
    count = len(inspect.signature(run).parameters) - 1
    return Call(run, shapes or (MATRIX,) * count)


def shaped(*shapes):
    return Call(None, shapes)


traced = functools.cache(lambda f: tf.function(f, autograph=False))
compiled = functools.cache(lambda f: tf.function(f, jit_compile=True))


def single(x):
    return tf.cast(x, tf.float32)


def symmetric(a):
    return (a + tf.transpose(a)) / 2 + np.diag([0.0, 1, 2])


def definite(a):
    return a @ tf.transpose(a) / 4 + np.eye(3)


def upright(vectors):
    """Without the arbitrary sign of each column."""
    return vectors * vectors[:1]


def eigenpairs(pair):
    return pair[0], upright(pair[1])


def windowed(rank):
    return (1, *[3] * rank, 2), (*[2] * rank, 2, 2)


def sparse_ids(values=(0, 2, 1)):
    return tf.SparseTensor([[0, 0], [0, 1], [1, 0]], values, [2, 2])


def sampled(f, *tensors):
    weights, biases, inputs = map(single, tensors)
    drawn = tf.constant([0, 2], tf.int64), [[0.5]] * 3, [0.4, 0.3]
    return f(weights, biases, tf.ones([3, 1], tf.int64), inputs, 2, 3, sampled_values=drawn)


LABELS, STEPS, BOX = np.array([0, 2, 1]), [1, 1, 1, 1], [[0.1, 0.2, 0.8, 0.9]]
LINE, PLANE, VOLUME = map(windowed, (1, 2, 3))
CORNERS = np.array([[[0.0, 0], [0, 3], [3, 0], [3, 3]]])

# The first pattern that matches the end of a full name holds.
CALLS = {
    # Lists and callbacks.
    r"accumulate_n|add_n|global_norm|concatenate|[a-z_]*stack(?<!unstack)": call(
        lambda f, x, y: f([x, y])
    ),
    r"atleast_.d|broadcast_arrays": call(lambda f, x: f(x)),
    r"meshgrid": call(lambda f, x, y: f(x, y), (3,), (3,)),
    r"einsum": call(lambda f, x, y: f("ij,jk->ki", x, y)),
    r"tensordot": call(lambda f, x, y: f(x, y, 1)),
    r"polyval": call(lambda f, a, b, x: f([a, b, a], x)),
    r"select": call(lambda f, x, y: f([np.eye(3) > 0, np.eye(3) < 1], [x, y], 0.0)),
    r"where": call(lambda f, x, y: f(np.eye(3) > 0, x, y)),
    r"compress": call(lambda f, x: f([True, False, True], x, 0)),
    r"associative_scan": call(lambda f, x: f(tf.multiply, x)),
    r"scan": call(lambda f, x: f(lambda a, b: (a * b, a + b), x[0], x)),
    r"map|vectorized_map": call(lambda f, x: f(tf.sin, x)),
    r"cond": call(lambda f, x: f(True, lambda: x * x, lambda: x)),
    r"switch": call(lambda f, x: f(1, [tf.cos, tf.sin], x)),
    r"fori_loop": call(lambda f, x: f(0, 2, lambda _, y: y * y, x)),
    r"while_loop": call(lambda f, x: f(lambda i, _: i < 2, lambda i, y: (i + 1, y * y), (0, x))[1]),
    r"jvp": call(lambda f, x, t: f(tf.sin, (x,), (t,))),
    r"custom_gradient": call(
        lambda f, x: f(lambda x: (x * x, lambda upstream: 2 * x * upstream))(x)
    ),
    r"with_space_to_batch": call(lambda f, x: f(x, [2], "VALID", lambda y, *_: y * y), (1, 4, 2)),
    # Indexing.
    r"take_along_axis": call(lambda f, x: f(x, LABELS[None], 0)),
    r"get_item": call(lambda f, x: f(x, 1)),
    r"slice": call(lambda f, x: f(x, [1, 0], [2, 2])),
    r"slice_update": call(lambda f, x, u: f(x, [1, 0], u), MATRIX, (2, 2)),
    r"scatter": call(lambda f, u: f([[2], [0], [2]], u, [4, 3])),
    r"scatter_update": call(lambda f, x, u: f(x, [[2]], u), MATRIX, (1, 3)),
    r"one_hot": call(lambda f, x: x * f(LABELS, 3, dtype="float64")),
    r"pad": call(lambda f, x: f(x, SETTINGS["pad_width"], "reflect")),
    r"tile": call(lambda f, x: f(x, [2, 1])),
    r"rearrange": call(lambda f, x: f(x, "a b -> b a")),
    r"ldexp": call(lambda f, x: f(x, LABELS)),
    r"full": call(lambda f, x: f([2], x, "float64"), ()),
    r"approx_m.._k": call(lambda f, x: compiled(f)(single(x), 2)),
    r"dsplit": shaped((2, 2, 3)),
    r"vander|correlate|interp|trapezoid": shaped(*[(3,)] * 3),
    r"set_diag|bias_add": shaped(MATRIX, (3,)),
    r"glu|view_as_complex": shaped((3, 2)),
    r"(nan)?(quantile|percentile)": call(lambda f, x: f(x, 0.3)),
    r"(lin|log|geom)space": call(lambda f, x, y: f(x, y, 4), (), ()),
    # Linear algebra.
    r"cholesky|logdet": call(lambda f, a: f(definite(a))),
    r"eigvalsh": call(lambda f, a: f(symmetric(a))),
    r"eigh": call(lambda f, a: eigenpairs(f(symmetric(a)))),
    r"eigvals": call(lambda f, a: tf.sort(tf.math.real(f(a)))),
    r"eig": call(lambda f, a: (lambda w, v: tf.linalg.matvec(v * tf.math.conj(v), w))(*f(a))),
    r"eigh_tridiagonal": call(lambda f, a, b: eigenpairs(traced(f)(a, b, False)), (3,), (2,)),
    r"svd": call(lambda f, a: f(a, compute_uv=False)),
    r"logm": call(lambda f, a: f(tf.cast(definite(a), tf.complex128))),
    r"sqrtm": call(lambda f, a: f(definite(a))),
    r"polygamma": call(lambda f, x: f(tf.ones_like(x), x)),
    r"zeta": call(lambda f, s, q: f(s + 2, q)),
    r"(arc|a)cosh": call(lambda f, x: f(x + 1)),
    # Signals.
    r"keras.ops.(fft|i?fft2|irfft)": call(lambda f, x, y: f((x, y))),
    r"istft": call(lambda f, x, y: f((x, y), 4, 2, 4)),
    r"inverse_stft": call(lambda f, x, y: f(tf.complex(x, y), 4, 2)),
    r"i?fft(2d|3d)?|irfft(2d|3d)?": call(lambda f, x, y: f(tf.complex(x, y)), *[(2, 2, 3)] * 2),
    r"rfft3d": shaped((2, 2, 4)),
    r"stft|frame|mdct|extract_sequences": shaped((8,)),
    r"inverse_mdct": shaped((3, 4)),
    r"kaiser_.*window": call(lambda f, beta: f(6, beta, tf.float64), ()),
    # Networks.
    r"(avg|max)_pool1d|conv1d": shaped(*LINE),
    r"(avg|max)_pool3d": call(lambda f, x: f(single(x), 2, 1, "SAME"), VOLUME[0]),
    r"conv3d": call(lambda f, x, w: f(x, w, [1] * 5, "SAME"), *VOLUME),
    r"depthwise_conv2d": call(lambda f, x, w: f(x, w, STEPS, "SAME"), *PLANE),
    r"separable_conv2d": call(lambda f, x, w, p: f(x, w, p, STEPS, "SAME"), *PLANE, (1, 1, 4, 2)),
    r"separable_conv": shaped(*PLANE, (1, 1, 4, 2)),
    r"atrous_conv2d": call(lambda f, x, w: f(x, w, 2, "SAME"), *PLANE),
    r"atrous_conv2d_transpose": call(lambda f, x, w: f(x, w, PLANE[0], 2, "SAME"), *PLANE),
    r"conv1d_transpose": call(lambda f, x, w: f(x, w, LINE[0], 1), *LINE),
    r"tf.nn.conv(2d)?_transpose": call(lambda f, x, w: f(x, w, PLANE[0], 1), *PLANE),
    r"conv3d_transpose": call(lambda f, x, w: f(x, w, VOLUME[0], 1), *VOLUME),
    r"depthwise_conv2d_backprop_filter": call(
        lambda f, x, g: f(x, [2, 2, 2, 1], g, STEPS, "SAME"), PLANE[0], PLANE[0]
    ),
    r"depthwise_conv2d_backprop_input": call(
        lambda f, w, g: f(PLANE[0], w, g, STEPS, "SAME"), (2, 2, 2, 1), PLANE[0]
    ),
    r"(dilation|erosion)2d": call(
        lambda f, x, w: f(x, w, STEPS, "SAME", "NHWC", STEPS), PLANE[0], (2, 2, 2)
    ),
    r"fractional_..._pool": call(lambda f, x: f(x, [1, 2, 2, 1], seed=1), IMAGE),
    r"tf.nn.pool": call(lambda f, x: f(x, [2, 2], "AVG"), IMAGE),
    r"conv(2d|olution|_transpose)?|depthwise_conv|.*_pool(2d|_with_argmax)?": shaped(*PLANE),
    r"lrn|local_response_normalization": call(lambda f, x: f(single(x)), IMAGE),
    r"space_to_batch": call(lambda f, x: f(x, [2, 2], [[0, 1], [1, 0]]), IMAGE),
    r"depth_to_space|space_to_depth|unfold": shaped((1, 2, 2, 4)),
    r"fold": call(lambda f, x: traced(f)(x, 3, 2), (1, 4, 4)),
    r"dropout": call(lambda f, x: (tf.random.set_seed(0), f(x, 0.5, seed=1))[1]),
    r"keras.ops.batch_normalization": shaped(MATRIX, (3,), (3,)),
    r"batch_norm_with_global_normalization": call(
        lambda f, x, mean, variance, beta, gamma: f(x, mean, variance, beta, gamma, 0.1, True)
    ),
    r"dot_product_attention": shaped(*[(1, 3, 1, 2)] * 3),
    r"(safe_)?embedding_lookup_sparse": call(
        lambda f, x, w: f(x, tf.cast(sparse_ids(), tf.int64), sparse_ids(w), "sqrtn"), MATRIX, (3,)
    ),
    r"nce_loss|sampled_softmax_loss": call(sampled, MATRIX, (3,), MATRIX),
    r"sigmoid_cross_entropy_with_logits": call(lambda f, y, z: f(y, z)),
    r"sparse_(softmax_cross_entropy_with_logits|categorical_.*)": call(lambda f, z: f(LABELS, z)),
    r"ctc_loss": call(
        lambda f, z: f(np.array([[1], [2]], "i"), single(z), [1, 1], [2, 1]), (2, 2, 3)
    ),
    r"circle": call(lambda f, x: f(LABELS // 2, x / 8)),
    r"ctc": call(lambda f, z: f(np.array([[1]], "i"), z), (1, 2, 3)),
    r"ctc_greedy_decoder": call(lambda f, z: f(z, [3])[1], (3, 1, 3)),
    # Images.
    r"hsv_to_rgb|rgb_to_hsv": shaped((1, 1, 2, 3)),
    r"grayscale_to_rgb": shaped((1, 2, 2, 1)),
    r"crop_and_resize": call(lambda f, x, box: f(x, single(box), [0], [3, 2]), IMAGE, (1, 4)),
    r"draw_bounding_boxes": call(lambda f, x, c: f(single(x), [BOX], single(c)), IMAGE, (1, 3)),
    r"extract_glimpse": call(lambda f, x: f(single(x), [2, 2], [[0.0, 0.0]]), IMAGE),
    r"tf.image.extract_patches": call(lambda f, x: f(x, [1, 2, 2, 1], STEPS, STEPS, "SAME"), IMAGE),
    r"extract_patches_3d": call(lambda f, x: f(x, 2), VOLUME[0]),
    r"reconstruct_patches": call(lambda f, x: f(x, 2, (4, 4)), (1, 2, 2, 4)),
    r"non_max_suppression_with_scores": call(lambda f, s: f(BOX, single(s), 1), (1,)),
    r"stateless_random_crop": call(lambda f, x: f(x, [2, 2], [1, 2])),
    r"adjust_(hue|saturation|contrast)": call(
        lambda f, x, by: f(single(x), single(by) / 2), (1, 2, 3), ()
    ),
    r"stateless_random_(hue|saturation|contrast)": call(
        lambda f, x: f(single(x), *[0.3, 0.6][: 1 + ("hue" not in f.__name__)], seed=[1, 2]),
        (1, 2, 3),
    ),
    r"ssim": call(lambda f, x, y: traced(f)(x, y, 1.0, filter_size=2), IMAGE, IMAGE),
    r"ssim_multiscale": call(
        lambda f, x, y: traced(f)(x, (x + y) / 2, 1.0, (0.4, 0.6), 2), *[(4, 4, 1)] * 2
    ),
    r"crop_images": call(lambda f, x: f(x, 1, 0, 0, 1), IMAGE),
    r"pad_to_bounding_box": call(lambda f, x: f(x, 1, 0, 4, 3), IMAGE),
    r"pad_images": call(lambda f, x: f(x, 1, 0, 0, 1), IMAGE),
    r"affine_transform": call(
        lambda f, x, t: f(x, t / 30 + [1, 0, 0.4, 0, 1, 0.3, 0, 0]), IMAGE, (8,)
    ),
    r"perspective_transform": call(
        lambda f, x, p: f(x, CORNERS, CORNERS + p / 8 + 0.3), IMAGE, (1, 4, 2)
    ),
    r"elastic_transform": call(lambda f, x: f(x, 1.0, 1.0, seed=1), IMAGE),
    r"map_coordinates": call(lambda f, x, at: f(x, at, 1), MATRIX, (2, 3)),
    r"scale_and_translate": call(
        lambda f, x, scale, by: f(x, (4, 4), scale + 1, by, (0, 1), "cubic"), MATRIX, (2,), (2,)
    ),
}


def names():
    return [
        f"{home}.{name}"
        for home, module in MODULES.items()
        for name, function in vars(module).items()
        if inspect.isfunction(function) and name[0] != "_" and not LEFT_OUT.match(name)
    ]


def on_tensors(full_name):
    """The function of that name as one of float tensors, and their shapes."""
    home, name = full_name.rsplit(".", 1)
    function = getattr(MODULES[home], name)
    matches = (c for end, c in CALLS.items() if re.search(rf"(^|\.)({end})$", full_name))
    how = next(matches, Call())
    if how.run:
        return lambda *tensors: how.run(function, *tensors), how.shapes
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    varied = [name for name in required if name not in SETTINGS]
    default = IMAGE if home.endswith("image") else MATRIX
    shapes = how.shapes[: len(varied)] or [() if _SCALARS.match(p) else default for p in varied]

    def run(*tensors):
        given = SETTINGS | dict(zip(varied, tensors, strict=True))
        return function(*(given[name] for name in required))

    return run, shapes
