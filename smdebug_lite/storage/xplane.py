"""A timeline as `*.xplane.pb`, the only form that TensorBoard's trace viewer opens."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from smdebug_lite.storage import layout
from smdebug_lite.storage.trace_import import trace_message
from smdebug_lite.storage.trace_tracks import Counter, Track

# The viewer serves only planes with names that it knows, and draws a line so named as counters.
_TRACKS_PLANE = b"/device:CUSTOM:Job"
_COUNTERS_PLANE = b"/device:CUSTOM:System"
_COUNTERS_LINE = b"_counters_"
_PS_PER_US = 1_000_000


def _encode(text: object) -> bytes:
    return str(text).encode(errors="backslashreplace")


class _Names(dict[str, int]):
    """Gives each name a number on first use, and enters it in one of a plane's tables."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __missing__(self, name: str) -> int:
        number = self[name] = len(self) + 1
        self._table.add(key=number, value={"id": number, "name": _encode(name)})
        return number


def write_xplane(path: Path, tracks: Iterable[Track], counters: Iterable[Counter]) -> None:
    """Write tracks, in this order, and counters. Their times must start near 0."""
    space = trace_message("XSpace")(hostnames=[_encode(path.name.removesuffix(".xplane.pb"))])
    plane = space.planes.add(id=0, name=_TRACKS_PLANE)
    names, keys = _Names(plane.event_metadata), _Names(plane.stat_metadata)
    for number, track in enumerate(tracks, 1):
        label = _encode(f"{track.phase} ({track.thread_name})")
        add = plane.lines.add(id=number, display_id=number, name=label).events.add
        for name, start_us, duration_us, args in track.slices:
            stats = add(
                metadata_id=names[name],
                offset_ps=round(start_us * _PS_PER_US),
                duration_ps=round(duration_us * _PS_PER_US),
            ).stats
            for key, value in args.items():
                stats.add(metadata_id=keys[key], str_value=_encode(value))

    plane = space.planes.add(id=1, name=_COUNTERS_PLANE)
    names, keys = _Names(plane.event_metadata), _Names(plane.stat_metadata)
    add = plane.lines.add(id=1, name=_COUNTERS_LINE).events.add
    for name, points in counters:
        for time_us, value in points:
            event = add(metadata_id=names[name], offset_ps=round(time_us * _PS_PER_US))
            event.stats.add(metadata_id=keys["value"], double_value=value)
    with layout.publishing(path) as growing:
        growing.write_bytes(space.SerializeToString())
