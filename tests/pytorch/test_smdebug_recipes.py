"""The recipes of tests/data, run under our hook, against what smdebug 1.0.34 recorded."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn

import smdebug_lite.pytorch as smd
from tests.expected import differences, load_expected


def wave(shape, phase):
    values = 0.5 * np.sin(np.arange(math.prod(shape)) + phase)
    return torch.tensor(values.reshape(shape), dtype=torch.float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.relu = nn.ReLU()
        self.head = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = wave(parameter.shape, number)

    def forward(self, x):
        return self.head(self.relu(self.relu(self.conv(x)).flatten(1)))


def follow_recipe(hook, modes):
    model, criterion = Net(), nn.CrossEntropyLoss()
    hook.register_module(model)
    hook.register_loss(criterion)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for k, mode in enumerate(modes):
        hook.set_mode(mode)
        with torch.set_grad_enabled(mode != "EVAL"):
            loss = criterion(model(wave((4, 1, 4, 4), 100 + k)), (torch.arange(4) + k) % 3)
        if mode != "EVAL":
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    hook.close()
    return smd.create_trial(hook.out_dir)


def test_save_all(smdebug_run, tmp_path):
    hook = smd.Hook(tmp_path / "run", save_all=True, save_config=smd.SaveConfig(save_interval=2))
    trial = follow_recipe(hook, (["TRAIN"] * 3 + ["EVAL"] * 2) * 2)
    assert differences(trial, load_expected(smdebug_run("pytorch_save_all"))) == {}


def test_reductions_differ_only_in_using_the_population_variance(
    smdebug_run, tmp_path, monkeypatch
):
    theirs = smdebug_run("pytorch_reductions")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(theirs / "debughookconfig.json"))
    trial = follow_recipe(smd.get_hook(create_if_not_exists=True), ["GLOBAL"] * 4)

    expected = load_expected(theirs)
    for name, parameter in Net().named_parameters():
        ratio = (parameter.numel() - 1) / parameter.numel()
        for record in expected["tensors"][f"Net_{name}"]["records"] if "weight" in name else ():
            for op, factor in (("variance", ratio), ("std", math.sqrt(ratio))):
                stored = record["reductions"][op]
                value = stored["sum"] * factor
                stored.update(sum=value, abs_sum=value, head=[value])
    assert differences(trial, expected) == {}


def test_default_hook_under_the_profiler(smdebug_run, tmp_path, monkeypatch):
    theirs = smdebug_run("pytorch_profiler")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(theirs / "profilerconfig.json"))
    trial = follow_recipe(smd.Hook("run"), ["TRAIN"] * 5 + ["EVAL"])
    expected = load_expected(theirs)
    assert differences(trial, expected) == {}

    (timeline,) = (tmp_path / "run/framework/pevents").rglob("*_pythontimeline.json")
    events = [event for event in json.loads(timeline.read_text()) if event["ph"] == "X"]
    steps = [(e["name"], e["args"]["step_num"]) for e in events if e["name"].startswith("Step:")]
    assert steps == [(e["name"], e["step_num"]) for e in expected["profile"]["step_events"]]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("", "modes SaveConfig SaveConfigMode ReductionConfig CollectionKeys"),
        (".pytorch", "modes SaveConfig Hook Collection create_trial get_hook set_hook del_hook"),
        (".pytorch.hook", "Hook"),
        (".pytorch.collection", "Collection CollectionManager"),
        (".trials", "create_trial Trial LocalTrial"),
        (".analysis.utils", "refresh no_refresh"),
        (".core.tensor", "StepState"),
        (".core.writer", "FileWriter"),
        (".core.reader", "FileReader"),
        (".core.collection_manager", "CollectionManager"),
    ],
)
def test_smdebugs_import_paths(module, names):
    imported = __import__(f"smdebug_lite{module}", fromlist=["*"])
    assert all(callable(getattr(imported, name)) for name in names.split())


def test_an_unknown_import_path_still_fails():
    with pytest.raises(ModuleNotFoundError):
        __import__("smdebug_lite.analysis.nothing")
