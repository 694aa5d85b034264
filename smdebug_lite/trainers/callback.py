"""What the callbacks share: their options, and a hook for each time that training runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from smdebug_lite.auto import watching
from smdebug_lite.auto.live_findings import Callback
from smdebug_lite.pytorch.trainers.steps import TrainerEvents, TrainerSteps


class BaseCallback(TrainerEvents):
    """Takes the arguments of `smdebug_lite.watch`, less the model.

    `hook` is the latest training's hook. Before the first, it is one that records nothing.
    """

    def __init__(
        self,
        out_dir: str | os.PathLike[str] | None = None,
        *,
        stop_on: Any = None,
        on_finding: Callback | None = None,
        on_vitals: Callback | None = None,
        **options: Any,
    ) -> None:
        self._out_dir, self._options = out_dir, options
        self._listening = stop_on, on_finding, on_vitals
        self._training = False
        # A wrong option raises now, and not once the data and the model have been loaded.
        self.hook: Any = self._watch(nn.Module(), out_dir, {**options, "dry_run": True})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": False}  # A hook's copy records nothing.

    def _begin(self, model: nn.Module, global_step: Callable[[], int]) -> None:
        """Training that has made steps already goes on in their run, if it is in the folder."""
        if not self._training:
            out_dir, options = self._out_dir, self._options
            if global_step() and options.get("resume", True):
                options = {**options, "resume": True}
                out_dir = out_dir if self.hook.dry_run else self.hook.out_dir
            self.hook, self._training = self._watch(model, out_dir, options), True
        self._tell(TrainerSteps.follow, global_step)

    def _end(self, error: BaseException | None = None) -> None:
        if self._training:
            self._training = False
            self.hook.__exit__(type(error), error, None)

    def _watch(self, model: nn.Module, out_dir: Any, options: dict[str, Any]) -> Any:
        caller = sys._getframe()
        return watching.begin(model, out_dir, *self._listening, options, caller, TrainerSteps)
