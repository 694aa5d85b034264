"""Disks and clocks that fail: training is the same, and saved plus lost is what was due."""

import random
import re
import time
from collections import Counter

import pytest

from smdebug_lite.storage import layout
from tests.faults.forks import can_mount
from tests.faults.size import LONG, MARK, seeds
from tests.faults.truth import read_whole, scalars, steps_of

pytestmark = MARK
STEPS = 30
NAMES = {
    "full": "a full disk",
    "read-only": "a read-only folder",
    "deleted": "a deleted folder",
    "slow": "a disk 100 times too slow",
    "hung": "a disk that does not answer",
    "clock": "a clock that jumps",
}
# With an even seed the fault ends before the job does.
CASES = [(fault, "hook", seed) for fault in NAMES for seed in seeds(2, 6)]
CASES += [
    (fault, "watch", seed)
    for fault in (NAMES if LONG else ("full", "deleted"))
    for seed in seeds(1, 4)
    if fault != "hung" or not seed % 2  # The profiler's own wait at the end takes 20 s.
]


@pytest.fixture(scope="module")
def true_weights(torch_jobs, tmp_path_factory):
    job = torch_jobs.run(tmp_path_factory.mktemp("bare"), "train", how="bare", steps=STEPS)
    return job.said("weights")


def reported(job):
    """The losses in the job's last warning."""
    (problems,) = re.findall(r"Problems: (.*)\.", job.errors()) or [""]
    return Counter({kind: int(n) for n, kind in re.findall(r"(\d+) ([^,]+)", problems)})


@pytest.mark.parametrize(("fault", "how", "seed"), CASES)
def test_a_fault_costs_only_what_is_reported(
    torch_jobs, shim, true_weights, tmp_path, count, fault, how, seed
):
    if fault in ("full", "read-only") and not can_mount():
        pytest.skip("needs `unshare --map-root-user --mount`")
    if fault in ("slow", "hung", "clock") and not shim:
        pytest.skip("needs a C compiler")
    chance, began = random.Random(f"{fault} {how} {seed}"), time.time()
    begins, ends = chance.randint(2, 8), STEPS if seed % 2 else chance.randint(22, 27)
    plan = {"fault": fault, "steps": STEPS, "begins": begins, "ends": ends, "seed": seed}
    job = torch_jobs.run(tmp_path, "suffer", how=how, **plan)
    assert job.said("weights") == true_weights

    run, lost = tmp_path / "run", reported(job)
    trial = read_whole(run, steps_of(job))
    saved = {"steps": len(trial.steps()), "scalars": len(scalars(trial))}
    for what, number in saved.items():
        gone = lost[f"{what} not written"] + lost[f"{what} deleted from the folder"]
        assert number + gone == STEPS, job.errors()
    if how == "watch":
        # Those of layers are counted too, and how many of them are due depends on the time.
        rows = lost["rows of vitals dropped"] + lost["rows of vitals deleted from the folder"]
        assert 0 <= STEPS - len(trial.vitals()) <= rows
    assert (saved["steps"] == STEPS) == (fault in ("slow", "clock")), job.errors()
    assert not {"internal errors", "tensors not saved"} & set(lost)
    assert set(range(ends, STEPS)) <= set(trial.steps())
    if ends < STEPS or fault not in ("read-only", "hung"):  # Else the warning is all there is.
        assert trial.faults() == lost
        assert all((run / name).exists() for name in (layout.END_MARKER, layout.RUN_FILE))
    assert trial.tensor_names(collection="weights")
    if fault == "deleted":
        assert list(run.glob("summary/*"))
    if fault == "slow":
        assert job.said("slowed")[0] >= STEPS - begins and not lost
    if fault == "clock":
        assert abs(job.said("now")[0] - job.said("offset")[0] - began) < 1000 and not lost
        times = [point.timestamp for point in scalars(trial)]
        assert times == sorted(times) and began - 1 < times[0] < times[-1] < time.time() + 1
    count(NAMES[fault], jobs=1, steps_due=STEPS, saved=saved["steps"])
    count(NAMES[fault], reported_lost=sum(n for k, n in lost.items() if k.startswith("steps ")))
