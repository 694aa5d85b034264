"""Passing a request to stop, and the workers' answers to it, between a spool and S3."""

from __future__ import annotations

import contextlib

from smdebug_lite.storage import layout
from smdebug_lite.storage.s3.seeding import is_own, put_copy
from smdebug_lite.storage.s3.store import S3Store
from smdebug_lite.storage.stop_request import OFFERS, REQUEST
from smdebug_lite.storage.store import LocalStore


class Relay:
    """Apart from the upload, since workers that wait for each other cannot wait for a backlog."""

    def __init__(self, local: LocalStore, remote: S3Store) -> None:
        self._local, self._remote = local, remote
        self._request = b""  # As it was last seen in S3.
        self._offers: set[str] = set()  # Those that S3 is known to have.

    def exchange(self) -> None:
        """Send what is new on this host, and fetch what is new from anywhere else."""
        local, remote = self._local, self._remote
        if is_own(local, REQUEST):
            remote.put(REQUEST, local.read(REQUEST))
            self._request = b""
        with contextlib.suppress(FileNotFoundError):
            if (request := remote.read(REQUEST)) != self._request:
                put_copy(local, REQUEST, request)
                self._request = request
        if offers := {name for name in local.names(OFFERS) if not name.endswith(layout.GROWING)}:
            for name in offers - self._offers:
                remote.put(f"{OFFERS}/{name}", b"")
            self._offers = remote.names(OFFERS)
            for name in self._offers - offers:
                put_copy(local, f"{OFFERS}/{name}", b"")
