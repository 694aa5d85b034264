"""Ending a job between two steps, when another process asks for that.

A thread looks for the request, so a step pays for one attribute. Workers must stop at the same
step, or the others would hang in a collective, and we call none to agree on it. Each one's thread
offers a step that it has not reached, in a folder that all of them watch, and they stop at the
highest. A worker goes past its own offer only once it has seen all, so timing does not matter.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable

from smdebug_lite.capture.settings import Worker
from smdebug_lite.capture.steps import StepCounter
from smdebug_lite.core import environment
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.threads import HiddenThread
from smdebug_lite.core.values import to_float
from smdebug_lite.storage import stop_request
from smdebug_lite.storage.attempts import read_attempts
from smdebug_lite.storage.stop_request import REQUEST, read_note
from smdebug_lite.storage.store import LocalStore

POLL_SECONDS = 1.0
DEADLINE_SECONDS = 180.0
# An offer lies this far ahead at the job's present pace, so that nobody has to wait at it.
_NOTICE_SECONDS = 1.5
# The training thread may be beginning a step as its count is read.
_NOTICE_STEPS = 2
_OFFER_POLL_SECONDS = 0.2
_WRITING_SECONDS = 10.0


class TrainingStopped(SystemExit):
    """Raised in the training thread. Like `sys.exit(0)`, it passes `except Exception`."""

    def __init__(self, reason: str) -> None:
        super().__init__(0)
        self.reason = reason


def deadline_seconds() -> float:
    """How long a worker waits for the others, or stands still, once it is asked to stop."""
    given = os.environ.get(environment.STOP_SECONDS)
    return to_float(environment.STOP_SECONDS, given, positive=True) if given else DEADLINE_SECONDS


class StopWatch:
    """`salvage` writes what it can, from any thread, of a process that has to be ended."""

    def __init__(
        self, out_dir: str, worker: Worker, counter: StepCounter, salvage: Callable[[], None]
    ) -> None:
        self.requested = False
        self._store, self._worker, self._counter = LocalStore(out_dir), worker, counter
        self._salvage = salvage
        self._deadline = deadline_seconds()
        self._reason = ""
        self._first = self._training_steps()
        # In training steps since this start. `_settled` is set once `_step` is final.
        self._step, self._settled = 0, threading.Event()
        self._stopping = self._asked_here = False
        self._wake = threading.Event()
        self._closing = threading.Event()
        note = read_note(self._store, REQUEST)
        self._stale = {} if self._is_for_this_job(note) else note
        self._thread = HiddenThread("stop", self._watch)

    def ask(self, reason: str) -> None:
        """Have all workers stop, as soon as they can agree. For the training thread."""
        if not self.requested:
            self._reason, self._asked_here, self.requested = reason, True, True
            self._wake.set()

    def due(self, mode: ModeKeys) -> TrainingStopped | None:
        """What to raise, if the job should not begin a step in this mode. Ask once `requested`."""
        if self._worker.world_size > 1:  # Only training steps are the same on every worker.
            if mode not in (ModeKeys.TRAIN, ModeKeys.GLOBAL) or self._steps_done() < self._step:
                return None
            self._settled.wait(2 * self._deadline)  # The thread may hang on its disk.
            if self._steps_done() < self._step:
                return None
        if not (self._worker.rank or self._stopping):
            step = self._counter.upcoming(mode).step
            logger.warning("Stopping before step %s, on request. %s", step, self._reason)
        self._stopping = True
        return TrainingStopped(self._reason)

    def close(self) -> None:
        """End the thread. A hung disk is not waited for."""
        self._closing.set()
        self._wake.set()
        self._thread.join(0.1)

    def _training_steps(self) -> int:
        counter = self._counter
        others = sum(counter.upcoming(mode).mode_step for mode in (ModeKeys.EVAL, ModeKeys.PREDICT))
        return counter.upcoming(ModeKeys.GLOBAL).step - others

    def _steps_done(self) -> int:
        return self._training_steps() - self._first

    def _is_for_this_job(self, note: dict[str, object]) -> bool:
        """Whether an earlier request came before a restart, or after another worker's start."""
        launch, asked_us = self._worker.launch, note.get("time_us")
        if not isinstance(asked_us, int) or not (launch.launcher or launch.world_size > 1):
            return False
        asked = [a for a in read_attempts(self._store) if a.start_us <= asked_us]
        peers = (a for a in asked if a.end_us is None and a.rank != launch.rank)
        return launch.restarts(asked, ended=True) or any(map(launch.includes, peers))

    def _watch(self) -> None:
        steps, then, pace = 0, time.monotonic(), 0.0
        while not (self.requested or self._wake.wait(POLL_SECONDS)):
            before, steps, now = steps, self._steps_done(), time.monotonic()
            pace, then = (steps - before) / max(now - then, 1e-3), now
            note = read_note(self._store, REQUEST)
            if note and note != self._stale:
                self._reason = "".join(filter(str.isprintable, str(note.get("reason", ""))))
                self.requested = True
        if self._worker.world_size == 1 or self._closing.is_set():
            return
        if self._asked_here:  # The training thread begins no further step by itself.
            with contextlib.suppress(OSError):
                if read_note(self._store, REQUEST) == self._stale:
                    stop_request.request_stop(self._store, self._reason)
        notice = 0 if self._asked_here else _NOTICE_STEPS + math.floor(pace * _NOTICE_SECONDS)
        self._agree(self._steps_done() + notice)
        self._enforce()

    def _agree(self, offer: int) -> None:
        self._step, offered, number = offer, False, self._counter.attempt_number
        give_up = time.monotonic() + self._deadline
        offers: dict[int, int] = {}
        while len(offers) < self._worker.world_size:
            with contextlib.suppress(OSError):
                if not offered:
                    stop_request.offer_step(self._store, number, self._worker.rank, offer)
                    offered = True
                offers = stop_request.offered_steps(self._store, number)
            if len(offers) < self._worker.world_size and self._closing.wait(_OFFER_POLL_SECONDS):
                break
            if time.monotonic() > give_up:
                logger.warning(
                    "Only %s of %s workers answered the request to stop within %g s. Rank %s stops "
                    "without the others. All of them need a hook on this folder, on one disk.",
                    *(len(offers), self._worker.world_size, self._deadline, self._worker.rank),
                )
                break
        self._step = max([offer, *offers.values()])
        self._settled.set()

    def _enforce(self) -> None:
        """End a process that will never come to the step, as when it hangs in a collective."""
        last, still_seconds = self._counter.at, 0.0
        while not (
            self._closing.wait(pause := min(POLL_SECONDS, self._deadline)) or self._stopping
        ):
            still_seconds = still_seconds + pause if self._counter.at is last else 0.0
            last = self._counter.at
            if still_seconds >= self._deadline:
                logger.error(
                    "Rank %s was asked to stop, and has begun no step for %g s. Ending it. %s",
                    *(self._worker.rank, self._deadline, self._reason),
                )
                HiddenThread("last writes", self._write_out).join(_WRITING_SECONDS)
                os._exit(1)  # Not 0, so that a launcher ends the ranks that cannot end themselves.

    def _write_out(self) -> None:
        for finish in (self._salvage, sys.stdout.flush, sys.stderr.flush):
            with contextlib.suppress(Exception):
                finish()
