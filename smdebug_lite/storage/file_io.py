"""`FileWriter` and `FileReader`: single event files, without a hook or a trial."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.collection import CollectionManager
from smdebug_lite.core.log import logger
from smdebug_lite.core.modes import ModeKeys, as_mode
from smdebug_lite.core.patterns import finder
from smdebug_lite.core.records import StepId
from smdebug_lite.core.values import to_float, to_int, to_patterns
from smdebug_lite.exceptions import (
    DamagedRecord,
    SMDebugFileNotFoundError,
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
)
from smdebug_lite.storage import layout, tfrecord
from smdebug_lite.storage.events import TensorEncoder, decode_step, decode_tensor, storable
from smdebug_lite.storage.proto import parse_event
from smdebug_lite.storage.step_file import StepFile
from smdebug_lite.storage.store import LocalStore, local_path


class FileWriter:
    """Writes one worker's tensors of one step, in the calling thread. `close` publishes them.

    `verbose` is accepted as in smdebug, and changes nothing.
    """

    def __init__(
        self,
        trial_dir: str | os.PathLike[str],
        worker: str = "worker_0",
        step: int = 0,
        *,
        mode: ModeKeys = ModeKeys.GLOBAL,
        verbose: bool = False,
    ) -> None:
        if not isinstance(worker, str) or not re.fullmatch(r"[^./\\\0\n][^/\\\0\n]*", worker):
            raise SMDebugValueError(
                f"worker becomes part of a file name, so it must be text such as 'worker_0', with "
                f"no slash and no leading dot, not {worker!r}."
            )
        step = to_int("step", step)
        self._store = LocalStore(local_path("trial_dir", trial_dir))
        self._worker = worker
        self._file = StepFile(self._store, worker, StepId(step, as_mode(mode), step), now_us())
        self._closed = False
        if self._store.exists(self._file.key):
            raise SMDebugRuntimeError(
                f"{self.name()} exists and is never overwritten. Choose another step or folder."
            )

    def write_tensor(
        self,
        tdata: Any,
        tname: str,
        write_index: bool = True,
        mode: ModeKeys | None = None,
        mode_step: int | None = None,
        timestamp: float | None = None,
    ) -> None:
        """Add a tensor. The step is filed under the mode and mode step given last."""
        if self._closed:
            raise SMDebugRuntimeError("This FileWriter is closed. Make a new one for a new step.")
        if not isinstance(tname, str):
            raise SMDebugTypeError(
                f"write_tensor takes the value and then its name, and {tname!r:.80} is no name."
            )
        array, index = storable(tdata), self._file.index
        wall_time = now_us() / 1e6 if timestamp is None else to_float("timestamp", timestamp)
        index.at = StepId(
            index.at.step,
            index.at.mode if mode is None else as_mode(mode),
            index.at.mode_step if mode_step is None else to_int("mode_step", mode_step),
        )
        self._file.add(tname, array, TensorEncoder(index.at, wall_time))
        if not write_index:
            index.records.pop(tname, None)
            index.pieces.pop(tname, None)

    def flush(self) -> None:
        """Write out buffered records. They stay under a temporary name until `close`."""
        self._file.flush()

    def close(self) -> None:
        """Publish the file and its index. A run without a collections file gets an empty one."""
        if not self._closed:
            self._closed = True
            collections = layout.collections_file(self._worker)
            if self._file.publish() and not self._store.exists(collections):
                self._store.put(collections, CollectionManager().to_json().encode())

    def name(self) -> str:
        """The event file's path."""
        return self._store.path(self._file.key)

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class FileReader:
    """Reads a tensor file or a TensorBoard file from start to end.

    Checksums are verified wherever the file has them, whatever `check` says.
    """

    def __init__(self, fname: str | os.PathLike[str]) -> None:
        self.fname = os.fspath(fname)
        if not os.path.isfile(self.fname):
            raise SMDebugFileNotFoundError(
                f"No file {self.fname}. Name one .tfevents file; create_trial reads a whole run."
            )

    def read_tensors(
        self, check: object = True
    ) -> Iterator[tuple[str, int, np.ndarray, ModeKeys, int]]:
        """Yield (name, global step, value, mode, mode step) for each tensor."""

        def tensor(event: Any, value: Any) -> Any:
            if not value.HasField("tensor"):
                return None
            at = decode_step(event, value)
            return value.tag, at.step, decode_tensor(value.tensor), at.mode, at.mode_step

        return self._each(tensor)

    def read_events(
        self, check: object = True, regex_list: Iterable[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield `timestamp`, `step`, `name` and `value` for each tensor or scalar that matches."""
        patterns = to_patterns("regex_list", regex_list) or [""]

        def match(event: Any, value: Any) -> dict[str, Any] | None:
            if value.HasField("histo") or not any(finder(p)(value.tag) for p in patterns):
                return None
            is_tensor = value.HasField("tensor")
            return {
                "timestamp": event.wall_time,
                "step": event.step,
                "name": value.tag,
                "value": decode_tensor(value.tensor) if is_tensor else value.simple_value,
            }

        return self._each(match)

    def _each(self, convert: Callable[[Any, Any], Any]) -> Iterator[Any]:
        """What `convert` makes of each event's summary values, where that is not None."""
        with open(self.fname, "rb") as file:
            start, size = 0, os.fstat(file.fileno()).st_size
            try:
                for record in tfrecord.read_records(file):
                    event = parse_event(bytes(tfrecord.unframe(record, sealed=None)))
                    for value in event.summary.value:
                        if not isinstance(value.tag, str):
                            raise DamagedRecord("its name is not UTF-8")
                        if (converted := convert(event, value)) is not None:
                            yield converted
                    start += len(record)
            except DamagedRecord as error:
                raise DamagedRecord(
                    f"The record at byte {start} of {self.fname} is unreadable because {error}."
                ) from None
        if start < size:
            logger.warning(f"{self.fname} is cut off, or still growing, after byte {start}.")

    def __enter__(self) -> FileReader:
        return self

    def __exit__(self, *exception: object) -> None:
        """No file stays open between reads."""
