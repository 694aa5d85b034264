"""Vitals: tables with a row per step, in append-only segments per worker.

A segment is a TFRecord file. Each record is a line of JSON, `{"layout": n}`, and then packed rows:
global step, training step and time in microseconds (int64), and the values (float32). The first
record of a layout in each segment also has the fields of `core.vitals.Layout`.
"""

from __future__ import annotations

import dataclasses
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from smdebug_lite.core.vitals import Layout
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.segments import Segments
from smdebug_lite.storage.store import LocalStore, Store

FOLDER = "vitals"

_SEGMENT_NAME = re.compile(r"\d{6}_\d{6}_(.+)\.vitals")

# A global step, a training step, a time, and the values: by column, or by layer and column.
Row = tuple[int, int, int, Any]


def row_type(layout: Layout) -> np.dtype:
    """How a table's rows are packed."""
    shape = (len(layout.layers),) * bool(layout.layers) + (len(layout.columns),)
    numbers = [(name, "<i8") for name in ("global_step", "step", "time_us")]
    return np.dtype([*numbers, ("values", "<f4", shape)])


def pack(layout: Layout, rows: list[Row]) -> np.ndarray:
    """Rows as an array. A value beyond float32 becomes infinite."""
    with np.errstate(over="ignore"):
        return np.array(rows, row_type(layout))


class VitalsWriter:
    """Appends blocks of rows. After an OSError those are gone."""

    def __init__(self, store: LocalStore, attempt: int, worker: str) -> None:
        self.segments = Segments(store, lambda n: f"{FOLDER}/{attempt:06}_{n:06}_{worker}.vitals")
        self._described: dict[Layout, int] = {}

    def write(self, blocks: dict[Layout, np.ndarray]) -> None:
        """Append a block for each layout, in one write."""
        records, described = [], {} if self.segments.turn() else self._described.copy()
        for layout, rows in blocks.items():
            head = {} if layout in described else dataclasses.asdict(layout)
            head["layout"] = described.setdefault(layout, len(described))
            records.append(tfrecord.frame(json.dumps(head).encode() + b"\n" + rows.tobytes()))
        self.segments.append(b"".join(records), sum(map(len, blocks.values())))
        self._described = described


class VitalsReader:
    """Follows a run's segments. `on_damage` gets a file's key and what is wrong with it."""

    def __init__(self, store: Store, on_damage: Callable[[str, str], None]) -> None:
        self._store, self._on_damage = store, on_damage
        self._read_up_to: dict[str, int] = {}
        self._layouts: dict[tuple[str, int], Layout] = {}

    def new_blocks(self) -> Iterator[tuple[str, Layout, np.ndarray]]:
        """The worker, layout and rows of each block that was written since the last call."""
        for name in self._store.list(FOLDER):
            if match := _SEGMENT_NAME.fullmatch(name):
                key = f"{FOLDER}/{name}"
                try:
                    yield from ((match[1], *block) for block in self._new_in_segment(key))
                except (OSError, DamagedRecord) as error:
                    self._on_damage(key, str(error))

    def _new_in_segment(self, key: str) -> Iterator[tuple[Layout, np.ndarray]]:
        start = self._read_up_to.setdefault(key, 0)
        if self._store.size(key) <= start:
            return
        for record in tfrecord.read_records(io.BytesIO(self._store.read(key, start))):
            self._read_up_to[key] += len(record)
            try:
                yield self._parse(key, bytes(tfrecord.unframe(record, sealed=True)))
            except DamagedRecord as error:
                self._on_damage(key, str(error))

    def _parse(self, key: str, payload: bytes) -> tuple[Layout, np.ndarray]:
        line, _, rows = payload.partition(b"\n")
        try:
            head = json.loads(line)
            if "table" in head:
                names = (tuple(map(str, head[part])) for part in ("columns", "layers", "kinds"))
                columns, layers, kinds = names
                sizes = tuple(map(int, head["sizes"]))
                shards = tuple(map(str, head.get("shards", ())))
                sharing = shards, int(head.get("parts", 1)), int(head.get("group", 0))
                layout = Layout(str(head["table"]), columns, layers, kinds, sizes, *sharing)
                self._layouts[key, head["layout"]] = layout
            layout = self._layouts[key, head["layout"]]
            return layout, np.frombuffer(rows, row_type(layout))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise DamagedRecord("it is not a block of vitals") from None
