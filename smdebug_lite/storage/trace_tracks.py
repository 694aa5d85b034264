"""A timeline as rows to draw, and as the Chrome trace that Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from smdebug_lite.storage import layout
from smdebug_lite.storage.trace_writer import BASE_TIME_KEY, metadata_event

Slice = tuple[str, float, float, dict[str, Any]]  # name, start_us, duration_us, arguments


class Track(NamedTuple):
    """One row of a phase, or of a rank. Its times count from a base that the caller keeps."""

    phase: str
    thread_id: int | str
    thread_name: str
    slices: list[Slice]


class Counter(NamedTuple):
    """One figure over time, as (time_us, value) from the same base."""

    name: str
    points: list[tuple[float, float]]


class ChromeEvents:
    """Turns tracks into Chrome's events, numbering each phase and thread when first seen."""

    def __init__(self) -> None:
        self._pids: dict[str, int] = {}
        self._tids: dict[tuple[int, int | str], int] = {}

    def of_tracks(self, tracks: Iterable[Track]) -> Iterator[Any]:
        """The events that draw these tracks."""
        for phase, thread_id, thread_name, slices in tracks:
            yield from self._introduce(phase)
            pid = self._pids[phase]
            if (pid, thread_id) not in self._tids:
                tid = self._tids[pid, thread_id] = 1000 + len(self._tids)
                yield metadata_event("thread_name", pid, {"name": thread_name}, tid)
                yield metadata_event("thread_sort_index", pid, {"sort_index": tid}, tid)
            place = {"ph": "X", "pid": pid, "tid": self._tids[pid, thread_id]}
            for name, start_us, duration_us, args in slices:
                start_us, duration_us = round(start_us, 3), round(duration_us, 3)
                yield {"name": name, **place, "ts": start_us, "dur": duration_us, "args": args}

    def of_counters(self, counters: Iterable[Counter]) -> Iterator[Any]:
        """The events that draw these counters."""
        for name, points in counters:
            yield from self._introduce("System")
            place = {"name": name, "ph": "C", "pid": self._pids["System"]}
            for time_us, value in points:
                yield {**place, "ts": round(time_us), "args": {"value": value}}

    def _introduce(self, phase: str) -> Iterator[Any]:
        if phase not in self._pids:
            pid = self._pids[phase] = len(self._pids) + 1
            yield metadata_event("process_name", pid, {"name": phase})
            yield metadata_event("process_sort_index", pid, {"sort_index": pid})


def dump_events(file: IO[str], events: Iterable[Any]) -> None:
    """Write a JSON list, an event a line, without holding it all in memory."""
    encode, separator = json.JSONEncoder(separators=(",", ":")).encode, "\n"
    file.write("[")
    for event in events:
        file.write(separator + encode(event))
        separator = ",\n"
    file.write("\n]")


def write_chrome_trace(
    path: Path, base_us: int, tracks: Iterable[Track], counters: Iterable[Counter]
) -> None:
    """Write a whole timeline, which smdebug's parser and ours read back with the right times."""

    def events() -> Iterator[Any]:
        chrome = ChromeEvents()
        yield metadata_event("process_name", 0, {BASE_TIME_KEY: base_us})
        yield from chrome.of_tracks(tracks)
        yield from chrome.of_counters(counters)

    with layout.publishing(path) as growing, growing.open("w", encoding="ascii") as file:
        dump_events(file, events())
