"""Keeping one worker's collections file complete: the hook's settings, and every name saved."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from typing import Any

from smdebug_lite.core.records import Keep
from smdebug_lite.storage import layout
from smdebug_lite.storage.store import LocalStore


class CollectionsFile:
    """Starts from what an earlier attempt wrote, so that its tensors stay in their collections."""

    def __init__(self, store: LocalStore, worker: str) -> None:
        self.changed = False
        self._store, self._key = store, layout.collections_file(worker)
        self._entries: dict[str, dict[str, Any]] = {}
        self._meta: dict[str, Any] = {}
        self._members: dict[str, set[str]] = defaultdict(set)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            for name, entry in json.loads(store.read(self._key))["collections"].items():
                self._members[name].update(map(str, entry["tensor_names"]))
                self._entries[name] = entry

    def set_content(self, content: dict[str, Any]) -> None:
        """Take the hook's present settings."""
        self._entries.update(content["collections"])
        self._meta = content["_meta"]
        self.changed = True

    def add_member(self, keep: Keep) -> None:
        """Note that a tensor was saved."""
        for collection in keep.collections:
            if keep.name not in self._members[collection]:
                self._members[collection].add(keep.name)
                self.changed = True

    def flush(self) -> None:
        """Rewrite the file if anything has changed."""
        if self.changed and self._meta:  # A worker that saves nothing has no file.
            for name, entry in self._entries.items():
                entry["tensor_names"] = sorted({*entry["tensor_names"], *self._members[name]})
            content = {"collections": self._entries, "_meta": self._meta}
            self._store.put(self._key, json.dumps(content).encode())
            self.changed = False
