"""No rule, action, command or address is taken from a run, whatever its files suggest."""

import json
import socket

import numpy as np
import pytest

from smdebug_lite import SaveConfig
from smdebug_lite.debugger import DebuggerHookConfig, launch
from tests.capture.toy_hook import ToyHook
from tests.scripts import ROOT, run_script

MODULES = "rules rule actions sitecustomize __main__ numpy json psutil smdebug_lite ExplodingTensor"


@pytest.fixture
def trapped(tmp_path):
    """A faulty run with code wherever we might look, and orders in each of its JSON files."""
    run, sprung = tmp_path / "run", tmp_path / "sprung"
    with ToyHook(run, save_all=True, save_config=SaveConfig(save_interval=1)) as hook:
        hook.run(2, w=[np.nan])
    (run / "config").mkdir(exist_ok=True)
    for name in MODULES.split():
        for folder in (run, run / "config"):
            (folder / f"{name}.py").write_text(f"open({str(sprung)!r}, 'w').close()")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        rule = {"rule_to_invoke": "Mine", "source_s3_uri": str(run / "rules.py")}
        orders = {
            "rules": [f"{run}/rules.py:Mine"],
            "actions": [{"name": "webhook", "endpoint": url}],
            "action_json": json.dumps([{"name": "stoptraining"}]),
            "command": ["touch", str(sprung)],
            "DebugRuleConfigurations": [{"RuleParameters": rule}],
        }
        for path in run.rglob("*.json"):
            path.write_text(json.dumps({**json.loads(path.read_text()), **orders}))
        configs = "debughookconfig profilerconfig tensorboardoutputconfig launch rules actions"
        for name in configs.split():
            for folder in (run, run / "config"):
                (folder / f"{name}.json").write_text(
                    json.dumps({**orders, "LocalPath": str(sprung)})
                )
        yield run
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not sprung.exists()


def test_check_starts_nothing_and_calls_nobody(trapped, tmp_path):
    source = """
        import os, sys
        from smdebug_lite.cli import main

        os.chdir(sys.argv[1])
        ACTS = ("subprocess.", "os.system", "os.exec", "os.posix_spawn", "socket.con", "pickle.")
        sys.addaudithook(lambda event, args: event.startswith(ACTS) and os._exit(9))
        for more in ([], ["--follow"], ["--rule", "ExplodingTensor", "--rule", "ProfilerReport"]):
            assert main(["check", ".", "--json", *more]) == 1
        assert main(["check", ".", "--rule", "rules"]) == 2
    """
    out, _ = run_script(tmp_path, source, trapped)
    findings = [f for line in out.splitlines() for f in json.loads(line)["findings"]]
    assert [f["status"] for f in findings if f["rule"] == "ExplodingTensor"] == ["IssuesFound"] * 3
    assert not any(f.get("actions") or f["rule"] == "Mine" for f in findings)


def test_a_job_that_resumes_it_obeys_its_own_settings_alone(trapped, tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(
        "from tests.capture.toy_hook import ToyHook\nToyHook.create_from_json_file().run(w=1.0)"
    )
    monkeypatch.chdir(trapped)
    resuming = DebuggerHookConfig(hook_parameters={"resume": "true"})
    env = {"PYTHONPATH": str(ROOT)}
    job = launch([script], resuming, rules="ExplodingTensor", out_dir=trapped, env=env)
    assert job.wait() == 0 and job.rule_statuses == {"ExplodingTensor": "IssuesFound"}
    assert not any(finding.actions for finding in job.findings)
