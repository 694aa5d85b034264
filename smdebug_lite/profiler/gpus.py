"""Readings of this job's NVIDIA GPUs through NVML. One that fails is left out, and costs no other.

A GPU is named as the job sees it: `gpu0` is the first entry of CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
from typing import Any

from smdebug_lite.core import environment
from smdebug_lite.storage.system_file import Metric, Reading

# NVML's reasons for a slower clock: power cap, hardware slowdown, software and hardware thermal
# slowdown, power brake. The others (idle, clocks set by the user) are not throttling.
_THROTTLED = 0x04 | 0x08 | 0x20 | 0x40 | 0x80


def _ask(nvml: Any, function: str, *args: Any) -> Any:
    """NVML's answer, or None. Old drivers and bindings fail in more ways than NVMLError."""
    try:
        return getattr(nvml, function)(*args)
    except Exception:
        return None


class Gpus:
    """The GPUs that this process may use. With no driver there are none."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._devices: list[tuple[str, Any]] = []
        visible = os.environ.get(environment.VISIBLE_GPUS)
        if visible is not None and not visible.strip():
            return
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception:
            return
        self._nvml = pynvml
        handles = enumerate(self._visible_handles(visible))
        self._devices = [(f"gpu{i}", handle) for i, handle in handles if handle is not None]

    def read(self, elapsed_s: float) -> list[Reading]:
        """What NVML can tell now."""
        readings: list[Reading] = []
        for name, handle in self._devices:
            values = self._read_device(handle)
            readings += [(Metric("gpu", name, key), value) for key, value in values.items()]
        return readings

    def close(self) -> None:
        """Give back our use of NVML, which counts its users."""
        if self._nvml is not None:
            _ask(self._nvml, "nvmlShutdown")

    def _get(self, what: str, *args: Any) -> Any:
        return _ask(self._nvml, f"nvmlDeviceGet{what}", *args)

    def _read_device(self, handle: Any) -> dict[str, float]:
        def ask(what: str, *args: Any) -> Any:
            return self._get(what, handle, *args)

        values: dict[str, float] = {}
        if (rates := ask("UtilizationRates")) is not None:
            values["GPUUtilization"] = rates.gpu
        if (memory := ask("MemoryInfo")) is not None and memory.total:
            values["GPUMemoryUtilization"] = 100 * memory.used / memory.total
            values["GPUMemoryUsedBytes"] = memory.used
        if (milliwatts := ask("PowerUsage")) is not None:
            values["GPUPowerWatts"] = milliwatts / 1000
        if (celsius := ask("Temperature", 0)) is not None:
            values["GPUTemperatureCelsius"] = celsius
        if (reasons := ask("CurrentClocksEventReasons")) is None:
            reasons = ask("CurrentClocksThrottleReasons")  # Its name in drivers before 535.
        if reasons is not None:
            values["GPUThrottled"] = float(bool(reasons & _THROTTLED))
        return values

    def _visible_handles(self, visible: str | None) -> list[Any]:
        ask = self._get
        handles = [ask("HandleByIndex", index) for index in range(ask("Count") or 0)]
        if visible is None:
            return handles
        chosen = []
        for entry in (entry.strip() for entry in visible.split(",")):
            if entry.isdecimal():
                matches = handles[int(entry) : int(entry) + 1]
            elif entry.startswith("GPU-"):  # Any unique start of a UUID will do.
                matches = [h for h in handles if _text(ask("UUID", h)).startswith(entry)]
            else:
                matches = [ask("HandleByUUID", entry)] if entry.startswith("MIG-") else []
            if len(matches) != 1:
                break  # CUDA, too, ignores everything from the first bad entry on.
            chosen += matches
        return chosen


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""
