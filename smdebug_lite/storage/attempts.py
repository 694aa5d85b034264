"""Attempts: one record for each start of a job by each worker, with what became of it."""

from __future__ import annotations

import contextlib
import json
import os
import platform
from dataclasses import dataclass, field

from smdebug_lite.core.typed import from_fields
from smdebug_lite.storage import layout
from smdebug_lite.storage.store import Store


def machine() -> str:
    """Names the space in which our process ids mean something: the host, and the container."""
    with contextlib.suppress(OSError):
        return f"{platform.node()} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()


def process_birth(pid: int) -> float | None:
    """When a process began, in seconds since boot, which tells it from a later one with its id."""
    import psutil  # Readers import fast without it.

    try:
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            boot = psutil.boot_time()  # First: psutil 5 adds the one that it gave last.
            return process.create_time() - boot
    except (psutil.Error, ValueError, TypeError, OverflowError):
        pass
    return None


@dataclass
class Attempt:
    """One worker's part in one start of the job. Times are microseconds since the Unix epoch."""

    number: int
    worker: str
    machine: str
    pid: int
    process_birth: float | None
    start_us: int
    first_step: int = 0
    first_mode_steps: dict[str, int] = field(default_factory=dict)
    next_step: int = 0
    next_mode_steps: dict[str, int] = field(default_factory=dict)
    end_us: int | None = None
    faults: dict[str, int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    rank: int = 0
    world_size: int = 1
    host: str = ""
    # As in `launch.Launch`.
    job: str = ""
    launcher: str = ""
    restart: int = 0
    scheduled: str = ""
    signal: str = ""  # "SIGTERM" if that ended it, after all that it had recorded was written.

    def is_running(self) -> bool | None:
        """Whether its process is still recording; None if that is on another machine."""
        if self.end_us is not None:
            return False
        if self.machine != machine() or not isinstance(self.process_birth, float):
            return None
        birth = process_birth(self.pid)
        return birth is not None and abs(birth - self.process_birth) < 2

    def encode(self) -> bytes:
        """The file's bytes."""
        # The training thread may add a mode meanwhile, so its counts are copied in one go.
        content = {**vars(self), "next_mode_steps": self.next_mode_steps.copy()}
        return json.dumps(content, indent=1).encode()


def read_attempt(store: Store, key: str) -> Attempt | None:
    """The attempt in one file; None if that is missing or unreadable."""
    try:
        return from_fields(Attempt, json.loads(store.read(key)))
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def attempt_names(store: Store) -> list[tuple[int, str]]:
    """The number and the worker of each attempt, by its file's name, oldest first."""
    return list(filter(None, map(layout.parse_attempt_name, store.list(layout.ATTEMPTS))))


def read_attempts(store: Store) -> list[Attempt]:
    """Every readable attempt, oldest first. smdebug's own runs have none."""
    names = filter(layout.parse_attempt_name, store.list(layout.ATTEMPTS))
    attempts = store.each(lambda name: read_attempt(store, f"{layout.ATTEMPTS}/{name}"), names)
    return [attempt for attempt in attempts if attempt]
