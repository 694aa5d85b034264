"""Files of system samples, as SageMaker writes them: a JSON object a line, a file a minute."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage import trace_layout
from smdebug_lite.storage.trace_writer import write_all

FILE_SECONDS = 60

_FILE_NAME = re.compile(r"(\d{10})\.(.+)\.json")


class Metric(NamedTuple):
    """What a reading is of."""

    type: str
    name: str
    dimension: str = ""


Reading = tuple[Metric, float]
Sample = tuple[int, list[Reading]]  # The time in microseconds, and what was read then.


@dataclass(slots=True)
class SystemEvent:
    """One reading. `timestamp` is in Unix seconds; a rate or a share covers the time up to it."""

    type: str
    name: str
    dimension: str
    value: float
    node_id: str
    timestamp: float


class SystemFile(NamedTuple):
    """A file of samples, as its name describes it."""

    start_us: int
    host: str
    path: Path


class SystemWriter:
    """One host's samples. For one thread at a time. After an OSError it starts another file."""

    def __init__(self, root: Path, host: str) -> None:
        self._root, self._host = root, host
        self._file: FileIO | None = None
        self._start_s = 0
        self._line_starts: dict[Metric, str] = {}

    def write(self, samples: Iterable[Sample]) -> None:
        """Append samples, oldest first."""
        lines: list[str] = []
        for time_us, readings in samples:
            second, fraction = divmod(time_us, 1_000_000)
            if self._file is None or second >= self._start_s + FILE_SECONDS:
                self._flush(lines)
                self._open(second)
            end = f',"Timestamp":{second}.{fraction:06d}}}\n'
            for metric, value in readings:
                start = self._line_starts.get(metric) or self._describe(metric)
                lines.append(f"{start}{value:.2f}{end}")
        self._flush(lines)

    def close(self) -> None:
        """Close the current file."""
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _describe(self, metric: Metric) -> str:
        fields = dict(zip(("Type", "Name", "Dimension"), metric, strict=True), NodeId=self._host)
        start = json.dumps(fields, separators=(",", ":"))[:-1] + ',"Value":'
        self._line_starts[metric] = start
        return start

    def _open(self, second: int) -> None:
        self.close()
        while self._file is None:
            path = trace_layout.system_path(self._root, second, self._host)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                second -= 1  # Another job's. An earlier name still precedes every sample.
            else:
                self._file, self._start_s = FileIO(path, "x"), second

    def _flush(self, lines: list[str]) -> None:
        if lines and self._file is not None:
            try:
                write_all(self._file, "".join(lines))
            except OSError:
                self.close()
                raise
            lines.clear()


def list_system_files(root: Path) -> list[SystemFile]:
    """The files of samples under a profiler's output folder, oldest first."""
    named = (
        (_FILE_NAME.fullmatch(p.name), p) for p in (root / trace_layout.SYSTEM).rglob("*.json")
    )
    return sorted(SystemFile(int(m[1]) * 1_000_000, m[2], path) for m, path in named if m)


def read_system_file(path: Path) -> list[SystemEvent]:
    """Every reading in a file. Its last line may be cut off."""
    lines = path.read_bytes().rstrip().splitlines()
    events = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            events.append(
                SystemEvent(
                    row["Type"],
                    row.get("Name", ""),
                    row["Dimension"],
                    float(row["Value"]),
                    row["NodeId"],
                    float(row["Timestamp"]),
                )
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            if number < len(lines) and line.strip():
                raise SMDebugValueError(
                    f"Line {number} of {path} is not a system reading: {line[:80]!r}. "
                    "Remove the line, or move the file out of the run."
                ) from None
    return events
