"""For a location that may be in S3: the store to read, and a local folder to write into."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from smdebug_lite.core import environment
from smdebug_lite.storage.store import LocalStore, Store, is_remote

if TYPE_CHECKING:
    from smdebug_lite.storage.s3.destination import Hold


class Places:
    """A folder stands for itself. An address gets a spool, which is kept until `release`."""

    def __init__(self) -> None:
        self._holds: list[Hold] = []

    def folder(self, where: str, resume: bool = False) -> str:
        """Where to write what belongs at a `store.location`."""
        if not is_remote(where):
            return where
        around = (hold for hold in self._holds if f"{where}/".startswith(f"{hold.address}/"))
        hold = next(around, None) or self._hold(where, resume)
        return hold.folder + where.removeprefix(hold.address).replace("/", os.sep)

    def store(self, where: str, resume: bool = False) -> LocalStore:
        """The same for a run's own folder, as a store."""
        return self._hold(where, resume).writer() if is_remote(where) else LocalStore(where)

    def send_batches(self) -> None:
        """Have captured batches uploaded too."""
        for hold in self._holds:
            hold.send_batches()

    def release(self, wait: bool = True) -> None:
        """Give the spools up. With `wait`, only once they are uploaded, or that has failed."""
        while self._holds:
            self._holds.pop().release(wait)

    def _hold(self, address: str, resume: bool) -> Hold:
        from smdebug_lite.storage.s3.destination import Hold

        for hold in self._holds:
            if hold.address == address:
                return hold
        self._holds.append(Hold(address, resume))
        return self._holds[-1]


def local_side(where: str) -> LocalStore:
    """A location's folder on this host, which for an address someone else must be keeping."""
    if not is_remote(where):
        return LocalStore(where)
    from smdebug_lite.storage.s3.spool import Spool

    return Spool.of(where).run


def to_follow(where: str, world_size: int) -> str:
    """Where a job's live diagnosis reads: in the spool, unless other hosts have their own."""
    alone = world_size == 1 or os.environ.get(environment.LOCAL_WORLD_SIZE) == str(world_size)
    return local_side(where).root if alone else where


def open_store(where: str) -> Store:
    """The store at a `location`."""
    if is_remote(where):
        from smdebug_lite.storage.s3.store import S3Store

        return S3Store(where)
    return LocalStore(where)
