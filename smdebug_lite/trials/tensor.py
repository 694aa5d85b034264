"""One tensor of a run, across its steps and workers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.core.reduction_config import (
    ALLOWED_NORMS,
    ALLOWED_REDUCTIONS,
    Reduction,
    checked_names,
)
from smdebug_lite.core.reductions import reduce_array
from smdebug_lite.core.values import closest, to_int
from smdebug_lite.exceptions import (
    DamagedRecord,
    InvalidWorker,
    ShapeUnavailableForStep,
    SMDebugError,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
)
from smdebug_lite.storage import layout
from smdebug_lite.trials.run import Run, nearest, step_number
from smdebug_lite.trials.saved_steps import Part, StepState
from smdebug_lite.trials.shards import Blocks

GLOBAL = ModeKeys.GLOBAL

_OPERATIONS = ALLOWED_REDUCTIONS + ALLOWED_NORMS


class Point(NamedTuple):
    """One recorded value. `step` is global, and `timestamp` in Unix seconds."""

    step: int
    mode: ModeKeys
    mode_step: int
    timestamp: float
    value: np.ndarray


class Tensor:
    """What `Trial.tensor` gives. Values are read, and their checksums verified, on request.

    A step number counts within `mode`, and globally by default. Without `worker`, the answer comes
    from the first worker, in sort order, that has one, and a sharded tensor is put together. Every
    array is the caller's to change.
    """

    def __init__(self, name: str, run: Run) -> None:
        self.name = name
        self._run = run

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self._run.store.root}>"

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The steps at which anything of this tensor was saved, in order."""
        self._run.maybe_refresh()
        return list(self._run.steps(as_mode(mode), show_incomplete_steps, self.name))

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` of its steps, or all, up to and including `step`."""
        self._run.maybe_refresh()
        steps = self._run.steps(as_mode(mode), False, self.name)
        end = bisect_right(steps, step_number("step", step))
        return steps[0 if n is None else max(end - to_int("n", n), 0) : end]

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        """The workers that saved it at this step."""
        self._run.maybe_refresh()
        step, mode = step_number("step_num", step_num), as_mode(mode)
        if workers := [w for w in self._run.workers() if self._known(step, mode, w) is not None]:
            return workers
        raise TensorUnavailableForStep(self.name, step, mode, self._nearest(step, mode))

    def value(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> np.ndarray:
        """Its value at a step. Of several values of a scalar at one step, the last."""
        source = self._find(step_num, mode, worker)
        if not isinstance(source, Part):
            return source
        if not source.has_value(self.name):
            raise self._not_raw(TensorUnavailableForStep, step_num, mode, source)
        return self._value(source, worker)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, np.ndarray]:
        """Its value at each step that has one."""
        mode, lacking = as_mode(mode), None
        steps = self.steps(mode)
        self._check_worker(worker)
        sources: dict[int, Part | np.ndarray] = {}
        for step in steps:
            source = self._known(step, mode, worker)
            if isinstance(source, Part) and not source.has_value(self.name):
                lacking = lacking or self._not_raw(TensorUnavailableForStep, step, mode, source)
            elif source is not None:
                sources[step] = source
        if lacking and not sources:
            raise lacking

        def value(source: Part | np.ndarray) -> np.ndarray | None:
            with suppress(StepUnavailable):  # Removed since it was listed.
                return self._value(source, worker) if isinstance(source, Part) else source
            return None

        values = zip(sources, self._run.store.each(value, sources.values()), strict=True)
        return {step: value for step, value in values if value is not None}

    def history(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> list[Point]:
        """Every value that one worker recorded, oldest first, with its step and time.

        Unlike `values`, it keeps all values of a scalar at one step, and the mode steps that a
        resumed job did again.
        """
        run, mode = self._run, as_mode(mode)
        run.maybe_refresh()
        self._check_worker(worker)
        series = run.series_of(self.name)
        parts = [
            (owner, part)
            for step in run.table.steps(GLOBAL, run.complete_up_to, self.name)
            for owner, part in run.table.parts[step].items()
            if self.name in part.names.tensors and mode in (GLOBAL, part.at.mode)
        ]
        named, worker = worker, worker or min([*series, *(o for o, _ in parts)], default="")
        own = [part for owner, part in parts if owner == worker]
        raw = [part for part in own if part.has_value(self.name)]
        if own and not raw:
            raise self._not_raw(TensorUnavailableForStep, own[0].at.step, GLOBAL, own[0])

        def point(part: Part) -> Point | None:
            with suppress(StepUnavailable):  # Removed since it was listed.
                value, timestamp = self._read_with_time(part, self.name)
                blocks = self._blocks(part, named)
                return Point(*part.at, timestamp, blocks.value() if blocks else value)
            return None

        points = list(filter(None, run.store.each(point, raw)))
        if worker in series:
            points += (Point(*at, time, value) for at, time, value in series[worker].rows(mode))
        return sorted(points, key=lambda point: point.step)

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        """Its shape at a step, if that or its value was saved."""
        source = self._find(step_num, mode, worker, ShapeUnavailableForStep)
        if not isinstance(source, Part):
            return source.shape
        if worker is None and self.name in source.shards:
            return source.shards[self.name].shape
        if self.name in source.shapes:
            return source.shapes[self.name]
        if self.name in source.pieces:
            return source.pieces[self.name][0]
        if not source.has_value(self.name):
            raise self._not_raw(ShapeUnavailableForStep, step_num, mode, source)
        return self._read(source, self.name).shape

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[Reduction, np.ndarray]:
        """The reductions that were saved at a step, by (name, whether of absolute values)."""
        source = self._find(step_num, mode, worker)
        if not isinstance(source, Part):
            return {}
        if blocks := self._blocks(source, worker):
            return {reduction: blocks.reduction(reduction) for reduction in blocks.reductions()}
        stored = source.names.reductions.get(self.name, {})
        return {reduction: self._read(source, record) for reduction, record in stored.items()}

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> Any:
        """One reduction at a step: as it was saved, or else computed from the value."""
        (op,) = checked_names("reduction_name", [reduction_name], _OPERATIONS)
        source = self._find(step_num, mode, worker)
        if isinstance(source, Part):
            stored = source.names.reductions.get(self.name, {})
            blocks = self._blocks(source, worker)
            # A norm is the same with or without the signs.
            for absolute in (bool(abs), not abs) if op in ALLOWED_NORMS else (bool(abs),):
                if blocks and (op, absolute) in blocks.reductions():
                    return blocks.reduction((op, absolute))
                if not blocks and (record := stored.get((op, absolute))):
                    return self._read(source, record)
        value = self.value(step_num, mode, worker)
        if not value.size or value.dtype.kind not in "biufc":
            kind = "text" if value.size else "empty"
            raise SMDebugValueError(f"{self.name!r} is {kind} at step {step_num}: it has no {op}.")
        return reduce_array(value, (op, bool(abs)))[()]

    def _find(
        self,
        step: int,
        mode: ModeKeys,
        worker: str | None,
        missing: type[TensorUnavailableForStep] = TensorUnavailableForStep,
    ) -> Part | np.ndarray:
        """The part of a step that lists this tensor, or a scalar's value."""
        if type(step) is not int or type(mode) is not ModeKeys:
            step, mode = step_number("step_num", step), as_mode(mode)
        source = self._known(step, mode, worker, settled=True)
        if source is None:
            self._run.maybe_refresh()
            source = self._known(step, mode, worker)
            if source is None:
                raise self._why_not(step, mode, worker, missing)
        return source

    def _known(
        self, step: int, mode: ModeKeys, worker: str | None, settled: bool = False
    ) -> Part | np.ndarray | None:
        """As `_find`, from what is known. `settled` wants an answer that new files leave as is."""
        run, name = self._run, self.name
        if by_worker := run.series_of(name):
            for series in _of(by_worker, worker):
                if (position := series.positions(mode).get(step)) is not None:
                    return None if settled and series.is_last(position) else series.row(position)[2]
        saved = step if mode is GLOBAL else run.table.global_step(step, mode)
        if saved in run.table.parts and not (settled and saved > run.complete_up_to):
            for part in _of(run.table.parts[saved], worker):
                if name in part.names.tensors:
                    return part
        return None

    def _value(self, part: Part, worker: str | None) -> np.ndarray:
        if part.shards and (blocks := self._blocks(part, worker)):
            return blocks.value()
        return self._read(part, self.name)

    def _blocks(self, part: Part, worker: str | None) -> Blocks | None:
        """All workers' blocks, if `part` has one and the whole is asked for."""
        if worker is not None or self.name not in part.shards:
            return None
        run, step = self._run, part.at.step
        blocks = Blocks(self.name, part, run.table.parts[step].values(), self._read_each)
        if missing := blocks.missing():
            if step > run.complete_up_to:
                raise StepNotYetAvailable(step, GLOBAL)
            raise TensorUnavailableForStep(self.name, step, GLOBAL, missing)
        return blocks

    def _read_each(self, parts: list[Part], record: str) -> Iterable[np.ndarray]:
        return self._run.store.each(lambda part: self._read(part, record), parts)

    def _read(self, part: Part, record: str) -> np.ndarray:
        place, extents = part.names.records.get(record), part.extents
        if place is None:
            return self._read_with_time(part, record)[0]
        try:
            return self._run.reader.read(
                part.event_file, record, extents[place], extents[place + 1], part.sealed
            )
        except DamagedRecord as error:
            raise self._damaged(part, record, error) from None

    def _read_with_time(self, part: Part, record: str) -> tuple[np.ndarray, float]:
        reader, place = self._run.reader, part.names.records.get(record)
        try:
            if place is None:
                return reader.read_pieces(part.event_file, record, *part.pieces[record])
            start, length = part.extents[place : place + 2]
            return reader.read_with_time(part.event_file, record, start, length, part.sealed)
        except DamagedRecord as error:
            raise self._damaged(part, record, error) from None

    def _damaged(self, part: Part, record: str, why: DamagedRecord) -> SMDebugError:
        store = self._run.store
        if not store.exists(layout.index_file(part.at.step, part.worker)):
            gone = " It was removed after this trial listed it, as max_run_bytes does."
            return StepUnavailable(part.at.step, GLOBAL, gone)
        path = store.path(part.event_file)
        return DamagedRecord(
            f"Cannot read {record!r} at step {part.at.step} from {path} because {why}."
        )

    def _why_not(
        self, step: int, mode: ModeKeys, worker: str | None, missing: type[TensorUnavailableForStep]
    ) -> SMDebugError:
        run = self._run
        self._check_worker(worker)
        state = run.state(step, mode)
        series = _of(run.series_of(self.name), worker)
        passed = any(step < next(reversed(one.positions(mode)), -1) for one in series)
        if state is StepState.NOT_YET_AVAILABLE and not passed:
            return StepNotYetAvailable(step, mode)
        if state is not StepState.AVAILABLE:
            if run.series_of(self.name):
                return StepUnavailable(step, mode, self._nearest(step, mode))
            return run.unavailable(step, mode)
        if others := [w for w in run.workers() if self._known(step, mode, w) is not None]:
            return missing(self.name, step, mode, f" {worker} lacks it; {others[0]} has it.")
        return missing(self.name, step, mode, self._nearest(step, mode))

    def _nearest(self, step: int, mode: ModeKeys) -> str:
        return nearest(step, self._run.steps(mode, True, self.name))

    def _check_worker(self, worker: str | None) -> None:
        if worker is not None and worker not in (workers := self._run.workers()):
            hint = f"{closest(str(worker), workers)} trial.workers() lists all {len(workers)}."
            raise InvalidWorker(worker, hint)

    def _not_raw(
        self, kind: type[TensorUnavailableForStep], step: int, mode: ModeKeys, part: Part
    ) -> TensorUnavailableForStep:
        stored = part.names.reductions.get(self.name, {})
        kept = [f"{'abs ' * absolute}{op}" for op, absolute in stored]
        kept += ["shape"] * (self.name in part.shapes)
        setting = "save_shape" if kind is ShapeUnavailableForStep else "save_raw_tensor"
        hint = (
            f" Only its {', '.join(kept)} {'was' if len(kept) == 1 else 'were'} saved: see "
            f"{'reduction_values()' if stored else 'shape()'}, or record with "
            f"ReductionConfig({setting}=True)."
        )
        return kind(self.name, step, as_mode(mode), hint)


def _of(by_worker: dict[str, Any], worker: str | None) -> Iterable[Any]:
    """What this worker has; with None, what each has."""
    if worker is None:
        return by_worker.values()
    return (by_worker[worker],) if worker in by_worker else ()
