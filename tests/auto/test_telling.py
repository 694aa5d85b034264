from smdebug_lite.auto.folders import fresh_folder
from smdebug_lite.auto.live_output import Report, Teller
from smdebug_lite.rules import Finding, Status


def issue(rule, *consequences, where=None):
    folded = tuple(Finding(name, Status.ISSUES_FOUND, "So.") for name in consequences)
    finding = Finding(rule, Status.ISSUES_FOUND, "Bad.", step=3, where=where, consequences=folded)
    return finding.to_dict()


def test_a_consequence_of_a_printed_finding_stays_folded():
    teller = Teller("run")
    looks = [[issue("A")], [issue("A", "B")], [issue("B"), issue("C", "A")]]
    said = [[f["rule"] for f in teller.news(Report(issues=issues))] for issues in looks]
    assert said == [["A"], [], ["C"]]


def test_a_finding_that_the_whole_run_does_not_bear_out_is_withdrawn(capsys):
    teller = Teller("run")
    teller.news(Report(issues=[issue("A")]))
    teller.verdict(Report(final=True, steps=9))
    assert "not borne out by the run: A." in capsys.readouterr().err


def test_a_modules_name_cannot_steer_the_terminal(warned):
    Teller("run").news(Report(issues=[issue("A", where="fc\x1b[2J%s")]))
    assert warned[0].startswith("A at step 3 in fc\\x1b[2J%s\n")


def test_runs_of_one_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda form: "20260101-000000")
    made = [fresh_folder("/src/my train.py") for _ in range(2)]
    first = str(tmp_path / "smdebug_runs" / "20260101-000000-my_train")
    assert made == [first, f"{first}-2"]
