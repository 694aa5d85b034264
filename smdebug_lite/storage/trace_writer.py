"""Writes spans as Chrome trace arrays, one event a line, in smdebug's layout.

A file starts with the time that its `ts` values count from, and names each phase and thread before
using it, so that it opens alone. Its last line gives the times and steps that it covers, so that a
reader can pass it over, and the CRC-32 of all before it. Files are unbuffered: a forked child
inherits nothing to flush.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable
from io import FileIO
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import Any

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.storage import layout
from smdebug_lite.storage.free_space import require_room

BASE_TIME_KEY = "start_time_since_epoch_in_micros"
EXTENT_EVENT = "file_extent"

# At most, without names and arguments: a span's line, those that open a track, and the last ones.
_SPAN_BYTES, _TRACK_BYTES, _ENDING_BYTES = 220, 300, 360

# Plain tuples, because the training thread makes them.
Step = tuple[ModeKeys, int, int]  # mode, global step, step within the mode
Thread = tuple[int, str]  # id, name
# phase, name, start_us, end_us, thread, step, further arguments
Span = tuple[str, str, int, int, Thread, Step | None, dict[str, Any] | None]


def metadata_event(name: str, pid: int, args: dict[str, Any], tid: int | None = None) -> Any:
    """A Chrome trace event that describes a process or thread."""
    return {
        "name": name,
        "ph": "M",
        "pid": pid,
        **({} if tid is None else {"tid": tid}),
        "args": args,
    }


def write_all(file: FileIO, text: str) -> None:
    """Write ASCII text to an unbuffered file, which may take only a part at a time."""
    require_room(file.name, len(text))  # type: ignore[arg-type]
    data = memoryview(text.encode("ascii"))
    while data:
        data = data[file.write(data) :]


class TimelineWriter:
    """One process's timeline: a growing file, and finished ones. For one thread at a time.

    After an OSError the growing file is left as it is, readable up to its last whole line, and the
    next write starts another.
    """

    def __init__(self, root: Path, node: str, base_us: int) -> None:
        self._root, self._node, self._base_us = root, node, base_us
        self._file: FileIO | None = None
        self._published_us = 0
        self._reset()

    def _reset(self) -> None:
        self._lines: list[str] = []
        self._size = self._crc = 0
        self._opened_us = now_us()
        self._phases: dict[str, int] = {}
        self._tracks: dict[tuple[str, Thread], str] = {}
        self._first_us, self._last_us = 1 << 62, 0
        self._steps: dict[str, list[int]] = {}

    def write(self, spans: Iterable[Span], max_bytes: int) -> None:
        """Append spans. A file is finished before a further one would take it past `max_bytes`."""
        step_text, last_step = "", None
        for phase, name, start_us, end_us, thread, step, args in spans:
            more, label = f",{json.dumps(args)[1:-1]}" if args else "", quoted(name)
            needed = _SPAN_BYTES + len(label) + len(more) + _ENDING_BYTES
            if (phase, thread) not in self._tracks:
                needed += _TRACK_BYTES + len(quoted(phase + thread[1]))
            if self._size + needed > max_bytes:
                self.finish()
                step_text, last_step = "", None
            track = self._tracks.get((phase, thread)) or self._open_track(phase, thread)
            if step is not last_step:
                step_text, last_step = self._describe(step), step
            line = (
                f',\n{{"name":{label},"ph":"X","ts":{start_us - self._base_us},'
                f'"dur":{end_us - start_us},{track}{step_text}{more}}}}}'
            )
            self._lines.append(line)
            self._size += len(line)
            if start_us < self._first_us:
                self._first_us = start_us
            if end_us > self._last_us:
                self._last_us = end_us
        self._flush()

    def age_s(self) -> float:
        """For how long the growing file has been open; 0 if there is none."""
        return 0 if self._file is None else (now_us() - self._opened_us) / 1e6

    def finish(self) -> None:
        """Close the growing file, if there is one, and move it to where smdebug's readers look."""
        if not self._tracks:
            return
        self._flush()
        extent = {"first_us": self._first_us, "last_us": self._last_us, "steps": self._steps}
        self._add(metadata_event(EXTENT_EVENT, 0, {**extent, "crc32": self._crc}))
        self._lines.append("\n]\n")
        self._flush()
        growing = layout.growing_timeline_path(self._root, self._opened_us, self._node)
        # Two files may end at the same time, and their names must differ.
        self._published_us = max(self._last_us, self._published_us + 1)
        self._forget_file()
        path = layout.timeline_path(self._root, self._published_us, self._node)
        path.parent.mkdir(parents=True, exist_ok=True)
        growing.replace(path)

    def _add(self, event: Any) -> None:
        line = ("," if self._size else "[") + "\n" + json.dumps(event)
        self._lines.append(line)
        self._size += len(line)

    def _open_track(self, phase: str, thread: Thread) -> str:
        if not self._size:
            self._opened_us = now_us()
            self._add(metadata_event("process_name", 0, {BASE_TIME_KEY: self._base_us}))
        if phase not in self._phases:
            pid = self._phases[phase] = len(self._phases) + 1
            self._add(metadata_event("process_name", pid, {"name": phase}))
            self._add(metadata_event("process_sort_index", pid, {"sort_index": pid}))
        pid, (tid, thread_name) = self._phases[phase], thread
        self._add(metadata_event("thread_name", pid, {"name": thread_name}, tid))
        track = self._tracks[phase, thread] = (
            f'"pid":{pid},"tid":{tid},"args":{{"pid":{os.getpid()}'
        )
        return track

    def _describe(self, step: Step | None) -> str:
        if step is None:
            return ""
        mode, global_step, mode_step = step
        name = mode._name_
        bounds = self._steps.setdefault(name, [mode_step, mode_step])
        bounds[:] = min(bounds[0], mode_step), max(bounds[1], mode_step)
        return f',"step_num":"{mode_step}","mode":"{name}","global_step":{global_step}'

    def _flush(self) -> None:
        if not self._lines:
            return
        try:
            if self._file is None:
                require_room(self._root, self._size)  # Or else empty files would pile up.
                path = layout.growing_timeline_path(self._root, self._opened_us, self._node)
                path.parent.mkdir(parents=True, exist_ok=True)
                self._file = FileIO(path, "x")
            text = "".join(self._lines)
            write_all(self._file, text)
            self._crc = zlib.crc32(text.encode("ascii"), self._crc)
            self._lines.clear()
        except OSError:
            self._forget_file()
            raise

    def _forget_file(self) -> None:
        file, self._file = self._file, None
        self._reset()
        if file is not None:
            file.close()
