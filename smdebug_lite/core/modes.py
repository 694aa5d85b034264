"""The phases of a job. Steps are counted per mode as well as globally."""

from enum import Enum

from smdebug_lite.exceptions import SMDebugValueError


class ModeKeys(Enum):
    """A job's phase. GLOBAL stands for "no mode set" when writing and "any mode" when reading."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4

    __hash__ = object.__hash__  # Members are singletons. Enum's own is a call in Python.


def as_mode(mode: object) -> ModeKeys:
    """Return `mode` as a member of the enum, which may be given by name in any letter case."""
    if isinstance(mode, ModeKeys):
        return mode
    if isinstance(mode, str) and mode.upper() in ModeKeys.__members__:
        return ModeKeys[mode.upper()]
    raise SMDebugValueError(
        f"Unknown mode {mode!r}. Use smdebug_lite.modes.TRAIN, EVAL, PREDICT or GLOBAL."
    )
