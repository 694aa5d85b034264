"""The flight recorder as an adapter sees it: measurements go in, and incidents are reported."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import psutil

from smdebug_lite.capture.flight.budget import Budget
from smdebug_lite.capture.flight.log import FlightLog
from smdebug_lite.capture.flight.stalls import StallWatch, all_stacks, users_line
from smdebug_lite.capture.flight.triggers import CoolDown, Slowdown, Spikes
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.clock import now_us
from smdebug_lite.core.records import StepId
from smdebug_lite.core.vitals import EVALUATION_LAYOUT, STEP_LAYOUT, Incident, Layout, StepVitals

# The job's phase when it is not known to be in a step at all.
BETWEEN_STEPS = "between steps"

_HISTORY_STEPS = 32
_LIMITS = {"stall": 10, "out_of_memory": 10}
_STALL_FACTOR = 20
_MEMORY_SECONDS = 0.1
_OUT_OF_MEMORY_TYPES = ("OutOfMemoryError", "ResourceExhaustedError", "MemoryError")


class Listener(Protocol):
    """Whoever wants to hear of the job as it goes. It is given to the hook from above."""

    wants_vitals: bool

    def on_vitals(self, vitals: dict[str, float]) -> None:
        """A training step's vitals, with "step". On the training thread, if `wants_vitals`."""

    def on_incident(self, incident: Incident) -> None:
        """An incident has been handed to the writer. On any thread."""

    def before_step(self) -> None:
        """A step is about to begin. On the training thread."""

    def stop_reason(self) -> str:
        """Why this worker should stop at once; empty if it should not."""

    def on_close(self) -> None:
        """The run is written and has ended."""


class Flight:
    """An adapter keeps `phase`, `step` and `batch_shapes` current, for stalls and errors.

    `log` is None on a worker that cannot write.
    """

    def __init__(
        self,
        log: FlightLog | None,
        listener: Listener | None,
        overhead_budget: float,
        stall_seconds: float,
    ) -> None:
        self.budget = Budget(overhead_budget)
        self.has_peers = log is not None and log.attempt.world_size > 1
        self.is_follower = log is not None and log.is_follower
        self.phase = BETWEEN_STEPS
        self.beats = 0  # Grows with each change of phase.
        self.step = 0
        self.steps_seen = 0
        self.batch_shapes: Any = list  # A function that gives them.
        self.history: deque[tuple[int, StepVitals]] = deque(maxlen=_HISTORY_STEPS)
        self._log, self._listener = log, listener
        self._spikes: dict[int, tuple[Spikes, Spikes]] = {}
        self._slowdown = Slowdown()
        self._after_spike, self._after_slowdown = CoolDown(), CoolDown()
        self._counts: Counter[str] = Counter()
        self._reported_error: int | None = None
        self._training_thread = threading.get_ident()
        self._process: psutil.Process | None = None
        self._memory, self._memory_at = np.nan, -np.inf
        self._memory_due = 0
        self._stall_seconds = stall_seconds
        self._stall_watch = StallWatch(lambda: self.beats, self._stall_limit, self._stalled)

    def memory_bytes(self) -> float:
        """The process's resident memory, as of at most 0.1 s, and a 32nd of the run, ago."""
        now, step = time.monotonic(), self.steps_seen
        if now - self._memory_at >= _MEMORY_SECONDS or step >= self._memory_due:
            with contextlib.suppress(psutil.Error, OSError):  # There may be no /proc of ours.
                self._process = self._process or psutil.Process()
                self._memory = self._process.memory_info().rss
            self._memory_at = now
            self._memory_due = step + 1 + step // 32  # So that a short, fast run shows a leak.
        return self._memory

    def add_step(
        self,
        at: StepId,
        time_us: int,
        vitals: StepVitals,
        layout: Layout = STEP_LAYOUT,
        shares_time: bool = False,
    ) -> None:
        """Record a training step that has ended.

        `shares_time`: it was timed together with the step before, so its pace is no news.
        """
        self.steps_seen += 1
        self._training_thread = threading.get_ident()
        self.history.append((at.mode_step, vitals))
        if self._log:
            self._log.add(layout, (at.step, at.mode_step, time_us, vitals))
        seconds = vitals.step_seconds - vitals.recorder_seconds
        # A pause between steps, for a checkpoint or a person, must not buy a burst of probes.
        waited = vitals.data_seconds
        self.budget.step_took(seconds - waited if waited > 0 else seconds)
        slowed = not shares_time and self._slowdown.has_begun(at.mode_step, seconds)
        if slowed and self._after_slowdown.allows(at.mode_step):
            self._report_slowdown(seconds)
        if self._listener and self._listener.wants_vitals:
            measured = {k: v for k, v in vitals._asdict().items() if v == v or k == "loss"}
            if not measured.pop("has_loss"):
                del measured["loss"]
            if layout.parts > 1:  # Only a reader can add up the ranks' parts.
                measured.pop("gradient_norm", None)
            self._listener.on_vitals({"step": at.mode_step, **measured})

    def add_evaluation(self, global_step: int, step: int, loss: float) -> None:
        """Record an evaluation batch's loss. `step` is the latest training step."""
        if self._log:
            self._log.add(EVALUATION_LAYOUT, (global_step, step, now_us(), (loss,)))

    def add_layers(self, layout: Layout, at: StepId, time_us: int, values: np.ndarray) -> None:
        """Record a row of the table of parameters or of activations, by layer and column."""
        if self._log and layout.layers:
            self._log.add(layout, (at.step, at.mode_step, time_us, values))
            self.budget.stored(4 * values.size)

    def spike(
        self, step: int, optimizer: int, loss: float, gradient_norm: float, of_shards: bool = False
    ) -> Incident | None:
        """Take in a step's loss and norm. Gives an incident, to capture and report, for a spike."""
        if optimizer not in self._spikes:
            self._spikes[optimizer] = Spikes(factor=3), Spikes(factor=10)
        losses, norms = self._spikes[optimizer]
        in_loss, in_norm = losses.is_spike(loss), norms.is_spike(gradient_norm)
        if not (in_loss or in_norm) or not self._after_spike.allows(step):
            return None
        what, value, usual = (
            ("loss", loss, losses.level)
            if in_loss
            else ("gradient norm", gradient_norm, norms.level)
        )
        whose = " of this rank's shards" * (of_shards and not in_loss)
        message = f"The {what}{whose} jumped to {value:.4g}, from about {usual:.4g}."
        return Incident(
            "spike", step, message, where=what, evidence={"value": value, "usual": usual}
        )

    def spike_limits(self, step: int, optimizer: int) -> tuple[float, float]:
        """The loss and the gradient norm up to which `spike` would give nothing at present."""
        if optimizer not in self._spikes or self._after_spike.is_on(step):
            return np.inf, np.inf
        losses, norms = self._spikes[optimizer]
        return losses.limit(), norms.limit()

    def report(
        self,
        incident: Incident,
        step: OpenStep | None = None,
        *groups: tuple[Mapping[str, Any], bool],
        text: str | None = None,
    ) -> None:
        """Write an incident with `text` beside it, and `FlightLog.capture` tensors into `step`."""
        if self._log:
            if step:
                self._log.capture(step, incident, *groups)
            self._log.report(incident, text)
        if self._listener:
            self._listener.on_incident(incident)

    def note_error(self, error: BaseException | None, fatal: bool = False) -> None:
        """Report running out of memory; and, if it is `fatal`, any other exception.

        An exception's own text may hold the user's data, so only its type and place are kept.
        """
        if not isinstance(error, Exception) or id(error) == self._reported_error:
            return
        kind = type(error).__name__
        memory = kind in _OUT_OF_MEMORY_TYPES or "can't allocate memory" in str(error)[:500]
        if not (memory or fatal):
            return
        self._reported_error = id(error)
        phase = "other" if self.phase == BETWEEN_STEPS else self.phase
        evidence: dict[str, Any] = {
            "error": kind,
            "fatal": fatal,
            "batch_shapes": self.batch_shapes(),
        }
        message = f"The job raised {kind}."
        if memory:
            shapes = ", ".join(str(tuple(shape)) for shape in evidence["batch_shapes"][:3])
            message = f"Memory ran out in the {phase} phase"
            message += f", on a batch of shape {shapes}." if shapes else "."
            for column in ("memory_bytes", "device_memory_bytes"):
                history = {step: getattr(vitals, column) for step, vitals in self.history}
                evidence[column] = {step: int(n) for step, n in history.items() if n == n}
        where = users_line(traceback.extract_tb(error.__traceback__))
        name = "out_of_memory" if memory else "crash"
        if fatal or self._within_limit(name):
            self.report(Incident(name, self.step, message, phase, where, evidence))

    def note_current_error(self) -> None:
        """`note_error` for the exception that is being handled, if any."""
        self.note_error(sys.exc_info()[1])

    def close(self) -> None:
        """End the thread that watches for stalls."""
        self._stall_watch.close()

    def _within_limit(self, kind: str) -> bool:
        # A script that searches for its largest batch, say, runs out of memory again and again.
        self._counts[kind] += 1
        return self._counts[kind] <= _LIMITS[kind]

    def _report_slowdown(self, seconds: float) -> None:
        usual = self._slowdown.usual
        evidence = {"seconds": seconds, "usual_seconds": usual}
        message = f"Steps slowed from {usual * 1e3:.3g} ms to {seconds * 1e3:.3g} ms."
        self.report(Incident("slowdown", self._slowdown.first_step, message, evidence=evidence))

    def _stall_limit(self) -> float:
        # Until steps have been timed, one may be compiling, or simply be long.
        factor = 1 if self.steps_seen > 2 else 10
        return max(factor * self._stall_seconds, _STALL_FACTOR * self._slowdown.usual)

    def _stalled(self, seconds: float) -> None:
        resting = self.phase == BETWEEN_STEPS
        idle = resting and (
            not self.steps_seen or hasattr(sys, "ps1") or "ipykernel" in sys.modules
        )
        frame = sys._current_frames().get(self._training_thread)
        if idle or frame is None or not self._log or not self._within_limit("stall"):
            return
        where = users_line(traceback.extract_stack(frame))
        place = "between two steps" if resting else f"in the {self.phase} phase"
        incident = Incident(
            "stall",
            self.step,
            f"The job has not moved for {seconds:.3g} s, {place}.",
            "other" if resting else self.phase,
            where,
            {"seconds": seconds, "between_steps": resting, "pid": os.getpid()},
        )
        self.report(incident, text=all_stacks())
