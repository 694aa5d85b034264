"""Finds and parses trace files: ours, smdebug's, and those of the frameworks' own profilers."""

from __future__ import annotations

import json
import math
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.trace_writer import BASE_TIME_KEY, EXTENT_EVENT

TIMELINE_TYPE = "PythontimelineMetrics"
DETAILED_TYPE = "TFProfilerMetrics"
_FILE_TYPES = {
    trace_layout.TIMELINE_SUFFIX: TIMELINE_TYPE,
    "model_timeline.json": "DetailedframeworkMetrics",
    "horovod_timeline.json": "HorovodMetrics",
    "smdataparallel_timeline.json": "SMDataParallelMetrics",
}
_TIMELINE_NAME = re.compile(rf"(?:(\d+)_)?([^_]+)_({'|'.join(_FILE_TYPES)})(\.tmp)?")
_METADATA_NAME = re.compile(r"([^_]+)_(\d+)_(\d+)\.metadata")

# smdebug's timeline files do not say when their first event starts. It is taken to be at most this
# long before the end of the node's previous file.
_LONGEST_FOREIGN_SPAN_US = 180_000_000


@dataclass(slots=True)
class ThreadInfo:
    """A thread's track."""

    tid: int | str
    thread_name: str


@dataclass
class ProcessInfo:
    """A group of tracks: a phase in a timeline, a host or a device in a detailed trace."""

    id: int | str
    name: str
    threads: dict[int | str, ThreadInfo] = field(default_factory=dict)

    def get_thread_info(self, tid: int | str) -> ThreadInfo:
        """The thread with this id. One that the file does not name is called by its id."""
        return self.threads.get(tid) or ThreadInfo(tid, str(tid))


@dataclass(slots=True)
class TraceEvent:
    """Something that took time. Times are microseconds since the Unix epoch."""

    event_name: str
    event_phase: str
    start_time: float
    end_time: float
    duration: float
    event_args: dict[str, Any]
    pid: int | str
    tid: int | str
    file_type: str
    node_id: str
    process_info: ProcessInfo = field(repr=False, compare=False)


@dataclass
class TraceFile:
    """A trace file, and the time that its events can lie in, as far as names tell."""

    path: Path
    file_type: str
    node_id: str
    start_us: float = 0
    end_us: float = math.inf
    base_us: int = 0
    _extent: dict[str, Any] | None = None

    def overlaps(self, start_us: float, end_us: float) -> bool:
        """Whether an event of this file can touch the range. Reads the file's last line at most."""
        if self.end_us < start_us:
            return False
        return bool(self._read_extent().get("first_us", self.start_us) <= end_us)

    def may_hold_steps(self, mode: str, first: int, last: int) -> bool:
        """Whether this file can hold one of these steps. Reads its last line at most."""
        steps = self._read_extent().get("steps")
        if steps is None:
            return self.file_type == TIMELINE_TYPE
        return mode in steps and steps[mode][0] <= last and steps[mode][1] >= first

    def _read_extent(self) -> dict[str, Any]:
        if self._extent is None:
            self._extent = {}
            if self.path.name.endswith(trace_layout.TIMELINE_SUFFIX):
                with self.path.open("rb") as file:
                    file.seek(max(0, file.seek(0, 2) - 512))
                    tail = file.read().decode(errors="replace")
                if line := re.search(rf'^{{"name": "{EXTENT_EVENT}".*}}(?=\n\])', tail, re.M):
                    self._extent = next((e["args"] for e in _whole_events(f"[{line[0]}")), {})
        return self._extent


def describe_trace_file(path: Path) -> TraceFile:
    """What a trace file's name, or the `.metadata` file in its window's folder, says about it."""
    if name := _TIMELINE_NAME.fullmatch(path.name):
        end_us = int(name[1]) if name[1] and not name[4] else math.inf
        return TraceFile(path, _FILE_TYPES[name[3]], trace_layout.node_id(name[2]), 0, end_us)
    if not path.name.endswith(".gz"):
        return TraceFile(path, TIMELINE_TYPE, path.stem)
    node = path.name.removesuffix(f".{trace_layout.DETAILED_SUFFIX}")
    found = []
    if path.parent.parent.match("plugins/profile"):
        found = [_METADATA_NAME.fullmatch(p.name) for p in path.parents[3].glob("*.metadata")]
    windows = [window for window in found if window]
    # smdebug names the trace by its host alone; we name it by the whole node.
    window = next((w for w in windows if w[1] == node), windows[0] if windows else None)
    if window is None:
        return TraceFile(path, DETAILED_TYPE, node)
    node_id = trace_layout.node_id(node) if window[1] == node else node
    return TraceFile(path, DETAILED_TYPE, node_id, int(window[2]), int(window[3]), int(window[2]))


def list_trace_files(root: Path) -> list[TraceFile]:
    """The trace files under a profiler's output folder by their end; growing ones come last."""
    folder = root / trace_layout.FRAMEWORK
    # Growing files first: one that is finished meanwhile is then listed twice, and not missed.
    paths = [*folder.glob(f"*{trace_layout.GROWING}"), *folder.glob("pevents/**/*.json")]
    paths = [path for path in paths if _TIMELINE_NAME.fullmatch(path.name)]
    paths += folder.glob(f"*/detailed_profiling/**/*.{trace_layout.DETAILED_SUFFIX}")
    files = sorted(map(describe_trace_file, paths), key=lambda file: (file.end_us, file.path))
    previous_end: dict[tuple[str, str], float] = {}
    for file in files:
        if file.file_type != DETAILED_TYPE and file.end_us < math.inf:
            key = file.node_id, file.file_type
            file.start_us = previous_end.get(key, 0) - _LONGEST_FOREIGN_SPAN_US
            previous_end[key] = file.end_us
    return files


def load_trace(path: Path) -> dict[str, Any]:
    """A Chrome trace in its object form. Of a cut-off file, the events that are whole."""
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(wbits=31).decompress(data)
    except zlib.error as error:
        raise SMDebugValueError(f"{path} is damaged: {error}. Move it out of the run.") from None
    text = data.decode("utf-8-sig", errors="replace")
    del data
    try:
        trace = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        trace = _whole_events(text) if text.lstrip()[:1] in ("", "[", "{") else None
    trace = {"traceEvents": trace} if isinstance(trace, list) else trace
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise SMDebugValueError(
            f"{path} is not a Chrome trace: a JSON list of events, or an object with traceEvents."
        )
    return trace


def _whole_events(text: str) -> list[Any]:
    decoder, gap, events = json.JSONDecoder(strict=False), re.compile(r"[\s,]*"), []
    start = re.search(r'\A\s*\[|"traceEvents"\s*:\s*\[', text)
    position = start.end() if start else len(text)
    while between := gap.match(text, position):
        try:
            event, position = decoder.raw_decode(text, between.end())
        except (ValueError, RecursionError):
            break
        events.append(event)
    return events


def read_trace_file(file: TraceFile) -> tuple[list[TraceEvent], dict[int | str, ProcessInfo]]:
    """A file's events in the order written, and its groups of tracks by id."""
    trace = load_trace(file.path)
    try:
        return _parse(trace, file)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SMDebugValueError(
            f"{file.path} holds an event that is not in the Chrome trace format "
            f"({type(error).__name__}: {error}). Move it out of the run."
        ) from None


def _parse(
    trace: dict[str, Any], file: TraceFile
) -> tuple[list[TraceEvent], dict[int | str, ProcessInfo]]:
    base_us = file.base_us or trace.get("baseTimeNanoseconds", 0) // 1000
    processes: dict[int | str, ProcessInfo] = {}
    begun: dict[tuple[Any, Any], list[dict[str, Any]]] = defaultdict(list)
    complete = []
    for raw in trace["traceEvents"]:
        kind, pid, tid = raw.get("ph"), raw.get("pid", 0), raw.get("tid", 0)
        if kind == "X":
            complete.append(raw)
        elif kind == "B":
            begun[pid, tid].append(raw)
        elif kind == "E" and begun[pid, tid]:
            begin = begun[pid, tid].pop()
            complete.append({**begin, "dur": raw["ts"] - begin["ts"]})
        elif kind == "M":
            args = raw.get("args") or {}
            base_us = args.get(BASE_TIME_KEY, base_us)
            if "name" in args:
                process = processes.setdefault(pid, ProcessInfo(pid, "Unknown"))
                if raw["name"] == "process_name":
                    process.name = args["name"]
                elif raw["name"] == "thread_name":
                    process.threads[tid] = ThreadInfo(tid, args["name"])
    events = []
    for raw in complete:
        pid, args = raw.get("pid", 0), raw.get("args") or {}
        process = processes.get(pid) or processes.setdefault(pid, ProcessInfo(pid, "Unknown"))
        start, duration = base_us + raw["ts"], raw.get("dur", 0)
        events.append(
            TraceEvent(
                raw.get("name", ""),
                process.name,
                start,
                base_us + (raw["ts"] + duration),  # Rounded once, so that nested events stay so.
                duration,
                args,
                args.get("pid", pid),
                raw.get("tid", 0),
                file.file_type,
                file.node_id,
                process,
            )
        )
    return events, processes
