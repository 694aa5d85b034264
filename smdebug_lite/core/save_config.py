"""When to save: on step ranges, on time ranges, or every so many seconds."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from smdebug_lite.core import changes
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.json_value import JsonValue
from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.core.values import to_float, to_int, to_list
from smdebug_lite.exceptions import SMDebugTypeError, SMDebugValueError

DEFAULT_SAVE_INTERVAL = 500
STEP_KEYS = ("save_interval", "save_steps", "start_step", "end_step")
TIME_KEYS = ("start_unix_time", "duration", "save_interval_seconds")


class StepTime(NamedTuple):
    """When steps began, in Unix seconds: this one, its mode's previous one, the hook's first."""

    now: float
    previous: float | None
    first: float


def _noting(change: Any) -> Any:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return change(self, *args, **kwargs)
        finally:
            vars(self).clear()
            changes.note()

    return method


class _StepList(list[int]):
    """A list that tells of each edit, and is searched quickly however long it is."""

    def first_from(self, step: int) -> float:
        """The lowest that is not below `step`."""
        if (ordered := vars(self).get("ordered")) is None:
            ordered = vars(self)["ordered"] = [*sorted(self), math.inf]
        return ordered[bisect.bisect_left(ordered, step)]

    append, extend, insert = map(_noting, (list.append, list.extend, list.insert))
    remove, pop, clear = map(_noting, (list.remove, list.pop, list.clear))
    __setitem__, __delitem__ = map(_noting, (list.__setitem__, list.__delitem__))
    __iadd__, __imul__ = map(_noting, (list.__iadd__, list.__imul__))


class _ByMode(dict[ModeKeys, "SaveConfigMode | None"]):
    """A dict that tells of each edit."""

    __setitem__, update, __ior__ = map(_noting, (dict.__setitem__, dict.update, dict.__ior__))


class SaveConfigMode(JsonValue):
    """The schedule for one mode.

    A step is saved if it is in `save_steps`, or if it lies in both ranges and an interval picks it.

    - The step range runs from `start_step` up to, and not including, `end_step`.
    - The time range starts at `start_unix_time` (default: the first step) and lasts `duration`
      seconds (default: for ever).
    - `save_interval` picks its multiples. It defaults to 500; to 1 if a time range is given; and to
      none if `save_interval_seconds` is given.
    - `save_interval_seconds` picks the first step that begins in each period of that length.
    """

    def __init__(
        self,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | str | None = None,
        *,
        start_unix_time: float | str | None = None,
        duration: float | str | None = None,
        save_interval_seconds: float | str | None = None,
    ) -> None:
        self.start_step = 0 if start_step is None else to_int("start_step", start_step)
        self.end_step = None if end_step is None else to_int("end_step", end_step)
        self.save_steps: Any = save_steps
        self.start_unix_time = _seconds("start_unix_time", start_unix_time, positive=False)
        self.duration = _seconds("duration", duration)
        self.save_interval_seconds = _seconds("save_interval_seconds", save_interval_seconds)
        self.save_interval: int | None = None
        if save_interval is not None:
            self.save_interval = to_int("save_interval", save_interval, minimum=1)
        elif save_interval_seconds is None:
            timed = start_unix_time is not None or duration is not None
            self.save_interval = 1 if timed else DEFAULT_SAVE_INTERVAL
        if self.end_step is not None and self.end_step < self.start_step:
            raise SMDebugValueError(
                f"end_step ({self.end_step}) lies before start_step ({self.start_step}). "
                "It is the first step that is no longer saved."
            )
        if self.start_unix_time is not None and self.start_unix_time > 1e11:
            raise SMDebugValueError(
                f"start_unix_time ({start_unix_time}) is thousands of years away. "
                "Give it in seconds, as time.time() does."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "save_steps":
            value = _StepList(to_int(name, step) for step in to_list(name, value))
        super().__setattr__(name, value)
        changes.note()

    def first_step_from(self, step: int) -> float:
        """No step from this one on is saved before the one that it gives."""
        timed = self.save_interval_seconds, self.start_unix_time, self.duration
        if timed != (None, None, None) or type(self) is not SaveConfigMode:
            return step
        listed, interval = self.save_steps.first_from(step), self.save_interval
        if interval is None:
            return listed
        picked = -(-max(step, self.start_step) // interval) * interval
        return min(listed, picked) if self.end_step is None or picked < self.end_step else listed

    def should_save_step(self, step_num: int, time: StepTime | None = None) -> bool:
        """Whether to save this mode's step `step_num`. Without `time`, it begins now, as first."""
        if self.save_steps and self.save_steps.first_from(step_num) == step_num:
            return True
        if step_num < self.start_step or (self.end_step is not None and step_num >= self.end_step):
            return False
        by_count = self.save_interval is not None and step_num % self.save_interval == 0
        period = self.save_interval_seconds
        if period is None and self.start_unix_time is None and self.duration is None:
            return by_count
        if time is None:
            now = now_us() / 1e6
            time = StepTime(now, None, now)
        origin = time.first if self.start_unix_time is None else self.start_unix_time
        elapsed = time.now - origin
        if elapsed < 0 or (self.duration is not None and elapsed >= self.duration):
            return False
        if by_count or period is None:
            return by_count
        if time.previous is None or step_num == self.start_step:
            return True
        return elapsed // period > (time.previous - origin) // period

    def to_json_dict(self) -> dict[str, Any]:
        timed = [key for key in TIME_KEYS if getattr(self, key) is not None]
        fields = {key: getattr(self, key) for key in (*STEP_KEYS, *timed)}
        return {**fields, "save_steps": list(self.save_steps)}

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any] | None, default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode | None:
        if params is None:
            return None
        merged = {**(default_values or {}), **params}
        return cls(**{key: merged.get(key) for key in STEP_KEYS + TIME_KEYS})


def _seconds(name: str, value: float | str | None, positive: bool = True) -> float | None:
    return None if value is None else to_float(name, value, positive)


class SaveConfig(JsonValue):
    """A schedule for each mode.

    Give either `mode_save_configs`, or `SaveConfigMode`'s arguments to apply them to every mode.
    A mode that the dict lacks follows the hook's schedule, or else the default one.
    """

    def __init__(
        self,
        mode_save_configs: Mapping[ModeKeys, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | str | None = None,
        *,
        start_unix_time: float | str | None = None,
        duration: float | str | None = None,
        save_interval_seconds: float | str | None = None,
    ) -> None:
        self.mode_save_configs: dict[ModeKeys, SaveConfigMode | None] = dict.fromkeys(ModeKeys)
        if mode_save_configs is None:
            steps = to_list("save_steps", save_steps)
            for mode in ModeKeys:
                self.mode_save_configs[mode] = SaveConfigMode(
                    save_interval,
                    start_step,
                    end_step,
                    steps,
                    start_unix_time=start_unix_time,
                    duration=duration,
                    save_interval_seconds=save_interval_seconds,
                )
        elif isinstance(mode_save_configs, Mapping):
            for mode, config in mode_save_configs.items():
                self.set_save_config(mode, config)
        else:
            raise SMDebugTypeError(
                "SaveConfig's first argument is a dict from mode to SaveConfigMode, not "
                f"{mode_save_configs!r}. Name other arguments, as in SaveConfig(save_interval=100)."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _ByMode(value) if name == "mode_save_configs" else value)
        changes.note()

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode | None) -> None:
        """Replace one mode's schedule."""
        if not isinstance(save_config_mode, SaveConfigMode | None):
            raise SMDebugTypeError(
                f"The schedule for {mode} must be a SaveConfigMode, not {save_config_mode!r}."
            )
        self.mode_save_configs[as_mode(mode)] = save_config_mode

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        """This mode's schedule, or the default one."""
        return self.mode_save_configs[as_mode(mode)] or SaveConfigMode()

    def should_save_step(self, mode: ModeKeys, step_num: int, time: StepTime | None = None) -> bool:
        """Whether to save step `step_num`, counted within `mode`."""
        return self.get_save_config(mode).should_save_step(step_num, time)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            mode.name: config and config.to_json_dict()
            for mode, config in self.mode_save_configs.items()
        }

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any] | None, default_values: Mapping[str, Any] | None = None
    ) -> SaveConfig | None:
        if params is None:
            return None
        return cls(
            {as_mode(m): SaveConfigMode.from_dict(p, default_values) for m, p in params.items()}
        )

    @classmethod
    def parse(cls, obj: object) -> SaveConfig:
        """A SaveConfig from one, from a SaveConfigMode, from a dict by mode, or from None."""
        if isinstance(obj, SaveConfig):
            return obj
        if isinstance(obj, SaveConfigMode):
            return cls(dict.fromkeys(ModeKeys, obj))
        if obj is None or isinstance(obj, Mapping):
            return cls(obj)
        raise SMDebugTypeError(
            f"save_config must be a SaveConfig, as in SaveConfig(save_interval=100), not {obj!r}."
        )
