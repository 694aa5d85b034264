"""The CPU and memory limits that Linux control groups, v1 or v2, put on this process.

A limit may be set on any ancestor of the process's own group. The tightest one counts, and use is
read from the group that has it, since that is what the kernel holds against the limit.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class CpuLimit(NamedTuple):
    """A quota, in cores."""

    cores: float
    group: Path
    v1_usage_file: Path | None

    def used_s(self) -> float:
        """The CPU time that the group has used so far."""
        if self.v1_usage_file is not None:
            return int(_read(self.v1_usage_file)) / 1e9
        return _field(self.group / "cpu.stat", "usage_usec") / 1e6


class MemoryLimit(NamedTuple):
    """A limit, in bytes."""

    size: int
    usage_file: Path
    cache_field: str

    def used_bytes(self) -> int:
        """What the group holds, less the file cache that the kernel would drop first."""
        cache = _field(self.usage_file.with_name("memory.stat"), self.cache_field)
        return max(0, int(_read(self.usage_file)) - cache)


def find_cpu_limit(proc: Path) -> CpuLimit | None:
    """The tightest CPU quota on the process whose folder in /proc is `proc`."""
    limits = []
    for group, _ in _groups(proc, ""):
        quota, _, period = _read_or_empty(group / "cpu.max").partition(" ")
        if quota.isdigit():
            limits.append(CpuLimit(int(quota) / int(period), group, None))
    accounts = {name: group for group, name in _groups(proc, "cpuacct")}
    for group, name in _groups(proc, "cpu"):
        quota = _read_or_empty(group / "cpu.cfs_quota_us")
        if quota.isdigit() and name in accounts:
            cores = int(quota) / int(_read(group / "cpu.cfs_period_us"))
            limits.append(CpuLimit(cores, group, accounts[name] / "cpuacct.usage"))
    return min(limits, key=lambda limit: limit.cores, default=None)


def find_memory_limit(proc: Path) -> MemoryLimit | None:
    """The tightest memory limit on that process. v1 spells "none" as a huge number."""
    limits = []
    for controller, limit_file, usage_file, cache_field in (
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        for group, _ in _groups(proc, controller):
            size = _read_or_empty(group / limit_file)
            if size.isdigit() and int(size):
                limits.append(MemoryLimit(int(size), group / usage_file, cache_field))
    return min(limits, key=lambda limit: limit.size, default=None)


def _groups(proc: Path, controller: str) -> Iterator[tuple[Path, PurePosixPath]]:
    """The folder and name of the process's group and of each ancestor. "" stands for v2."""
    entries = (line.split(":", 2) for line in _read_or_empty(proc / "cgroup").splitlines())
    own = next((PurePosixPath(e[2]) for e in entries if controller in e[1].split(",")), None)
    if own is None:
        return
    for line in _read_or_empty(proc / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind != ("cgroup" if controller else "cgroup2"):
            continue
        if controller and controller not in options.split(","):
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container may see its own group mounted as the top, under the host's name for it.
        inside = own.is_relative_to(root) and ".." not in own.parts
        below = own.relative_to(root) if inside else PurePosixPath()
        for part in (below, *below.parents):
            yield Path(mount_point, part), PurePosixPath(root, part)
        return


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read(path: Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall()).strip()


def _read_or_empty(path: Path) -> str:
    try:
        return _read(path)
    except OSError:
        return ""


def _field(path: Path, name: str) -> int:
    words = _read(path).split()
    return int(words[words.index(name) + 1])
