"""Copies of recorded values for other tools: TensorBoard and SageMaker's metrics file."""

from __future__ import annotations

import json
import os

import numpy as np

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.storage.histogram import histogram
from smdebug_lite.storage.proto import event_class
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.tensorboard import TensorBoardFile

_BUFFER_BYTES = 1 << 20
_BUFFER_LINES = 10_000


class Exports:
    """Either folder may be None, which switches its export off. For the writer's thread."""

    def __init__(
        self, tensorboard_dir: str | None, metrics_dir: str | None, faults: Faults
    ) -> None:
        self._tensorboard_dir = tensorboard_dir
        self._boards: dict[ModeKeys, TensorBoardFile] = {}
        self._metrics = LocalStore(metrics_dir) if metrics_dir else None
        self._lines: list[str] = []
        self._faults = faults
        if tensorboard_dir:
            # Imports protobuf now. In the writer's thread that could coincide with a fork or with
            # Python's exit, where it changes the exit status of an interrupted script.
            event_class()

    def add_curve(self, tag: str, value: np.generic | np.ndarray, at: StepId, time_us: int) -> None:
        """Add a point for TensorBoard."""
        if board := self._board(at.mode):
            board.add_scalar(tag, _real(value), at.step, time_us / 1e6)

    def add_histogram(self, tag: str, array: np.ndarray, at: StepId, time_us: int) -> None:
        """Add a histogram of the finite values and, if there are others, their count as a curve."""
        if board := self._board(at.mode):
            fields, not_finite = histogram(array)
            if fields:
                board.add_histogram(tag, fields, at.step, time_us / 1e6)
            if not_finite:
                board.add_scalar(f"not_finite/{tag}", not_finite, at.step, time_us / 1e6)

    def add_metric(
        self, name: str, value: np.generic | np.ndarray, at: StepId, time_us: int
    ) -> None:
        """Add a line to the metrics file."""
        if self._metrics:
            line = {
                "MetricName": f"{name}_{at.mode.name}",
                "Value": _real(value),
                "Timestamp": time_us / 1e6,
                "IterationNumber": at.mode_step,
            }
            self._lines.append(json.dumps(line) + "\n")
            if len(self._lines) >= _BUFFER_LINES:
                self.flush()

    def flush(self) -> None:
        """Write what was added. A failure is counted, and costs nothing but that export."""
        for board in self._boards.values():
            try:
                board.flush()
            except OSError as error:
                message = f"Cannot write to tensorboard_dir {self._tensorboard_dir}"
                self._faults.report("TensorBoard writes lost", message, error)
        lines, self._lines = self._lines, []
        if lines and self._metrics:
            try:
                self._metrics.append(f"{os.getpid()}.json", ("".join(lines).encode(),))
            except OSError as error:
                message = f"Cannot write the metrics file in {self._metrics.root}"
                self._faults.report("metric lines lost", message, error, len(lines))

    def _board(self, mode: ModeKeys) -> TensorBoardFile | None:
        if self._tensorboard_dir is None:
            return None
        if mode not in self._boards:
            self._boards[mode] = TensorBoardFile(os.path.join(self._tensorboard_dir, mode.name))
        elif self._boards[mode].pending_bytes >= _BUFFER_BYTES:
            self.flush()
        return self._boards[mode]


def _real(value: np.generic | np.ndarray) -> float:
    number = value.item()
    return abs(number) if isinstance(number, complex) else float(number)
