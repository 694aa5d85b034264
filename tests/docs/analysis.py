"""Set-ups for the pages about reading and judging a run. Each is named after its page."""

import math
from pathlib import Path

import pytest
from torch import nn

import smdebug_lite
import smdebug_lite.pytorch as smd
from smdebug_lite.rules import RuleSpec, check
from smdebug_lite.trials import create_trial
from tests.docs import jobs


def cli(page):
    jobs.record("runs/a")
    jobs.write_rule("mine.py")


def reading(page):
    job = jobs.record("runs/a")
    page.python("tensor_names")
    assert page["loss"].value(500) == job.losses[500]
    assert (page["weight"].value(page["last"]) == job.model.fc.weight.detach().numpy()).all()
    assert len(page.python("history()").splitlines()) == 501
    *steps, end = page.python("wait_for_steps").splitlines()
    assert end == "The job has ended."
    assert [float(line.split()[1]) for line in steps] == pytest.approx(job.losses[::10])


def rules(page):
    job = jobs.record("runs/a")
    printed = page.python("check(")
    assert "VanishingGradient: NoIssuesFound" in printed and "AllZero: NoIssuesFound" in printed
    page.python("class LargeLoss")
    rule = page["LargeLoss"]
    (calm,) = check("runs/a", rule)
    (fired,) = check("runs/a", RuleSpec(rule, {"limit": job.losses[0] / 2}))
    assert (calm.status, fired.status, fired.step) == ("NoIssuesFound", "IssuesFound", 0)


def diagnosis(page):
    job = jobs.Job()
    with smdebug_lite.watch(job.model, "runs/a"):
        job.train(30)
        job.train(1, scale=math.nan)
    assert page.python("check(").startswith("NonFiniteOrigin 30 ")


def report(page):
    page.patch.setenv("SMPROFILER_CONFIG_PATH", "config/profiler.json")
    job = jobs.Job()
    with job.register(smd.Hook("runs/a", save_config=smd.SaveConfig(save_interval=1))):
        job.train(5)
        job.train(1, scale=math.nan)
    assert "ExplodingTensor" in page.python("Report(")
    assert page["report"].headline in Path("a.html").read_text()
    page.python("invoke_rule(", trial=create_trial("runs/a"))
    assert list(Path("runs/a/rule-output").rglob("profiler-report.html"))


def diff(page):
    class BetterNet(jobs.Net):
        pass

    class EncodingNet(jobs.Net):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(self.fc1)
            del self.fc1

        def forward(self, x):
            return self.fc(self.relu(self.norm(self.encoder(x))))

    old = jobs.Job()
    page.python("smd.Hook(", **old.names())
    with page["hook"]:
        old.train(5)

    def record(folder, model):
        job = jobs.Job(model)
        with job.register(smd.Hook(folder, save_all=True, save_config=page["steps"])):
            job.train(5)

    # The command shows a refactoring that went wrong, and the Python block one that went well.
    record("runs/new", BetterNet(eps=1e-3))
    page.run_commands()
    Path("runs/new").rename("runs/wrong")
    record("runs/new", EncodingNet())
    page.python("found.alike")
    assert page["found"].steps_compared == 5
