"""The saved steps of a run, and where each one's tensors lie, as its index files tell."""

from __future__ import annotations

import copy
from array import array
from bisect import bisect_right, insort
from dataclasses import dataclass
from enum import Enum
from itertools import chain
from typing import Any

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.reduction_config import Reduction
from smdebug_lite.core.reductions import split_reduction_name
from smdebug_lite.core.shards import Shard
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout
from smdebug_lite.storage.index import Extent, StepIndex, split_index

_REMEMBERED_PAYLOAD_BYTES = 16 << 20


class StepState(Enum):
    """Whether a step can be read."""

    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class Names:
    """What an index lists. Most steps list the same, and share one of these."""

    def __init__(self, index: StepIndex) -> None:
        # A record's name, and where its offset and then its length stand in `Part.extents`.
        self.records = {name: 2 * number for number, name in enumerate(index.records)}
        for mirror in index.mirrors:
            self.records.pop(mirror, None)
        self.reductions: dict[str, dict[Reduction, str]] = {}
        self.tensors = {*index.shapes, *index.pieces}
        for record in self.records:
            tensor, reduction = split_reduction_name(record)
            self.tensors.add(tensor)
            if reduction:
                self.reductions.setdefault(tensor, {})[reduction] = record
        self.steps: list[int] = []

    def without(self, tensors: set[str]) -> Names:
        """A copy that does not list these."""
        rest = copy.copy(self)
        rest.tensors = self.tensors - tensors
        rest.reductions = {
            name: own for name, own in self.reductions.items() if name not in tensors
        }
        rest.records = {
            record: place
            for record, place in self.records.items()
            if split_reduction_name(record)[0] not in tensors
        }
        return rest


@dataclass(slots=True)
class Part:
    """One worker's part of a saved step."""

    at: StepId
    worker: str
    named_file: str | None  # Its event file; None if that is where the layout puts it.
    sealed: bool
    marks: tuple[str, ...]
    names: Names
    extents: array[int]
    shapes: dict[str, tuple[int, ...]]
    pieces: dict[str, tuple[tuple[int, ...], list[Extent]]]
    shards: dict[str, Shard]

    @property
    def event_file(self) -> str:
        """The file that holds its records."""
        return self.named_file or layout.event_file(self.at.step, self.worker)

    def bytes_of(self, record: str) -> int:
        """How much of the event file a record takes."""
        if (place := self.names.records.get(record)) is not None:
            return self.extents[place + 1]
        return sum(length for _, length in self.pieces.get(record, ((), []))[1])

    def has_value(self, name: str) -> bool:
        """Whether the tensor itself was saved, and not only its shape or reductions."""
        return name in self.names.records or name in self.pieces


class StepTable:
    """Grows by one index file at a time."""

    def __init__(self) -> None:
        self.parts: dict[int, dict[str, Part]] = {}  # By global step, then by worker in sort order.
        self.places: dict[int, StepId] = {}
        self.ordered: dict[ModeKeys, list[int]] = {mode: [] for mode in ModeKeys}
        self.listed_in: dict[str, list[Names]] = {}  # By tensor name.
        # For each mode but GLOBAL, the global step of each mode step: the latest, if it repeats.
        self.global_steps: dict[ModeKeys, dict[int, int]] = {}
        self._names: dict[object, Names] = {}
        self._answers: dict[object, list[int]] = {}
        self._payloads: dict[object, Any] = {}
        self._payload_bytes = 0

    def add(self, data: bytes, step: int, worker: str) -> bool:
        """Take in an index file, or raise DamagedRecord. False if it is a stray copy of one."""
        # From step to step most files differ in their head alone, and the rest is parsed once.
        head, payload = split_index(data)
        index = StepIndex.decode(head, step)
        if is_copy(index, worker):
            return False
        if index.mirrors_only:
            return True
        key = (payload, *index.mirrors)
        contents = self._payloads.get(key) if payload else None
        if contents is None:
            contents = self.contents(StepIndex.decode(data, step) if payload else index)
            self._payload_bytes += len(payload)
            if self._payload_bytes > _REMEMBERED_PAYLOAD_BYTES:
                self._payloads, self._payload_bytes = {}, len(payload)
            self._payloads[key] = contents
        sealed = index.format_version >= 1
        self.file(Part(index.at, worker, index.event_file, sealed, tuple(index.marks), *contents))
        return True

    def global_step(self, step: int, mode: ModeKeys) -> int | None:
        """The global number of a saved step of `mode`."""
        if mode is ModeKeys.GLOBAL:
            return step if step in self.parts else None
        return self.global_steps.get(mode, {}).get(step)

    def steps(self, mode: ModeKeys, up_to: int, name: str | None = None) -> list[int]:
        """The saved steps of `mode` up to a global step; with `name`, those that list it.

        The list is shared with later callers, and with all tensors that are saved together.
        """
        listings = None if name is None else tuple(self.listed_in.get(name, ()))
        steps = self.ordered[ModeKeys.GLOBAL]
        key = (mode, bisect_right(steps, up_to), listings)
        if key not in self._answers:
            if listings is not None:
                steps = sorted({step for names in listings for step in names.steps})
            steps = steps[: bisect_right(steps, up_to)]
            if mode is not ModeKeys.GLOBAL:
                latest = self.global_steps.get(mode, {})
                places = map(self.places.__getitem__, steps)
                steps = sorted(at.mode_step for at in places if latest.get(at.mode_step) == at.step)
            self._answers[key] = steps
        return self._answers[key]

    def contents(self, index: StepIndex) -> tuple[Any, ...]:
        """The fields of a `Part` from `names` on, which many may share."""
        try:
            extents = array("q", chain.from_iterable(index.records.values()))
        except (TypeError, OverflowError):
            raise DamagedRecord("an offset or a length in it is not a whole number") from None
        key = (tuple(index.records), tuple(index.shapes), tuple(index.pieces), *index.mirrors)
        if (names := self._names.get(key)) is None:
            names = self._names[key] = Names(index)
        return names, extents, index.shapes, index.pieces, index.shards

    def file(self, part: Part) -> None:
        """Take in one worker's part of a step."""
        (step, mode, mode_step), worker, names = part.at, part.worker, part.names
        self._answers.clear()
        if not names.steps:
            for tensor in names.tensors:
                self.listed_in.setdefault(tensor, []).append(names)
        if not names.steps or names.steps[-1] != step:
            names.steps.append(step)
        if step in self.parts:
            self.parts[step] = with_worker(self.parts[step], worker, part)
            return
        self.parts[step], self.places[step] = {worker: part}, part.at
        insort(self.ordered[ModeKeys.GLOBAL], step)
        if mode is not ModeKeys.GLOBAL:
            latest = self.global_steps.setdefault(mode, {})
            if mode_step not in latest:
                insort(self.ordered[mode], mode_step)
            latest[mode_step] = max(step, latest.get(mode_step, step))


def with_worker(by_worker: dict[str, Any], worker: str, value: Any) -> dict[str, Any]:
    """The dict with one more entry, in sort order. It is changed in place where that suffices."""
    in_order = worker in by_worker or worker > next(reversed(by_worker), "")
    by_worker[worker] = value
    return by_worker if in_order else dict(sorted(by_worker.items()))


def is_copy(index: StepIndex, worker: str) -> bool:
    """Whether `worker` is its true worker's name with something added, as in "worker_0 (1)"."""
    before, _, after = layout.event_file(index.at.step, "|").partition("|")
    owner = (index.event_file or "").removeprefix(before).removesuffix(after)
    return owner != worker and bool(owner) and worker.startswith(owner)
