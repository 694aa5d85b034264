"""torch.profiler for the windows of detailed profiling.

torch has one profiler for all, tied to the thread that starts it. It crashes the process when that
thread ends before it, or when asked for a trace that another session has replaced. So ours ends
with its thread, and gives way when the script starts its own.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch

from smdebug_lite.core import environment
from smdebug_lite.core.patches import Patch
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.profiler.plugs import ProfilerBusy
from smdebug_lite.storage.trace_import import TORCH_JSON

# Above the level of the two lines that Kineto otherwise prints for each window.
_KINETO_QUIET = "6"


@contextmanager
def _kineto_quiet() -> Iterator[None]:
    """Kineto reads its level as it starts. The script and its children must not find it set."""
    if environment.KINETO_LOG_LEVEL in os.environ:
        yield
        return
    os.environ[environment.KINETO_LOG_LEVEL] = _KINETO_QUIET
    try:
        yield
    finally:
        del os.environ[environment.KINETO_LOG_LEVEL]


class _Session:
    """One run of torch.profiler. Its thread alone holds on to it, so it ends when that does."""

    def __init__(self, path: Path) -> None:
        self._profile: Any = None
        self._path, self._owner = path, (os.getpid(), threading.get_ident())
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        profile = torch.profiler.profile(activities=activities)
        profile.start()
        self._profile = profile

    def end(self) -> None:
        if self._owner != (os.getpid(), threading.get_ident()):
            raise SMDebugRuntimeError(
                "torch.profiler can be stopped only by the thread that trains. Close the hook there"
            )
        profile, self._profile = self._profile, None
        if profile is not None and torch.autograd._profiler_enabled():
            profile.stop()
            # This holds the GIL throughout, so another thread would stall the job just as long.
            profile.export_chrome_trace(str(self._path))

    def __del__(self) -> None:
        with suppress(Exception):
            self.end()


class TorchTracer:
    """Records operators, and GPU kernels if the job uses CUDA."""

    sees_loader = False

    def __init__(self) -> None:
        self._held = threading.local()
        self._session: Callable[[], _Session | None] = lambda: None
        self._patch: Patch | None = None
        self._gave_way = False

    def start(self, folder: Path) -> None:
        if torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled:
            raise ProfilerBusy("the script's own torch.profiler is running")
        with _kineto_quiet():
            self._held.session = _Session(folder / f"trace{TORCH_JSON.suffix}")
        self._session, self._gave_way = weakref.ref(self._held.session), False
        self._patch = Patch(torch.autograd.profiler.profile, "_prepare_trace", self._giving_way)

    def stop(self) -> None:
        if self._patch is not None:
            self._patch.undo()
        if self._gave_way:
            raise ProfilerBusy("the script has started its own torch.profiler")
        if session := self._session():
            session.end()

    def abandon(self) -> None:
        if self._patch is not None:
            self._patch.undo()
        if not self._gave_way:
            torch.autograd._enable_record_function(False)  # Else a worker's events pile up.

    def _giving_way(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prepare)
        def prepare_theirs(*args: Any, **kwargs: Any) -> Any:
            with suppress(Exception):  # The window's own `stop` reports it.
                self.stop()
            self._gave_way = True
            return prepare(*args, **kwargs)

        return prepare_theirs
