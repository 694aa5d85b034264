"""Opening a run from its summaries, in place of an index file for each step."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

from smdebug_lite.core.records import StepId
from smdebug_lite.exceptions import DamagedRecord
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import attempt_names, read_attempt
from smdebug_lite.storage.index import StepIndex
from smdebug_lite.storage.store import Store
from smdebug_lite.storage.summary import Summary, parse_summary
from smdebug_lite.trials.index_watcher import IndexFile
from smdebug_lite.trials.steps import Part, StepTable

# A row of a few bytes can claim any number of steps. So many are believed beyond the index files
# that were seen.
UNSEEN_STEPS = 1_000_000
# Each summary has a limit of its own. Once they take this much together, index files are read.
MAX_HELD_BYTES = 256 << 20
_ROW_BYTES, _NAME_BYTES = 256, 64


class Summaries:
    """A run's summaries, as they are when this is made."""

    def __init__(self, store: Store, on_damage: Callable[[str, str], None]) -> None:
        self._store, self._on_damage = store, on_damage
        self._found: dict[str, tuple[int, str, Summary]] = {}
        named = {
            f"{layout.SUMMARY}/{name}": parsed
            for name in store.list(layout.SUMMARY)
            if (parsed := layout.parse_summary_name(name))
        }
        self.attempts = attempt_names(store) if named else []
        known = set(self.attempts)
        keys = [key for key in named if named[key] in known]  # Not "worker_0 (1)".
        held = 0
        for key, data in zip(keys, store.read_each(keys), strict=True):
            if held > MAX_HELD_BYTES:
                break
            try:
                if isinstance(data, OSError):
                    raise data
                self._found[key] = (*named[key], summary := parse_summary(data))
                held += sum(map(len, summary.listings)) + _ROW_BYTES * len(summary.rows)
                held += _NAME_BYTES * (len(summary.files) + len(summary.series))
            except (OSError, DamagedRecord) as error:
                on_damage(key, str(error))
        summaries = [summary for *_, summary in self._found.values()]
        self._steps = sum(len(s.files) + sum(row.count for row in s.rows) for s in summaries)
        self.series = {name for summary in summaries for name in summary.series}
        self.workers = {worker for _, worker, summary in self._found.values() if summary.series}
        # Every attempt has ended in good order, so nothing else need be looked for.
        self.whole = bool(summaries) and sum(s.closed for s in summaries) == len(self.attempts)
        self.whole &= self._steps <= UNSEEN_STEPS

    def begin_the_run(self) -> bool:
        """Whether no step came before the first attempt's, as smdebug's do in a resumed run."""
        first = read_attempt(self._store, layout.attempt_file(*min(self.attempts)))
        return first is not None and not first.first_step

    def index_files(self) -> list[IndexFile] | None:
        """All the attempts' index files, in order, if they are known without listing them."""
        if not self.whole:
            return None
        files = set()
        for _, worker, summary in self._found.values():
            spans = (row.steps for row in summary.rows)
            files |= {(step, worker) for steps in (summary.files, *spans) for step in steps}
        return sorted(files)

    def parts(self, table: StepTable, seen: int) -> dict[IndexFile, Part]:
        """What each index file would give, in a run where `seen` of them were found."""
        parts: dict[IndexFile, Part] = {}
        if self._steps > seen + UNSEEN_STEPS:
            return parts
        for key, (_, worker, summary) in self._found.items():
            try:
                contents = [table.contents(StepIndex.decode(data, 0)) for data in summary.listings]
            except DamagedRecord as error:
                self._on_damage(key, str(error))
                continue
            for row in summary.rows:
                rest: tuple[Any, ...] = (True, row.marks, *contents[row.listing])
                for step, mode_step in zip(row.steps, count(row.mode_step, row.mode_stride)):
                    at = StepId(step, row.mode, mode_step)
                    parts[step, worker] = Part(at, worker, None, *rest)
        return parts
