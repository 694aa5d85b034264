"""The findings in words: a headline, and a card for each issue."""

from __future__ import annotations

from collections.abc import Callable

from smdebug_lite.detectors.builtin import PROFILER_RULES, TENSOR_RULES
from smdebug_lite.detectors.detector import counted
from smdebug_lite.detectors.diagnosis.check import in_words
from smdebug_lite.detectors.diagnosis.rules import VITALS_RULES
from smdebug_lite.detectors.findings import Finding, Status
from smdebug_lite.report.reading import Reading
from smdebug_lite.report.rows import Block, Card, Column, Table, Verdict

_TITLES = {
    "GradientsNotCleared": "Gradients are never cleared",
    "Divergence": "The loss diverged",
    "NonFiniteOrigin": "A NaN or an infinity appeared",
    "ZeroLearningRate": "The learning rate is zero",
    "LossSpike": "The loss spiked",
    "DeadUnits": "A layer's units are dead",
    "SaturatedUnits": "A layer is saturated",
    "NoGradient": "Part of the model gets no gradient",
    "GradientsVanish": "Gradients vanish",
    "NotUpdated": "Part of the model is never updated",
    "LossNotMoving": "The model is not learning",
    "GrowingMemory": "Memory keeps growing",
    "OutOfMemory": "The job ran out of memory",
    "Stall": "The job stood still",
    "Overfitting": "The model overfits",
    "InputBound": "The job mostly waits for data",
    "SlowSteps": "Some steps are very slow",
    "Straggler": "One worker holds up the others",
    "ReplicaDrift": "The workers' copies of the model differ",
    "WorkerDied": "A worker died",
    "ExplodingTensor": "A tensor holds NaN or infinity",
    "VanishingGradient": "A gradient vanishes",
    "DeadRelu": "A layer's units are dead",
    "SaturatedActivation": "A layer is saturated",
    "WeightUpdateRatio": "Updates are too large or too small",
    "LossNotDecreasing": "The loss stopped falling",
    "Overfit": "The model overfits",
    "LowGPUUtilization": "A GPU is underused",
    "BatchSize": "The batch could be larger",
    "CPUBottleneck": "A GPU waits for the CPU",
    "IOBottleneck": "A GPU waits for the disk",
    "GPUMemoryIncrease": "GPU memory is growing",
    "LoadBalancing": "The GPUs are unevenly loaded",
    "StepOutlier": "Some steps are unusually slow",
    "MaxInitializationTime": "The job is slow to start",
    "Dataloader": "The loader's workers do not fit the machine",
}
_RESULTS = {
    Status.ISSUES_FOUND: "✕ Found issues",
    Status.ERROR: "✕ Failed",
    Status.NOT_ENOUGH_DATA: "○ Lacks data",
    Status.IN_PROGRESS: "○ Running",
    Status.NO_ISSUES_FOUND: "✓ Passed",
}
# A failure's own text may quote the user's data.
_FAILED = "The rule could not finish. `smdebug-lite check` says why."


def verdict(reading: Reading, draw: Callable[[Finding], list[Block]]) -> Verdict:
    """`draw` gives a finding's evidence."""
    issues = [finding for finding in reading.findings if finding.status is Status.ISSUES_FOUND]
    rest = [finding for finding in reading.findings if finding.status is not Status.ISSUES_FOUND]
    cards = [_card(reading, finding) for finding in issues]
    for card in cards:
        card.evidence = draw(card.finding)
    notes = [] if reading.watched and issues else _notes(reading, rest)
    flagged = [f.rule for f in reading.profiler_findings if f.status is Status.ISSUES_FOUND]
    if not issues and (others := ", ".join(flagged)):
        notes.append(f"Of AWS's profiler rules, {others} found something: see System, below.")
    crashes = [incident for incident in reading.trial.incidents() if incident.kind == "crash"]
    for crash in crashes[-1:]:
        where = f" It was at step {crash.step}" + (f", in {crash.where}." if crash.where else ".")
        notes.insert(0, f"{crash.message}{where}")
    checks: list[Block] = []
    if rest and not reading.watched:
        checks.append(rules_table("What else was checked" if issues else "What was checked", rest))
    statuses = {finding.status for finding in rest}
    if cards:
        return Verdict("bad", cards[0].title, notes, cards, checks)
    if crashes:
        return Verdict("bad", "The job crashed", notes, [], checks)
    if Status.ERROR in statuses:
        return Verdict("unknown", "Part of the run could not be checked", notes, [], checks)
    if Status.NO_ISSUES_FOUND not in statuses:
        return Verdict("unknown", "Too little was recorded to judge this run", notes, [], checks)
    so_far = "" if reading.source.ended else " so far"
    return Verdict("good", f"Nothing wrong was found{so_far}", notes, [], checks)


def rules_table(title: str, findings: list[Finding]) -> Table:
    """Each rule's result, what it looks for, and its answer. Folded unless one found issues."""
    rows = [
        (f.rule, _RESULTS[f.status], _summary(f.rule), f"{_message(f)} {_advice(f)}".strip())
        for f in findings
    ]
    columns = [Column("Rule"), Column("Result"), Column("Looks for"), Column("Answer")]
    fired = any(finding.status is Status.ISSUES_FOUND for finding in findings)
    return Table(title, columns, rows, _tally(findings), folded=not fired)


def _tally(findings: list[Finding]) -> str:
    words = {
        status: result[2:].lower().replace("lacks", "lacked") for status, result in _RESULTS.items()
    }
    counts = {status: sum(f.status is status for f in findings) for status in _RESULTS}
    parts = [f"{count} {words[status]}" for status, count in counts.items() if count]
    return f"Of {counted(len(findings), 'rule')}, {', '.join(parts)}."


def _notes(reading: Reading, rest: list[Finding]) -> list[str]:
    if reading.watched:
        said = (f"{_message(finding)} {_advice(finding)}".strip() for finding in rest)
        return [text.replace("Nothing wrong was found in", "The diagnosis covers") for text in said]
    judged = sum(finding.status is not Status.NOT_ENOUGH_DATA for finding in reading.findings)
    if judged:
        had = f"{judged} of {counted(len(reading.findings), 'rule')} had the data to judge it."
        return [f"{had} For a fuller diagnosis, run the script with `smdebug-lite run`."]
    return ["Run the script with `smdebug-lite run train.py`, and it records all that is needed."]


def _card(reading: Reading, finding: Finding) -> Card:
    at = reading.place(finding)
    place = [] if at is None else [f"step {at:,}"]
    place += [f"in {in_words(str(finding.where))}"] * bool(finding.where)
    several = max(len(reading.workers), len(reading.source.run.job.workers)) > 1
    place += [f"on {finding.worker}"] * bool(finding.worker and several)
    title = _TITLES.get(finding.rule) or _summary(finding.rule).rstrip(".") or finding.rule
    consequences = [_card(reading, consequence) for consequence in finding.consequences]
    return Card(finding, title, finding.message, at, place, consequences=consequences)


def _summary(rule: str) -> str:
    kinds = (*TENSOR_RULES, *PROFILER_RULES, *VITALS_RULES)
    return next((kind.summary() for kind in kinds if kind.__name__ == rule), "")


def _message(finding: Finding) -> str:
    return _FAILED if finding.status is Status.ERROR else finding.message


def _advice(finding: Finding) -> str:
    return "" if finding.status is Status.ERROR else finding.advice
