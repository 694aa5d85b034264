"""Scalars and histograms in an event file that TensorBoard shows."""

from __future__ import annotations

import math
import os
import platform
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from smdebug_lite.core.clock import now_us
from smdebug_lite.storage import tfrecord
from smdebug_lite.storage.proto import event_class
from smdebug_lite.storage.store import LocalStore

_NOT_IN_TAG = re.compile(r"[^-/\w.]")
_FLOAT32_MAX = 3.4028234663852886e38


class TensorBoardFile:
    """One of TensorBoard's "runs", for one thread to write. Only `flush` touches the disk."""

    def __init__(self, folder: str) -> None:
        self._store = LocalStore(folder)
        self._name: str | None = None
        self._records: list[bytes] = []
        self.pending_bytes = 0

    def add_scalar(self, tag: str, value: float, step: int, wall_time: float) -> None:
        """Add a point to a curve. TensorBoard holds it as a float32."""
        self.add_scalars({tag: float(value)}, step, wall_time)

    def add_scalars(self, values: Mapping[str, float], step: int, wall_time: float) -> None:
        """Add a point to each of several curves."""
        event = event_class()(wall_time=wall_time, step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            beyond = abs(value) > _FLOAT32_MAX
            add(tag=_tag(tag), simple_value=math.copysign(math.inf, value) if beyond else value)
        self._add(event)

    def add_histogram(self, tag: str, fields: dict[str, Any], step: int, wall_time: float) -> None:
        """Add what `histogram.histogram` gave."""
        event = event_class()(wall_time=wall_time, step=step)
        event.summary.value.add(tag=_tag(tag), histo=fields)
        self._add(event)

    def flush(self) -> None:
        """Append what was added. After an OSError that is gone, and a new file is begun."""
        records, self._records, self.pending_bytes = self._records, [], 0
        if not records:
            return
        name, self._name = self._name, None
        if name is None or not self._store.exists(name):
            name = f"{now_us()}_{os.getpid()}_{platform.node()}.tfevents"
            first = event_class()(wall_time=now_us() / 1e6, file_version="brain.Event:2")
            records.insert(0, tfrecord.frame(first.SerializeToString()))
        try:
            self._store.append(name, (b"".join(records),))
        except OSError:
            if self._store.exists(name) and not self._store.size(name):
                self._store.remove(name)  # Else a full disk would collect empty files.
            raise
        self._name = name

    def close(self) -> None:
        """Write what is left."""
        self.flush()

    def _add(self, event: Any) -> None:
        self._records.append(tfrecord.frame(event.SerializeToString()))
        self.pending_bytes += len(self._records[-1])


@lru_cache(maxsize=1 << 16)
def _tag(name: str) -> str:
    return _NOT_IN_TAG.sub("_", name)
