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
    attempts = read_attempts(store)
    earlier = [a for a in attempts if alone or a.worker == worker]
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
    if used or resume:
        check_format(read_format_version(store))
        _continue_counting(store, attempt, attempts)
    try:
        os.makedirs(store.path(layout.ATTEMPTS), exist_ok=True)
        try:
            # Of two processes that start at once, only one can create this file.
            store.create(layout.attempt_file(attempt.number, worker), attempt.encode())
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
        latest = {a.worker: a for a in read_attempts(store)}
        latest[attempt.worker] = attempt
        job = [latest.get(f"worker_{rank}") for rank in range(num_workers)]
        if all(a and a.end_us is not None for a in job):  # One that starts late removes it again.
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


def _continue_counting(store: LocalStore, attempt: Attempt, attempts: list[Attempt]) -> None:
    """Count on from the last step that left a trace, which a killed job may not have noted."""
    others = [a for a in attempts if a.worker != attempt.worker]
    resumed_with_us = [a for a in others if a.number == attempt.number > 0]
    peer = next(iter(resumed_with_us or [a for a in others if a.is_running()]), None)
    if peer:  # Another worker of this job was quicker, and may have written steps already.
        attempt.number = max(attempt.number, peer.number)
        step, mode_steps = peer.first_step, dict(peer.first_mode_steps)
    else:
        last = max(attempts, key=lambda a: a.next_step, default=attempt)
        step, mode_steps = last.next_step, dict(last.next_mode_steps)
        for at in sorted(_steps_from(store, step), key=lambda at: at.step):
            step, mode_steps[at.mode.name] = at.step + 1, at.mode_step + 1
        step = max([step, *(int(n) + 1 for n in store.list(layout.EVENTS) if n.isdecimal())])
    attempt.first_step = attempt.next_step = step
    attempt.first_mode_steps, attempt.next_mode_steps = mode_steps, dict(mode_steps)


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
