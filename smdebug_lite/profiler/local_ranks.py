"""The ranks of a job on this host, of which the lowest samples the system for all.

Each leaves a note in a folder of its host's, and takes it back when it ends. No lock or collective
is needed, and a note that a killed rank left is known by its process being gone.
"""

from __future__ import annotations

import json
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from smdebug_lite.core import environment
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import machine, process_birth

LOOK_EVERY_S = 2.0
# How long a rank that cannot know that it is its host's first waits for a lower one to turn up.
PATIENCE_S = 15.0


class Peer(NamedTuple):
    """A rank's process, and its CUDA_VISIBLE_DEVICES."""

    rank: int
    pid: int
    birth: float | None
    visible_gpus: str | None

    def is_alive(self) -> bool:
        """Whether its process still runs."""
        birth = process_birth(self.pid)
        return birth is not None and abs(birth - (self.birth or 0)) < 2


class LocalRanks:
    """`first` is the rank that samples, or is about to; `samples` says whether this one does."""

    def __init__(self, root: Path, rank: int | None) -> None:
        self.first = rank
        self.samples = not rank or os.environ.get(environment.LOCAL_RANK) == "0"
        self.peers: list[Peer] = []  # The other ranks; known to the one that samples.
        self._rank = rank
        self._folder = root / layout.SYSTEM / "ranks" / f"{zlib.crc32(machine().encode()):x}"
        self._note = self._folder / f"{rank}{layout.RANK_SUFFIX}"
        self._next_look_s, self._lowest_since_s = 0.0, time.monotonic()

    def look(self) -> None:
        """See who is here, if it is time to."""
        if self._rank is None or (now_s := time.monotonic()) < self._next_look_s:
            return
        with suppress(OSError):  # The timeline will meet the same trouble, and report it.
            if not (self._next_look_s and self._note.exists()):
                self._announce(self._rank)
        self._next_look_s = now_s + LOOK_EVERY_S
        peers = []
        for peer in self._others():
            if peer.is_alive():
                if peer.rank < self._rank:
                    self.first, self.samples, self._lowest_since_s = peer.rank, False, now_s
                    return
                peers.append(peer)
        self.first, self.peers = self._rank, peers
        self.samples = self.samples or now_s - self._lowest_since_s >= PATIENCE_S

    def leave(self) -> None:
        """Take the note back, and its folders if it was the last."""
        if self._rank is not None:
            with suppress(OSError):
                self._note.unlink()
                self._folder.rmdir()
                self._folder.parent.rmdir()

    def _announce(self, rank: int) -> None:
        pid = os.getpid()
        note = Peer(rank, pid, process_birth(pid), os.environ.get(environment.VISIBLE_GPUS))
        self._folder.mkdir(parents=True, exist_ok=True)
        self._note.write_text(json.dumps(note))

    def _others(self) -> list[Peer]:
        others = []
        with suppress(OSError):
            for path in self._folder.iterdir():
                with suppress(OSError, ValueError, TypeError):  # It is being written, or is gone.
                    others.append(Peer(*json.loads(path.read_bytes())))
        return sorted((peer for peer in others if peer.rank != self._rank), key=lambda p: p.rank)
