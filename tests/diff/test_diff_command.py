import json

import numpy as np
import pytest

from tests.diff.written import f32, run_command, write
from tests.trials.runs import flip


@pytest.fixture
def runs(tmp_path):
    a = write(tmp_path / "a", [{"x": f32(1, 2), "y": f32(3, 4)}] * 2)
    b = write(tmp_path / "b", [{"x": f32(1, 2), "y": f32(3, 4.5)}, {"x": f32(np.nan, 2)}])
    return a, b


def test_exit_status(runs, tmp_path, capsys):
    a, b = runs
    status, text = run_command(capsys, a, b)
    assert status == 1
    assert text.startswith("The runs part at step 0, in y.")
    assert "1 of 2 elements differs, by 0.5 at [1]: 4 in A and 4.5 in B" in text
    assert "Last to agree: x at step 0." in text
    assert run_command(capsys, a, a)[0] == 0
    assert run_command(capsys, a, b, "--atol", "0.6", "--ignore", "^x")[0] == 0
    assert run_command(capsys, a, b, "--rtol", "0.2", "--ignore", "^x")[0] == 0
    assert run_command(capsys, a, write(tmp_path / "c", []))[0] == 2
    assert run_command(capsys, a, tmp_path / "missing")[0] == 2


def test_json_is_strict(runs, capsys):
    status, text = run_command(capsys, *runs, "--all", "--json")
    content = json.loads(text, parse_constant=pytest.fail)
    assert (status, content["alike"], content["last_agreed"]["name"]) == (1, False, "x")
    assert content["first"] == content["differences"][0]
    listed = [(d["name"], d["step"], d["index"], d["b"]) for d in content["differences"]]
    assert listed == [("y", 0, [1], 4.5), ("x", 1, [0], "NaN")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rename", "x"], "not OLD=NEW"),
        (["--rename", "x=y", "--rename", "x=z"], "two new names"),
        (["--rtol", "nan"], "rtol must be"),
        (["--ignore", "."], "Ignore less"),
    ],
)
def test_bad_options(runs, capsys, options, message):
    status, text = run_command(capsys, *runs, *options)
    assert status == 2 and message in text


def test_a_damaged_value_is_a_failure(runs, capsys):
    flip(min(runs[1].glob("events/*/*")), 40)
    status, text = run_command(capsys, *runs)
    assert status == 2 and "Cannot read 'x' at step 0" in text


def test_names_stay_text(tmp_path, capsys):
    name = "\x1b[2J\n</script>"
    a = write(tmp_path / "a", [{name: f32(1), "$(a) b_output_0": f32(1)}])
    b = write(tmp_path / "b", [{name: f32(2), f"{name}_output_0": f32(1)}])
    status, text = run_command(capsys, a, b, "--all")
    assert status == 1 and "\x1b" not in text and "\n</script>" not in text
    assert "--rename '$(a) b=\\x1b[2J\\n</script>'" in text
