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

from smdebug_lite.profiler.host_counters import KernelFile


class CpuLimit(NamedTuple):
    """A quota, in cores."""

    cores: float
    usage: KernelFile
    is_v2: bool

    def used_s(self) -> float:
        """The CPU time that the group has used so far."""
        return self.usage.field(b"usage_usec") / 1e6 if self.is_v2 else int(self.usage.read()) / 1e9


class MemoryLimit(NamedTuple):
    """A limit, in bytes."""

    size: int
    usage: KernelFile
    statistics: KernelFile
    cache_field: bytes

    def used_bytes(self) -> int:
        """What the group holds, less the file cache that the kernel would drop first."""
        return int(self.usage.read()) - self.statistics.field(self.cache_field)


def find_cpu_limit(proc: Path) -> CpuLimit | None:
    """The tightest CPU quota on the process whose folder in /proc is `proc`."""
    limits = []
    for group, _ in _groups(proc, ""):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if quota.isdigit():
            limits.append(CpuLimit(int(quota) / int(period), KernelFile(group / "cpu.stat"), True))
    accounts = {name: group for group, name in _groups(proc, "cpuacct")}
    for group, name in _groups(proc, "cpu"):
        quota = _read(group / "cpu.cfs_quota_us")
        if quota.isdigit() and name in accounts:
            cores = int(quota) / int(_read(group / "cpu.cfs_period_us"))
            limits.append(CpuLimit(cores, KernelFile(accounts[name] / "cpuacct.usage"), False))
    return min(limits, key=lambda limit: limit.cores, default=None)


def find_memory_limit(proc: Path) -> MemoryLimit | None:
    """The tightest memory limit on that process. v1 spells "none" as a huge number."""
    limits = []
    for controller, limit_file, usage_file, cache_field in (
        ("", "memory.max", "memory.current", b"inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", b"total_inactive_file"),
    ):
        for group, _ in _groups(proc, controller):
            size = _read(group / limit_file)
            if size.isdigit() and int(size):
                files = KernelFile(group / usage_file), KernelFile(group / "memory.stat")
                limits.append(MemoryLimit(int(size), *files, cache_field))
    return min(limits, key=lambda limit: limit.size, default=None)


def _groups(proc: Path, controller: str) -> Iterator[tuple[Path, PurePosixPath]]:
    """The folder and name of the process's group and of each ancestor. "" stands for v2."""
    entries = re.findall(r"^(\d+):([^:]*):(/.*)", _read(proc / "cgroup"), re.MULTILINE)
    own = next((PurePosixPath(e[2]) for e in entries if controller in e[1].split(",")), None)
    roots = _mounts(proc, controller)
    if own is None or not roots:
        return
    holding = [p for p, root in roots.items() if own.is_relative_to(root) and ".." not in own.parts]
    # Failing that, a container sees its own group mounted as the top, under the host's name for it.
    mount_point = (holding or list(roots))[0]
    below = own.relative_to(roots[mount_point]) if holding else PurePosixPath()
    for part in (below, *below.parents):
        yield Path(mount_point, part), PurePosixPath(roots[mount_point], part)


def _mounts(proc: Path, controller: str) -> dict[str, str]:
    """For each place where the controller is mounted, the group that is at the top there."""
    roots = {}
    for line in _read(proc / "mountinfo").split("\n"):
        mount, _, file_system = line.partition(" - ")
        kind, options = file_system.partition(" ")[0], file_system.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            roots[mount_point] = root  # A later mount hides an earlier one.
    return roots


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
