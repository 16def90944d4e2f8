"""Fourier transforms and decoders."""

import functools

import numpy as np
import tensorflow as tf

from tests.support.row import COMPLEX, Row, complex_uniform, on_older_releases, uniform
from tests.table.images import SINGLE

signal = tf.signal
real_row = functools.partial(Row, skip=on_older_releases(xla="XLA has no double-precision kernel"))


def cropped(op, f, value, lengths, shape, **options):
    """The transform is shorter than `value`. It is timed whole, where stock is right."""
    small = value[(slice(None), *[slice(3)] * len(lengths))]
    draw = complex_uniform if np.iscomplexobj(value) else uniform
    grow = lambda count: [
        Row(op, f, [draw(*shape) if count > small.size * 9 else small], **options)
    ]
    return real_row(op, lambda x: f(x, lengths), [value], grow=grow, **options)


def both_ways(x):
    pairs = (signal.fft, signal.ifft), (signal.fft2d, signal.ifft2d), (signal.fft3d, signal.ifft3d)
    return [transform(x) for pair in pairs for transform in pair]


INVERSE = {"dtypes": COMPLEX}
ROWS = [
    cropped("RFFT", signal.rfft, uniform(2, 5), [4], (1000, 1024)),
    cropped("RFFT2D", signal.rfft2d, uniform(1, 3, 4), [2, 3], (16, 256, 256), corner=True),
    real_row("RFFT3D", lambda x: signal.rfft3d(x, [2, 3, 3]), [uniform(3, 2, 4)], corner=True),
    cropped("IRFFT", signal.irfft, complex_uniform(2, 4), [5], (1000, 513), corner=True, **INVERSE),
    cropped(
        "IRFFT2D",
        signal.irfft2d,
        complex_uniform(1, 3, 4),
        [2, 4],
        (16, 256, 129),
        corner=True,
        **INVERSE,
    ),
    real_row(
        "IRFFT3D", lambda x: signal.irfft3d(x, [2, 2, 3]), [complex_uniform(3, 2, 3)], **INVERSE
    ),
    Row(
        ("FFT", "IFFT", "FFT2D", "IFFT2D", "FFT3D", "IFFT3D"),
        both_ways,
        [complex_uniform(2, 2, 3)],
        dtypes=COMPLEX,
        corner=True,
    ),
    Row(
        "CTCGreedyDecoder",
        lambda x: tf.nn.ctc_greedy_decoder(x, [3, 2])[1],
        [uniform(3, 2, 4)],
        dtypes=SINGLE,
        skip={"xla": "XLA has no kernel for the op"},
        corner=True,
    ),
]
