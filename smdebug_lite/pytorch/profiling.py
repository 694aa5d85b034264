"""torch.profiler for the windows of detailed profiling.

torch has one profiler for all, tied to the thread that starts it, and it crashes the process when
asked for a trace that another session has replaced. So ours gives way when the script starts one.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from smdebug_lite.core import environment
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.profiler.plugs import Patch, ProfilerBusy
from smdebug_lite.storage.trace_import import TORCH_JSON

# Above the level of the two lines that Kineto otherwise prints for each window.
_KINETO_QUIET = "6"


class TorchTracer:
    """Records operators, and GPU kernels if the job uses CUDA."""

    sees_loader = False

    def __init__(self) -> None:
        self._profile: Any = None
        self._path = Path()
        self._thread = 0
        self._patch: Patch | None = None

    def start(self, folder: Path) -> None:
        if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise ProfilerBusy("the script's own torch.profiler is running")
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        os.environ.setdefault(environment.KINETO_LOG_LEVEL, _KINETO_QUIET)
        profile = torch.profiler.profile(activities=activities)
        profile.start()
        self._profile, self._thread = profile, threading.get_ident()
        self._path = folder / f"trace{TORCH_JSON.suffix}"
        self._patch = Patch(torch.autograd.profiler.profile, "_prepare_trace", self._giving_way)

    def stop(self) -> None:
        profile, self._profile = self._profile, None
        if self._patch is not None:
            self._patch.undo()
        if profile is None:
            raise ProfilerBusy("the script has started its own torch.profiler")
        if threading.get_ident() != self._thread or not torch.autograd._profiler_enabled():
            raise SMDebugRuntimeError(
                "torch.profiler can be stopped only by the thread that trains. Close the hook there"
            )
        profile.stop()
        # This holds the GIL throughout, so another thread would stall the job just as long.
        profile.export_chrome_trace(str(self._path))

    def abandon(self) -> None:
        if self._profile is not None and self._patch is not None:
            self._patch.undo()
            torch.autograd._enable_record_function(False)  # Else a worker's events pile up.

    def _giving_way(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prepare)
        def prepare_theirs(*args: Any, **kwargs: Any) -> Any:
            if self._profile is not None:
                with suppress(Exception):  # The window's own `stop` reports it.
                    self.stop()
            return prepare(*args, **kwargs)

        return prepare_theirs
