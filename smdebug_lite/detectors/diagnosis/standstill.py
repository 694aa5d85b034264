"""A job that has come to a halt: which worker hangs or is gone, and which only wait for it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from smdebug_lite.core.vitals import Incident
from smdebug_lite.detectors.diagnosis.check import Check, Scope
from smdebug_lite.detectors.diagnosis.histories import History, Workers, is_passed_on, named
from smdebug_lite.detectors.diagnosis.incidents import finding_of, went_on
from smdebug_lite.detectors.findings import Finding

_STALL_ADVICE = "See in the stacks what it waits for: a lock, a data worker, or another rank."
_STACKS = " Every thread's stack is in incidents/."
# A wait for data is filed under the step before. Keras' step function is "unknown".
_PHASES = ("forward", "backward", "optimizer", "data", "unknown")
# The first rank often saves or evaluates alone. That gets as long as NCCL's default time limit.
_FIRST_RANK_SECONDS = 600


class _Report(NamedTuple):
    history: History
    incident: Incident


def _stall(first: History) -> Finding | None:
    workers = first.workers
    stalls = [
        _Report(c, incident) for c in workers.histories for incident in c.incidents_of("stall")
    ]
    standing = _standing(workers)
    if standing and (death := _death(workers)):
        return _waiting(standing, str(death.worker))
    if standing and (found := _hang(workers, standing)):
        return found
    own = [s for s in stalls if not (is_passed_on(s.incident) or s.incident.evidence.get("at_end"))]
    for history, incident in sorted(own, key=lambda stall: stall.incident.step):
        over = went_on(history, incident)
        # A long pause between steps may be a checkpoint, or the script's work after training.
        if incident.evidence.get("between_steps") and (over or not _was_cut_off(history)):
            continue
        if over or len(workers.latest) == 1 or workers.is_settled(incident):
            more = " It went on later." * over + _STACKS
            return finding_of(history, "Stall", incident, _STALL_ADVICE, more)
    return None


def _standing(workers: Workers) -> list[_Report]:
    """The latest stall of each worker that has made no step since."""
    latest = (_Report(c, i) for c in workers.latest for i in _of_this_start(c, "stall")[-1:])
    standing = [s for s in latest if not went_on(*s) and not _closed_calmly(s.history)]
    # A pause that the job's end cut short was a hang only if a rank gave up waiting in it.
    waited = (s.history for s in standing if is_passed_on(s.incident))
    gave_up = any(_lost_its_peer(error) for history in waited for error in _fatal_errors(history))
    return [stall for stall in standing if gave_up or not stall.incident.evidence.get("at_end")]


def _hang(workers: Workers, standing: list[_Report]) -> Finding | None:
    began = min(standing, key=lambda stall: stall.incident.time_us).incident
    stalled = {stall.history.worker for stall in standing}
    silent = [history for history in workers.latest if history.worker not in stalled]
    own = [stall for stall in standing if not is_passed_on(stall.incident)]
    if silent and not workers.is_settled(began):
        return None
    # Silence says nothing if those workers have been ended, or are most of the job.
    if any(map(_is_gone, silent)) or (own and len(silent) >= len(standing)):
        silent = []
    if silent:
        history, between_steps = silent[0], True
        message = (
            f"{named(silent)} went silent, with no stall of its own to report: it is frozen, "
            "holds Python's lock, has lost its host, or works alone."
        )
        advice = "Look at that process from outside, as with `py-spy dump`, and at its host's log."
        finding = history.issue("Stall", began.step, None, message, advice)
    elif own:
        history, incident = _odd_one(own)
        between_steps = bool(incident.evidence.get("between_steps"))
        finding = finding_of(history, "Stall", incident, _STALL_ADVICE, _STACKS)
        finding = replace(finding, message=f"{history.worker} hangs. {finding.message}")
    elif len(standing) == len(workers.latest):
        history, incident = _odd_one(standing)
        advice = "Compare the stacks: all ranks must call the same collectives, in the same order."
        more = f" All {len(standing)} workers wait for each other."
        if history.attempt and history.attempt.world_size > len(standing):
            more, advice = " It may wait for a rank that is not recorded here.", _STALL_ADVICE
        return finding_of(history, "Stall", incident, advice, more + _STACKS)
    else:
        return None
    waiting = [stall for stall in standing if stall.history is not history]
    witnessed = any(not stall.incident.evidence.get("between_steps") for stall in waiting)
    alone = between_steps and history is workers.latest[0]
    if not witnessed or (alone and not workers.is_settled(began, _FIRST_RANK_SECONDS)):
        return None
    return replace(finding, consequences=(_waiting(waiting, history.worker),))


def _odd_one(stalls: list[_Report]) -> _Report:
    """On a GPU a wait may show anywhere, but at the same place on all that wait, and further on."""
    places = Counter((incident.phase, incident.where) for _, incident in stalls)

    def order(stall: _Report) -> tuple[int, ...]:
        phase, step = stall.incident.phase, stall.incident.step
        progress = _PHASES.index(phase if phase in _PHASES else "data")
        return places[phase, stall.incident.where], step, progress

    return min(stalls, key=order)


def _waiting(stalls: list[_Report], cause: str) -> Finding:
    history, incident = stalls[0]
    message = f"{named(stall.history for stall in stalls)} had to wait for {cause}."
    names = [stall.history.worker for stall in stalls[:20]]
    return history.issue("Stall", incident.step, incident.phase, message, "", workers=names)


def _worker_died(first: History) -> Finding | None:
    if found := _death(first.workers):
        return found
    for then in first.workers.earlier_starts():
        if found := _death(then):
            return replace(found, message=f"{found.message} The job was started again.")
    return None


def _death(workers: Workers) -> Finding | None:
    standing = _standing(workers)
    if len(workers.latest) < 2 or _hangs_itself(workers, standing):
        return None
    crashes = [_Report(c, i) for c in workers.latest for i in _fatal_errors(c)[-1:]]
    if not all(workers.is_settled(crash.incident) for crash in crashes):
        return None
    raised = [crash for crash in crashes if not _lost_its_peer(crash.incident)]
    # A pause between steps may be the script's work after training, when the others have left.
    hit = [crash for crash in crashes if _lost_its_peer(crash.incident)]
    hit += [stall for stall in standing if not stall.incident.evidence.get("between_steps")]
    reported = {report.history.worker for report in (*crashes, *standing)}
    rest = [history for history in workers.latest if history.worker not in reported]
    if raised and (hit or any(_is_gone(c) and not _closed_calmly(c) for c in rest)):
        history, incident = min(raised, key=lambda crash: crash.incident.time_us)
        advice = "Read that rank's traceback. The other ranks' errors only follow from it."
        message = f"{history.worker} raised {incident.evidence.get('error')} and ended."
        causes, finding = [history], finding_of(history, "WorkerDied", incident, advice)
        finding = replace(finding, message=message)
    elif not raised and (hit or any(map(_signal, rest))) and (causes := _missing(rest, hit)):
        finding = _vanished(causes, hit)
    else:
        return None
    others = set(workers.latest) - set(causes)
    ended = [c for c in workers.latest if c in others and _is_gone(c) and not _closed_calmly(c)]
    if not ended:
        return finding
    message = f"{named(ended)} then failed, or got terminated."
    names = [other.worker for other in ended[:20]]
    after = ended[0].issue("WorkerDied", finding.step or 0, None, message, "", workers=names)
    return replace(finding, consequences=(after,))


def _hangs_itself(workers: Workers, standing: list[_Report]) -> bool:
    """Then the others' time limit ran out, and their ends are no news."""
    own = [stall for stall in standing if not is_passed_on(stall.incident)]
    return bool(own) and (len(standing) == len(workers.latest) or 2 * len(own) <= len(standing))


def _missing(rest: list[History], hit: list[_Report]) -> list[History]:
    """Of the workers that reported nothing, those whose end the others met with, by progress."""
    attempts = [
        (history, history.attempt) for history in rest if history.attempt and not _signal(history)
    ]
    # A process on another machine cannot be looked for. A broken connection tells of its end.
    broken = any(report.incident.kind != "stall" for report in hit)
    killed = [
        history
        for history, attempt in attempts
        if attempt.end_us is None
        and (_is_gone(history) or (broken and attempt.is_running() is None))
    ]
    needed = [report.incident for report in hit if _lost_its_peer(report.incident)]
    needed_us = max((incident.time_us for incident in needed), default=0)
    left = [history for history, attempt in attempts if 0 < (attempt.end_us or 0) < needed_us]
    return sorted(killed or left, key=_next_step)


def _next_step(history: History) -> int:
    return int(history.all_steps.steps[-1]) + 1 if len(history.all_steps) else 0


def _vanished(missing: list[History], hit: list[_Report]) -> Finding:
    history, *others = missing
    assert history.attempt
    step = min((report.incident.step for report in hit), default=_next_step(history))
    host = f", process {history.attempt.pid} on {history.attempt.host or 'its host'},"
    if history.attempt.end_us is None:
        message = f"{history.worker}{host} is gone, and did not close its recording."
        advice = "Look in that host's log (dmesg) for the OOM killer, a segfault or a lost GPU."
    else:
        message = f"{history.worker}{host} ended while the others still needed it."
        advice = (
            "Give every rank the same number of batches, or use DDP's join(); exit on all alike."
        )
    if others:
        message += f" The same holds for {named(others)}, so any of them may have been the first."
    names = [other.worker for other in missing[:20]]
    return history.issue("WorkerDied", step, None, message, advice, workers=names)


def _of_this_start(history: History, kind: str) -> list[Incident]:
    since_us = history.attempt.start_us if history.attempt else 0
    return [i for i in history.incidents if i.kind == kind and i.time_us >= since_us]


def _fatal_errors(history: History) -> list[Incident]:
    errors = (*_of_this_start(history, "out_of_memory"), *_of_this_start(history, "crash"))
    return [error for error in errors if error.kind == "crash" or error.evidence.get("fatal")]


def _lost_its_peer(incident: Incident) -> bool:
    """torch.distributed's own errors are named like DistBackendError."""
    return is_passed_on(incident) or str(incident.evidence.get("error")).startswith("Dist")


def _signal(history: History) -> str:
    return history.attempt.signal if history.attempt else ""


def _is_gone(history: History) -> bool:
    """The first worker gives its verdict as it closes, when the others may still be running."""
    running = history.attempt.is_running() if history.attempt else None
    return history.ended if running is None else not running


def _closed_calmly(history: History) -> bool:
    attempt = history.attempt
    return bool(attempt and attempt.end_us and not (_signal(history) or _fatal_errors(history)))


def _was_cut_off(history: History) -> bool:
    """Whether the job is over, and did not come to its own end."""
    return history.ended and history.attempt is not None and not _closed_calmly(history)


STALL = Check("Stall", "The job stood still.", _stall, scope=Scope.JOB)
WORKER_DIED = Check(
    "WorkerDied", "One worker ended, and took the job with it.", _worker_died, scope=Scope.ACROSS
)
