"""The operating system's running counts, from which the gauges make shares and rates.

psutil serves on every system. On Linux its four calls take 0.8 ms after a training step has emptied
the caches, which at ten samples a second is most of what the sampler may use. So there the same
figures are read straight from files in /proc that stay open.
"""

from __future__ import annotations

import os
import re
from functools import lru_cache
from pathlib import Path

import psutil

# For each core: time busy, time waiting for I/O (None where it is not counted), and all time.
CoreTimes = dict[int, tuple[float, float | None, float]]

_SECTOR_BYTES = 512
_PAGE_LESS_A_LINE = 3000
_LOOPBACK = re.compile(r"lo\d*|Loopback Pseudo-Interface \d+")
_NETWORK_CARDS = Path("/sys/class/net")


class PsutilCounters:
    """The counts on any system."""

    def core_times(self) -> CoreTimes:
        """By the core's number."""
        cores = enumerate(psutil.cpu_times(percpu=True))
        return {number: (sum(times) - times.idle, None, sum(times)) for number, times in cores}

    def memory(self) -> tuple[int, int]:
        """Bytes available, and in all."""
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def disks(self) -> tuple[int, ...]:
        """Operations, bytes read and bytes written; or nothing if no disk can be seen."""
        io = psutil.disk_io_counters(nowrap=False)
        return (io.read_count + io.write_count, io.read_bytes, io.write_bytes) if io else ()

    def network(self) -> tuple[int, ...]:
        """Bytes received and sent, without loopback."""
        cards = psutil.net_io_counters(pernic=True, nowrap=False)
        outward = [card for name, card in cards.items() if not _LOOPBACK.fullmatch(name)]
        return sum(card.bytes_recv for card in outward), sum(card.bytes_sent for card in outward)


class KernelFile:
    """A small file of /proc or /sys that is read again and again."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def read(self) -> bytes:
        """What it says now."""
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        text = chunk = os.pread(self._descriptor, 1 << 16, 0)
        while len(chunk) > _PAGE_LESS_A_LINE:  # The kernel hands over a page's whole lines.
            chunk = os.pread(self._descriptor, 1 << 16, len(text))
            text += chunk
        return text

    def field(self, name: bytes) -> int:
        """The number after this word."""
        words = self.read().split()
        return int(words[words.index(name) + 1])

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class LinuxCounters(PsutilCounters):
    """The same from /proc, with I/O wait, and nothing counted twice through RAID or a bridge."""

    def __init__(self) -> None:
        self._stat, self._meminfo = KernelFile("/proc/stat"), KernelFile("/proc/meminfo")
        self._diskstats, self._netdev = KernelFile("/proc/diskstats"), KernelFile("/proc/net/dev")
        self._real_disks = {os.fsencode(p.parent.name) for p in Path("/sys/block").glob("*/device")}

    def core_times(self) -> CoreTimes:
        times: CoreTimes = {}
        for line in self._stat.read().split(b"\n")[1:]:
            if not line.startswith(b"cpu"):
                break
            name, *ticks = line.split()
            user, nice, system, idle, iowait, irq, softirq, steal = map(int, ticks[:8])
            busy = user + nice + system + irq + softirq
            times[int(name[3:])] = busy, iowait, busy + idle + iowait + steal
        return times

    def memory(self) -> tuple[int, int]:
        words = self._meminfo.read().split(None, 9)
        return int(words[words.index(b"MemAvailable:") + 1]) * 1024, int(words[1]) * 1024

    def disks(self) -> tuple[int, ...]:
        operations = read = written = 0
        for line in self._diskstats.read().splitlines():
            fields = line.split(None, 10)
            if fields[2] in self._real_disks:
                operations += int(fields[3]) + int(fields[7])
                read += int(fields[5]) * _SECTOR_BYTES
                written += int(fields[9]) * _SECTOR_BYTES
        return (operations, read, written) if self._real_disks else ()

    def network(self) -> tuple[int, ...]:
        received = sent = 0
        for line in self._netdev.read().splitlines()[2:]:
            name, _, counts = line.rpartition(b":")
            if _counts_own_traffic(name.strip()):
                fields = counts.split(None, 9)
                received += int(fields[0])
                sent += int(fields[8])
        return received, sent


@lru_cache(maxsize=4096)
def _counts_own_traffic(name: bytes) -> bool:
    """False for loopback, and for a bond, VLAN, bridge or container's port: a card counts that."""
    card = _NETWORK_CARDS / os.fsdecode(name)
    try:
        parts = os.listdir(card)
    except OSError:
        parts = []
    stacked = any(part in ("bridge", "brport") or part.startswith("lower_") for part in parts)
    return name != b"lo" and ("device" in parts or not stacked)


def host_counters() -> PsutilCounters:
    """The cheapest source of the counts on this system."""
    return LinuxCounters() if psutil.LINUX else PsutilCounters()
