"""Going through two runs in the order of execution, up to the first difference or the end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from smdebug_lite.diff import tensors
from smdebug_lite.diff.names import Pairing
from smdebug_lite.diff.order import OF_BATCH, Stage
from smdebug_lite.diff.results import Contrast, Difference, Place
from smdebug_lite.diff.sides import Side, shared_steps, shared_workers
from smdebug_lite.diff.tensors import Outcome, Pair
from smdebug_lite.diff.tracks import Position, Tracks
from smdebug_lite.diff.values import Tolerance
from smdebug_lite.exceptions import TensorUnavailableForStep

Found = tuple[Position, Place]


class Walk:
    """What `go` finds is in the attributes. All but the counts tell of the first difference."""

    def __init__(self, a: Side, b: Side, pairing: Pairing, tolerance: Tolerance) -> None:
        self.a, self.b, self.pairing, self.tolerance = a, b, pairing, tolerance
        self.workers, self.shared_steps = shared_workers(a, b), shared_steps(a, b)
        # Each worker has its own share of the batch, so these depend on how many there are.
        self.left_out = OF_BATCH if a.run.job.num_workers != b.run.job.num_workers else frozenset()
        self.tracks = [
            track
            for worker in self.workers
            for track in Tracks(a, b, pairing, tolerance).of(worker)
            if track.stage not in self.left_out
        ]
        self.first: Position | None = None
        self.first_pair: Pair | None = None
        self.differences: list[Difference] = []
        self.agreed: dict[Stage, Found] = {}  # The last of each stage.
        self.first_inexact: Found | None = None
        self.inexact_gradients: dict[str, Pair] = {}  # The last of each name.
        self.counts: Counter[Stage] = Counter()
        self.steps = 0
        self.dtypes: dict[str, Contrast] = {}
        self.unreadable: dict[str, str] = {}
        self._found: dict[object, tuple[Position, Difference]] = {}
        self._keys: set[int] = set()

    def go(self, to_the_end: bool, on_progress: Callable[[int, int], None] | None) -> None:
        """Compare. Unless `to_the_end`, no tensor after the first difference is read."""
        for number, track in enumerate(self.tracks):
            if len(rows := track.differing()):
                row = int(rows[0])
                counts = len(rows), len(track.steps)
                difference = Difference(track.place_of(row), track.gap(row), *counts)
                self._found[number] = track.position(row), difference
        self.first = min((position for position, _ in self._found.values()), default=None)
        self._go_through_tensors(to_the_end, on_progress)
        self._take_in_tracks(None if to_the_end else self.first)
        found = sorted(self._found.values(), key=lambda entry: entry[0])
        self.differences = [difference for _, difference in found]
        if not to_the_end:
            self.differences = [Difference(d.place, d.gap) for d in self.differences[:1]]

    def pairs_of_step(self, pair: Pair) -> Iterator[Pair]:
        """All pairs of this one's step."""
        return self._pairs_at(pair.position[0], pair.key)

    def examine(self, pair: Pair, in_full: bool = True) -> Outcome | None:
        """Compare a pair, unless some worker's shard of it is missing."""
        try:
            return tensors.examine(pair, self.tolerance, in_full)
        except TensorUnavailableForStep as error:
            self.unreadable.setdefault(pair.a.name, str(error))
            return None

    def _pairs_at(self, step: int, key: int) -> Iterator[Pair]:
        found = tensors.pairs_of_step(self.a, self.b, self.pairing, self.workers, step, key)
        return (pair for pair in found if pair.position[1] not in self.left_out)

    def _pairs(self, on_progress: Callable[[int, int], None] | None) -> Iterator[Pair]:
        for done, (step, key) in enumerate(self.shared_steps, 1):
            yield from self._pairs_at(step, key)
            self.a.source.reader.end_step()
            self.b.source.reader.end_step()
            if on_progress:
                on_progress(done, len(self.shared_steps))

    def _go_through_tensors(
        self, to_the_end: bool, on_progress: Callable[[int, int], None] | None
    ) -> None:
        agreed: dict[Stage, Pair] = {}
        compared: Counter[object] = Counter()
        for pair in self._pairs(on_progress):
            stage, name = pair.position[1], (pair.a.name, pair.a.worker)
            early = self.first is None or pair.position < self.first
            if not (early or to_the_end):
                break
            if (outcome := self.examine(pair, name not in self._found)) is None:
                continue
            self.counts[stage] += 1
            compared[name] += 1
            self._keys.add(pair.key)
            if outcome.dtypes:
                self.dtypes[pair.a.name] = Contrast(pair.a.name, *outcome.dtypes)
            if outcome.gap:
                if name not in self._found:
                    place = pair.place(outcome.figure)
                    self._found[name] = pair.position, Difference(place, outcome.gap)
                difference = self._found[name][1]
                difference.steps_differing = (difference.steps_differing or 0) + 1
                if early:
                    self.first, self.first_pair = pair.position, pair
            elif early:
                agreed[stage] = pair
                if not outcome.equal and stage is Stage.BACKWARD:
                    self.inexact_gradients[pair.a.name] = pair
                if not outcome.equal and not self.first_inexact:
                    self.first_inexact = pair.position, pair.place(outcome.figure)
        self.agreed = {stage: (pair.position, pair.place()) for stage, pair in agreed.items()}
        for key in compared.keys() & self._found.keys():
            self._found[key][1].steps_compared = compared[key]

    def _take_in_tracks(self, end: Position | None) -> None:
        """Count their rows up to `end`, and note those that came before the first difference."""
        keys = np.array(sorted(self._keys), np.int64)
        for track in self.tracks:
            count = track.rows_before(end and (*end[:2], end[2] + 1))
            self.counts[track.stage] += count
            own = track.keys[:count]
            if not len(keys) or (keys.take(keys.searchsorted(own), mode="clip") != own).any():
                keys = np.union1d(keys, own)
            if not (early := track.rows_before(self.first)):
                continue
            last = self.agreed.get(track.stage)
            if last is None or last[0] < track.position(early - 1):
                self.agreed[track.stage] = track.position(early - 1), track.place_of(early - 1)
            for row in track.inexact()[:1].tolist():
                known = self.first_inexact
                if row < early and (known is None or track.position(row) < known[0]):
                    self.first_inexact = track.position(row), track.place_of(row)
        self.steps = len(keys)
