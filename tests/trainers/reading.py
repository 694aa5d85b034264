"""Reading back what a callback has recorded."""

import time

import torch

from smdebug_lite import modes
from smdebug_lite.storage.stop_request import request_stop
from smdebug_lite.storage.store import LocalStore


def column(trial, name, table="steps"):
    """A column of the vitals, by training step."""
    vitals = trial.vitals(table)
    assert len(set(vitals.steps)) == len(vitals)
    return dict(zip(vitals.steps.tolist(), vitals[name].tolist(), strict=True))


def scalar(trial, name, mode=modes.TRAIN):
    """A scalar's values, by the steps of a mode."""
    tensor = trial.tensor(f"scalar/{name}")
    return {step: tensor.value(step, mode).item() for step in tensor.steps(mode)}


def same_weights(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def is_bare(model):
    """Whether none of its modules has a hook."""
    return not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def wait_for_stop_request(hook, fault=False):
    """Ask the job to stop, as `job.stop()` or a rule does, and wait until it has heard."""
    request_stop(LocalStore(hook.out_dir), "A test asks.", fault)
    deadline = time.monotonic() + 60
    while not hook._session.stop.requested:
        assert time.monotonic() < deadline
        time.sleep(0.02)
