"""Finishing an upload by hand: of a spool that was left over, or of any local run."""

from __future__ import annotations

import os
from collections.abc import Callable

from smdebug_lite.exceptions import DamagedRecord, SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.index import StepIndex
from smdebug_lite.storage.s3 import spool as spools
from smdebug_lite.storage.s3.hold import flush, start_uploader
from smdebug_lite.storage.s3.store import S3Store
from smdebug_lite.storage.s3.upload import Step, Upload, taken
from smdebug_lite.storage.s3.withholding import public_index
from smdebug_lite.storage.store import LocalStore

# Hears how many bytes have been sent, and of about how many.
OnProgress = Callable[[int, int], None]


def sync_spool(spool: spools.Spool, batches: bool, on_progress: OnProgress) -> int:
    """Send what a spool holds. Returns the number of steps whose batches stay behind."""
    address, total, uploader = spool.address, spool.size(), None
    with spool.locked():
        if waiting := spool.run.exists(""):
            holder = spool.enter(spools.HOLDERS, os.getpid())
            uploader = start_uploader(spool)
    if waiting and (problem := flush(spool, lambda sent: on_progress(sent, total), holder)):
        if uploader is not None and not spool.has(spools.HOLDERS):
            uploader.terminate()
            uploader.wait()
        raise SMDebugRuntimeError(f"{problem} The files stay in {spool.run.root}.")
    if uploader is not None and not spool.has(spools.HOLDERS):
        uploader.wait()
    steps = _steps(spool.batches)
    if not batches:
        return len(steps)
    remote = S3Store(address)
    upload = Upload(spool.batches, remote, lambda nbytes: None)
    upload.batches = True
    for step in steps:
        if not _is_same_step(spool.batches, remote, step):
            raise SMDebugRuntimeError(
                f"{address} no longer holds the run that the batches in {spool.batches.root} "
                "belong to. Delete that folder."
            )
        upload.send_step(spool.batches, step)
        for key in (layout.index_file(*step), layout.event_file(*step)):
            spool.batches.remove(key)
    with spool.locked():
        if not spool.run.exists(""):
            spool.tidy_away()
    return 0


def sync_folder(local: LocalStore, address: str, batches: bool, on_progress: OnProgress) -> int:
    """Send a local run, but for the steps that are there. Returns as `sync_spool` does."""
    remote, sent, total = S3Store(address), 0, sum(size for _, size in local.walk())

    def count(nbytes: int) -> None:
        nonlocal sent
        sent += nbytes
        on_progress(sent, total)

    upload = Upload(local, remote, count)
    upload.batches = batches
    there = dict(remote.walk(layout.INDEX))
    steps = [step for step in _steps(local) if layout.index_file(*step) in there]
    if there and not (steps and _is_same_step(local, remote, steps[0])):
        raise taken(address)
    for key in (layout.index_file(*step) for step in steps):
        if there[key] == local.size(key):  # One whose batches were left out is shorter.
            upload.sent[key] = (there[key], 1), 0.0
    upload.send(everything=True)
    return len(upload.withheld)


def _steps(store: LocalStore) -> list[Step]:
    names = (key.rpartition("/")[2] for key, _ in store.walk(layout.INDEX))
    return sorted(filter(None, map(layout.parse_index_name, names)))


def _is_same_step(local: LocalStore, remote: S3Store, step: Step) -> bool:
    key = layout.index_file(*step)
    try:
        own = local.read(key)
        return remote.read(key) in (own, public_index(StepIndex.decode(own, step[0])).encode())
    except (OSError, DamagedRecord):
        return False
