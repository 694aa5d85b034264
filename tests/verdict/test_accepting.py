"""Ignoring a finding, from the command line, `watch` and pyproject.toml."""

import json

import numpy as np
import pytest

from smdebug_lite import watch
from smdebug_lite.cli import main
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.rules import check
from tests.auto import jobs
from tests.diagnosis.runs import Run, falling

network, train = jobs.training()


@pytest.fixture(autouse=True)
def spiked(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    losses = falling(300)
    losses[200] = 50
    Run(tmp_path / "below/run").train(losses).note(end_us=2)


@pytest.mark.parametrize(
    ("entry", "status"),
    [("LossSpike", 0), ("loss_spike: loss", 0), ("LossSpike:l*", 0), ("LossSpike:fc", 1)],
)
def test_an_ignored_finding_is_listed_and_counted_and_passes(entry, status, capsys):
    assert main(["check", "run", "--ignore", entry, "--json"]) == status
    *summary, spike = json.loads(capsys.readouterr().out)["findings"]
    assert (spike["rule"], spike["status"]) == ("LossSpike", ["Ignored", "IssuesFound"][status])
    assert status or "but for 1 ignored" in summary[0]["message"]


def test_an_ignored_cause_hides_no_consequence(tmp_path):
    losses = np.append(falling(100), np.geomspace(1, 1e30, 30))
    Run(tmp_path / "b").train(losses).incident("non_finite", 130, "forward").note(end_us=2)
    found = [(f.rule, f.status) for f in check(tmp_path / "b", ignore="Divergence")]
    assert found == [("NonFiniteOrigin", "IssuesFound"), ("Divergence", "Ignored")]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_pyproject_holds_options_for_check_and_run(tmp_path, mark):
    table = '[tool.smdebug-lite]\r\nignore = "LossSpike"\r\nout = "mine"\r\nstall-seconds = 90\r\n'
    (tmp_path / "pyproject.toml").write_bytes((mark + table).encode())
    assert main(["check", "run"]) == 0
    jobs.write_script(tmp_path / "below", jobs.TRAINING, "train(network(), 30, nan_at=25)")
    run = jobs.start_run(tmp_path / "below", "--ignore", "NonFiniteOrigin", "train.py")
    _, _, err = jobs.finish(run)
    assert "1 ignored: NonFiniteOrigin at step 25" in err and "Verdict" not in err
    assert main(["check", "mine"]) == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("ignor = []", "'ignore'"),
        ("ignore = ['LosSpike']", "'LossSpike'"),
        ("overhead-budget = 5", "overhead-budget"),
        ("ignore = [", "Cannot read"),
    ],
)
def test_a_wrong_table_names_its_fault(tmp_path, line, said, capsys):
    (tmp_path / "pyproject.toml").write_text(f"[tool.smdebug-lite]\n{line}\n")
    assert main(["check", "run"]) == 2
    assert said in capsys.readouterr().err


def test_watch_neither_tells_nor_stops_for_what_it_ignores():
    model, told = network(), []
    with pytest.raises(SMDebugValueError, match="DeadUnits"):
        watch(model, ignore="DedUnits")
    with watch(model, "own", ignore="NonFiniteOrigin", stop_on=True, on_finding=told.append):
        train(model, 30, nan_at=25)
    assert told == [] and [f.status for f in check("own")] == ["NoIssuesFound", "Ignored"]
