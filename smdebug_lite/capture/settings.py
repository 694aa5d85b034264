"""Checks of a hook's settings, and its place among the workers of a job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from smdebug_lite.core import environment
from smdebug_lite.core.collection import CollectionKeys
from smdebug_lite.core.collection_manager import CollectionManager
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.values import closest
from smdebug_lite.exceptions import (
    InvalidCollectionConfiguration,
    SMDebugRuntimeError,
    SMDebugValueError,
)
from smdebug_lite.storage import layout
from smdebug_lite.storage.store import local_path


@dataclass(frozen=True)
class Worker:
    """This process among those of its job."""

    rank: int = 0
    world_size: int = 1

    @property
    def name(self) -> str:
        """As it appears in file names."""
        return f"worker_{self.rank}"

    @classmethod
    def from_environment(cls) -> Worker:
        """From the variables that torchrun and similar launchers set."""
        rank, size = (os.environ.get(v, "") for v in (environment.RANK, environment.WORLD_SIZE))
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return cls(int(rank), int(size))
        return cls()


def checked_include_workers(value: object) -> str:
    """Either "one" or "all"."""
    choice = str(value).strip().lower()
    if choice not in ("one", "all"):
        raise SMDebugValueError(f"include_workers must be 'one' or 'all', not {value!r:.80}.")
    return choice


def tensorboard_folder(out_dir: str, export: bool, tensorboard_dir: object) -> str | None:
    """Where TensorBoard's files go, if anywhere. Naming a folder turns the export on."""
    if tensorboard_dir is not None:
        return local_path("tensorboard_dir", tensorboard_dir)
    return os.path.join(out_dir, layout.TENSORBOARD) if export else None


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


def check_collections(
    manager: CollectionManager, switched_on: Iterable[str] | None, filled: set[str], faults: Faults
) -> None:
    """Catch a custom collection that would silently save nothing. None means that all are on.

    `filled` names those that `save_tensor` has written to, which need no pattern.
    """
    on = set(manager.collections if switched_on is None else switched_on)
    for name, collection in manager.collections.items():
        if name in manager.built_in or name in filled or name == CollectionKeys.SM_METRICS:
            continue
        if name in on and collection.is_empty():
            raise InvalidCollectionConfiguration(name, closest(name, manager.built_in, limit=1))
        if name not in on and not collection.is_empty():
            faults.notice(
                f"collection {name}",
                f"Collection {name!r} is not saved, because it is not in include_collections.",
            )
