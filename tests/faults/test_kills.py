"""kill -9 while a job starts, trains, closes and resumes."""

import random
import signal
import time

import numpy as np
import pytest

from smdebug_lite.exceptions import SMDebugFileNotFoundError
from smdebug_lite.trials import create_trial
from tests.faults.size import MARK, seeds
from tests.faults.truth import read_whole, scalars, steps_of

pytestmark = MARK
# What the job has said when the wait for its kill begins, and the longest wait in seconds.
MOMENTS = {"start-up": ("starting", 0.02), "training": ("done", 0.1), "close": ("closing", 0.01)}


def kill(job, chance, moment):
    """False if the job had ended by then."""
    word, seconds = MOMENTS[moment]
    job.until_said(word, chance.randint(1, 20) if moment == "training" else 1)
    time.sleep(seconds * chance.random() ** 2)
    job.send(signal.SIGKILL)
    assert job.wait() in (0, -signal.SIGKILL), job.errors()
    return job.wait() != 0


def published(run):
    return {path: path.read_bytes() for path in run.glob("index/*/*.json")}


# Each run is killed four times: its first start and three resumed ones.
@pytest.mark.parametrize(
    ("how", "seed"),
    [("hook", seed) for seed in seeds(2, 30)] + [("watch", seed) for seed in seeds(1, 20)],
)
def test_a_killed_run_reads_whole_and_resumes(torch_jobs, tmp_path, count, how, seed):
    chance, run = random.Random(f"{how} {seed}"), tmp_path / "disk/run"
    jobs, truth, before, used = [], {}, {}, -1
    moments = chance.sample([*MOMENTS, "training"], 4)
    while True:
        moment = moments.pop() if moments else None
        steps = chance.randint(1, 20) if moment in ("close", None) else None
        job = torch_jobs.start(tmp_path, "train", how=how, steps=steps, seed=len(jobs), resume=True)
        jobs.append(job)
        if moment is None:
            assert job.wait() == 0, job.errors()
        elif kill(job, chance, moment):
            count("kill -9", kills=1, **{f"during {moment}": 1}, of_resumed_jobs=len(jobs) > 1)
        else:
            moments.append(moment)
        assert min(steps_of(job), default=np.inf) > used
        truth |= steps_of(job)
        try:
            create_trial(run)
        except SMDebugFileNotFoundError:
            assert not any(job.said("started") for job in jobs)
            continue
        trial, now = read_whole(run, truth), published(run)
        assert before.items() <= now.items()
        watched = trial.vitals().global_steps.tolist() if how == "watch" else []
        own = [step for step in trial.steps() if step > used]
        assert own == sorted(steps_of(job))[: len(own)]
        noted = [point.step for point in scalars(trial)]
        assert all(len(set(steps)) == len(steps) for steps in (watched, noted))
        before, used = now, max([used, *own, *watched, *noted])
        count("kill -9", steps_read_whole=len(own))
        if moment is None:
            break
    assert len(own) == steps and trial.loaded_all_steps and not trial.faults()
