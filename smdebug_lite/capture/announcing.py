"""What a hook says as it starts and as it ends."""

from __future__ import annotations

from smdebug_lite.capture.destination import Destination
from smdebug_lite.capture.recorder import Recorder
from smdebug_lite.core.log import logger
from smdebug_lite.core.version import too_old
from smdebug_lite.profiler.session import Profiler
from smdebug_lite.storage.attempts import Attempt


def start(attempt: Attempt, to: Destination, profiler: Profiler, always_profiles: bool) -> None:
    """Say where the run goes."""
    resumed = f", from step {attempt.first_step}" if attempt.first_step else ""
    profiles = profiler.output_dir if profiler.enabled else None
    where = "" if profiles == to.folder else f" to {profiles}"
    profiling = f", and profiling{where}" if profiles and not always_profiles else ""
    logger.info("Recording to %s%s%s", to.out_dir, resumed, profiling)
    if old := too_old(attempt.versions):
        logger.warning(
            "This is not tested with %s. Saving values from inside the model may change how the "
            "job rounds or draws random numbers.",
            " or ".join(old),
        )


def end(recorder: Recorder, out_dir: str, saw_step: bool, profiled: bool, advice: str) -> None:
    """Say what was saved and lost. `advice` is for a job of which no step was seen."""
    steps, scalars = recorder.writer.steps_written, recorder.writer.scalars_written
    saved = f"Saved {steps} step{'s' * (steps != 1)}"
    saved += f" and {scalars} scalar{'s' * (scalars != 1)}" if scalars else ""
    if lost := recorder.faults.summary():
        logger.warning("%s to %s. Problems: %s.", saved, out_dir, lost)
    elif not (steps or scalars or recorder.follower or (profiled and saw_step)):
        none_due = "None was due and held a tensor of a collection that is on."
        why = none_due if saw_step else f"No step was seen. {advice}"
        logger.warning("%s to %s. %s", saved, out_dir, why)
    elif not recorder.attempt.rank:
        logger.info("%s to %s", saved, out_dir)
