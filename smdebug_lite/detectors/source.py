"""The files that rules work from, and the one place where they reach below a trial's surface."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patterns import finder
from smdebug_lite.core.records import StepId
from smdebug_lite.detectors.saved import Saved
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.attempts import Attempt, read_attempts
from smdebug_lite.storage.places import open_store
from smdebug_lite.storage.s3.client import Unreachable
from smdebug_lite.storage.s3.mirror import Mirror
from smdebug_lite.storage.step_reader import TensorReader
from smdebug_lite.storage.stop_request import read_note
from smdebug_lite.storage.store import Store, location
from smdebug_lite.trials import Tensor, Trial
from smdebug_lite.trials.finding import require_run
from smdebug_lite.trials.steps import Names, Part
from smdebug_lite.trials.trial import run_of

# Where `launch` notes when it started the job.
LAUNCH_FILE = "config/launch.json"

_MODES = {mode.value: mode for mode in ModeKeys}


class StepReader(TensorReader):
    """Keeps nothing beyond a step. With `sharing`, each reader gets a copy of the one read."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.sharing = False
        self._shared: dict[tuple[str, str], np.ndarray] = {}

    def read(self, key: str, name: str, start: int, length: int, sealed: bool) -> np.ndarray:
        if not self.sharing:
            return super().read(key, name, start, length, sealed)
        if (key, name) not in self._shared:
            self._shared[key, name] = super().read(key, name, start, length, sealed)
        return self._shared[key, name].copy()

    def end_step(self) -> None:
        """Let go of the step's values and files."""
        self._shared.clear()
        self.forget_files()


class Source:
    """A run, which need not exist yet, and its profiler's output. It changes only in `refresh`.

    Of a trial it takes the path and `range_steps`.
    `supervised` says that the caller watches the job's process, and will tell when it is gone.
    """

    def __init__(
        self,
        run: str | os.PathLike[str] | Trial,
        profiler_dir: str | os.PathLike[str] | None = None,
        supervised: bool = False,
    ) -> None:
        self.path = location("run", run.path if isinstance(run, Trial) else run)
        kept = run_of(run).kept if isinstance(run, Trial) else None
        steps = None if kept is None else (kept.start, kept.stop)
        self.profiler_path = location("profiler_dir", profiler_dir or self.path)
        self.store, self._profiles = open_store(self.path), open_store(self.profiler_path)
        self._mirror: Mirror | None = None
        self._unreachable = False
        self.trial = Trial(os.path.basename(self.path), self.store, steps)
        self.trial.dynamic_refresh = False
        self.run = run_of(self.trial)
        self.ended = self.is_followed = False
        self.reader = self.run.reader = StepReader(self.store)
        self._supervised = supervised
        self._tensors: dict[str, Tensor] = {}
        self._own_names: dict[object, Names] = {}

    @property
    def profiler_dir(self) -> Path:
        """The profiler's output as a local folder. From S3 it is fetched when first asked for."""
        if self._profiles.remote and self._mirror is None:
            self._mirror = Mirror.of(self.profiler_path)
        return Path(self._mirror.folder if self._mirror else self.profiler_path)

    def has_profiles(self) -> bool:
        """Whether a profiler has begun to write."""
        return any(map(self._profiles.exists, trace_layout.FOLDERS))

    def has_begun(self) -> bool:
        """Whether a hook or a profiler has."""
        return bool(self.run.job.workers) or self.has_profiles()

    def require_data(self) -> None:
        """Raise, naming the closest runs, unless there is a run or profiler output."""
        if self.profiler_path != self.path:
            require_run(self._profiles, wait=0, profiler=True)
        there = self.store.remote or self.store.exists("")
        if not self.run.job.workers and not (there and self.has_profiles()):
            require_run(self.store, wait=0)

    def refresh(self, job_is_gone: bool = False) -> None:
        """Take in new files. `job_is_gone` is for a caller who has seen the job's process end."""
        try:
            only_profiled = self._take_in(job_is_gone)
        except Unreachable as error:
            if job_is_gone or self.run.ended:
                raise
            if not self._unreachable:  # A follower outlasts an outage.
                logger.warning("%s Trying again.", error)
            self._unreachable, only_profiled = True, False
        closed = self.run.ended or (only_profiled and not self.run.job.workers)
        self.ended = job_is_gone or (closed and not self._supervised)

    def complete_up_to(self) -> float:
        """The last global step that no worker will add to."""
        return math.inf if self.ended else self.run.complete_up_to

    def steps_after(self, step: int) -> list[int]:
        """The complete saved steps that follow this global step."""
        steps = self.run.table.ordered[ModeKeys.GLOBAL]
        return steps[bisect_right(steps, step) : bisect_right(steps, self.complete_up_to())]

    def parts(self, step: int) -> dict[str, Part]:
        """Each worker's part of a saved step. A sharded tensor counts as its first block's."""
        parts = self.run.table.parts.get(step, {})
        return {worker: self._own(part) if part.shards else part for worker, part in parts.items()}

    def saved(self, name: str, worker: str, part: Part) -> Saved:
        """A tensor of a part. Nothing is read yet."""
        tensor = self._tensors.get(name) or self._tensors.setdefault(name, Tensor(name, self.run))
        return Saved(name, worker, part.at, tensor, part)

    def find(self, name: str, worker: str, step: int) -> Saved | None:
        """A tensor or scalar at a global step, if this worker saved it there."""
        if (part := self.run.table.parts.get(step, {}).get(worker)) and name in part.names.tensors:
            return self.saved(name, worker, part)
        series = self.run.scalars.get(name, {}).get(worker)
        if series is None or (position := series.positions(ModeKeys.GLOBAL).get(step)) is None:
            return None
        at, _, value = series.row(position)
        return Saved.of_value(name, worker, at, value)

    def scalars(self, name: str, worker: str, position: int, up_to: float) -> Iterator[Saved]:
        """The values of a series from a position on, as far as a global step."""
        for rows in self.run.scalars[name][worker].since(position):
            for number in range(len(rows)):
                step, mode_step, _, mode, _ = rows.item(number)
                if step > up_to:
                    return
                at = StepId(step, _MODES[mode], mode_step)
                yield Saved.of_value(name, worker, at, rows["value"][number : number + 1])

    def names(self, pattern: str = "") -> list[str]:
        """The sorted names of the tensors and scalars in which `pattern` is found."""
        return sorted(filter(finder(pattern), self.run.tensor_names()))

    def in_collection(self, name: str, collections: Iterable[str]) -> bool:
        """Whether a tensor is a member of one of these collections. All are members of "all"."""
        known = self.run.job.collections
        return any(c == "all" or (c in known and known[c].matches(name)) for c in collections)

    def attempts(self) -> list[Attempt]:
        """Each worker's starts of the job, oldest first."""
        return read_attempts(self.store)

    def started_us(self) -> int | None:
        """When the job began, as early as is known: at its launch, or else with its first hook."""
        starts = [attempt.start_us for attempt in self.attempts()]
        launched = read_note(self.store, LAUNCH_FILE).get("start_us")
        if isinstance(launched, int) and abs(launched) < 1 << 62:
            starts.append(launched)
        return min(starts, default=None)

    def now_us(self) -> int:
        """The wall clock, by which files are dated."""
        return time.time_ns() // 1000

    def _take_in(self, at_once: bool) -> bool:
        """Says whether this is a profiler's output alone, and that has ended."""
        run = self.run
        if run.is_fresh() and not at_once:
            return False
        only_profiled = not run.job.workers and trace_layout.has_ended(self.profiler_dir)
        was_ended = run.ended
        run.refresh()
        run.job.refresh()  # A step that has just come may have brought new members.
        if self._mirror:
            self._mirror.refresh(at_once or run.ended != was_ended)
        return only_profiled

    def _own(self, part: Part) -> Part:
        key = part.names, id(part.shards)  # Parts with the same listing share their shards.
        if key not in self._own_names:
            later = {name for name, shard in part.shards.items() if any(shard.offset)}
            self._own_names[key] = part.names.without(later)
        return dataclasses.replace(part, names=self._own_names[key])


def in_written_order(names: Names) -> list[str]:
    """A step's tensors in the order in which the job made them."""
    of_reduction = {r: name for name, own in names.reductions.items() for r in own.values()}
    written = dict.fromkeys(of_reduction.get(record, record) for record in names.records)
    return [*written, *sorted(names.tensors - written.keys())]
