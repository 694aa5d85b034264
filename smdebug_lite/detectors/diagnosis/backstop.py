"""A value in the vitals that is not finite, where the recorder has traced none."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from smdebug_lite.core.vitals import SKIPS_IN_A_ROW
from smdebug_lite.detectors.diagnosis.check import first_window
from smdebug_lite.detectors.diagnosis.evaluations import evaluations, loss_on
from smdebug_lite.detectors.diagnosis.histories import History
from smdebug_lite.detectors.findings import Finding

_RULE = "NonFiniteOrigin"
# The recorder's own report follows within so many steps, and says more.
_HEAD_START = 8


def non_finite_in_vitals(first: History) -> Finding | None:
    """The earliest, on any worker."""
    found = [finding for history in first.workers.histories for finding in _in_training(history)]
    if not first.ended:
        latest = first.all_steps.steps.max(initial=0)
        found = [finding for finding in found if (finding.step or 0) < latest - _HEAD_START]
    return min([*found, *_in_evaluation(first)], key=lambda f: f.step or 0, default=None)


def _in_training(history: History) -> Iterator[Finding]:
    table, unknown = history.all_steps, "Look at that step's batch, and at the learning rate."
    skipped = table["skipped"] == 1
    bad_loss = (table["has_loss"] == 1) & ~np.isfinite(table["loss"]) & ~skipped
    for row in np.flatnonzero(bad_loss)[:1]:
        message = f"The loss is {table['loss'][row]}. Its origin was not traced."
        yield history.issue(_RULE, table.steps[row], "loss", message, unknown, phase="unknown")
    if (start := first_window(skipped, SKIPS_IN_A_ROW, SKIPS_IN_A_ROW)) is not None:
        message = (
            f"The loss scaler skipped {SKIPS_IN_A_ROW} or more updates in a row, as not finite."
        )
        advice = "No scale mends that. Look for sqrt, log or a division at 0, or use bfloat16."
        yield history.issue(
            _RULE, table.steps[start], "backward", message, advice, phase="backward"
        )
    samples = np.arange(len(history.vitals("parameters")))
    weights = history.layers_at("parameters", samples[-1:])
    if len(weights) and np.isinf(weights["weight_norm"]).any():
        weights = history.layers_at("parameters", samples)
        bad = np.isinf(weights["weight_norm"])
        bad &= (weights["trainable"] == 1) | ~bad[0]  # A frozen mask is infinite from the start.
        for row, place in np.argwhere(bad)[:1]:
            name = weights.layers[place]
            message = f"The norm of {name} is not finite at this sampled step."
            yield history.issue(_RULE, weights.steps[row], name, message, unknown, phase="state")


def _in_evaluation(history: History) -> Iterator[Finding]:
    for split, (steps, losses) in evaluations(history).items():
        if len(bad := np.flatnonzero(~np.isfinite(losses))):
            message = (
                f"{loss_on(split)} is {losses[bad[0]]}, in {len(bad)} of {len(steps)} evaluations."
            )
            advice = "Check the evaluation's data and its precision, and batch norm's statistics."
            evidence = {"phase": "evaluation", "split": split}
            yield history.issue(_RULE, steps[bad[0]], "evaluation", message, advice, **evidence)
