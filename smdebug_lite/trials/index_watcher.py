"""Noticing a growing run's new index files, at a cost that hardly grows with the run.

It assumes that each worker publishes its indexes in step order, and that none changes afterwards.
"""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from smdebug_lite.storage import layout
from smdebug_lite.storage.store import Store

# A file added within the same tick of the file system's clock leaves its folder's stamp as it was.
_COARSEST_TICK_SECONDS = 2.0

# An index file, by its step and its worker.
IndexFile = tuple[int, str]


@dataclass(slots=True)
class _Folder:
    names: set[str] = field(default_factory=set)
    stamp: object = None
    stamp_seen: float = 0.0
    settled: bool = False  # It was listed after the last change that could share its stamp.


class IndexWatcher:
    """Hands out each index file once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders: dict[str, _Folder] = {}
        self._found: list[IndexFile] = []

    def new_files(self, ended: bool, complete_up_to: int) -> list[IndexFile]:
        """The files not handed out before, in step order, with no gap in any worker's.

        Every worker is known to have passed the global step `complete_up_to`.
        """
        self._look(complete_up_to, everywhere=ended)
        if ended or not self._found:
            ready, self._found = self._found, []
            return sorted(ready)
        reached: dict[str, int] = {}
        for step, worker in self._found:
            reached[worker] = max(step, reached.get(worker, -1))
        # A listing may miss a file that appears meanwhile, yet show a later one, and the first
        # would pass for a skipped step. A second listing has all up to what the first showed.
        self._look(complete_up_to, everywhere=False)
        ready, found, self._found = [], self._found, []
        for file in found:
            (ready if file[0] <= reached.get(file[1], -1) else self._found).append(file)
        return sorted(ready)

    def _look(self, complete_up_to: int, everywhere: bool) -> None:
        passed = layout.index_file(max(complete_up_to, 0), "").split("/")[1]
        folders = filter(str.isdecimal, self._store.list(layout.INDEX))
        due = [name for name in folders if self._is_due(name, name < passed) or everywhere]
        listings = self._store.each(self._store.names, (f"{layout.INDEX}/{name}" for name in due))
        for name, listing in zip(due, listings, strict=True):
            new = listing - self._folders[name].names
            self._folders[name].names |= new
            files = filter(None, map(layout.parse_index_name, new))
            self._found += (file for file in files if file[0] // 1000 == int(name))

    def _is_due(self, name: str, passed: bool) -> bool:
        """Whether a folder may hold new files. `passed` says that every worker is done with it."""
        known = name in self._folders
        folder = self._folders[name] if known else self._folders.setdefault(name, _Folder())
        if self._store.remote:  # There, a folder has no stamp.
            return not (known and passed)
        stamp, now = self._store.stamp(f"{layout.INDEX}/{name}"), time.monotonic()
        if stamp != folder.stamp:
            folder.stamp, folder.stamp_seen = stamp, now
        elif folder.settled or passed:
            return False
        folder.settled = now - folder.stamp_seen > _COARSEST_TICK_SECONDS
        return True
