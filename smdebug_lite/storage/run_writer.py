"""What the writer's thread does with tensors, scalars and steps.

Apart from the constructor and `new_step`, every method runs on that thread. A step whose file
cannot be written is dropped whole and counted; the next step tries again.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from smdebug_lite.core.faults import Faults
from smdebug_lite.core.records import Copy, Deferred, Keep, Scalar, StepId, as_array, release
from smdebug_lite.core.reductions import reduce_array, reduction_name
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.cap import RunCap
from smdebug_lite.storage.collections_file import CollectionsFile
from smdebug_lite.storage.events import DTYPE_CODES, TensorEncoder
from smdebug_lite.storage.exports import Exports
from smdebug_lite.storage.run_folder import end_attempt
from smdebug_lite.storage.series import SeriesWriter
from smdebug_lite.storage.step_file import StepFile
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.summary import SummaryWriter

_PENDING_SCALARS = 10_000
_ATTEMPT_SECONDS = 5.0
_MAX_KEEPS = 200_000


class RunWriter:
    """Writes one worker's part of a run."""

    def __init__(
        self,
        store: LocalStore,
        attempt: Attempt,
        exports: Exports,
        faults: Faults,
        on_progress: Callable[[], None],
    ) -> None:
        self.steps_written = 0
        self.scalars_written = 0
        self.cap: RunCap | None = None
        self._num_workers = 1
        self.also_flush: list[Callable[[], None]] = []
        self._store, self._attempt, self._exports, self._faults = store, attempt, exports, faults
        self._on_progress = on_progress
        self._series = SeriesWriter(store, attempt.number, attempt.worker)
        self._summary = SummaryWriter(store, attempt.number, attempt.worker)
        self._unmirrored: dict[str, Scalar] = {}
        self._collections = CollectionsFile(store, attempt.worker)
        # For each Keep seen: whether it wants the raw value and nothing else.
        self._plain: dict[Keep, bool] = {}
        self._noted_step, self._noted_at = attempt.next_step, time.monotonic()

    def new_step(self, at: StepId, time_us: int) -> StepFile:
        """A step to write into. Touches no file."""
        return StepFile(self._store, self._attempt.worker, at, time_us, self._on_progress)

    def write_tensors(self, file: StepFile, batch: list[tuple[Keep, Copy]]) -> None:
        """Write what each Keep asks for."""
        for keep, copy in batch:
            dtype, shape, data = copy
            try:
                plain = self._plain.get(keep) or self._learn(keep)
                if file.discarded:
                    release(copy)
                elif plain and type(data) is bytes and dtype in DTYPE_CODES:
                    file.add_bytes(keep.name, DTYPE_CODES[dtype], shape, data)
                else:
                    try:
                        self._write_in_full(file, keep, copy)
                    finally:
                        release(copy)
            except OSError as error:
                self._give_up(file, error)
            except Exception as error:
                self._faults.report("tensors not saved", f"Cannot save {keep.name!r}", error)

    def write_scalar(self, name: str, copy: Copy, at: StepId, time_us: int, metric: bool) -> None:
        """Add a one-element value to its series."""
        try:
            value = _load(copy).reshape(-1)[0]
        finally:
            release(copy)
        scalar = Scalar(name, value, at, time_us)
        self._series.add(scalar)
        self._unmirrored[name] = scalar
        self._exports.add_curve(name, value, at, time_us)
        if metric:
            self._exports.add_metric(name, value, at, time_us)
        if self._series.pending >= _PENDING_SCALARS:
            self._flush_series()

    def end_step(self, file: StepFile) -> None:
        """Mirror each series' latest value into the step, for readers that know no series."""
        scalars, self._unmirrored = self._unmirrored, {}
        if file.discarded:
            return
        try:
            for name, value, at, time_us in scalars.values():
                file.add(name, np.reshape(value, 1), TensorEncoder(at, time_us / 1e6))
                file.index.mirrors.append(name)
            file.flush()
        except OSError as error:
            self._give_up(file, error)

    def publish(self, file: StepFile, marks: list[str]) -> None:
        """Make a step visible, after all else that a reader of it will ask for."""
        if file.discarded:
            return
        self._flush_series()
        file.index.marks = marks
        try:
            self._collections.flush()
            if encoded := file.publish():
                self.steps_written += not file.index.mirrors_only
                self._summary.add(file.index, encoded)
                if self.cap:
                    self.cap.add(file.index, file.nbytes + len(encoded), self._num_workers)
        except OSError as error:
            self._give_up(file, error)

    def set_collections(self, collections: dict[str, Any]) -> None:
        """Take the collections file's content, to which the names seen so far are added."""
        self._collections.set_content(collections)
        self._num_workers = collections["_meta"]["num_workers"]
        self._plain.clear()
        self._collections.flush()

    def flush(self) -> None:
        """Write what is buffered and, every few seconds, how far the job has come."""
        self._flush_buffers()
        attempt = self._attempt
        due = time.monotonic() - self._noted_at >= _ATTEMPT_SECONDS
        if due and attempt.next_step != self._noted_step:
            self._noted_step, self._noted_at = attempt.next_step, time.monotonic()
            attempt.faults = dict(self._faults.counts)
            self._store.put(layout.attempt_file(attempt.number, attempt.worker), attempt.encode())

    def close(self, num_workers: int) -> None:
        """Write what is left, and then that the run has ended."""
        self._flush_buffers()
        if self.cap:
            self.cap.trim(at_once=True)
        self._summary.close(self._series.names, whole=self.cap is None)
        self._attempt.faults = dict(self._faults.counts)
        end_attempt(self._store, self._attempt, num_workers)

    def _learn(self, keep: Keep) -> bool:
        self._collections.add_member(keep)
        plain = keep.raw and not (keep.reductions or keep.histogram or keep.metric)
        if len(self._plain) >= _MAX_KEEPS:
            self._plain.clear()
        self._plain[keep] = plain
        return plain

    def _write_in_full(self, file: StepFile, keep: Keep, copy: Copy) -> None:
        _, shape, data = copy
        if keep.shape and not keep.raw:  # For smdebug, a shape entry would hide the value.
            file.index.shapes[keep.name] = shape
        if data is None:
            return
        at, time_us, exports = file.index.at, file.index.time_us or 0, self._exports
        tag = "/".join((*keep.collections[:1], keep.name))
        if isinstance(data, Deferred) and data.reduced:
            reduced = data.load()
        else:
            array = _load(copy)
            numeric = array.size > 0 and array.dtype.kind in "biufc"
            if keep.raw or not numeric:
                file.add(keep.name, array)
            if not numeric:
                return
            reduced = [reduce_array(array, reduction) for reduction in keep.reductions]
            if keep.metric:
                mean = array if array.size == 1 else reduce_array(array, ("mean", False))
                exports.add_curve(keep.name, mean, at, time_us)
                exports.add_metric(keep.name, mean, at, time_us)
            elif keep.histogram:
                exports.add_histogram(tag, array, at, time_us)
        for (op, absolute), value in zip(keep.reductions, reduced, strict=True):
            file.add(reduction_name(keep.name, (op, absolute)), value)
            if keep.name not in file.index.shards:  # A block is not drawn as though it were all.
                exports.add_curve(f"{tag}/{'abs_' * absolute}{op}", value, at, time_us)

    def _flush_buffers(self) -> None:
        self._flush_series()
        self._exports.flush()
        for flush in self.also_flush:
            flush()
        if self.cap:
            self.cap.trim()

    def _flush_series(self) -> None:
        pending = self._series.pending
        try:
            self._series.flush()
            self.scalars_written += pending
        except OSError as error:
            self._faults.report("scalars not written", self._cannot_write(), error, pending)

    def _give_up(self, file: StepFile, error: OSError) -> None:
        file.discard()
        self._collections.changed = True  # In case the folder itself was deleted.
        self._faults.report("steps not written", self._cannot_write(), error)

    def _cannot_write(self) -> str:
        return f"Cannot write to {self._store.root}; recording picks up again once that works"


def _load(copy: Copy) -> np.ndarray:
    dtype, shape, data = copy
    return data.load() if isinstance(data, Deferred) else as_array(data or b"", dtype, shape)
