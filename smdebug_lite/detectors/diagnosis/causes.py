"""Which finding explains which, and so which comes first."""

from __future__ import annotations

from dataclasses import replace

from smdebug_lite.detectors.diagnosis import (
    costs,
    incidents,
    losses,
    parameters,
    progress,
    replicas,
    standstill,
    stragglers,
    units,
)
from smdebug_lite.detectors.findings import Finding

_STARVED = {"GradientsVanish", "NoGradient", "NotUpdated", "LossNotMoving"}
_BLOCKED = {"DeadUnits", "SaturatedUnits", *_STARVED}

# Each check with the rules whose findings it explains. A cause stands before its consequences, and
# otherwise the graver before the lesser.
_EXPLAINS = {
    progress.GRADIENTS_NOT_CLEARED: {"Divergence", "LossSpike", "Overfitting", *_BLOCKED}
    - {"NoGradient", "NotUpdated"},
    losses.DIVERGENCE: {"NonFiniteOrigin", "LossSpike", "Overfitting", *_BLOCKED},
    incidents.NON_FINITE_ORIGIN: {"LossSpike", "ReplicaDrift", "WorkerDied", *_BLOCKED},
    progress.ZERO_LEARNING_RATE: {"NotUpdated", "LossNotMoving", "GradientsVanish", "ReplicaDrift"},
    replicas.REPLICA_DRIFT: {"LossNotMoving"},
    losses.LOSS_SPIKE: {"Overfitting", *_BLOCKED},
    units.DEAD_UNITS: {"Divergence", *_STARVED},
    units.SATURATED_UNITS: _STARVED,
    parameters.NO_GRADIENT: {"LossNotMoving"},
    parameters.VANISHING_GRADIENTS: {"NotUpdated", "LossNotMoving"},
    parameters.NOT_UPDATED: {"LossNotMoving"},
    progress.LOSS_NOT_MOVING: set(),
    costs.GROWING_MEMORY: {"OutOfMemory", "SlowSteps", "WorkerDied"},
    incidents.OUT_OF_MEMORY: {"WorkerDied"},
    standstill.WORKER_DIED: {"Stall"},
    standstill.STALL: {"SlowSteps"},
    progress.OVERFITTING: set(),
    stragglers.STRAGGLER: {"InputBound", "SlowSteps"},
    costs.INPUT_BOUND: {"SlowSteps"},
    costs.SLOW_STEPS: set(),
}
CHECKS = {check.name: check for check in _EXPLAINS}

# These happen at a step, and so explain nothing that began well before it.
_EVENTS = {"Divergence", "NonFiniteOrigin", "LossSpike"}
_SLACK_STEPS = 20


def fold(findings: list[Finding]) -> list[Finding]:
    """The root causes, each with its consequences. `findings` are in the order of `CHECKS`."""
    # A loss that only fell back to where it began, as units died, did not kill them.
    dead = any(finding.rule == "DeadUnits" for finding in findings)
    findings = sorted(findings, key=lambda finding: dead and _only_fell_back(finding))
    families: list[list[Finding]] = []
    for finding in findings:
        family = next((f for f in families if any(_explains(c, finding) for c in f)), None)
        if family is None:
            families.append([finding])
        else:
            family.append(finding)
    return [replace(root, consequences=(*root.consequences, *rest)) for root, *rest in families]


def _only_fell_back(finding: Finding) -> bool:
    numbers = finding.evidence
    return finding.rule == "Divergence" and numbers["peak_loss"] < 1.5 * numbers["first_loss"]


def _explains(cause: Finding, effect: Finding) -> bool:
    earlier = (effect.step or 0) < (cause.step or 0) - _SLACK_STEPS
    if cause.rule == "Straggler" and cause.worker != effect.worker:
        return False
    return effect.rule in _EXPLAINS[CHECKS[cause.rule]] and not (earlier and cause.rule in _EVENTS)
