"""Checks of a hook's settings, and its place among the workers of a job."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass

from smdebug_lite.core import environment
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.collection_manager import CollectionManager
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.log import logger
from smdebug_lite.core.values import closest
from smdebug_lite.exceptions import (
    InvalidCollectionConfiguration,
    SMDebugRuntimeError,
    SMDebugValueError,
)
from smdebug_lite.storage.launch import Launch


@dataclass(frozen=True)
class Worker:
    """This process among those of its job."""

    rank: int = 0
    world_size: int = 1

    @property
    def name(self) -> str:
        """As it appears in file names."""
        return f"worker_{self.rank}"

    @property
    def launch(self) -> Launch:
        """How it was started."""
        return Launch.of_this_process(self.rank, self.world_size)

    @classmethod
    def from_environment(cls) -> Worker:
        """From the variables that torchrun and similar launchers set."""
        rank, size = (os.environ.get(v, "") for v in (environment.RANK, environment.WORLD_SIZE))
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return cls(int(rank), int(size))
        return cls._from_tf_config()

    @classmethod
    def _from_tf_config(cls) -> Worker:
        """The chief comes first. An evaluator, or a parameter server's job, is in no lockstep."""
        try:
            config = json.loads(os.environ.get(environment.TF_CONFIG, ""))
            cluster, task = config["cluster"], config["task"]
            chiefs, workers = (len(cluster.get(job, ())) for job in ("chief", "worker"))
            rank = int(task.get("index", 0)) + {"chief": 0, "worker": chiefs}[task["type"]]
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return cls()
        known = "ps" not in cluster and 0 <= rank < chiefs + workers
        return cls(rank, chiefs + workers) if known else cls()


def checked_include_workers(value: object) -> str:
    """Either "one" or "all"."""
    choice = str(value).strip().lower()
    if choice not in ("one", "all"):
        raise SMDebugValueError(f"include_workers must be 'one' or 'all', not {value!r:.80}.")
    return choice


def check_writable(name: str, folder: str) -> None:
    """Raise unless `folder` can be written to, or made. Creates nothing."""
    nearest = folder
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise SMDebugRuntimeError(
            f"Cannot write to {name} {folder}: {nearest} is not a folder that this user may "
            "write to. Choose another folder."
        )


def is_out_of_reach(folder: str, worker: Worker) -> bool:
    """Whether a worker's host lacks the folder, which is no reason to end the job."""
    try:
        check_writable("out_dir", folder)
    except SMDebugRuntimeError:
        logger.warning("Rank %s records nothing: it cannot write to %s.", worker.rank, folder)
        return True
    return False


def check_collections(
    manager: CollectionManager, switched_on: Iterable[str] | None, filled: set[str], faults: Faults
) -> None:
    """Warn of a custom collection that would silently save nothing. None means that all are on.

    `filled` names those that `save_tensor` has written to, which need no pattern.
    """
    on = set(manager.collections if switched_on is None else switched_on)
    for name, collection in manager.collections.items():
        if name in manager.built_in or name in filled or name == CollectionKeys.SM_METRICS:
            continue
        if name in on and collection.is_empty():
            hint = closest(name, manager.built_in, limit=1)
            faults.warn_or_raise(f"collection {name}", InvalidCollectionConfiguration(name, hint))
        if name not in on and not collection.is_empty():
            faults.notice(
                f"collection {name}",
                f"Collection {name!r} is not saved, because it is not in include_collections.",
            )
