"""One output folder while it is written: the timeline, the system files and the end markers."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from smdebug_lite.core import environment
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.faults import Faults
from smdebug_lite.profiler.config import TraceFileConfig
from smdebug_lite.profiler.local_ranks import LocalRanks
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.system_file import FILE_SECONDS, Sample, SystemWriter
from smdebug_lite.storage.trace_writer import Span, TimelineWriter


def this_node(rank: int | None) -> str:
    """This process's name within file names: its rank, else its id, and its host."""
    host = platform.node() or "localhost"
    if environment.in_sagemaker():
        with suppress(OSError, ValueError, KeyError, TypeError):
            resources = json.loads(Path(environment.DEFAULT_RESOURCE_CONFIG).read_bytes())
            host = str(resources["current_host"])
    return trace_layout.node_name(os.getpid() if rank is None else rank, host)


class Output:
    """For the writer thread alone. A failure of the disk is counted, and never raised."""

    def __init__(self, root: Path, rank: int | None, base_us: int, faults: Faults) -> None:
        self.root = root
        self.node = this_node(rank)
        self.ranks = LocalRanks(root, rank)
        self._base_us = base_us
        self._leads = not rank
        self._faults = faults
        self._timeline = TimelineWriter(root, self.node, base_us)
        self._system = SystemWriter(root, trace_layout.system_host(rank))
        self._failures = 0
        self.configure(TraceFileConfig())
        with suppress(OSError):  # The first write will meet the same trouble, and report it.
            trace_layout.mark_ended(root, False)

    def configure(self, config: TraceFileConfig) -> None:
        """Use these limits from now on, and try again if writing had been given up."""
        self.config, self._failures = config, 0

    def write(self, spans: list[Span], samples: list[Sample], thinned: bool = False) -> None:
        """Append to the files, and finish a timeline file that is full or old.

        Thinned files fill ever more slowly, so each stays open until the job is twice as old.
        """
        least_s = (now_us() - self._base_us) / 2e6 if thinned else 0
        rotation = self.config.rotation_policy
        lost = {"spans": len(spans), "system samples": len(samples)}
        error = None
        if self._failures <= self.config.file_open_fail_threshold:
            try:
                self._system.write(samples, max(FILE_SECONDS, least_s))
                lost["system samples"] = 0
            except OSError as caught:
                error = caught
            try:
                self._timeline.write(spans, rotation.file_max_size)
                lost["spans"] = 0
                if self._timeline.age_s() >= max(rotation.file_close_interval, least_s):
                    self._timeline.finish()
            except OSError as caught:
                error = caught
            if error or spans or samples:
                self._count_failure(error)
        for what, count in lost.items():
            if count:
                self._report(f"{what} not written", error, count)

    def close(self, before_marking: Callable[[], None] = lambda: None) -> None:
        """Finish the files, and tell readers that no more will come."""
        self.ranks.leave()
        try:
            try:
                self._system.close()
                self._timeline.finish()
            finally:
                before_marking()
            if self._leads:
                trace_layout.mark_ended(self.root, True)
        except OSError as error:
            self._report("profiler files not finished", error, 1)

    def _count_failure(self, error: OSError | None) -> None:
        self._failures = self._failures + 1 if error else 0
        if self._failures > self.config.file_open_fail_threshold:
            self._faults.notice(
                f"gave up {self.root}",
                f"The profiler stops writing to {self.root} after {self._failures} failures in a "
                "row (FileOpenFailThreshold). Changing its config file makes it try again.",
            )

    def _report(self, kind: str, error: OSError | None, count: int) -> None:
        self._faults.report(kind, f"The profiler cannot write to {self.root}", error, count)
