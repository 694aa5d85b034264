"""What is left of an attempt's steps after someone has deleted files under the running job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.index import StepIndex
from smdebug_lite.storage.store import LocalStore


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
