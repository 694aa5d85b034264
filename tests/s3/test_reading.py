"""Runs in S3 read as they do in a folder, in few requests."""

import json

import numpy as np
import pytest

from smdebug_lite import SaveConfig
from smdebug_lite.cli import main
from smdebug_lite.exceptions import SMDebugFileNotFoundError, SMDebugRuntimeError
from smdebug_lite.storage import layout
from smdebug_lite.storage.s3.store import PART_BYTES, S3Store
from smdebug_lite.trials import S3Trial, create_trial
from tests.capture.toy_hook import ToyHook
from tests.expected import describe

EVERY_STEP = {"save_config": SaveConfig(save_interval=1), "include_collections": ["weights"]}


def record(folder, steps, size=20_000):
    with ToyHook(folder, **EVERY_STEP) as hook:
        for step in range(steps):
            hook.run(w1=np.full(size, step, np.float32), w2=np.zeros(size, np.float32))
            hook.save_scalar("loss", 1 / (step + 1))
    return folder


def test_our_run_and_smdebugs_read_as_in_a_folder(bucket, tmp_path, smdebug_run):
    for name, folder in {
        "a": record(tmp_path / "a", 3, 5),
        "b": smdebug_run("session_hook"),
    }.items():
        bucket.upload(folder, name)
        expected = describe(create_trial(folder))
        assert describe(create_trial(f" S3://{bucket.name}//{name}/")) == expected
    assert S3Trial("b", bucket.name, "b").steps() == create_trial(folder).steps()


def test_one_tensor_costs_its_bytes_and_the_same_requests_in_any_run(bucket, server, tmp_path):
    counts = []
    for steps in (3, 60):
        bucket.upload(record(tmp_path / str(steps), steps), str(steps))
        server.requests.clear()
        value = create_trial(f"s3://{bucket.name}/{steps}").tensor("w1").value(2)
        assert value.tolist() == [2] * 20_000
        assert sum(request.answer_bytes for request in server.requests) < 1.15 * value.nbytes
        counts.append(len(server.requests))
    assert counts[0] == counts[1]


def test_a_listing_of_over_a_thousand_keys(bucket, tmp_path):
    from moto.s3.models import s3_backends

    (backend,) = s3_backends["123456789012"].values() or [None]
    steps, workers = range(550), ("worker_0", "worker_1")
    for key in (layout.index_file(step, worker) for step in steps for worker in workers):
        backend.put_object(bucket.name, f"run/{key}", b"")
    store = S3Store(bucket.run)
    assert len(store.list("index/000000000")) == len(list(store.walk())) == 1100
    assert store.exists(layout.index_file(549, "worker_1")) and not store.exists("inde")


def test_a_large_tensor_is_read_in_parallel_ranges(bucket, server, tmp_path):
    size = 2 * PART_BYTES // 4 + 1000
    with ToyHook(tmp_path / "a", **EVERY_STEP) as hook:
        hook.run(w=np.arange(size, dtype=np.int32))
    bucket.upload(tmp_path / "a")
    server.requests.clear()
    np.testing.assert_array_equal(create_trial(bucket.run).tensor("w").value(0), np.arange(size))
    assert sum(r.method == "GET" and "/events/" in r.path for r in server.requests) == 3


def test_an_outage_is_an_error_and_never_a_gap(bucket, server, tmp_path, monkeypatch, warned):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.upload(record(tmp_path / "a", 3))
    trial = create_trial(bucket.run)
    server.stop()
    for name in ("w1", "scalar/loss"):
        with pytest.raises(SMDebugRuntimeError, match="S3 cannot be reached"):
            trial.tensor(name).values()
    server.start()
    assert list(trial.tensor("w1").values()) == trial.tensor("scalar/loss").steps() == [0, 1, 2]
    assert warned == []


def test_wrong_addresses(bucket, tmp_path):
    bucket.upload(record(tmp_path / "a", 1), "runs/first")
    with pytest.raises(SMDebugRuntimeError, match="There is no bucket 'missing'"):
        create_trial("s3://missing/run")
    with pytest.raises(SMDebugFileNotFoundError, match=r"Closest: s3://\w+/runs/first"):
        create_trial(f"s3://{bucket.name}/runs/frist")
    with pytest.raises(SMDebugFileNotFoundError, match="such as first"):
        create_trial(f"s3://{bucket.name}/runs")


def test_a_profile_names_the_endpoint(bucket, server, tmp_path, monkeypatch, closed_port):
    bucket.upload(record(tmp_path / "a", 2))
    config = tmp_path / "config"
    config.write_text(
        f"[default]\nendpoint_url = http://127.0.0.1:{closed_port}\n"
        f"[profile lab]\nendpoint_url = http://127.0.0.1:{server.port}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert create_trial(bucket.run).steps() == [0, 1]


def test_every_command_answers_as_for_the_folder(
    bucket, smdebug_run, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    bucket.upload(folder := record(tmp_path / "a", 12, 5))
    bucket.upload(profiles := smdebug_run("pytorch_profiler"), "profiles")

    def answer(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, {**json.loads(capsys.readouterr().out), "run": None}

    for command, *rest in (["ls"], ["show", "w1"], ["check", "--rule", "AllZero"], ["verify"]):
        assert answer(command, bucket.run, *rest) == answer(command, folder, *rest)
    assert answer("diff", bucket.run, folder)[0] == 0
    assert (
        main(["report", bucket.run, "-o", "page.html"]) == 0
        and "page.html" in capsys.readouterr().out
    )
    remote = f"s3://{bucket.name}/profiles"
    rule = "--rule", "OverallFrameworkMetrics"
    assert answer("check", remote, *rule) == answer("check", profiles, *rule)
    traces = [answer("timeline", run)[1]["trace"] for run in (remote, profiles)]
    assert len({len(json.loads((tmp_path / t).read_text())) for t in traces}) == 1
    there, here = (create_trial(run, profiler=True) for run in (remote, profiles))
    assert there.get_framework_metrics(0, 2**62) == here.get_framework_metrics(0, 2**62) != []
