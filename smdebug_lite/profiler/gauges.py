"""What the sampler reads of the host and of this process tree. Each gauge stands alone.

A gauge is made at the start of the first interval, and `read` is given the seconds since its last
call. A figure that is not known is left out, never reported as 0.
"""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from smdebug_lite.profiler import cgroups
from smdebug_lite.storage.system_file import Metric, Reading

OWN_PROC = Path("/proc/self")

CPU = Metric("cpu", "total", "TotalCPUUtilization")
IO_WAIT = Metric("cpu", "total", "TotalI/OWaitPercentage")
MEMORY = Metric("memory", "MemoryUsedPercent")
IOPS = Metric("i/o", "IOPS")
DISK_READ = Metric("i/o", "ReadThroughputInBytesPerSecond")
DISK_WRITE = Metric("i/o", "WriteThroughputInBytesPerSecond")
RECEIVED = Metric("network", "ReceiveBytesPerSecond", "Algorithm")
SENT = Metric("network", "TransmitBytesPerSecond", "Algorithm")
PROCESS_CPU = Metric("process", "ProcessCPUPercent")
PROCESS_RSS = Metric("process", "ProcessRSSBytes")

# Listing the process tree reads every process of the machine, and each member costs two files.
_LIST_TREE_EVERY_S = 3.0
_LIST_TREE_CPU_SHARE = 0.001
_SECONDS_PER_CHILD = 0.1


class Cpu:
    """The cores that this process may run on; and overall, against its quota if that is less."""

    def __init__(self, proc: Path = OWN_PROC) -> None:
        self._times = psutil.cpu_times(percpu=True)
        cores = list(range(len(self._times)))
        with suppress(AttributeError, psutil.Error):  # macOS has no affinity.
            cores = [i for i in psutil.Process().cpu_affinity() or () if i in cores] or cores
        self._cores = [
            (
                i,
                Metric("cpu", f"cpu{i}", "CPUUtilization"),
                Metric("cpu", f"cpu{i}", "I/OWaitPercentage"),
            )
            for i in cores
        ]
        self._limit: cgroups.CpuLimit | None = None
        with suppress(OSError, ValueError):
            limit = cgroups.find_cpu_limit(proc)
            if limit is not None and limit.cores < len(cores):
                self._limit, self._used_s = limit, limit.used_s()

    def read(self, elapsed_s: float) -> list[Reading]:
        before, self._times = self._times, psutil.cpu_times(percpu=True)
        readings: list[Reading] = []
        busy, waiting = [], []
        for index, busy_metric, waiting_metric in self._cores:
            spent = [max(0, b - a) for a, b in zip(before[index], self._times[index], strict=True)]
            share = dict(zip(before[index]._fields, spent, strict=True))
            # Linux counts a guest's time under "user" as well.
            total = sum(spent) - share.get("guest", 0) - share.get("guest_nice", 0)
            if total <= 0:
                continue
            unused = share["idle"] + share.get("iowait", 0) + share.get("steal", 0)
            busy.append(max(0, 100 * (1 - unused / total)))
            readings.append((busy_metric, busy[-1]))
            if "iowait" in share:
                waiting.append(100 * share["iowait"] / total)
                readings.append((waiting_metric, waiting[-1]))
        if self._limit is not None:
            used_before_s, self._used_s = self._used_s, self._limit.used_s()
            cores_used = (self._used_s - used_before_s) / elapsed_s
            readings.append((CPU, min(100, 100 * cores_used / self._limit.cores)))
        elif busy:
            readings.append((CPU, sum(busy) / len(busy)))
        if waiting:
            readings.append((IO_WAIT, sum(waiting) / len(waiting)))
        return readings


class Memory:
    """Memory in use, against the job's limit if that is less than the machine has."""

    def __init__(self, proc: Path = OWN_PROC) -> None:
        self._limit: cgroups.MemoryLimit | None = None
        with suppress(OSError, ValueError):
            limit = cgroups.find_memory_limit(proc)
            if limit is not None and limit.size < psutil.virtual_memory().total:
                limit.used_bytes()
                self._limit = limit

    def read(self, elapsed_s: float) -> list[Reading]:
        if self._limit is not None:
            return [(MEMORY, 100 * self._limit.used_bytes() / self._limit.size)]
        memory = psutil.virtual_memory()
        return [(MEMORY, 100 * (1 - memory.available / memory.total))]


class _Rates:
    """Turns counters into rates. One that falls, as when a device goes, gives no rate that time."""

    def __init__(self) -> None:
        self._counts = self._count()

    def _count(self) -> dict[Metric, int]:
        raise NotImplementedError

    def read(self, elapsed_s: float) -> list[Reading]:
        before, self._counts = self._counts, self._count()
        return [
            (metric, (count - before[metric]) / elapsed_s)
            for metric, count in self._counts.items()
            if metric in before and count >= before[metric]
        ]


class Disks(_Rates):
    """The machine's disks together."""

    def _count(self) -> dict[Metric, int]:
        disks = psutil.disk_io_counters(nowrap=False)
        if disks is None:
            return {}
        operations = disks.read_count + disks.write_count
        return {IOPS: operations, DISK_READ: disks.read_bytes, DISK_WRITE: disks.write_bytes}


class Network(_Rates):
    """The network interfaces that the job sees together, without loopback."""

    def _count(self) -> dict[Metric, int]:
        cards = psutil.net_io_counters(pernic=True, nowrap=False)
        outward = [card for name, card in cards.items() if name not in ("lo", "lo0")]
        return {
            RECEIVED: sum(card.bytes_recv for card in outward),
            SENT: sum(card.bytes_sent for card in outward),
        }


class ProcessTree:
    """This process and its descendants. A new child counts from when it is first listed.

    The more children there are, the more samples this sits out, so that its cost stays the same.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._own_s = time.process_time()
        self._children: dict[int, tuple[Any, float]] = {}
        self._elapsed_s = 0.0
        self._list_children()

    def read(self, elapsed_s: float) -> list[Reading]:
        self._elapsed_s += elapsed_s
        if self._elapsed_s < _SECONDS_PER_CHILD * (len(self._children) - 0.5):
            return []
        before_s, self._own_s = self._own_s, time.process_time()
        used_s, rss = self._own_s - before_s, self._process.memory_info().rss
        for pid, (child, before_s) in list(self._children.items()):
            try:
                now_s = sum(child.cpu_times()[:2])
                rss += child.memory_info().rss
            except psutil.Error:
                del self._children[pid]
            else:
                self._children[pid] = child, now_s
                used_s += max(0, now_s - before_s)
        elapsed_s, self._elapsed_s = self._elapsed_s, 0
        if time.monotonic() >= self._list_at_s:
            self._list_children()
        return [(PROCESS_CPU, 100 * used_s / elapsed_s), (PROCESS_RSS, rss)]

    def _list_children(self) -> None:
        started_s = time.thread_time()
        known, self._children = self._children, {}
        for child in self._process.children(recursive=True):
            with suppress(psutil.Error):
                entry = known.get(child.pid) or (child, sum(child.cpu_times()[:2]))
                self._children[child.pid] = entry
        pause_s = max(_LIST_TREE_EVERY_S, (time.thread_time() - started_s) / _LIST_TREE_CPU_SHARE)
        self._list_at_s = time.monotonic() + pause_s
