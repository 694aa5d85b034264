"""Taking a run folder for writing, without ever overwriting a run, and giving it back."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import platform
import time

from smdebug_lite.core.clock import now_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.core.version import FORMAT_VERSION
from smdebug_lite.core.vitals import STEPS
from smdebug_lite.exceptions import DamagedRecord, SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import (
    Attempt,
    Launch,
    attempt_names,
    machine,
    process_birth,
    read_attempt,
    read_attempts,
)
from smdebug_lite.storage.index import StepIndex, check_format
from smdebug_lite.storage.series import SeriesReader
from smdebug_lite.storage.store import LocalStore, Store
from smdebug_lite.storage.vitals import VitalsReader

_SIGNS_OF_USE = (layout.END_MARKER, layout.INDEX, layout.COLLECTIONS)
# How long another worker may take from making a small file to filling it.
_FILLING_SECONDS = 5.0
_UNKNOWN_LAUNCH = Launch()
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_BLOCK_BYTES = 4096


class FolderTaken(SMDebugRuntimeError):
    """The folder holds another job's run. `running` says that this job is still at work."""

    running = False


def begin_attempt(
    store: LocalStore, worker: str, alone: bool, resume: bool, launch: Launch = _UNKNOWN_LAUNCH
) -> Attempt:
    """Claim the folder for `worker`, and return an attempt that knows the step to begin with.

    `alone` says that no other worker of this job writes there.
    """
    attempt = plan_attempt(store, worker, alone, resume, launch)
    try:
        os.makedirs(store.path(layout.ATTEMPTS), exist_ok=True)
        try:
            # Of two processes that start at once, only one can create this file.
            _create_whole(store, layout.attempt_file(attempt.number, worker), attempt.encode())
        except FileExistsError:
            raise _in_use(store, None) from None
        _mark_as_run(store, alone)
    except OSError as error:
        raise SMDebugRuntimeError(
            f"Cannot write to out_dir {store.root}: {error.strerror}. Choose a folder that this "
            "user may write to (in a config: LocalPath)."
        ) from None
    store.remove(layout.END_MARKER)
    return attempt


def plan_attempt(
    store: LocalStore, worker: str, alone: bool, resume: bool, launch: Launch, count: bool = True
) -> Attempt:
    """The attempt that `worker` would begin, or FolderTaken. This only reads.

    The first worker to come decides, and the others follow its attempt. Without `count`, the step
    to begin with is not worked out.
    """
    attempt = Attempt(0, worker, machine(), os.getpid(), process_birth(os.getpid()), now_us())
    attempt.rank, attempt.world_size, attempt.host = launch.rank, launch.world_size, platform.node()
    attempt.job, attempt.launcher, attempt.restart = launch.job, launch.launcher, launch.restart
    attempt.scheduled = launch.scheduled
    if not alone and _follow_peer(store, attempt, launch):
        return attempt
    refusal = None
    try:
        _lead(store, attempt, alone, resume, launch, count)
    except FolderTaken as error:
        refusal = error
    # What was found meanwhile may be the work of a peer, whose attempt is then there by now.
    followed = not alone and _follow_peer(store, attempt, launch)
    if refusal and not followed:
        raise refusal
    return attempt


def note_attempt(store: LocalStore, attempt: Attempt) -> None:
    """Bring the attempt's file up to date, even on a full disk: it says what was lost."""
    key, data = layout.attempt_file(attempt.number, attempt.worker), attempt.encode()
    try:
        store.put(key, data)
    except OSError as error:
        if error.errno not in _NO_ROOM or len(data) > _BLOCK_BYTES:
            raise
        with open(store.path(key), "r+b", buffering=0) as file:  # It has its block already.
            file.write(data.ljust(store.size(key)))


def restore_attempt(store: LocalStore, attempt: Attempt) -> None:
    """Make the folder a run again, after it was deleted under the job."""
    _mark_as_run(store, attempt.world_size == 1)
    note_attempt(store, attempt)


def end_attempt(store: LocalStore, attempt: Attempt, num_workers: int) -> None:
    """Record the attempt's end and, if it is the last worker to end, the job's."""
    attempt.end_us = now_us()
    store.remove(layout.CLAIM)
    try:
        note_attempt(store, attempt)
    finally:  # The marker is empty, so it may fit on a disk that is full.
        latest = {worker: number for number, worker in attempt_names(store)}
        present = {worker for worker, number in latest.items() if number >= attempt.number}
        others = present.union(f"worker_{rank}" for rank in range(num_workers)) - {attempt.worker}
        keys = (layout.attempt_file(latest.get(worker, 0), worker) for worker in others)
        job = (read_attempt(store, key) for key in keys)
        if all(a and a.end_us is not None for a in job):  # One that starts late removes it again.
            store.put(layout.END_MARKER, b"")


def wait_until_filled(store: LocalStore, key: str) -> None:
    """Give the process that has just created a file the time to write it."""
    with contextlib.suppress(OSError):
        deadline = time.monotonic() + _FILLING_SECONDS
        while not store.size(key) and time.monotonic() < deadline:
            time.sleep(0.01)


def read_format_version(store: Store) -> int:
    """The version in the run's own file; 0 for a run that smdebug wrote."""
    try:
        return int(json.loads(store.read(layout.RUN_FILE))["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0


def _mark_as_run(store: LocalStore, alone: bool) -> None:
    if not store.exists(layout.RUN_FILE):
        content = json.dumps({"format_version": FORMAT_VERSION}).encode()
        with contextlib.suppress(FileExistsError):
            _create_whole(store, layout.RUN_FILE, content)
    if alone:
        store.put(layout.CLAIM, b"")  # Keeps smdebug itself out.


def _create_whole(store: LocalStore, key: str, data: bytes) -> None:
    """As `store.create`, but a kill leaves no empty file, where the file system has hard links."""
    draft = f"{key}.{os.urandom(4).hex()}{layout.GROWING}"
    try:
        store.create(draft, data)
        try:
            os.link(store.path(draft), store.path(key))
        except OSError:
            store.create(key, data)  # Raises FileExistsError in its turn.
    finally:
        store.remove(draft)


def _follow_peer(store: LocalStore, attempt: Attempt, launch: Launch) -> bool:
    """Begin where another worker of this start did, if there is one. It reads few files."""
    names = attempt_names(store)
    own = max((number for number, worker in names if worker == attempt.worker), default=-1)
    for number, worker in {n: worker for n, worker in names if n > own}.items():
        wait_until_filled(store, key := layout.attempt_file(number, worker))
        if (peer := read_attempt(store, key)) and launch.includes(peer):
            attempt.number = number
            _count_from(attempt, peer.first_step, peer.first_mode_steps)
            return True
    return False


def _lead(
    store: LocalStore, attempt: Attempt, alone: bool, resume: bool, launch: Launch, count: bool
) -> None:
    names, attempts = attempt_names(store), read_attempts(store)
    for other in attempts:
        # A peer may be slower to close the hook that came before this one.
        is_peer = not alone and other.worker != attempt.worker and launch.includes(other)
        if not is_peer and other.is_running():
            raise _in_use(store, other.pid)
    # Among several workers, an empty folder of attempts may be one that a peer has just made.
    signs = _SIGNS_OF_USE + (layout.ATTEMPTS,) * alone
    used = bool(names) or any(map(store.exists, signs))
    ended = store.exists(layout.END_MARKER)
    if used and not (resume or launch.restarts(attempts, ended) or launch.requeues(attempts)):
        raise FolderTaken(
            f"out_dir {store.name} already holds a run, which is never overwritten. Choose a new "
            'folder, or continue that run with resume=True (in a config: "resume": true in '
            "HookParameters)."
        )
    attempt.number = 1 + max((number for number, _ in names), default=-1)
    if (used or resume) and count:
        check_format(read_format_version(store))
        continue_counting(store, attempt, attempts)


def _in_use(store: LocalStore, pid: int | None) -> FolderTaken:
    owner, fix = "another process", "wait for that job to end"
    if pid == os.getpid():
        owner, fix = "another hook in this process", "close that hook and pass resume=True"
    elif pid is not None:
        owner = f"process {pid}"
    error = FolderTaken(
        f"out_dir {store.name} is being written by {owner}. Choose a new folder, or {fix}."
    )
    error.running = True
    return error


def continue_counting(store: Store, attempt: Attempt, attempts: list[Attempt]) -> None:
    """Count on from the last step that left a trace, which a killed job may not have noted."""
    last = max(attempts, key=lambda a: a.next_step, default=attempt)
    step, mode_steps = last.next_step, dict(last.next_mode_steps)
    found = _steps_from(store, step)
    if any(a.end_us is None for a in attempts if a.number == attempts[-1].number):
        found += _watched_from(store, step)
    for at in sorted(found, key=lambda at: at.step):
        step, mode_steps[at.mode.name] = at.step + 1, at.mode_step + 1
    step = max([step, *(int(n) + 1 for n in store.list(layout.EVENTS) if n.isdecimal())])
    _count_from(attempt, step, mode_steps)


def _count_from(attempt: Attempt, step: int, mode_steps: dict[str, int]) -> None:
    attempt.first_step = attempt.next_step = step
    attempt.first_mode_steps, attempt.next_mode_steps = dict(mode_steps), dict(mode_steps)


def _watched_from(store: Store, first: int) -> list[StepId]:
    blocks = VitalsReader(store, on_damage=lambda key, why: None).new_blocks()
    ends = (rows[-1] for _, table, rows in blocks if table.table == STEPS and len(rows))
    steps = (StepId(int(row["global_step"]), ModeKeys.TRAIN, int(row["step"])) for row in ends)
    return [at for at in steps if at.step >= first]


def _steps_from(store: Store, first: int) -> list[StepId]:
    found = []
    folders = filter(str.isdecimal, store.list(layout.INDEX))
    for folder in (name for name in folders if int(name) >= first // 1000):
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
