"""Import this module to switch the rules on, for the whole process."""

from tfgrads import _switch

__all__: list[str] = []

if not _switch.is_enabled():
    _switch.enable()
