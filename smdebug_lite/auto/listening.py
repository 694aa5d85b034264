"""What a watcher tells its news to: the user's callbacks, the live diagnosis and `stop_on`."""

from __future__ import annotations

import copy
import logging
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from smdebug_lite.auto.sidecar import Sidecar
from smdebug_lite.auto.stop_on import NON_FINITE
from smdebug_lite.auto.telling import Report, Teller, say
from smdebug_lite.capture import lifetime
from smdebug_lite.capture.flight.flight import Listener
from smdebug_lite.capture.session import Session
from smdebug_lite.core import changes
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.vitals import Incident
from smdebug_lite.storage.places import Places, to_follow
from smdebug_lite.storage.store import is_remote

Callback = Callable[[dict[str, Any]], Any]


class Quiet(Listener):
    """For a job that another process diagnoses. It only stops at a NaN, if asked."""

    def __init__(self, stop_on: list[str]) -> None:
        self.closed = False
        self._stop_on = stop_on
        self._session: Session | None = None
        self._reason = ""

    def begin(self, session: Session) -> None:
        """The hook has been made."""
        self._session = session

    def on_incident(self, incident: Incident) -> None:
        """Arrange to stop, if this is a NaN."""
        session = self._session
        if NON_FINITE in self._stop_on and incident.kind == "non_finite" and session:
            reason = f"stop_on names {NON_FINITE}."
            if session.worker.world_size == 1:
                self._reason = reason
                changes.note()
            elif session.stop:  # If it stopped by itself, the others would hang.
                session.stop.ask(reason)

    def stop_reason(self) -> str:
        """Why to stop, if that is arranged. It is given once."""
        reason, self._reason = self._reason, ""
        return reason

    def on_close(self) -> None:
        """Let go of the session."""
        self.closed, self._session = True, None


class Live(Quiet):
    """The `Listener` of `watch`. `findings` grows as they come, and ends as the final diagnosis."""

    def __init__(
        self, stop_on: list[str], on_finding: Callback | None, on_vitals: Callback | None
    ) -> None:
        super().__init__(stop_on)
        self.wants_vitals = on_vitals is not None
        self.findings: list[dict[str, Any]] = []
        self._callbacks = {"on_finding": on_finding, "on_vitals": on_vitals}
        self._faults = Faults()
        self._waiting: deque[dict[str, Any]] = deque()
        self._sidecar: Sidecar | None = None
        self._places = Places()
        self._pid = os.getpid()

    def begin(self, session: Session) -> None:
        """Start the diagnosis, on the first worker."""
        super().begin(session)
        out_dir = session.to.out_dir
        self._teller, self._remote = Teller(out_dir), is_remote(out_dir)
        if session.worker.rank == 0:
            try:
                self._places.folder(out_dir)  # Keeps a spool until the verdict is given.
                run = to_follow(out_dir, session.worker.world_size)
                self._sidecar = Sidecar(run, self._stop_on, self._hear)
            except (OSError, RuntimeError, TypeError) as error:
                self._faults.report("diagnoses", "The live diagnosis did not start", error)

    def on_vitals(self, vitals: dict[str, float]) -> None:
        """Hand them to the user, as Python's own numbers."""
        plain = {name: float(value) for name, value in vitals.items()}
        self._call("on_vitals", {**plain, "step": int(vitals["step"])})

    def before_step(self) -> None:
        """Hand over the findings that have come."""
        if self._waiting:
            self.hand_over()

    def hand_over(self) -> None:
        """Call `on_finding`. This waits for the training thread, where trackers keep their run."""
        while self._waiting and os.getpid() == self._pid:
            self._call("on_finding", copy.deepcopy(self._waiting.popleft()))

    def on_close(self) -> None:
        """Wait for the final diagnosis, and give the verdict."""
        super().on_close()
        if sidecar := self._sidecar:
            # The script's own callback must hear all, and a spool is gone once we release it.
            may_leave = lifetime.is_exiting() and not (
                self._callbacks.get("on_finding") or self._remote
            )
            if report := sidecar.finish_or_leave(self._teller) if may_leave else sidecar.finish():
                self._hear(report)
                self._teller.conclude(report)
        self._places.release(wait=False)
        self.hand_over()
        self._callbacks.clear()  # They may hold the model.

    def _hear(self, report: Report) -> None:
        self._waiting.extend(self._teller.news(report))
        if self._waiting:
            changes.note()
        if not report.error:
            self.findings[:] = report.issues

    def _call(self, name: str, content: dict[str, Any]) -> None:
        if callback := self._callbacks.get(name):
            try:
                callback(content)
            except Exception as error:
                self._faults.report(name, f"{name} raised, and is still called", error)


class Announcing(Quiet):
    """Names the folder at the first step: until then, the script may yet call `watch` itself."""

    _announced = False

    def before_step(self) -> None:
        """Name the folder once."""
        if not self._announced:
            self._announced = True
            if self._session and self._session.worker.rank == 0:
                say(logging.INFO, f"Recording to {self._session.to.out_dir}")
