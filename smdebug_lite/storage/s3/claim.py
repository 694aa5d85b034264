"""Making sure, before anything is sent, that the run at an address is ours to add to."""

from __future__ import annotations

import contextlib
import dataclasses

from smdebug_lite.storage import layout, trace_layout
from smdebug_lite.storage.attempts import Attempt, attempt_names, read_attempt
from smdebug_lite.storage.s3.client import Refused
from smdebug_lite.storage.s3.store import S3Store

# The profiler's end markers, and the run's.
MARKERS = [*(f"{top}/{layout.END_MARKER}" for top in trace_layout.FOLDERS), layout.END_MARKER]

_WAY_OUT = "Send this one elsewhere: `smdebug-lite sync FOLDER s3://bucket/new`."

Step = tuple[int, str]


class Claim:
    """One host's attempts in a run in S3. Each method takes them all, by their keys."""

    def __init__(self, remote: S3Store) -> None:
        self.made: set[str] = set()
        self._remote = remote

    def make(self, own: dict[str, Attempt]) -> None:
        """Take the names of these attempts, or raise if another job has them."""
        remote = self._remote
        for key in sorted(own.keys() - self.made):
            ours, theirs = own[key], read_attempt(remote, key)
            if theirs is None:
                if not any(own[k].number == ours.number for k in self.made & own.keys()):
                    self._require_same_job(ours)
                with contextlib.suppress(FileExistsError):
                    remote.create(key, dataclasses.replace(ours, end_us=None).encode())
                theirs = read_attempt(remote, key)
            if not theirs or (theirs.start_us, theirs.pid) != (ours.start_us, ours.pid):
                raise taken(remote.root)
            if theirs.end_us is None:
                self._remove_end()
            self.made.add(key)

    def require_not_overtaken(self, own: dict[str, Attempt], unsent: list[Step]) -> None:
        """Raise if another host has resumed the run without these steps, and used their numbers."""
        workers = {worker for _, worker in unsent}
        for number, worker in attempt_names(self._remote) if unsent else ():
            if worker not in workers or (key := layout.attempt_file(number, worker)) in own:
                continue
            same = [attempt for attempt in own.values() if attempt.worker == worker]
            if all(attempt.number > number for attempt in same):
                continue
            if theirs := read_attempt(self._remote, key):
                ends = [attempt.first_step for attempt in same if attempt.number > number]
                earlier = (s for s, w in unsent if w == worker and all(s < end for end in ends))
                if max(earlier, default=-1) >= theirs.first_step:
                    raise Refused(
                        f"{self._remote.root} was resumed at step {theirs.first_step} by another "
                        f"job, whose steps are never overwritten. {_WAY_OUT}"
                    )

    def end(self, own: dict[str, Attempt]) -> None:
        """No process here records any more. The last host for which that holds ends the run."""
        remote, names = self._remote, attempt_names(self._remote)
        latest = max((number for number, _ in names), default=0)
        keys = {layout.attempt_file(*name) for name in names if name[0] == latest} - own.keys()
        others = remote.each(lambda key: read_attempt(remote, key), sorted(keys))
        if all(attempt and attempt.end_us is not None for attempt in others):
            remote.put(layout.END_MARKER, b"")

    def _require_same_job(self, ours: Attempt) -> None:
        """A name may be free only because the other job has fewer workers, or is smdebug's."""
        # Asked first: a peer sends its collections after its attempt.
        unknown_run = not ours.first_step and self._remote.exists(layout.COLLECTIONS)
        names = attempt_names(self._remote)
        peers = [name for name in names if name[0] == ours.number]
        peer = read_attempt(self._remote, layout.attempt_file(*peers[0])) if peers else None
        if (unknown_run and not names) or (peer and peer.world_size != ours.world_size):
            raise taken(self._remote.root)

    def _remove_end(self) -> None:
        for key in filter(self._remote.exists, MARKERS):
            try:
                self._remote.remove(key)
            except Refused as error:
                raise Refused(f"{error} Resuming a run takes s3:DeleteObject too.") from None


def taken(address: str) -> Refused:
    """The error for an address that holds another job's run."""
    return Refused(f"{address} holds another run, which is never overwritten. {_WAY_OUT}")
