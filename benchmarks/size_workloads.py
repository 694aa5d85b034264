"""Runs of a given size, with no framework, served to `benchmarks.size` from a process of their own.

The readers also drive smdebug, so this runs on Python 3.9 too. Each gives its seconds, and how many
MiB the process' memory has risen by at its peak, which only Linux tells.
"""

from __future__ import annotations

import contextlib
import importlib
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import serve


def _measured(work: Callable[[], Any]) -> tuple[float, float]:
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak back to the present size.
    before, began = _peak_mebibytes(), time.perf_counter()
    work()
    return time.perf_counter() - began, _peak_mebibytes() - before


def _peak_mebibytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def record(
    folder: str, steps: int, tensors: int, elements: int, large: int = 0
) -> tuple[float, float]:
    """Save `tensors` arrays on every step; on the first also one of `large` elements."""
    from smdebug_lite import SaveConfig
    from smdebug_lite.capture.hook import BaseHook

    values = {f"layer{n}.weight": np.full(elements, n, np.float32) for n in range(tensors)}
    first = {"large": np.arange(large, dtype=np.float32)} if large else {}

    def work() -> None:
        with BaseHook(folder, save_config=SaveConfig(save_interval=1), save_all=True) as hook:
            for number in range(steps):
                hook._session.begin_step()
                step, recorder = hook._session.current, hook._session.recorder
                assert step and recorder
                for name, value in (values if number else {**values, **first}).items():
                    if keep := step.plan[name]:
                        recorder.save(step, keep, value)

    return _measured(work)


def opening(library: str, folder: str, steps: int, limit: float = 0) -> tuple[float, float]:
    """Open a run and list its steps, or give up after `limit` seconds."""
    create_trial = importlib.import_module(f"{library}.trials").create_trial

    def work() -> None:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, limit)
        with contextlib.suppress(KeyboardInterrupt):
            assert len(create_trial(folder).steps()) == steps
        signal.setitimer(signal.ITIMER_REAL, 0)

    return _measured(work)


def history(folder: str, name: str) -> tuple[float, float, float]:
    """Read one tensor at every step. Last comes the share of all tensor bytes that it read."""
    import psutil

    from smdebug_lite.storage.store import LocalStore
    from smdebug_lite.trials import create_trial

    tensor, process = create_trial(folder).tensor(name), psutil.Process()
    total = sum(size for _, size in LocalStore(folder).walk("events"))
    importlib.import_module("smdebug_lite.storage.proto").event_class()  # Else its import counts.
    before = process.io_counters().read_chars
    figures = _measured(tensor.values)
    return (*figures, (process.io_counters().read_chars - before) / total)


if __name__ == "__main__":
    serve([record, opening, history])
