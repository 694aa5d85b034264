"""The GPU rules read files of samples with made-up readings; the others, real profiled jobs."""

import json
import os
import shutil
import time

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from smdebug_lite import SaveConfig, modes
from smdebug_lite.detectors.builtin import PROFILER_RULES
from smdebug_lite.detectors.engine import Engine
from smdebug_lite.detectors.findings import exit_status
from smdebug_lite.detectors.profiles import percentiles
from smdebug_lite.detectors.source import Source
from smdebug_lite.profiler import LocalAlgorithmMetricsReader
from smdebug_lite.pytorch import Hook
from smdebug_lite.rules import check
from smdebug_lite.rules.catalog import RuleSpec, build
from smdebug_lite.storage.trace_writer import TimelineWriter
from tests.rules.jobs import fired, lacked, one, passed, record
from tests.rules.samples import START_US, sampled


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    return sampled(tmp_path_factory.mktemp("busy"))


def test_busy_gpus_pass_every_rule(busy):
    findings = {finding.rule: finding for finding in check(busy, "ProfilerReport")}
    assert findings.pop("ReportPage").status == "NoIssuesFound"
    assert list(findings.keys() ^ {rule.__name__ for rule in PROFILER_RULES}) == []
    assert findings.pop("Dataloader").status == "NotEnoughData"
    assert {finding.status for finding in findings.values()} == {"NoIssuesFound"}
    assert exit_status(findings.values()) == 0
    usage = findings["OverallSystemUsage"].evidence["nodes"]["algo-1"]
    assert (usage["GPUUtilization"]["p50"], usage["CPUUtilization"]["max"]) == (91.5, 40)
    assert findings["OverallFrameworkMetrics"].evidence["seconds"] == {"TRAIN steps": 765.0}


# With the defaults, verdicts come at each 120th sample from the 1080th on.
@pytest.mark.parametrize(
    ("rule", "fault", "since", "sample", "where", "numbers"),
    [
        ("LowGPUUtilization", lambda n: {"gpu1": 30}, 0, 1080, "gpu1", {"p95": 30, "samples": 81}),
        ("LowGPUUtilization", lambda n: {"gpu0": n % 2 * 99}, 1210, 1320, "gpu0", {"p5": 0}),
        ("BatchSize", lambda n: {"gpu0": 20, "memory": 9}, 0, 1080, "gpu0", {"gpu_memory_p95": 9}),
        (
            "CPUBottleneck",
            lambda n: {"cpu": 99, "gpu0": 2},
            1150,
            1320,
            "gpu0",
            {"percent": 17100 / 321},
        ),
        (
            "IOBottleneck",
            lambda n: {"io": 70, "gpu1": 0},
            1150,
            1320,
            "gpu1",
            {"percent": 17100 / 321},
        ),
        ("GPUMemoryIncrease", lambda n: {"memory": 90}, 1300, 1304, "gpu0", {"after": 85}),
        ("LoadBalancing", lambda n: {"gpu1": 25}, 0, 1080, "gpu1", {"distance": 1}),
    ],
)
def test_a_gpu_rule_fires_at_the_first_scan_that_shows_it(
    run, rule, fault, since, sample, where, numbers
):
    evidence = fired(sampled(run, 1400, fault, since), rule, sample // 2 - 1, where)
    assert evidence["time_us"] == START_US + sample * 500_000
    assert {key: evidence[key] for key in numbers} == pytest.approx(numbers)


def test_patience_skips_the_start_and_the_end_gets_a_verdict(run):
    sampled(run, 60, lambda n: {"gpu0": 0 if n < 20 else 95, "gpu1": 10 if n >= 40 else 90})
    lacked(run, "LowGPUUtilization", "patience")
    fired(run, "LowGPUUtilization:patience=20,window=15", 28, "gpu1")
    found = check(run, "ProfilerReport:lowgpuutilization_patience=20,LowGPUUtilization_window=15")
    assert (found[0].rule, found[0].part_of, exit_status(found)) == (
        "LowGPUUtilization",
        "ProfilerReport",
        1,
    )


def test_following_growing_files_gives_the_same_findings(run):
    run.mkdir()
    parameters = {f"{rule}_patience": 100 for rule in ("LowGPUUtilization", "CPUBottleneck")}
    spec = RuleSpec("ProfilerReport", parameters)
    engine = Engine(Source(run), build(spec))
    sampled(
        run, 500, lambda n: {"gpu0": 1, "cpu": 95}, 200, lambda n: n % 7 != 3 or engine.advance()
    )
    engine.advance()
    live = {finding.rule: finding for finding in engine.finish()}
    assert live == {finding.rule: finding for finding in check(run, spec)}
    assert live["CPUBottleneck"].status == "IssuesFound"


def test_every_profiler_rule_says_how_to_profile(run):
    findings = check(record(run, []), "ProfilerReport")
    assert exit_status(findings) == 2
    assert all(f.status == "NotEnoughData" and "Profil" in f.advice for f in findings)


def test_a_thinned_timeline_is_weighted(run):
    """After 20 steps of 1 ms, each kept one stands for 8, and outliers for none."""
    kept = [(1, 1)] * 20 + [(1, 8), (5, 0)] * 10
    writer, phase = TimelineWriter(run, "0-host", START_US), "Step:ModeKeys.TRAIN"
    for step, (ms, steps) in enumerate(kept):
        start, at = START_US + step * 10**6, (modes.TRAIN, step, step)
        span = phase, phase, start, start + 1000 * ms, (1, "main"), at, {"stands_for": steps}
        writer.write([span], 1 << 20)
    writer.finish()
    finding = passed(run, "OverallFrameworkMetrics")
    assert finding.evidence["seconds"] == {"TRAIN steps": 0.1} and "thinned" in finding.message


def test_readings_count_by_the_time_that_they_cover():
    times = np.cumsum([1] * 100 + [2] * 25 + [4] * 25)  # Busy for 100 s, and idle for 150.
    assert percentiles(times, np.repeat([90, 10], [100, 50]), [0, 50, 70, 100]) == [10, 10, 90, 90]


@pytest.fixture
def profiled(run, tmp_path, monkeypatch):
    """Runs a real job under the profiler. `pause(k)` is how long step k's forward pass sleeps."""

    def job(steps, pause=lambda k: 0.002, before=0.0, workers=0, **options):
        config = tmp_path / "profiler.json"
        parameters = {"DataloaderProfilingConfig": '{"StartStep": 1}'}
        config.write_text(
            json.dumps({"ProfilingIntervalInMilliseconds": 100, "ProfilingParameters": parameters})
        )
        monkeypatch.setenv("SMPROFILER_CONFIG_PATH", str(config))
        model = nn.Sequential(nn.Linear(2, 2))
        with Hook(run, **options) as hook:
            hook.register_module(model)
            model[0].register_forward_hook(lambda *_: time.sleep(pause(hook.step)))
            time.sleep(before)
            for x in DataLoader(torch.ones(steps, 2), num_workers=workers):
                model(x).sum().backward()
        return run

    return job


def test_step_outlier(profiled):
    run = profiled(30, lambda k: 0.5 if k in (15, 20, 25) else 0.002)
    evidence = fired(run, "StepOutlier:n_outliers=2,stddev=5", 25, "GLOBAL steps")
    assert evidence["duration_ms"] >= 500
    passed(run, "StepOutlier")
    lacked(run, "StepOutlier:mode=EVAL", "Profil")
    if not torch.cuda.is_available():
        lacked(run, "LowGPUUtilization", "CUDA_VISIBLE_DEVICES")
    events = LocalAlgorithmMetricsReader(run).get_events(0, np.inf)
    forward = sum(event.duration for event in events if event.event_phase == "Forward") / 1e6
    assert passed(run, "OverallFrameworkMetrics").evidence["seconds"]["Forward"] == forward
    assert (
        0
        < passed(run, "OverallSystemUsage").evidence["nodes"]["algo-1"]["MemoryUsedPercent"]["p50"]
        < 100
    )


def test_max_initialization_time(profiled):
    run = profiled(3, before=0.7)
    finding = one(run, "MaxInitializationTime:threshold=0.01")
    assert (finding.status, finding.step, finding.where) == ("IssuesFound", 0, "initialisation")
    assert passed(run, "MaxInitializationTime").evidence["seconds"] >= 0.7


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("workers", [0, 1])
def test_dataloader(profiled, workers):
    run, cores = profiled(4, lambda k: 0.1, workers=workers), len(psutil.Process().cpu_affinity())
    if workers:
        passed(run, f"Dataloader:min_threshold={100 / cores}")
        assert "Lower" in one(run, f"Dataloader:min_threshold=0,max_threshold={50 / cores}").advice
    else:
        assert fired(run, "Dataloader", 1, "the data loader") == {"workers": 0, "cores": cores}


def test_a_stall_is_found_afterwards_and_in_a_copy(profiled, tmp_path):
    run = profiled(
        6, lambda k: 2.2 * (k == 4), save_all=True, save_config=SaveConfig(save_interval=1)
    )
    fired(run, "StalledTrainingRule:threshold=1.5", 3, "the training loop")
    assert passed(run, "StalledTrainingRule").evidence["longest_seconds"] >= 2
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)
    for file in copy.glob("index/*/*"):
        os.utime(file, (time.time() + 60,) * 2)
    fired(copy, "StalledTrainingRule:threshold=1.5", 4, "the training loop")


def test_the_time_before_a_resume_is_no_stall(run):
    record(run, [{"w": 1}] * 2)
    time.sleep(1.2)
    passed(record(run, [{"w": 1}] * 2, resume=True), "StalledTrainingRule:threshold=1")
