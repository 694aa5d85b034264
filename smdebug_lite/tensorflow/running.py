"""Running one call of Keras' step function, and saving what is due of its steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from smdebug_lite.capture.plan import Plan
from smdebug_lite.capture.recorder import OpenStep
from smdebug_lite.core.collection import CollectionKeys as Keys
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.tensorflow import batch_loss, replicas, values
from smdebug_lite.tensorflow.executions import Execution, Piece, is_end_of_data, join_predictions
from smdebug_lite.tensorflow.functions import StepFunctions
from smdebug_lite.tensorflow.steps import TentativeSteps
from smdebug_lite.tensorflow.taps import BATCH_LOSS, Caught, Taps, may_want


class RunningSteps(TentativeSteps):
    """The call's first step has begun when any of these runs."""

    _batch = 0  # The current step's number in its epoch.

    def _run_several(self, running: StepFunctions, execution: Execution) -> Any:
        """Run the steps that are due alone, and those between them together."""
        results: list[Any] = []
        first_batch, done = self._batch, 0
        while done < execution.size:
            if done:
                self._batch = first_batch + done
                self._begin_tentative_step(True)
            alone = self._current is not None or not running.ready
            limit = 1 if alone else 1 + self._steps_until_due(execution.size - done - 1)
            try:
                piece = execution.take(limit)
                results.append(self._run(running, piece) if alone else piece(running.plain))
            except Exception as error:
                if not is_end_of_data(error):
                    raise
                self._count_cut_call(execution.done - done)
                if results and isinstance(error, StopIteration):
                    break
                raise
            ran = execution.done - done
            self._batch += ran - 1
            self._skip_steps(ran - 1)
            self._finish_step()
            if limit == execution.size:
                break
            done += ran
        return join_predictions(results) if running.verb == "predict" else results[-1]

    def _run_whole(self, running: StepFunctions, execution: Execution) -> Any:
        """Split, the call's collectives would no longer match those of the other workers.

        So its last step gets what was due on any of them, as far as that can be read afterwards.
        """
        wanted = self._plan_for_any_step(self.mode)
        running.do_without(wanted, "several workers run with steps_per_execution")
        plans = [self._current and self._current.plan, *self._plans_ahead(execution.size - 1)]
        self._discard_current()
        try:
            result = execution.whole()(running.plain)
        except Exception as error:
            if is_end_of_data(error):
                self._count_cut_call(execution.done)
            raise
        self._batch += execution.done - 1
        self._skip_steps(execution.done - 1)
        for plan in {id(plan): plan for plan in plans if plan and wanted.wishes}.values():
            if step := self._open_current():
                step.plan = plan
                self._save_outcome(running, step, result)
        return result

    def _count_cut_call(self, ran: int) -> None:
        """The data has ended after so many of a call's steps."""
        if not ran:
            self._take_step_back()
        self._skip_steps(ran - 1)

    def _run(self, running: StepFunctions, piece: Piece) -> Any:
        """Run one step, and save what is due."""
        running.prepare(piece, self._plan_for_any_step(self.mode), self._optimizers)
        step, model = self._current, running.model
        if step is None:
            return piece(running.plain)
        self._save_rates(step)
        self._save_all(running.rehearse(piece, step.plan))
        built = model.built
        wants_loss = running.verb != "predict" and step.plan.member(BATCH_LOSS, Keys.METRICS)
        totals = batch_loss.totals(model) if wants_loss and running.replicated else None
        caught: Caught = {}
        loss: Any = None
        if running.should_tap(step.plan):
            result, caught = running.run_tapped(piece, step.plan)
        elif wants_loss and totals is None and running.is_stock:
            result, loss = batch_loss.run(model, lambda: piece(running.plain))
        else:
            result = piece(running.plain)
        if totals is not None:
            loss = batch_loss.since(model, totals)
        if loss is not None:
            caught[BATCH_LOSS, Keys.METRICS] = loss if totals is None else np.float32(loss)
        running.report_failure(step.plan)
        if running.can_tap:
            self._check_gradients(step.plan, caught)
        if not built:
            self._forget_names()
        self._save_all(caught)
        self._save_outcome(running, step, result)
        return result

    def _save_outcome(self, running: StepFunctions, step: OpenStep, result: Any) -> None:
        self._save_variables(step)
        self._save("batch", Keys.METRICS, np.int64(self._batch))
        if running.verb != "predict":
            self._save_logs(result)

    @contextlib.contextmanager
    def _tapping(self, plan: Plan, batch: Any, layers: bool = True) -> Iterator[Taps]:
        model = self._fitted
        try:
            with self._new_taps(plan) as taps:
                with self._contained("the tensors inside a step"):
                    if may_want(plan):
                        taps.watch_layers(model, predictions=batch is not None, layers=layers)
                    if batch is not None:
                        self._watch_step(taps, batch)
                built = model.built
                yield taps
        finally:
            self._remove_taps()
        if not built or values.traced_graph() is not None:
            self._names = None  # The step may have built layers.

    def _watch_step(self, taps: Taps, batch: Any) -> None:
        if may_want(taps.plan):
            taps.note_batch(batch)
        if self.mode is ModeKeys.TRAIN and may_want(taps.plan, (Keys.GRADIENTS,)):
            for optimizer in self._optimizers():
                taps.watch_optimizer(optimizer)
        if self.mode is not ModeKeys.PREDICT and replicas.current() is None:
            taps.watch_loss(self._fitted)

    def _check_gradients(self, plan: Plan, caught: Caught) -> None:
        due = any(wish.name == Keys.GRADIENTS for wish in plan.wishes)
        if due and not any(kind == Keys.GRADIENTS for _, kind in caught):
            self._faults.notice(
                "no gradients",
                "No gradients were seen in train_step. If it uses an optimizer that is not an "
                "attribute of the model, pass that to hook.wrap_optimizer.",
            )

    def _save_logs(self, logs: Any, due_or_not: bool = False) -> dict[str, Any]:
        plan = self._plan_for_any_step(self.mode) if due_or_not else None
        flat = dict(_flat(logs))
        for name, value in flat.items():
            is_loss = name in ("loss", "val_loss")
            collection = Keys.LOSSES if is_loss else Keys.METRICS
            if plan is None:
                self._save(name, collection, value)
            elif (keep := plan.member(name, collection)) and (step := self._open_current()):
                self._hand_over(step, keep, value)
        return flat


def _flat(logs: Any) -> Iterator[tuple[str, Any]]:
    """As Keras shows them: a metric that returns a dict counts by that dict's keys."""
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None:
            yield str(name), value
