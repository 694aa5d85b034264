"""Where profiler output lies, and what its names say. Times are microseconds since the epoch."""

from __future__ import annotations

import re
import time
from pathlib import Path

FRAMEWORK = "framework"
SYSTEM = "system"
END_MARKER = "training_job_end.ts"
TIMELINE_SUFFIX = "pythontimeline.json"
DETAILED_SUFFIX = "trace.json.gz"
GROWING = ".tmp"


def node_name(process: int, host: str) -> str:
    """A process's name within file names, where underscores separate the fields."""
    return f"{process}-{re.sub(r'[^A-Za-z0-9.-]', '-', host)[:64]}"


def node_id(node: str) -> str:
    """The name that readers give a node. SageMaker's hosts go first: `7-algo-1` is `algo-1-7`."""
    return re.sub(r"^(\d+)-(algo-\d+)$", r"\2-\1", node)


def _hour(time_us: int) -> str:
    return time.strftime("%Y%m%d%H", time.gmtime(time_us // 1_000_000))


def growing_timeline_path(root: Path, opened_us: int, node: str) -> Path:
    """A timeline file while it is written. The time keeps a killed job's file from being reused."""
    return root / FRAMEWORK / f"{opened_us}_{node}_{TIMELINE_SUFFIX}{GROWING}"


def timeline_path(root: Path, end_us: int, node: str) -> Path:
    """A finished timeline file, named by the end of its last event."""
    return root / FRAMEWORK / "pevents" / _hour(end_us) / f"{end_us}_{node}_{TIMELINE_SUFFIX}"


def system_path(root: Path, start_s: int, host: str) -> Path:
    """A file of system samples, named by the second in which it starts."""
    return root / SYSTEM / "incremental" / _hour(start_s * 1_000_000) / f"{start_s}.{host}.json"


def mark_ended(root: Path, ended: bool) -> None:
    """Tell readers that the job has ended, or take back what an earlier attempt told them."""
    for folder in (root / FRAMEWORK, root / SYSTEM):
        if ended:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / END_MARKER).touch()
        else:
            (folder / END_MARKER).unlink(missing_ok=True)


def has_ended(root: Path) -> bool:
    """Whether the job that writes here has ended."""
    return any((folder / END_MARKER).exists() for folder in (root / FRAMEWORK, root / SYSTEM, root))
