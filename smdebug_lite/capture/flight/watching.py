"""What turns a framework's hook into a flight recorder."""

from __future__ import annotations

import os
import sys
from typing import Any

from smdebug_lite.capture import sigterm
from smdebug_lite.capture.flight.flight import Flight, Listener
from smdebug_lite.capture.flight.log import FlightLog
from smdebug_lite.capture.hook import BaseHook
from smdebug_lite.capture.recorder import OpenStep, Recorder
from smdebug_lite.capture.stopping import TrainingStopped
from smdebug_lite.core.collection import CAPTURES
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.values import to_bool, to_float, to_int
from smdebug_lite.exceptions import SMDebugValueError


class Watching(BaseHook):
    """Goes before the framework's hook among a watcher's bases. docs/watch.md has the options."""

    _always_profiles = True

    def __init__(
        self,
        out_dir: str | os.PathLike[str],
        *,
        overhead_budget: float = 0.01,
        save_data: bool = True,
        upload_batches: bool = False,
        max_capture_bytes: int = 1 << 30,
        stall_seconds: float = 60,
        listener: Listener | None = None,
        export_tensorboard: bool = True,
        **hook_options: Any,
    ) -> None:
        self._overhead_budget = to_float("overhead_budget", overhead_budget)
        if self._overhead_budget > 1:
            raise SMDebugValueError(
                f"overhead_budget is a share of the job's time: for 1%, write 0.01, "
                f"not {overhead_budget!r}."
            )
        self._save_data = to_bool("save_data", save_data)
        self._upload_batches = to_bool("upload_batches", upload_batches)
        self._max_capture_bytes = to_int("max_capture_bytes", max_capture_bytes)
        self._stall_seconds = to_float("stall_seconds", stall_seconds, positive=True)
        self._listener = listener
        self._flight: Flight | None = None
        self._earlier_error = id(getattr(sys, "last_value", None))
        super().__init__(out_dir, export_tensorboard=export_tensorboard, **hook_options)

    def _close(self) -> None:
        flight = self._flight
        # Python keeps the exception that ended the script, and so does a notebook's kernel.
        error = getattr(sys, "last_value", None)
        if flight and id(error) != self._earlier_error:
            self._faults.attempt(flight.note_error, error, fatal=True)
        super()._close()
        self._flight = None
        if flight:
            flight.close()
            if self._listener:
                self._listener.on_close()

    def __exit__(self, *exception: Any) -> None:
        sigterm.stand_still()  # The error may only be that of workers which it has ended.
        if self._flight:
            self._faults.attempt(self._flight.note_error, exception[1], fatal=True)
        self.close()

    def _start(self, resume: bool, max_buffer_bytes: int) -> None:
        self.get_collection(CAPTURES)
        self._filled.add(CAPTURES)
        super()._start(resume, max_buffer_bytes)
        if self.dry_run or self._foreign:
            return
        if self._upload_batches:
            self._to.places.send_batches()
        options = self._to.boards, self._save_data, self._max_capture_bytes
        log = FlightLog(self._recorder, *options) if self._recorder else None
        self._flight = Flight(log, self._listener, self._overhead_budget, self._stall_seconds)

    def _begin_step(self) -> OpenStep | None:
        if self._listener and self._flight:
            self._listener.before_step()
        return super()._begin_step()

    def _due_stop(self, mode: ModeKeys) -> TrainingStopped | None:
        return self._own_stop() or super()._due_stop(mode)

    def _own_stop(self) -> TrainingStopped | None:
        """What to raise at once, before the script can save weights that a NaN has spoiled."""
        reason = self._listener and self._listener.stop_reason()
        if not reason:
            return None
        logger.warning("Stopping before step %s. %s", self.step + 1, reason)
        if self._stop:
            self._stop.note_own_stop(reason)
        return TrainingStopped(reason)

    def _disown(self) -> None:
        self._flight = self._listener = None
        super()._disown()

    def _summarise(self, recorder: Recorder) -> None:
        steps = self._flight.steps_seen if self._flight else 0
        if not steps:
            logger.warning("No training step was seen. %s", self._no_step_advice)
        if self._flight and (skipped := self._flight.budget.never_afforded()):
            logger.warning(
                "The layers' %s were not checked: in so short a run, that would have cost more "
                "than overhead_budget allows.",
                " and ".join(skipped),
            )
        if problems := self._faults.summary():
            logger.warning("Recorded %s steps. Problems: %s.", steps, problems)
