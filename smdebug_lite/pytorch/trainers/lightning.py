"""The events of Lightning's `Trainer`, under either of its import names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from torch import Tensor

from smdebug_lite.core.faults import guarded, guarded_for_user
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.patches import Patch
from smdebug_lite.core.vitals import numbered
from smdebug_lite.pytorch.trainers.steps import TrainerEvents, TrainerSteps


class LightningEvents(TrainerEvents):
    """It begins after the sanity check, and after a checkpoint has been restored."""

    @guarded_for_user  # A folder that is taken is the script's to hear of.
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._logged: dict[str, Any] = {}
        self._step_before, self._updated = trainer.global_step, False
        self._begin(pl_module, lambda: trainer.global_step)

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._save_logged(trainer, ModeKeys.TRAIN)

    @guarded
    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: Any, **more: Any) -> None:
        if self._updated:  # The module's own on_train_batch_end runs after ours, and may log.
            self._save_logged(trainer, ModeKeys.TRAIN)
        self._step_before = trainer.global_step

    @guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any, **more: Any) -> None:
        counted = trainer.global_step != self._step_before
        self._updated = counted or not pl_module.automatic_optimization
        if self._updated:
            self._tell(TrainerSteps.end_update)
            self._save_logged(trainer, ModeKeys.TRAIN)
            if self._tell(TrainerSteps.should_stop):
                trainer.should_stop = True

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._save_logged(trainer, ModeKeys.TRAIN)

    @guarded
    def on_validation_batch_start(self, *batch: Any, **more: Any) -> None:
        self._tell(TrainerSteps.expect_evaluation, True)

    @guarded
    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        returned = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._tell(TrainerSteps.end_evaluation, numbered(dataloader_idx), returned)
        self._tell(TrainerSteps.expect_training)
        self._save_logged(trainer, ModeKeys.EVAL)

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_logged(trainer, ModeKeys.EVAL)

    @guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._save_logged(trainer, ModeKeys.TRAIN)

    @guarded
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()  # The progress bar is gone by now, so the verdict gets lines of its own.

    @guarded
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def _save_logged(self, trainer: Any, mode: ModeKeys) -> None:
        self._save_metrics(self._newly_logged(trainer), mode)

    def _newly_logged(self, trainer: Any) -> Iterator[tuple[str, Any]]:
        """Lazy, so that it runs only for a hook that records, which contains any failure.

        Reading `logged_metrics` computes any epoch's metric that is pending, perhaps by a
        collective. So it is never read at an epoch's end before Lightning has, nor on an exception.
        """
        earlier, self._logged = self._logged, dict(trainer.logged_metrics)
        for name, value in self._logged.items():
            if not _is_same(value, earlier.get(name)):
                yield name, value


def join_trainers(hook: Any, package: Any) -> Patch:
    """Have each `fit` of this Lightning tell this hook what it would tell a callback."""
    kind = type("Events", (LightningEvents, package.Callback), {})

    def telling(run_stage: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(run_stage)
        def tell(trainer: Any) -> Any:
            has_own = any(isinstance(each, TrainerEvents) for each in trainer.callbacks)
            if has_own or trainer.state.fn != "fit":
                return run_stage(trainer)
            trainer.callbacks.insert(0, added := kind(hook))
            try:
                return run_stage(trainer)
            finally:
                trainer.callbacks[:] = [each for each in trainer.callbacks if each is not added]
                hook._faults.attempt(added._end)

        return tell

    return Patch(package.Trainer, "_run_stage", telling)


def _is_same(value: Any, earlier: Any) -> bool:
    """Lightning keeps handing out a logged tensor, each time as a new view of the same memory."""
    if type(value) is Tensor and type(earlier) is Tensor:
        return value.data_ptr() == earlier.data_ptr()
    return value is earlier
