"""A writer's side of an s3:// address: a spool to write into, and an uploader that serves it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from smdebug_lite.core import environment
from smdebug_lite.core.log import logger
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.exceptions import SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.children import start_python
from smdebug_lite.storage.s3 import spool as spools
from smdebug_lite.storage.s3.seeding import is_own, seed
from smdebug_lite.storage.s3.store import S3Store, Unreachable
from smdebug_lite.storage.stop_request import read_note

# How long the end of a job waits for an upload that does not move.
PATIENCE_SECONDS = 30.0
_LOOK_SECONDS = 5.0
# A host's workers start together, and the first one's look at S3 does for them all.
_SEEDED = "seeded"
_SEEDED_SECONDS = 10.0
# Put and, where that is allowed, deleted again, to see whether writing is allowed.
_PROBE = f".probe{layout.GROWING}"


class Hold:
    """Raises for a missing bucket or denied access. An outage is only warned of.

    With `resume` that is an error too, unless the spool knows where the run stands.
    """

    def __init__(self, address: str, resume: bool = False) -> None:
        self.address = address
        self._pid = os.getpid()
        self._spool = spool = spools.Spool.of(address)
        self._released = threading.Event()
        self._uploader: Any = None
        self._failing = False
        try:
            spools.expire_batches()
            self._enter(resume)
        except OSError as error:
            raise SMDebugRuntimeError(
                f"Cannot use {spool.files.root}, where files wait for their upload ({error}). Name "
                f"a folder on a local disk in {environment.SPOOL_DIR}."
            ) from None
        HiddenThread("spool", self._watch)

    @property
    def folder(self) -> str:
        """Where to write."""
        return self._spool.run.root

    def writer(self) -> spools.SpoolWriter:
        """The folder as a store that keeps to the spool's cap."""
        return spools.SpoolWriter(self._spool)

    def send_batches(self) -> None:
        """Have captured batches uploaded too."""
        self._spool.files.put(spools.WITH_BATCHES, b"")

    def release(self, wait: bool = True) -> None:
        """With `wait`, first see all uploaded, or say what is not. Does nothing in a fork."""
        if self._released.is_set() or os.getpid() != self._pid:
            return
        self._released.set()
        spool = self._spool
        if not wait:
            return spool.files.remove(self._key)
        try:
            self._start_uploader_unless_running()
            problem = flush(spool, lambda sent: None, self._key)
        except OSError as error:
            problem = str(error)
        if problem:
            logger.warning(
                "Not all has reached %s. %s The rest waits in %s: `smdebug-lite sync` sends it.",
                self.address,
                problem,
                self.folder,
            )
        elif any(spool.batches.walk()) and os.environ.get(environment.LOCAL_RANK, "0") == "0":
            logger.info(
                "Captured batches were not uploaded. For %s days, `smdebug-lite sync --batches %s` "
                "sends them.",
                spools.BATCH_DAYS,
                self.address,
            )

    def _enter(self, resume: bool) -> None:
        spool = self._spool
        self._key = ""
        try:
            with spool.seeding():
                with spool.locked():
                    left_over, shared = spool.run.exists(layout.ATTEMPTS), spool.has(spools.HOLDERS)
                    if not shared:  # An earlier job's leave is not this one's.
                        spool.files.remove(spools.WITH_BATCHES)
                    spool.create(self.address)
                    self._key = spool.enter(spools.HOLDERS, self._pid)
                self._check(resume and not left_over, shared)
            with spool.locked():
                self._start_uploader()
        except BaseException:
            with spool.locked():
                spool.files.remove(self._key)
                in_use = spool.has(spools.HOLDERS) or spool.has(spools.UPLOADER)
                if not (in_use or any(self._unsent())):
                    spool.tidy_away()
            raise

    def _unsent(self) -> Iterator[str]:
        """What was written on this host, such as a profiler's output, which has no attempts."""
        return (key for key, _ in self._spool.run.walk() if is_own(self._spool.run, key))

    def _check(self, must_reach: bool, shared: bool) -> None:
        spool, remote = self._spool, S3Store(self.address, patient=False)
        with contextlib.suppress(OSError):
            age = time.time() - spool.files.modified_us(_SEEDED) / 1e6
            if 0 <= age < _SEEDED_SECONDS and shared:
                return
        try:
            seed(spool.run, remote)
            remote.put(_PROBE, b"")
            with contextlib.suppress(SMDebugRuntimeError):
                remote.remove(_PROBE)
        except Unreachable as error:
            if must_reach:
                raise Unreachable(f"{error} A run cannot be resumed without it.") from None
            self._warn(str(error))
        spool.files.put(_SEEDED, b"")

    def _start_uploader(self) -> None:
        self._uploader = start_uploader(self._spool) or self._uploader

    def _start_uploader_unless_running(self) -> None:
        if self._uploader is not None:
            self._uploader.poll()
        if not self._spool.has(spools.UPLOADER):
            with self._spool.locked():
                self._spool.create(self.address)  # In case it was deleted.
                if not self._spool.files.exists(self._key):
                    self._spool.files.create(self._key, b"")
                self._start_uploader()

    def _watch(self) -> None:
        while not self._released.wait(_LOOK_SECONDS):
            with contextlib.suppress(OSError):
                self._start_uploader_unless_running()
            status = read_note(self._spool.files, spools.STATUS)
            if status.get("error"):
                self._warn(status["error"])
        if self._uploader is not None:
            self._uploader.wait()  # Else it would stay a zombie for as long as the job runs.

    def _warn(self, cause: str) -> None:
        if not self._failing:
            self._failing = True
            logger.warning("%s Files wait in %s, and training goes on.", cause, self.folder)


def start_uploader(spool: spools.Spool) -> Any:
    """Start the spool's uploader, unless it has one. Call it with the spool locked."""
    if spool.has(spools.UPLOADER):
        return None
    spool.files.remove(spools.STATUS)
    process = start_python("smdebug_lite.storage.s3.uploader", spool.files.root)
    spool.enter(spools.UPLOADER, process.pid)
    return process


def flush(spool: spools.Spool, on_progress: Callable[[int], None], holder: str = "") -> str:
    """Wait until what the spool holds now is in S3, and give up `holder`'s place in it.

    Returns why not all was sent, or nothing.
    """
    request, asked = f"{spools.FLUSH}/{os.urandom(8).hex()}", time.time()
    with spool.locked():
        spool.files.remove(holder)
        spool.files.create(request, b"")
    sent, quiet_seconds, error = -1, 0.0, ""
    while spool.files.exists(request):
        status = read_note(spool.files, spools.STATUS)
        if (reached := status.get("sent_bytes", 0)) > sent:
            sent, quiet_seconds = reached, 0.0
            on_progress(sent)
        is_news = (status.get("pass_began") or 0) > asked
        error = status.get("error") or error
        failed = is_news and status.get("lasting")  # An outage may pass. A refusal does not.
        if failed or quiet_seconds > PATIENCE_SECONDS or not spool.has(spools.UPLOADER):
            with spool.locked():  # The uploader may be tidying a finished spool away.
                if spool.files.exists(request):
                    spool.files.remove(request)
                    return str(error or "The upload has stopped moving.")
        time.sleep(0.05)
        quiet_seconds += 0.05
    return ""
