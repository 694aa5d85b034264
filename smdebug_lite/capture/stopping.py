"""Ending a job between two steps, when another process asks for that.

A thread looks for the request, so a step pays for one attribute. Workers must stop at the same
step, or the others would hang in a collective, and we call none to agree on it. So the first worker
names a step a few seconds ahead, in a file that all of them watch.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time

from smdebug_lite.capture.settings import Worker
from smdebug_lite.capture.steps import StepCounter
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.storage.stop_request import AGREEMENT, REQUEST, read_note
from smdebug_lite.storage.store import LocalStore

POLL_SECONDS = 1.0
# How long the other workers get to see the agreed step, at the job's fastest pace so far.
_NOTICE_SECONDS = 3.0
_NOTICE_STEPS = 3


class TrainingStopped(SystemExit):
    """Raised in the training thread. Like `sys.exit(0)`, it passes `except Exception`."""

    def __init__(self, reason: str) -> None:
        super().__init__(0)
        self.reason = reason


class StopWatch:
    """Files that were there at its start belong to an earlier job, and are ignored."""

    def __init__(self, out_dir: str, worker: Worker, counter: StepCounter) -> None:
        self.requested = False
        self._store, self._worker, self._counter = LocalStore(out_dir), worker, counter
        self._key = AGREEMENT if worker.rank else REQUEST
        self._stale = read_note(self._store, self._key)
        self._reason, self._step = "", 0
        self._first = self._training_steps()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="smdebug_lite stop", daemon=True)
        self._thread.start()

    def due(self, mode: ModeKeys) -> TrainingStopped | None:
        """What to raise, if the job should not begin a step in this mode. Ask once `requested`."""
        if self._worker.world_size > 1:  # Only training steps are the same on every worker.
            trains = mode in (ModeKeys.TRAIN, ModeKeys.GLOBAL)
            if not trains or self._steps_done() < self._step:
                return None
        if not self._worker.rank:
            step = self._counter.upcoming(mode).step
            logger.warning("Stopping before step %s, on request. %s", step, self._reason)
        return TrainingStopped(self._reason)

    def close(self) -> None:
        """End the thread. A hung disk is not waited for."""
        self._closing.set()
        self._thread.join(0.1)

    def _training_steps(self) -> int:
        counter = self._counter
        others = sum(counter.upcoming(mode).mode_step for mode in (ModeKeys.EVAL, ModeKeys.PREDICT))
        return counter.upcoming(ModeKeys.GLOBAL).step - others

    def _steps_done(self) -> int:
        # Since this start: after a resume, only the workers that write know the earlier steps.
        return self._training_steps() - self._first

    def _watch(self) -> None:
        pace, steps, then = 0.0, 0, time.monotonic()
        while not self._closing.wait(POLL_SECONDS):
            before, steps, now = steps, self._steps_done(), time.monotonic()
            pace, then = max(pace, (steps - before) / max(now - then, 1e-3)), now
            note = read_note(self._store, self._key)
            if not note or note == self._stale:
                continue
            if not self._worker.rank and self._worker.world_size > 1:
                note["step"] = (
                    self._steps_done() + _NOTICE_STEPS + math.ceil(pace * _NOTICE_SECONDS)
                )
                try:
                    self._store.put(AGREEMENT, json.dumps(note).encode())
                except OSError:
                    continue  # Stopping alone would hang the others.
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                self._step = int(note.get("step", 0))
            self._reason = "".join(filter(str.isprintable, str(note.get("reason", ""))))
            self.requested = True
            return
