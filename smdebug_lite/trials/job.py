"""What a run says about its job: the workers, their collections, and whether it still runs."""

from __future__ import annotations

import time
from collections.abc import Callable

from smdebug_lite.core.collection import Collection
from smdebug_lite.core.collection_manager import CollectionManager
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.store import Store

# Looking for the job's processes costs more than all the rest of a refresh.
_LOOK_FOR_PROCESSES_SECONDS = 0.25

# How long after the others have finished a worker may still turn up.
_LATE_WORKER_SECONDS = 30


class Job:
    """Follows the small files of a run. `on_damage` gets a file's key and what is wrong with it."""

    def __init__(self, store: Store, on_damage: Callable[[str, str], None]) -> None:
        self.collections: dict[str, Collection] = {}
        self.workers: list[str] = []  # Those that have a collections file.
        self.num_workers = 1
        self._store = store
        self._on_damage = on_damage
        self._files: dict[str, tuple[object, CollectionManager | None]] = {}
        self._next_look = 0.0

    def refresh(self) -> None:
        """Read the collections files that are new or have changed."""
        store, changed = self._store, {}
        for name in store.list(layout.COLLECTIONS):
            if worker := layout.parse_collections_name(name):
                stamp = store.stamp(layout.collections_file(worker))
                if worker not in self._files or self._files[worker][0] != stamp:
                    changed[worker] = stamp
        if changed:
            managers = list(store.each(self._parse, map(layout.collections_file, changed)))
            self._files.update(
                zip(changed, zip(changed.values(), managers, strict=True), strict=True)
            )
            self._merge()

    def has_ended(self, look_now: bool) -> bool:
        """Whether the job has closed its run, or all its processes are known to be gone."""
        if self._store.exists(layout.END_MARKER):
            return True
        # A job's death may be seen before its last files are uploaded.
        if self._store.remote or (not look_now and time.monotonic() < self._next_look):
            return False
        self._next_look = time.monotonic() + _LOOK_FOR_PROCESSES_SECONDS
        latest = {attempt.worker: attempt for attempt in read_attempts(self._store)}.values()
        if not latest or any(attempt.is_running() is not False for attempt in latest):
            return False
        ends = [attempt.end_us for attempt in latest if attempt.end_us is not None]
        self.refresh()
        return len(latest) >= self.num_workers or (
            len(ends) < len(latest) or max(ends) < (time.time() - _LATE_WORKER_SECONDS) * 1e6
        )

    def _parse(self, key: str) -> CollectionManager | None:
        try:
            return CollectionManager.from_json(self._store.read(key))
        except (OSError, SMDebugValueError) as error:
            self._on_damage(key, str(error))
            return None

    def _merge(self) -> None:
        """The first worker's settings count, with the members that any worker has."""
        self.workers = sorted(self._files)
        managers = [m for worker in self.workers if (m := self._files[worker][1]) is not None]
        self.num_workers = managers[0].get_num_workers() if managers else 1
        self.collections = {}
        for manager in managers:
            for name, collection in manager.collections.items():
                merged = self.collections.setdefault(name, collection)
                merged.tensor_names.update(collection.tensor_names)
