"""Readings of this job's NVIDIA GPUs through NVML. One that fails is left out, and costs no other.

A GPU is named as the job sees it: `gpu0` is the first entry of CUDA_VISIBLE_DEVICES. Where that is
unset, only the cards that the job is found to use are its own. CUDA is never started for this,
since a process that has started it cannot use it in a forked child.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from smdebug_lite.core import environment
from smdebug_lite.core.log import logger
from smdebug_lite.storage.system_file import Metric, Reading

# NVML's reasons for a slower clock: power cap, hardware slowdown, software and hardware thermal
# slowdown, power brake. The others (idle, clocks set by the user) are not throttling.
_THROTTLED = 0x04 | 0x08 | 0x20 | 0x40 | 0x80
_DIE_SENSOR = 0
_ORDER = environment.GPU_ORDER


class _Device(NamedTuple):
    """NVML's handles for what the job uses and for its card. They differ for a MIG slice."""

    own: Any
    card: Any


def _ask(nvml: Any, function: str, *args: Any) -> Any:
    """NVML's answer, or None. Old drivers and bindings fail in more ways than NVMLError."""
    try:
        return getattr(nvml, function)(*args)
    except Exception:
        return None


class Gpus:
    """The GPUs that this process may use, and then its peers'. With no driver there are none.

    `peers_visible` has CUDA_VISIBLE_DEVICES of the host's other ranks, or None where it is unset.
    `peers` has their process ids.
    """

    def __init__(self, peers_visible: Sequence[str | None] = (), peers: Sequence[int] = ()) -> None:
        self._pids = {os.getpid(), *peers}
        self._unproven: set[int] = set()  # Visible, but not yet seen in the job's use.
        self._nvml: Any = None
        self._devices: list[_Device] = []
        given = dict.fromkeys([os.environ.get(environment.VISIBLE_GPUS), *peers_visible])
        if not (lists := [visible for visible in given if visible is None or visible.strip()]):
            return
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception:
            return
        self._nvml = pynvml
        # NVML also counts the cards that a scheduler has barred. CUDA numbers only the others.
        every = (self._get("HandleByIndex", index) for index in range(self._get("Count") or 0))
        cards = [handle for handle in every if handle is not None]
        if any("-" not in (visible or "") for visible in lists):  # Not by UUID.
            self._warn_if_unlike(cards)
        by_uuid: dict[object, _Device] = {}
        for visible in lists:
            for device in map(self._device, self._visible_handles(visible, cards)):
                by_uuid.setdefault(_text(self._get("UUID", device.own)) or id(device.own), device)
        self._devices = list(by_uuid.values())
        if None in lists:
            self._unproven = set(range(len(self._devices)))

    def read(self, elapsed_s: float) -> list[Reading]:
        """What NVML can tell now."""
        if self._unproven:
            self._unproven -= self._in_use()
        return [
            (Metric("gpu", f"gpu{number}", key), value)
            for number, device in enumerate(self._devices)
            if number not in self._unproven
            for key, value in self._read_device(device).items()
        ]

    def close(self) -> None:
        """Give back our use of NVML, which counts its users."""
        if self._nvml is not None:
            _ask(self._nvml, "nvmlShutdown")

    def _in_use(self) -> set[int]:
        listed = [self._get("ComputeRunningProcesses", device.own) for device in self._devices]
        users = [None if found is None else {p.pid for p in found} for found in listed]
        if ours := {n for n, pids in enumerate(users) if pids and pids & self._pids}:
            return ours
        # In a container NVML gives the host's process ids. Of other ranks, no more can be known.
        alone = len(self._pids) == 1
        busy = (n for n, pids in enumerate(users) if pids and (not alone or _has_context(n)))
        return {*busy, *(n for n, pids in enumerate(users) if pids is None)}

    def _get(self, what: str, *args: Any) -> Any:
        return _ask(self._nvml, f"nvmlDeviceGet{what}", *args)

    def _get_either(self, what: str, older_name: str, *args: Any) -> Any:
        answer = self._get(what, *args)
        return self._get(older_name, *args) if answer is None else answer

    def _read_device(self, device: _Device) -> dict[str, float]:
        own, card = device
        values: dict[str, float] = {}
        if (rates := self._get("UtilizationRates", own)) is not None:  # A MIG slice has none.
            values["GPUUtilization"] = rates.gpu
        # Version 1 counts the driver's own reserve as used, which nvidia-smi does not.
        memory = self._get("MemoryInfo", own, getattr(self._nvml, "nvmlMemory_v2", None))
        if (memory := memory or self._get("MemoryInfo", own)) is not None and memory.total:
            values["GPUMemoryUtilization"] = 100 * memory.used / memory.total
            values["GPUMemoryUsedBytes"] = memory.used
        if (milliwatts := self._get("PowerUsage", card)) is not None:
            values["GPUPowerWatts"] = milliwatts / 1000
        celsius = self._get_either("TemperatureV", "Temperature", card, _DIE_SENSOR)
        if celsius is not None:
            values["GPUTemperatureCelsius"] = celsius
        reasons = self._get_either(
            "CurrentClocksEventReasons", "CurrentClocksThrottleReasons", card
        )
        if reasons is not None:
            values["GPUThrottled"] = float(bool(reasons & _THROTTLED))
        return values

    def _device(self, handle: Any) -> _Device:
        if (card := self._get("DeviceHandleFromMigDeviceHandle", handle)) is not None:
            return _Device(handle, card)
        # Of a card that is split, CUDA uses the first slice that the process may see.
        indices = range(self._get("MaxMigDeviceCount", handle) or 0)
        slices = (self._get("MigDeviceHandleByIndex", handle, index) for index in indices)
        return _Device(next((own for own in slices if own is not None), handle), handle)

    def _visible_handles(self, visible: str | None, cards: list[Any]) -> list[Any]:
        if visible is None:
            return cards
        chosen: dict[int | str, Any] = {}
        for entry in map(str.strip, visible.split(",")):
            key: int | str = entry
            if index := re.match(r"\+?[0-9]{1,9}", entry):  # CUDA ignores what follows the digits.
                key = int(index[0])
                matches = cards[key : key + 1]
            elif entry.startswith("GPU-"):  # Any unique start of a UUID will do.
                matches = [h for h in cards if _text(self._get("UUID", h)).startswith(entry)]
            else:
                matches = [self._get("HandleByUUID", entry)] if entry.startswith("MIG-") else []
            if key in chosen:
                return []  # CUDA then has no device at all.
            if len(matches) != 1 or matches[0] is None:
                break  # CUDA, too, ignores everything from the first bad entry on.
            chosen[key] = matches[0]
        return list(chosen.values())

    def _warn_if_unlike(self, cards: list[Any]) -> None:
        models = {_text(self._get("Name", card)) for card in cards}
        if len(models) > 1 and os.environ.get(_ORDER) != "PCI_BUS_ID":
            logger.warning(
                "This machine's GPUs differ, and CUDA numbers the fastest first, so the profiler "
                f"may sample the wrong one. Set {_ORDER}=PCI_BUS_ID, or list UUIDs in "
                f"{environment.VISIBLE_GPUS}."
            )


def _has_context(number: int) -> bool:
    """Whether this process works on a device. Before CUDA has been started, the call just fails."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return os.name != "posix"
    flags, active = ctypes.c_uint(), ctypes.c_int()
    failed = driver.cuDevicePrimaryCtxGetState(number, ctypes.byref(flags), ctypes.byref(active))
    return not failed and bool(active.value)


def _text(value: str | bytes | None) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""
