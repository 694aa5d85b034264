"""A local copy of a remote run's profiler files, for readers that work on paths."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import time
import weakref

import numpy as np

from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.s3.store import PART_BYTES, S3Store
from smdebug_lite.storage.store import LocalStore

_LOOK_SECONDS = 5.0
# The object is gone, or its name is too long for a file, or is a folder's too.
_NO_SUCH_FILE = (errno.ENOENT, errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR, errno.EISDIR)

_mirrors: weakref.WeakValueDictionary[str, Mirror] = weakref.WeakValueDictionary()


class Mirror:
    """`folder` is temporary, and goes when this does. It takes half of the free disk at most."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.folder = tempfile.mkdtemp(prefix="smdebug-lite-mirror-")
        weakref.finalize(self, _remove, self.folder, os.getpid())
        self._local, self._remote = LocalStore(self.folder), S3Store(address)
        self._stamps: dict[str, object] = {}
        self._due = 0.0

    @classmethod
    def of(cls, address: str) -> Mirror:
        """An up-to-date mirror, which all of a process' readers of this address share."""
        mirror = _mirrors.get(address) or _mirrors.setdefault(address, cls(address))
        mirror.refresh(at_once=True)
        return mirror

    def refresh(self, at_once: bool = False) -> None:
        """Fetch the files that are new or have changed, unless that has just been done."""
        if time.monotonic() < self._due and not at_once:
            return
        remote = self._remote
        sizes = {key: size for folder in layout.FOLDERS for key, size in remote.walk(folder)}
        changed = [key for key in sizes if remote.stamp(key) != self._stamps.get(key)]
        if (needed := sum(map(sizes.__getitem__, changed))) > shutil.disk_usage(
            self.folder
        ).free / 2:
            raise SMDebugRuntimeError(
                f"The profiler's files in {self.address} take {needed >> 20} MiB, which is too "
                f"much for {os.path.dirname(self.folder)}. Name a larger disk in TMPDIR."
            )
        # An end marker says that all else is there.
        for last in (False, True):
            keys = [key for key in changed if key.endswith(layout.END_MARKER) == last]
            list(remote.each(self._fetch, keys))
        for key in self._stamps.keys() - sizes.keys():
            self._local.remove(key)
            del self._stamps[key]
        self._due = time.monotonic() + _LOOK_SECONDS

    def _fetch(self, key: str) -> None:
        remote, stamp = self._remote, self._remote.stamp(key)
        buffer = np.empty(min(size := remote.size(key), PART_BYTES), np.uint8)
        starts = range(0, size, PART_BYTES)
        parts = (buffer[: remote.read_into(key, start, buffer)] for start in starts)
        try:
            self._local.append(key + layout.GROWING, parts, fresh=True)
            self._local.publish(key)
        except OSError as error:
            self._local.remove(key + layout.GROWING)
            if error.errno not in _NO_SUCH_FILE:
                raise
            return
        self._stamps[key] = stamp


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
