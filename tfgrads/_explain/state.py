"""Running a user's function without leaving a mark on its variables or random state."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfgrads import _internals


class Saved:
    """The values that variables had before they were first written."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """A block in which this thread's writes are noted, those of traced functions included."""
        return _internals.observing_writes(self._save)

    def restore(self) -> None:
        with _internals.stop_recording():
            # A variable may have several handles, and then its earliest value must win.
            for handle, value in reversed(list(self._values.values())):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _save(self, handle: tf.Tensor) -> None:
        dtype = None if id(handle) in self._values else _internals.variable_dtype(handle)
        if dtype is not None:
            with _internals.stop_recording():
                # A variable that is being made keeps its initial value.
                if tf.raw_ops.VarIsInitializedOp(resource=handle):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    self._values[id(handle)] = handle, value


@contextlib.contextmanager
def variables_preserved() -> Iterator[None]:
    """A block after which every variable is as before, the states of random generators too."""
    saved = Saved()
    try:
        with saved.watching():
            yield
    finally:
        saved.restore()


@contextlib.contextmanager
def all_preserved() -> Iterator[None]:
    """The same, and the global random states of TensorFlow, NumPy and Python are as before."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with variables_preserved(), _internals.drawing_aside():
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
