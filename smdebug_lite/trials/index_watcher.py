"""Noticing a growing run's new index files, at a cost that hardly grows with the run.

It assumes that each worker publishes its indexes in step order, and that none changes afterwards.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from smdebug_lite.storage import layout
from smdebug_lite.storage.store import LocalStore

# A file added within the same tick of the file system's clock leaves its folder's stamp as it was.
_COARSEST_TICK_SECONDS = 2.0


class IndexFile(NamedTuple):
    """An index file, and what its name says."""

    step: int
    worker: str
    key: str


@dataclass(slots=True)
class _Folder:
    names: set[str] = field(default_factory=set)
    stamp: object = None
    stamp_seen: float = 0.0
    settled: bool = False  # It was listed after the last change that could share its stamp.


class IndexWatcher:
    """Hands out each index file once."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._folders: dict[str, _Folder] = {}
        self._found: list[IndexFile] = []

    def new_files(self, ended: bool, complete_up_to: int) -> list[IndexFile]:
        """The files not handed out before, in step order, with no gap in any worker's.

        Every worker is known to have passed the global step `complete_up_to`.
        """
        self._look(complete_up_to, everywhere=ended)
        if not self._found:
            return []
        reached: dict[str, int] = {}
        for step, worker, _ in self._found:
            reached[worker] = max(step, reached.get(worker, -1))
        if not ended:
            # A listing may miss a file that appears meanwhile, yet show a later one, and the first
            # would pass for a skipped step. A second listing has all up to what the first showed.
            self._look(complete_up_to, everywhere=False)
        ready: list[IndexFile] = []
        found, self._found = self._found, []
        for file in found:
            (ready if file.step <= reached.get(file.worker, -1) else self._found).append(file)
        return sorted(ready)

    def _look(self, complete_up_to: int, everywhere: bool) -> None:
        passed = layout.index_file(max(complete_up_to, 0), "").split("/")[1]
        for name in filter(str.isdecimal, self._store.list(layout.INDEX)):
            key = f"{layout.INDEX}/{name}"
            folder = self._folders.get(name) or self._folders.setdefault(name, _Folder())
            stamp, now = self._store.stamp(key), time.monotonic()
            if stamp != folder.stamp:
                folder.stamp, folder.stamp_seen = stamp, now
            elif (folder.settled or name < passed) and not everywhere:
                continue
            folder.settled = now - folder.stamp_seen > _COARSEST_TICK_SECONDS
            for file_name in self._store.names(key) - folder.names:
                folder.names.add(file_name)
                if parsed := layout.parse_index_name(file_name):
                    self._found.append(IndexFile(*parsed, f"{key}/{file_name}"))
