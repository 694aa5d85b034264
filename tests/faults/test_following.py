"""A reader beside live writers lists a step only once all of it can be read."""

import pytest

from smdebug_lite.exceptions import StepUnavailable, TensorUnavailableForStep
from smdebug_lite.storage import layout
from smdebug_lite.trials import create_trial
from tests.faults.size import LONG, MARK
from tests.faults.truth import digest, steps_of

pytestmark = MARK
STEPS = 500 if LONG else 60
NAMES = [f"{kind}Sequential_{n}.weight" for kind in ("", "gradient/") for n in (0, 2)]


@pytest.mark.parametrize("cap", [None, 4 << 20])
@pytest.mark.parametrize("workers", [1, 3])
def test_no_partial_step_is_seen(torch_jobs, tmp_path, count, warned, workers, cap):
    run, seen, removed = tmp_path / "disk/run", {}, 0
    options = {"how": "hook", "steps": STEPS, "include_workers": "all", "max_run_bytes": cap}
    jobs = {}
    for rank in range(workers):
        place = {"RANK": str(rank), "WORLD_SIZE": str(workers)}
        pace = {"seed": rank, "pause": 0.004 + 0.002 * rank}
        jobs[f"worker_{rank}"] = torch_jobs.start(tmp_path, "train", place, **options, **pace)
    trial, listed, running = create_trial(run, wait=120), set(), True
    while running:
        running = any(job.poll() is None for job in jobs.values())
        for step, worker in [(s, w) for s in trial.steps() if s not in listed for w in jobs]:
            listed.add(step)
            try:
                values = {name: trial.tensor(name).value(step, worker=worker) for name in NAMES}
                seen[step, worker] = {name: digest(value) for name, value in values.items()}
            except (StepUnavailable, TensorUnavailableForStep):
                # Removed for good, and not merely late: its writer has come further.
                assert cap and not (run / layout.index_file(step, worker)).exists()
                assert max(steps_of(jobs[worker])) > step
                removed += 1
    assert [job.wait() for job in jobs.values()] == [0] * workers and not warned
    truth = {worker: steps_of(job) for worker, job in jobs.items()}
    assert all(tensors == truth[worker][step] for (step, worker), tensors in seen.items())
    assert (STEPS - 1, "worker_0") in seen and (cap or len(seen) == STEPS * workers)
    count("a reader beside live writers", parts_read_whole=len(seen), found_removed=removed)
