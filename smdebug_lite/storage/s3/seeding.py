"""Copying into a spool what a job must know of the run in S3 before it begins."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.run_folder import continue_counting
from smdebug_lite.storage.s3.store import S3Store
from smdebug_lite.storage.stop_request import REQUEST
from smdebug_lite.storage.store import LocalStore


def seed(local: LocalStore, remote: S3Store) -> None:
    """Afterwards the spool is refused, joined or resumed just as the run in S3 would be."""
    tops = remote.names("")
    keys = [key for key in (layout.RUN_FILE, REQUEST) if key in tops]
    for folder in (layout.ATTEMPTS, layout.COLLECTIONS):
        keys += (key for key, _ in remote.walk(folder)) if folder.split("/")[0] in tops else ()
    keys = [key for key in keys if not is_own(local, key)]
    for key, data in zip(keys, remote.read_each(keys), strict=True):
        if isinstance(data, bytes):
            put_copy(local, key, data)
    attempts = read_attempts(local)
    last = [attempt for attempt in attempts if attempt.number == attempts[-1].number]
    if layout.INDEX in tops and not attempts:
        put_copy(local, _COUNT_FROM.format(step=_last_step(remote)), b"")
    copies = [a for a in last if not is_own(local, layout.attempt_file(a.number, a.worker))]
    if copies and any(attempt.end_us is None for attempt in last):
        # A killed job went further than it last noted, in files that are not copied.
        reached = dataclasses.replace(copy := copies[0])
        continue_counting(remote, reached, attempts)
        copy.next_step, copy.next_mode_steps = reached.next_step, reached.next_mode_steps
        put_copy(local, layout.attempt_file(copy.number, copy.worker), copy.encode())


def put_copy(local: LocalStore, key: str, data: bytes) -> None:
    """Write a file that came from S3, and date it so that it is not sent back."""
    local.remove(key + layout.GROWING)
    local.create(key + layout.GROWING, data)
    os.utime(local.path(key + layout.GROWING), ns=(0, 0))
    local.publish(key)


def is_own(local: LocalStore, key: str) -> bool:
    """Whether a file is there, and was written on this host."""
    with contextlib.suppress(OSError):
        return local.modified_us(key) != 0
    return False


# smdebug leaves no attempts. A resumed job counts on from the last folder of events.
_COUNT_FROM = f"{layout.EVENTS}/{{step:012}}/seen"


def _last_step(remote: S3Store) -> int:
    return max((int(name) for name in remote.names(layout.EVENTS) if name.isdecimal()), default=0)
