"""Reads what the frameworks' own profilers leave, with no framework installed.

Each reader takes a file and a base in Unix microseconds, and gives tracks that count from it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from smdebug_lite.core.log import logger
from smdebug_lite.storage.proto import message_classes
from smdebug_lite.storage.trace_files import parse_trace
from smdebug_lite.storage.trace_tracks import Track

# Text is kept as bytes: a thread's name may be cut in the middle of a character. A map is spelt as
# its list of entries.
_SCHEMA = {
    "XSpace": ("planes 1 *XPlane", "hostnames 4 *bytes"),
    "XPlane": (
        "id 1 int64",
        "name 2 bytes",
        "lines 3 *XLine",
        "event_metadata 4 *XEntry",
        "stat_metadata 5 *XEntry",
        "stats 6 *XStat",
    ),
    "XLine": (
        "id 1 int64",
        "name 2 bytes",
        "timestamp_ns 3 int64",
        "events 4 *XEvent",
        "display_id 10 int64",
    ),
    "XEvent": ("metadata_id 1 int64", "offset_ps 2 int64", "duration_ps 3 int64", "stats 4 *XStat"),
    "XStat": (
        "metadata_id 1 int64",
        "double_value 2 double",
        "uint64_value 3 uint64",
        "int64_value 4 int64",
        "str_value 5 bytes",
        "ref_value 7 uint64",
    ),
    "XEntry": ("key 1 int64", "value 2 XMetadata"),
    "XMetadata": ("id 1 int64", "name 2 bytes", "display_name 4 bytes"),
    "StepStats": ("dev_stats 1 *DeviceStepStats",),
    "DeviceStepStats": ("device 1 bytes", "node_stats 2 *NodeExecStats"),
    "NodeExecStats": (
        "node_name 1 bytes",
        "all_start_micros 2 int64",
        "all_end_rel_micros 5 int64",
        "timeline_label 8 bytes",
        "thread_id 10 uint32",
    ),
}

# torch's bookkeeping, which makes up half of a trace's bytes.
_TORCH_NOISE = ("Ev Idx", "Record function id", "Fwd thread id")


def trace_message(name: str) -> Any:
    """The class "XSpace" or "StepStats"."""
    return _classes()[name]


@cache
def _classes() -> dict[str, Any]:
    return message_classes(_SCHEMA)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _read_torch(path: Path, base_us: int) -> list[Track]:
    trace = parse_trace(path.read_bytes(), logger.debug)
    shift_us = (trace.get("baseTimeNanoseconds", 0) - base_us * 1000) / 1000
    phases, thread_names = {}, {}
    for event in trace["traceEvents"]:
        if event["ph"] == "M" and event["name"] == "process_labels":
            gpu = re.fullmatch(r"GPU (\d+)", event["args"]["labels"])
            phases[event["pid"]] = f"gpu_functions-dev:{gpu[1]}" if gpu else "cpu_functions"
        elif event["ph"] == "M" and event["name"] == "thread_name":
            thread_names[event["pid"], event["tid"]] = event["args"]["name"]
    tracks: dict[tuple[Any, Any], Track] = {}
    for event in trace["traceEvents"]:
        if event["ph"] != "X" or event.get("cat") == "Trace":
            continue
        pid, tid = key = event["pid"], event["tid"]
        if key not in tracks:
            name = thread_names.get(key, str(tid))
            tracks[key] = Track(phases.get(pid, "cpu_functions"), tid, name, [])
        args = {k: v for k, v in event.get("args", {}).items() if k not in _TORCH_NOISE}
        tracks[key].slices.append((event["name"], event["ts"] + shift_us, event["dur"], args))
    return list(tracks.values())


def _read_xspace(path: Path, base_us: int) -> list[Track]:
    planes = trace_message("XSpace").FromString(path.read_bytes()).planes
    keys = [{e.key: _text(e.value.name) for e in plane.stat_metadata} for plane in planes]
    start_ns = 0  # Lines count from the profile's start, where the file gives one.
    for plane, stat_names in zip(planes, keys, strict=True):
        start_ns = _stats(plane.stats, stat_names).get("profile_start_time", start_ns)
    tracks = []
    for plane, stat_names in zip(planes, keys, strict=True):
        names = {
            e.key: (_text(e.value.display_name), _text(e.value.name)) for e in plane.event_metadata
        }
        for line in plane.lines:
            shift_us = (start_ns + line.timestamp_ns - base_us * 1000) / 1000
            track = Track(_text(plane.name), line.id, _text(line.name).split("/")[0], [])
            for event in line.events:
                if not event.duration_ps:  # Markers of the thread pool, by the thousand.
                    continue
                short_name, name = names[event.metadata_id]
                args = _stats(event.stats, stat_names) | ({"long_name": name} if short_name else {})
                start_us = shift_us + event.offset_ps / 1e6
                track.slices.append((short_name or name, start_us, event.duration_ps / 1e6, args))
            if track.slices:
                tracks.append(track)
    return tracks


def _stats(stats: Any, names: dict[int, str]) -> dict[str, Any]:
    found = {}
    for stat in stats:
        key = names.get(stat.metadata_id, "_")
        if key.startswith("_"):  # TensorFlow's own links between events.
            continue
        field, value = stat.ListFields()[-1]
        if field.name == "metadata_id":  # The value is of a kind that we do not read.
            continue
        if field.name == "ref_value":
            value = names.get(value, "")
        elif isinstance(value, float) and not math.isfinite(value):
            value = str(value)  # JSON has no such numbers.
        found[key] = _text(value) if isinstance(value, bytes) else value
    return found


def _read_step_stats(path: Path, base_us: int) -> list[Track]:
    tracks: dict[tuple[bytes, int], Track] = {}
    for device in trace_message("StepStats").FromString(path.read_bytes()).dev_stats:
        for node in device.node_stats:
            key = device.device, node.thread_id
            if key not in tracks:
                tracks[key] = Track(_text(device.device), key[1], f"thread {key[1]}", [])
            # A label reads "[memory] name = Operation(inputs)".
            name, label = (
                _text(node.node_name),
                re.search(r" = (\w+)\(", _text(node.timeline_label)),
            )
            start_us, args = node.all_start_micros - base_us, {"long_name": name}
            tracks[key].slices.append(
                (label[1] if label else name, start_us, node.all_end_rel_micros, args)
            )
    return list(tracks.values())


class RawFormat(NamedTuple):
    """A kind of file that a framework's profiler writes."""

    suffix: str
    read: Callable[[Path, int], list[Track]]


TORCH_JSON = RawFormat(".torch.json", _read_torch)
XSPACE = RawFormat(".xplane.pb", _read_xspace)
STEP_STATS = RawFormat(".step_stats.pb", _read_step_stats)


def find_raw_traces(folder: Path) -> list[tuple[Path, RawFormat]]:
    """The raw traces anywhere under a folder, each with its format."""
    return [
        (path, kind)
        for path in sorted(folder.rglob("*"))
        for kind in (TORCH_JSON, XSPACE, STEP_STATS)
        if path.name.endswith(kind.suffix)
    ]
