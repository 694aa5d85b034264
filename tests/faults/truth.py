"""What a job tells of itself, and the check of a run against that."""

import json
import os
import zlib

import numpy as np

from smdebug_lite.storage import layout
from smdebug_lite.storage.store import LocalStore
from smdebug_lite.storage.summary import parse_summary
from smdebug_lite.trials import create_trial
from smdebug_lite.trials.verifying import verify


def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def digest(array):
    return zlib.crc32(np.ascontiguousarray(array))


def steps_of(*jobs):
    """The digest of each tensor, by global step, as the jobs took it from their own variables."""
    return {step: tensors for job in jobs for step, tensors in job.said("tensors")}


def assert_sound(run):
    """No file is damaged, and no summary lists a step that is not there."""
    verdict = verify(LocalStore(str(run)), lambda done, total: None)
    assert not verdict.damaged and not verdict.foreign
    for path in run.glob("summary/*"):
        _, worker = layout.parse_summary_name(path.name)
        summary = parse_summary(path.read_bytes())
        steps = [row.step + n * row.stride for row in summary.rows for n in range(row.count)]
        assert all((run / layout.index_file(s, worker)).exists() for s in steps + summary.files)


def read_whole(run, truth, unfinished=()):
    """The trial, whose every step has been compared. `unfinished` steps may lack tensors."""
    assert_sound(run)
    trial = create_trial(run)
    for step in trial.steps():
        names = set(trial.tensor_names(step=step))
        if step in unfinished and step not in truth:
            continue
        for name, expected in truth[step].items():
            if name in names or step not in unfinished:
                assert digest(trial.tensor(name).value(step)) == expected, (step, name)
    assert all(point.value == point.step for point in scalars(trial))
    return trial


def scalars(trial):
    """Each job saves its step's number as this scalar, once a step."""
    return trial.tensor("scalar/step").history() if trial.has_tensor("scalar/step") else []
