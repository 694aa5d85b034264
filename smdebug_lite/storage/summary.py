"""The summary: what one attempt's index files say, in a file that is read at once.

It only spares reading them. Where it is missing, damaged or behind, they are read in its place.
Most steps list the same tensors in the same places, so each such listing is kept once, as the first
index file that had it, and evenly spaced steps that share one are a single row.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout, tfrecord
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.index import StepIndex, split_index
from smdebug_lite.storage.store import MAX_FILE_BYTES, LocalStore

MAX_INFLATED_BYTES = 128 << 20

_RECORD_STEPS = 4096
_RECORD_BYTES = 4 << 20
_REMEMBERED_LISTINGS = 4096
_LAST_STEP = 10**18


class Row(NamedTuple):
    """`count` steps, `stride` apart, and `mode_stride` apart in their mode."""

    step: int
    mode_step: int
    stride: int
    mode_stride: int
    count: int  # type: ignore[assignment]
    mode: ModeKeys
    listing: int
    marks: tuple[str, ...]

    @property
    def steps(self) -> range:
        """Their global numbers."""
        return range(self.step, self.step + self.count * self.stride, self.stride)


@dataclass
class Summary:
    """What was read of one. `closed` says that it has all the attempt's steps and series."""

    listings: list[bytes] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    # Steps whose own index file is to be read.
    files: list[int] = field(default_factory=list)
    series: list[str] = field(default_factory=list)
    closed: bool = False


class SummaryWriter:
    """Never raises: after a failure, or at a reader's limits, it just stops."""

    def __init__(self, store: LocalStore, attempt: int, worker: str) -> None:
        self._store, self._key = store, layout.summary_file(attempt, worker)
        self._numbers: dict[bytes, int] = {}
        self._listed = self._steps = self._written = self._inflated = self._held = 0
        self._listings: list[bytes] = []
        self._rows: list[list[Any]] = []
        self._open: dict[object, list[Any]] = {}  # The rows that the next step may extend.
        self._files: list[int] = []
        self._stopped = False

    def add(self, index: StepIndex, data: bytes) -> None:
        """Take in a step whose index, `data`, has been published."""
        if self._stopped:
            return
        step, mode, mode_step = index.at
        if index.mirrors_only or index.private:  # An upload may leave the private records out.
            self._files.append(step)
        else:
            kind = mode.value, self._number(index, data), *index.marks
            if not _extend(self._open.get(kind), step, mode_step):
                self._open[kind] = [step, mode_step, 1, 1, 1, *kind[:2], index.marks]
                self._rows.append(self._open[kind])
        self._steps += 1
        if self._steps % _RECORD_STEPS == 0 or self._held >= _RECORD_BYTES:
            self._write({})

    def close(self, series: Iterable[str], whole: bool) -> None:
        """Write what is left, with the series' names. `whole` says that nothing gets deleted."""
        self._write({"closed": whole, "series": sorted(series)})

    def abandon(self) -> None:
        """Remove the file and write no more, since steps that it lists may be gone."""
        self._stopped = True
        self._store.remove(self._key)

    def _number(self, index: StepIndex, data: bytes) -> int:
        digest = hashlib.sha256(split_index(data)[1] + repr(index.mirrors).encode()).digest()
        if digest not in self._numbers:
            if len(self._numbers) >= _REMEMBERED_LISTINGS:
                self._numbers.clear()
            self._numbers[digest], self._listed = self._listed, self._listed + 1
            self._listings.append(data)
            self._held += len(data)
        return self._numbers[digest]

    def _write(self, more: dict[str, Any]) -> None:
        if self._stopped:
            return
        head = json.dumps({"rows": self._rows, "files": self._files, **more}, separators=(",", ":"))
        content = b"\n".join([head.encode(), *self._listings])
        self._listings, self._rows, self._open, self._files, self._held = [], [], {}, [], 0
        record = tfrecord.frame(zlib.compress(content, 3))
        self._stopped, self._inflated = True, self._inflated + len(content)
        if self._inflated > MAX_INFLATED_BYTES or self._written + len(record) > MAX_FILE_BYTES:
            return
        try:
            if not self._written or self._store.size(self._key) == self._written:
                self._store.append(self._key, (record,), fresh=not self._written)
                self._stopped, self._written = False, self._written + len(record)
        except OSError:
            if not self._written:
                self._store.remove(self._key)


def _extend(row: list[Any] | None, step: int, mode_step: int) -> bool:
    if row is None:
        return False
    first, first_in_mode, stride, mode_stride, count = row[:5]
    if count == 1 and step > first:
        row[2:4] = step - first, mode_step - first_in_mode
    elif (step, mode_step) != (first + count * stride, first_in_mode + count * mode_stride):
        return False
    row[4] += 1
    return True


def parse_summary(data: bytes) -> Summary:
    """Raises DamagedRecord. A last record that is cut off is passed over."""
    summary, room = Summary(), MAX_INFLATED_BYTES
    try:
        for record in tfrecord.read_records(io.BytesIO(data)):
            inflater = zlib.decompressobj()
            content = inflater.decompress(bytes(tfrecord.unframe(record, True)), room + 1)
            if (room := room - len(content)) < 0:
                raise DamagedRecord(f"it unpacks to over {MAX_INFLATED_BYTES >> 20} MiB")
            line, *listings = content.split(b"\n", _RECORD_STEPS)
            if len(line) > _RECORD_BYTES or max(map(len, listings), default=0) > MAX_FILE_BYTES:
                raise ValueError("a line is too long")
            head = json.loads(line)
            summary.listings += listings
            summary.rows += (_row(len(summary.listings), *row) for row in head["rows"])
            summary.files += map(_step, head["files"])
            summary.series, summary.closed = (
                _texts(head.get("series", [])),
                bool(head.get("closed")),
            )
    except (zlib.error, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRecord(f"it is not a summary ({error!r:.80})") from None
    return summary


def _row(listings: int, *fields: Any) -> Row:
    *numbers, marks = fields
    if any(type(number) is not int or abs(number) >= _LAST_STEP for number in numbers):
        raise ValueError("a row is not of whole numbers")
    step, mode_step, stride, mode_stride, count, mode, listing = numbers
    if min(stride, count) < 1 or not 0 <= listing < listings:
        raise ValueError("a row is out of range")
    _step(step + (count - 1) * stride)
    place = _step(step), mode_step, stride, mode_stride, count
    return Row(*place, ModeKeys(mode), listing, tuple(_texts(marks)))


def _step(value: Any) -> int:
    if type(value) is not int or not 0 <= value < _LAST_STEP:
        raise ValueError("a step is out of range")
    return value


def _texts(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError("a name is not text")
    return values


def surviving_steps(store: LocalStore, attempt: Attempt) -> Iterator[tuple[StepIndex, bytes]]:
    """The index of each whole step, parsed and as it is stored. One without its data is removed."""
    for step, worker in layout.steps_among(key for key, _ in store.walk(layout.INDEX)):
        if worker == attempt.worker and step >= attempt.first_step:
            key = layout.index_file(step, worker)
            with contextlib.suppress(OSError, DamagedRecord):
                index = StepIndex.decode(data := store.read(key), step)
                if index.event_file and not store.exists(index.event_file):
                    store.remove(key)
                else:
                    yield index, data
