"""Reading every file that a profiler left, to say which are damaged and which are not its own."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.profiler.python_profilers import STATS_FILE
from smdebug_lite.profiler.stats_file import read_call_tree, read_stats
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.system_file import list_system_files, read_system_file
from smdebug_lite.storage.trace_files import OnDamage, files_below
from smdebug_lite.storage.trace_reader import list_trace_files, read_trace_file

FOREIGN = "it is no file of the profiler"

# Ours and smdebug's, of which no reader uses the content.
_UNREAD = (
    trace_layout.END_MARKER,
    trace_layout.RANK_SUFFIX,
    f"{STATS_FILE}.html",
    ".metadata",
    ".pb",
    ".profile-empty",
    "memory_profile.json.gz",
)


def verify_profiles(folder: str | os.PathLike[str]) -> Iterator[tuple[Path, str]]:
    """Each problem under a folder's framework/ and system/, as (path, what is wrong).

    A file that no profiler wrote, and that the readers pass over, comes with `FOREIGN`.
    """
    root, found = Path(folder), []

    def note(path: Path, why: str) -> None:
        found.append((path, why))

    traces = {file.path: file for file in list_trace_files(root, _ignore)}
    samples = {file.path for file in list_system_files(root, _ignore)}
    ended = trace_layout.has_ended(root)
    for part in (trace_layout.FRAMEWORK, trace_layout.SYSTEM):
        for path in sorted(files_below(root / part, note)):
            with suppress(FileNotFoundError):  # A growing file has just been finished.
                if path in traces:
                    read_trace_file(traces[path], note)
                elif path in samples:
                    read_system_file(path, note, finished=ended)
                else:
                    _verify_other(path, note)
        yield from found
        found.clear()


def _verify_other(path: Path, on_damage: OnDamage) -> None:
    try:
        if path.name == STATS_FILE:
            read_stats(path)
        elif path.name == f"{STATS_FILE}.json":
            read_call_tree(path)
        elif not path.name.endswith(_UNREAD):
            on_damage(path, FOREIGN)
    except DamagedRecord as error:
        on_damage(path, str(error))


def _ignore(path: Path, why: str) -> None:
    """The walk through all files tells of the same."""
