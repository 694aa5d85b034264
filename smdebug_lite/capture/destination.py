"""Where a hook writes: the locations that it was given, and the local folders behind them."""

from __future__ import annotations

import os

from smdebug_lite.capture import settings
from smdebug_lite.core import environment
from smdebug_lite.core.faults import Faults
from smdebug_lite.core.values import to_bool, to_int
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.storage import layout
from smdebug_lite.storage.attempts import Attempt
from smdebug_lite.storage.cap import RunCap
from smdebug_lite.storage.exports import Exports
from smdebug_lite.storage.places import Places
from smdebug_lite.storage.run_folder import begin_attempt
from smdebug_lite.storage.store import LocalStore, is_remote, location


class Destination:
    """Checks its arguments and touches nothing, until `claim`.

    `folder` and `boards` are where `out_dir` and `tensorboard_dir` are written on this host.
    """

    def __init__(
        self, out_dir: object, export: object, tensorboard_dir: object, max_run_bytes: object
    ) -> None:
        self.out_dir = self.folder = location("out_dir", out_dir)
        inside = os.path.join(self.out_dir, layout.TENSORBOARD)
        self.tensorboard_dir = inside if to_bool("export_tensorboard", export) else None
        if tensorboard_dir is not None:  # Naming a folder turns the export on.
            self.tensorboard_dir = location("tensorboard_dir", tensorboard_dir)
        self.boards = self.tensorboard_dir
        self.places = Places()
        self._cap = max_run_bytes is not None and to_int("max_run_bytes", max_run_bytes, 1 << 20)
        if self._cap and is_remote(self.out_dir):
            raise SMDebugValueError(
                "max_run_bytes caps a local folder. For S3, give the bucket a lifecycle rule; "
                f"{environment.SPOOL_BYTES} caps what waits on this host."
            )

    def claim(
        self, worker: settings.Worker, resume: bool, optional: bool
    ) -> tuple[LocalStore, Attempt] | None:
        """Begin this worker's attempt. An `optional` one may lack the folder, and gets None."""
        try:
            store = self.places.store(self.out_dir, resume)
            self.folder = store.root
            if self.tensorboard_dir:
                self.boards = self.places.folder(self.tensorboard_dir)
                if not self.boards.startswith(self.folder):
                    settings.check_writable("tensorboard_dir", self.boards)
            if optional and settings.is_out_of_reach(self.folder, worker):
                return None
            alone = worker.world_size == 1
            return store, begin_attempt(store, worker.name, alone, resume, worker.launch)
        except BaseException:
            self.places.release(wait=False)
            raise

    def exports(self, worker: settings.Worker, faults: Faults) -> Exports:
        """TensorBoard, for the first worker, and the metrics file."""
        metrics_dir = os.environ.get(environment.METRICS_DIRECTORY)
        metrics_dir = os.path.abspath(metrics_dir) if metrics_dir else None
        return Exports(None if worker.rank else self.boards, metrics_dir, faults)

    def cap(self, store: LocalStore, attempt: Attempt, faults: Faults) -> RunCap | None:
        """What keeps the run under `max_run_bytes`, if that was given."""
        return RunCap(store, attempt, self._cap, faults) if self._cap else None
