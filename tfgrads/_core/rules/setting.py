"""Where zeros absorb: in the process, as the switch says, or in one thread, for a debugger."""

import contextlib
import enum
import threading
from collections.abc import Iterator


class Absorb(enum.Enum):
    ALWAYS = enum.auto()
    AS_STOCK = enum.auto()
    NEVER = enum.auto()


class _Setting(threading.local):
    absorb = Absorb.ALWAYS  # The class attribute is the process's; a thread may shadow it.


_setting = _Setting()


def set_absorbing(absorbs: bool) -> None:
    """If not, zeros absorb only where they do in stock's kernels."""
    _Setting.absorb = Absorb.ALWAYS if absorbs else Absorb.AS_STOCK


def setting() -> Absorb:
    """Where zeros absorb in this thread, which a kept trace depends on."""
    return _setting.absorb


def is_absorbing() -> bool:
    return _setting.absorb is Absorb.ALWAYS


@contextlib.contextmanager
def absorbing_in_this_thread(absorbs: bool) -> Iterator[None]:
    """If not, zeros absorb nowhere, which shows where they would have."""
    before = dict(vars(_setting))
    _setting.absorb = Absorb.ALWAYS if absorbs else Absorb.NEVER
    try:
        yield
    finally:
        vars(_setting).clear()
        vars(_setting).update(before)
