"""From a trace file's bytes to its raw events, as many of them as can be saved."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.trace_files import (
    MAX_TIME_US,
    check_json_size,
    open_regular,
    read_bounded,
    unzip,
)
from smdebug_lite.storage.trace_writer import EXTENT_EVENT

# Each try after a broken event may scan the rest of the file.
MAX_BROKEN_PLACES = 16

_EXTENT_LINE = re.compile(rf',\n({{"name": "{EXTENT_EVENT}".*}})\n\]\n?\Z'.encode())
_TAIL_BYTES = 512
_BASE_TIME = re.compile(r'"baseTimeNanoseconds"\s*:\s*(\d{1,19})\b')
_NO_TRACE = "it is not a Chrome trace: a JSON list of events, or an object with traceEvents"


def load_trace(path: Path, complain: Callable[[str], None]) -> dict[str, Any]:
    """A Chrome trace in its object form. Raises DamagedRecord if none of it can be read."""
    data = read_bounded(path)
    if data.startswith(b"\x1f\x8b"):
        data, whole = unzip(data)
        if not whole:
            complain("it is cut off")
    check_json_size(data)
    extent, end = _extent_in(data)
    if "crc32" in extent and extent["crc32"] != zlib.crc32(memoryview(data)[:end]):
        complain("it fails its checksum, so some of its times or names are wrong")
    # Other kinds, such as Horovod's, may go without their closing bracket for good.
    finished = path.name.endswith((trace_layout.TIMELINE_SUFFIX, trace_layout.DETAILED_SUFFIX))
    return parse_trace(data, complain, growing=not finished)


def parse_trace(
    data: bytes, complain: Callable[[str], None], growing: bool = False
) -> dict[str, Any]:
    """As `load_trace`, with no limits. Of a cut-off or broken text, the events that are whole."""
    text = data.decode("utf-8-sig", errors="replace")
    try:
        trace = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        trace = _whole_events(text, complain, growing)
    trace = {"traceEvents": trace} if isinstance(trace, list) else trace
    if not isinstance(trace, dict) or not isinstance(trace.get("traceEvents"), list):
        raise DamagedRecord(_NO_TRACE)
    return trace


def read_extent(path: Path) -> dict[str, Any]:
    """What the last line of one of our timeline files says, if it is there and makes sense."""
    try:
        with open_regular(path) as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            return _extent_in(file.read(_TAIL_BYTES))[0]
    except DamagedRecord:
        return {}


def _extent_in(data: bytes) -> tuple[dict[str, Any], int]:
    """The last line's arguments, and where it starts."""
    if line := _EXTENT_LINE.search(data, max(0, len(data) - _TAIL_BYTES)):
        try:
            extent = json.loads(line[1])["args"]
            bounds = [n for low, high in extent["steps"].values() for n in (low, high)]
            if all(abs(n) < MAX_TIME_US for n in (extent["first_us"], *bounds)):
                return extent, line.start()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
    return {}, 0


def _whole_events(text: str, complain: Callable[[str], None], growing: bool) -> dict[str, Any]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    start = re.search(r'\A\s*\[|"traceEvents"\s*:\s*\[|\n(?=\{"name")', text)
    if start is None and not re.match(r"\s*(\{|\Z)", text):
        raise DamagedRecord(_NO_TRACE)
    position, events, broken = start.end() if start else len(text), [], 0
    if start and start[0] == "\n":  # Its opening is lost.
        broken = 1
    while broken < MAX_BROKEN_PLACES and (between := gap.match(text, position)):
        if (position := between.end()) == len(text):
            break
        try:
            event, position = decoder.raw_decode(text, position)
            events.append(event)
        except (ValueError, RecursionError):
            if (position := text.find("\n{", position)) < 0:
                break
            broken += 1
    if broken:
        complain("some of its lines are not JSON")
    elif not growing:
        complain("it is cut off")
    base = _BASE_TIME.search(text, 0, start.end()) if start else None
    return {"baseTimeNanoseconds": int(base[1]) if base else 0, "traceEvents": events}
