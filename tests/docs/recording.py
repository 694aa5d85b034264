"""Set-ups for the pages about recording a PyTorch job. Each is named after its page."""

import ast
import json
import math
import time
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from torch import nn

import smdebug_lite
import smdebug_lite.pytorch as smd
from smdebug_lite.trials import create_trial
from tests.docs import jobs, keras_pages
from tests.scripts import ROOT
from tests.trainers import classifier, language


def pytorch(page):
    job = jobs.Job()
    page.python("smd.Hook(", **job.names())
    with page["hook"]:
        job.train(1)
    trial = create_trial("runs/a")
    assert trial.tensor(jobs.LOSS).value(0) == job.losses[0]
    gradient = trial.tensor("gradient/Net_fc.weight").value(0)
    np.testing.assert_array_equal(gradient, job.model.fc.weight.grad)


def saving(page):
    page.python('"runs/a"')
    job = jobs.Job()
    with job.register(page["hook"]):
        job.train(101)
    assert create_trial("runs/a").tensor("Net_fc.weight").steps() == [0, 100]
    assert list(Path("runs/a/tensorboard").rglob("*tfevents*"))

    page.names["time"] = time
    ranged, listed, later, spaced, by_mode = values_of(page, "save_interval=10")
    assert saved_steps(ranged, 210) == list(range(100, 200, 10))
    assert saved_steps(listed, 501) == [0, 3, 7, 500]
    assert (saved_steps(later, 3), saved_steps(spaced, 3)) == ([], [0])
    assert saved_steps(by_mode, 3, smd.modes.EVAL) == [0, 1, 2]

    page.python("get_collection")
    job = jobs.Job(nn.Sequential(OrderedDict(fc=nn.Linear(4, 3), relu1=nn.ReLU())))
    job.register(page["hook"])
    (reductions,) = values_of(page, "ReductionConfig")
    page["hook"].get_collection("activations").reduction_config = reductions
    page.python("save_scalar", weights=np.eye(2))
    with page["hook"]:
        job.train(3)
    trial = create_trial("runs/b")
    assert trial.tensor(jobs.LOSS).steps() == [0, 1, 2]
    assert len(trial.tensor("relu1_output_0").reduction_values(0)) == 4
    assert trial.tensor("scalar/accuracy").value(0) == pytest.approx(0.93)
    assert trial.tensor("scalar/epoch").history()[0].timestamp == 1798190206.5
    np.testing.assert_array_equal(trial.tensor("attention").value(0), np.eye(2))


def values_of(page, marker):
    """Run a block that is a list of expressions, and return their values."""
    lines = ast.parse(page.take(marker).text).body
    return [eval(ast.unparse(line), page.names) for line in lines]


def saved_steps(schedule, count, mode=smd.modes.TRAIN):
    with smd.Hook(f"runs/{id(schedule)}", save_config=schedule) as hook:
        job = jobs.Job()
        job.register(hook).set_mode(mode)
        for _ in range(count):
            job.loss()
    return create_trial(hook.out_dir).steps(mode)


def watch(page):
    job = jobs.Job()
    page.python("a list of PyTorch models", **job.names())
    with smd.get_hook() as hook:
        job.train(3)
    page.names.update(create_trial=create_trial, hook=hook)
    page.python("trial.vitals()")
    assert page["trial"].vitals().to_dataframe()["loss"].tolist() == job.losses
    keras_pages.watched_fit(page)


def run(page):
    job = jobs.Job()
    page.python("hook = smdebug_lite.watch(", smdebug_lite=smdebug_lite, **job.names())
    with page["hook"]:
        job.train(3)
    assert Path(page["hook"].out_dir).parent.name == "smdebug_runs"

    job, logged = jobs.Job(), {}
    wandb = SimpleNamespace(log=lambda values, step: logged.update({step: values["loss"]}))
    page.python("on_vitals", wandb=wandb, **job.names())
    with page.printing() as printed, smd.get_hook():
        job.train(3)
        job.train(1, scale=math.nan)
    assert [logged[step] for step in range(3)] == job.losses[:3]
    assert printed.getvalue().startswith("NonFiniteOrigin The batch holds NaN")


def profiling(page):
    page.patch.setenv("SMPROFILER_CONFIG_PATH", "config/profiler_windows.json")
    job = jobs.Job()
    with job.register(smd.Hook("runs/profile")) as hook:
        hook.set_mode(smd.modes.TRAIN)
        for _ in range(45):
            job.train(1)
            time.sleep(0.02)  # The sampler's interval is 100 ms.
    printed = page.python("MergedTimeline")
    assert json.loads(Path(printed.splitlines()[0]).read_text())
    assert set(page["spans"].step.dropna()) >= set(range(10, 30))
    assert "cumtime" in printed

    for rank in (0, 17):  # The page's command asks for these.
        page.patch.setenv("RANK", str(rank))
        page.patch.setenv("WORLD_SIZE", "18")
        page.patch.setenv("SMPROFILER_CONFIG_PATH", "config/profiler.json")
        job = jobs.Job()
        with job.register(smd.Hook("runs/a", resume=True)):
            job.train(30)


SCRIPT = """
import sys
from tests.docs.jobs import Job

job = Job()
model = job.model
{}
job.train(50 * int(sys.argv[2]))
"""


def sagemaker(page):
    page.patch.setenv("PYTHONPATH", str(ROOT))
    Path("train.py").write_text(SCRIPT.format(page.blocks.pop(1).text))
    printed = page.python("launch(")
    job = page["job"]
    assert job.status == "Completed" and "relu_output_0" in printed
    assert job.trial.steps() == [0, 50, 100]
    assert job.rule_statuses["DeadRelu"] == "NoIssuesFound"


def trainers(page):
    args = transformers.TrainingArguments(
        "checkpoints", max_steps=3, save_strategy="no", report_to=[], use_cpu=True
    )
    names = {"model": language.gpt2(), "args": args, "data": language.sentences(8)}
    page.python("huggingface", Trainer=transformers.Trainer, **names)
    assert create_trial("runs/a").vitals().steps.tolist() == [0, 1, 2]

    def trainer(callbacks):
        return classifier.trainer(*callbacks)

    loader = classifier.batches(8, spoiled=2)
    model = classifier.Classifier()
    with pytest.raises(SystemExit):
        page.python("lightning", Trainer=trainer, model=model, loader=loader)
    assert create_trial("runs/a-2").incidents()[0].step == 2
    assert len(model.losses) == 3
