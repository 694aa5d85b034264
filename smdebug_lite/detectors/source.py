"""The files that rules work from, each tensor read once for all of them."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patterns import finder
from smdebug_lite.core.records import StepId
from smdebug_lite.core.reductions import reduce_array
from smdebug_lite.exceptions import DamagedRecord, StepUnavailable, TensorUnavailableForStep
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt, read_attempts
from smdebug_lite.storage.places import open_store
from smdebug_lite.storage.s3.mirror import Mirror
from smdebug_lite.storage.s3.store import Unreachable
from smdebug_lite.storage.step_file import TensorReader
from smdebug_lite.storage.stop_request import read_note
from smdebug_lite.storage.store import Store, location
from smdebug_lite.trials import Tensor, Trial
from smdebug_lite.trials.finding import require_run
from smdebug_lite.trials.saved_steps import Names, Part
from smdebug_lite.trials.trial import run_of

# `Saved.squares` and `Saved.total` are sums in the tensor's own precision, over blocks this long.
_BLOCK = 1 << 17
# So their error stays well below this share of the summed magnitudes.
ROUGHNESS = 0.01

_FIRST_PIECE = 1 << 10
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_TRAINING = (ModeKeys.TRAIN, ModeKeys.GLOBAL)

# Where `launch` notes when it started the job.
LAUNCH_FILE = "config/launch.json"

_MODES = {mode.value: mode for mode in ModeKeys}


class Saved:
    """A rule may keep one of these beyond its step, at the cost of the value's memory."""

    __slots__ = ("_flat", "_part", "_squares", "_tensor", "_value", "at", "name", "worker")

    def __init__(
        self, name: str, worker: str, at: StepId, tensor: Tensor | None, part: Part | None
    ) -> None:
        self.name, self.worker, self.at = name, worker, at
        self._tensor, self._part = tensor, part
        self._value: np.ndarray | None = None
        self._flat: np.ndarray | None = None
        self._squares: float | None = None

    @classmethod
    def of_value(cls, name: str, worker: str, at: StepId, value: np.ndarray) -> Saved:
        """One whose value is at hand."""
        saved = cls(name, worker, at, None, None)
        saved._value = value
        return saved

    @property
    def key(self) -> tuple[str, str]:
        """What stays the same from step to step."""
        return self.worker, self.name

    @property
    def in_training(self) -> bool:
        """Whether its step is one of training, as all are where no mode is set."""
        return self.at.mode in _TRAINING

    @property
    def marks(self) -> tuple[str, ...]:
        """What the hook noted about its step."""
        return self._part.marks if self._part else ()

    @property
    def value(self) -> np.ndarray | None:
        """Its value, unless only reductions or its shape were saved."""
        if self._value is None and self._tensor and self._part and self._part.has_value(self.name):
            self._value = self._ask(self._tensor.value)
        return self._value

    @property
    def flat(self) -> np.ndarray | None:
        """Its numbers in a row, as float32 or float64; of complex ones the magnitudes.

        None if its value was not saved, is empty or is text.
        """
        if self._flat is None and (value := self.value) is not None and value.size:
            if value.dtype in _FLOATS:
                self._flat = value.reshape(-1)
            elif value.dtype.kind in "biufc":
                real = np.abs(value) if value.dtype.kind == "c" else value
                self._flat = real.reshape(-1).astype(_FLOATS[value.itemsize > 2])
        return self._flat

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if that or its value was saved."""
        if self._part and self.name in self._part.shards:
            return self._part.shards[self.name].shape
        if self._part and self.name in self._part.shapes:
            return self._part.shapes[self.name]
        return None if self.value is None else self.value.shape

    def stored(self, op: str, absolute: bool = False) -> float | None:
        """A reduction that was saved. Reads no value."""
        if self._part is None or self._tensor is None:
            return None
        have = self._part.names.reductions.get(self.name, ())
        if (op, absolute) not in have and not (op in ("l1", "l2") and (op, not absolute) in have):
            return None
        value = self._ask(self._tensor.reduction_value, op, abs=absolute)
        return float(abs(value) if value.dtype.kind == "c" else value.reshape(()))

    def exact(self, op: str, absolute: bool = False) -> float | None:
        """A reduction as it was saved, or else from the value in double precision."""
        stored = self.stored(op, absolute)
        if stored is not None or (flat := self.flat) is None:
            return stored
        if flat.size == 1 and op == "mean":
            return abs(flat.item()) if absolute else flat.item()
        return float(reduce_array(flat, (op, absolute)))

    def _ask(self, query: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Of a sharded tensor, the whole. To a rule, what is gone counts as damaged."""
        whole = self._part is not None and self.name in self._part.shards
        try:
            return query(self.at.step, *args, worker=None if whole else self.worker, **options)
        except (StepUnavailable, TensorUnavailableForStep) as error:
            raise DamagedRecord(str(error)) from None

    # Most tensors are healthy by a wide margin. These show that at a fraction of the cost of
    # `exact`, and a rule turns to that whenever they leave doubt.

    def squares(self) -> float:
        """Roughly the sum of squares. It may overflow or underflow; it is NaN without a value."""
        if self._squares is None:
            if (flat := self.flat) is None:
                self._squares = math.nan
            elif flat.size <= _BLOCK:
                self._squares = float(flat.dot(flat))
            else:
                self._squares = sum(float(block.dot(block)) for block in _blocks(flat))
        return self._squares

    def total(self) -> float:
        """Roughly the sum; NaN without a value."""
        if (flat := self.flat) is None:
            return math.nan
        ones = _ones(flat.dtype)
        if flat.size <= _BLOCK:
            return float(flat.dot(ones[: flat.size]))
        return sum(float(block.dot(ones[: block.size])) for block in _blocks(flat))


@cache
def _ones(dtype: np.dtype) -> np.ndarray:
    """A product with these is several times faster than NumPy's own sum."""
    return np.ones(_BLOCK, dtype)


def _blocks(flat: np.ndarray) -> Iterator[np.ndarray]:
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def pieces(size: int) -> Iterator[slice]:
    """Slices that cover `size` elements. They start short, for a search that may end early."""
    start, length = 0, _FIRST_PIECE
    while start < size:
        yield slice(start, start + length)
        start, length = start + length, min(4 * length, _BLOCK)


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
        return any(map(self._profiles.exists, layout.FOLDERS))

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
        only_profiled = not run.job.workers and layout.has_ended(self.profiler_dir)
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
