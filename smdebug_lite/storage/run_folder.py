"""Taking a run folder for writing, without ever overwriting a run, and giving it back."""

from __future__ import annotations

import contextlib
import json
import os

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.version import FORMAT_VERSION
from smdebug_lite.exceptions import DamagedRecord, SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt, machine, process_birth, read_attempts
from smdebug_lite.storage.index import StepIndex, check_format
from smdebug_lite.storage.series import SeriesReader
from smdebug_lite.storage.store import LocalStore

_SIGNS_OF_USE = (layout.END_MARKER, layout.ATTEMPTS, layout.INDEX, layout.COLLECTIONS)


def begin_attempt(store: LocalStore, worker: str, alone: bool, resume: bool) -> Attempt:
    """Claim the folder for `worker`, and return an attempt that knows the step to begin with.

    `alone` says that no other worker of this job writes there.
    """
    earlier = [a for a in read_attempts(store) if alone or a.worker == worker]
    for attempt in earlier:
        if attempt.is_running():
            raise _in_use(store, attempt.pid)
    if alone:
        used = any(map(store.exists, _SIGNS_OF_USE))
    else:
        used = bool(earlier) or store.exists(layout.collections_file(worker))
    if used and not resume:
        raise SMDebugRuntimeError(
            f"out_dir {store.root} already holds a run, which is never overwritten. Choose a new "
            'folder, or continue that run with resume=True (in a config: "resume": true in '
            "HookParameters)."
        )
    taken = filter(None, map(layout.parse_attempt_name, store.list(layout.ATTEMPTS)))
    number = 1 + max((n for n, owner in taken if alone or owner == worker), default=-1)
    attempt = Attempt(number, worker, machine(), os.getpid(), process_birth(os.getpid()), now_us())
    if used:
        check_format(read_format_version(store))
        _continue_counting(store, attempt, earlier)
    try:
        os.makedirs(store.path(layout.ATTEMPTS), exist_ok=True)
        try:
            # Of two processes that start at once, only one can create this file.
            store.create(layout.attempt_file(number, worker), attempt.encode())
        except FileExistsError:
            raise _in_use(store, None) from None
        with contextlib.suppress(FileExistsError):
            store.create(layout.RUN_FILE, json.dumps({"format_version": FORMAT_VERSION}).encode())
        if alone:
            store.put(layout.CLAIM, b"")  # Keeps smdebug itself out.
    except OSError as error:
        raise SMDebugRuntimeError(
            f"Cannot write to out_dir {store.root}: {error.strerror}. Choose a folder that this "
            "user may write to (in a config: LocalPath)."
        ) from None
    store.remove(layout.END_MARKER)
    return attempt


def end_attempt(store: LocalStore, attempt: Attempt, num_workers: int) -> None:
    """Record the attempt's end and, if it is the last worker to end, the job's."""
    attempt.end_us = now_us()
    store.remove(layout.CLAIM)
    try:
        store.put(layout.attempt_file(attempt.number, attempt.worker), attempt.encode())
    finally:  # The marker is empty, so it may fit on a disk that is full.
        latest = {a.worker: a for a in read_attempts(store) if a.number >= attempt.number}
        latest[attempt.worker] = attempt
        if sum(a.end_us is not None for a in latest.values()) >= num_workers:
            store.put(layout.END_MARKER, b"")


def read_format_version(store: LocalStore) -> int:
    """The version in the run's own file; 0 for a run that smdebug wrote."""
    try:
        return int(json.loads(store.read(layout.RUN_FILE))["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0


def _in_use(store: LocalStore, pid: int | None) -> SMDebugRuntimeError:
    owner, fix = "another process", "wait for that job to end"
    if pid == os.getpid():
        owner, fix = "another hook in this process", "close that hook and pass resume=True"
    elif pid is not None:
        owner = f"process {pid}"
    return SMDebugRuntimeError(
        f"out_dir {store.root} is being written by {owner}. Choose a new folder, or {fix}."
    )


def _continue_counting(store: LocalStore, attempt: Attempt, earlier: list[Attempt]) -> None:
    """Count on from the last step that left a trace, which a killed job may not have noted."""
    if earlier:
        attempt.next_step = earlier[-1].next_step
        attempt.next_mode_steps = dict(earlier[-1].next_mode_steps)
    for at in sorted(_steps_from(store, attempt.next_step), key=lambda at: at.step):
        attempt.next_step = at.step + 1
        attempt.next_mode_steps[at.mode.name] = at.mode_step + 1
    begun = [int(name) + 1 for name in store.list(layout.EVENTS) if name.isdecimal()]
    attempt.first_step = attempt.next_step = max([attempt.next_step, *begun])


def _steps_from(store: LocalStore, first: int) -> list[StepId]:
    found = []
    for folder in store.list(layout.INDEX):
        for name in store.list(f"{layout.INDEX}/{folder}"):
            parsed = layout.parse_index_name(name)
            if parsed and parsed[0] >= first:
                try:
                    data = store.read(f"{layout.INDEX}/{folder}/{name}")
                    found.append(StepIndex.decode(data, parsed[0]).at)
                except (OSError, DamagedRecord):
                    found.append(StepId(parsed[0], ModeKeys.GLOBAL, parsed[0]))
    for block in SeriesReader(store, on_damage=lambda key, why: None).new_blocks():
        for row in block.rows[block.rows["step"] >= first]:
            found.append(StepId(int(row["step"]), ModeKeys(row["mode"]), int(row["mode_step"])))
    return found
