"""Where profiler output lies, and what its names say. Times are microseconds since the epoch."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from smdebug_lite.storage.free_space import require_room

FRAMEWORK = "framework"
SYSTEM = "system"
FOLDERS = (FRAMEWORK, SYSTEM)
END_MARKER = "training_job_end.ts"
TIMELINE_SUFFIX = "pythontimeline.json"
DETAILED_SUFFIX = "trace.json.gz"
GROWING = ".tmp"
PROFILE_SESSIONS = "plugins/profile"
RANK_SUFFIX = ".rank.tmp"


def node_name(process: int, host: str) -> str:
    """A process's name within file names, where underscores separate the fields."""
    return f"{process}-{re.sub(r'[^A-Za-z0-9.-]', '-', host)[:64]}"


def node_id(node: str) -> str:
    """The name that readers give a node. SageMaker's hosts go first: `7-algo-1` is `algo-1-7`."""
    return re.sub(r"^(\d+)-(algo-\d+)$", r"\2-\1", node)


def split_node(node: str) -> tuple[int | None, str]:
    """The rank or process id in a reader's name for a node, and the host."""
    if name := re.fullmatch(r"(algo-\d+)-(\d{1,9})", node):
        return int(name[2]), name[1]
    name = re.fullmatch(r"(\d{1,9})-(.*)", node)
    return (int(name[1]), name[2]) if name else (None, node)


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


def _moment(time_us: int) -> str:
    return time.strftime("%Y_%m_%d_%H_%M_%S", time.gmtime(time_us // 1_000_000))


def _new_folder(wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbers, folder = count(2), wanted
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")


def claim_detailed_path(
    root: Path, framework: str, node: str, first_step: int, start_us: int, end_us: int
) -> Path:
    """Make a window's folder, with the empty file that dates it, and say where its trace goes."""
    hour = root / FRAMEWORK / framework / "detailed_profiling" / _hour(start_us)
    folder = _new_folder(hour / f"{first_step:09d}")
    (folder / f"{node}_{start_us}_{end_us}.metadata").touch()
    return folder / "plugins" / "profile" / _moment(start_us) / f"{node}.{DETAILED_SUFFIX}"


def claim_xplane_path(tensorboard_dir: Path, node: str, time_us: int, title: str) -> Path:
    """Make a new folder for a trace. TensorBoard would show a stale copy of a rewritten one."""
    folder = tensorboard_dir / PROFILE_SESSIONS / f"{_moment(time_us)}_{title}"
    return _new_folder(folder) / f"{node}.xplane.pb"


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Gives a place to write, and moves the file to `path` if the block succeeds."""
    require_room(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    growing = path.with_name(path.name + GROWING)
    growing.unlink(missing_ok=True)  # It may be a link, which writing would follow.
    try:
        yield growing
        growing.replace(path)
    finally:
        growing.unlink(missing_ok=True)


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


def system_host(rank: int | None) -> str:
    """The host name in a rank's system files. smdebug's readers take only `algo-<number>`."""
    return f"algo-{(rank or 0) + 1}"
