import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import ReductionConfig, SaveConfigMode, modes
from smdebug_lite.capture.hook import get_hook
from smdebug_lite.capture.hook_config import load_hook_config
from smdebug_lite.exceptions import SMDebugError
from tests.capture.toy_hook import ToyHook
from tests.scripts import ROOT


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Writes a hook config from its hook parameters and each collection's."""
    monkeypatch.chdir(tmp_path)

    def write(hook=None, **collections):
        listed = [{"CollectionName": n, "CollectionParameters": p} for n, p in collections.items()]
        content = {"LocalPath": "run", "HookParameters": hook, "CollectionConfigurations": listed}
        (tmp_path / "hook.json").write_text(json.dumps(content))
        return tmp_path / "hook.json"

    return write


def test_later_settings_win_key_by_key(config, warned):
    path = config(
        {"save_interval": "10", "eval.save_interval": 20, "start_step": "5", "reductions": "mean"},
        weights={"save_interval": "3", "train.save_steps": "1, 2", "include_regex": "a{1,2},b"},
        gradients={"end_step": 99, "save_raw_tensor": "True", "save_histogram": "false"},
        losses=None,
    )
    hook = ToyHook.create_from_json_file(path)
    weights, gradients = hook.get_collection("weights"), hook.get_collection("gradients")
    assert weights.save_config.get_save_config(modes.TRAIN) == SaveConfigMode(3, 5, None, [1, 2])
    assert weights.save_config.get_save_config(modes.EVAL) == SaveConfigMode(3, 5)
    assert gradients.save_config.get_save_config(modes.EVAL) == SaveConfigMode(20, 5, 99)
    assert weights.include_regex == ["^w", "a{1,2}", "b"]
    assert gradients.reduction_config == ReductionConfig(["mean"], save_raw_tensor=True)
    assert (weights.save_histogram, gradients.save_histogram) == (True, False)
    hook.run(7, w=[1.0, 3.0], loss=2.0)
    trial = hook.finish()
    assert (trial.tensor_names(), trial.tensor("w").reduction_values(6)) == (
        ["w"],
        {("mean", False): 2},
    )
    assert warned == []


def test_the_sample_with_time_ranges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hook = ToyHook.create_from_json_file(ROOT / "config/hook_timed.json")
    timed = hook.get_collection("gradients").save_config.get_save_config(modes.TRAIN)
    assert (timed.start_unix_time, timed.duration, timed.save_interval) == (1_800_000_000, 30, 1)
    hook.run(600, w=1)
    assert hook.finish().tensor("w").steps() == [0]


@pytest.mark.parametrize(
    ("hook", "weights", "message"),
    [
        ({"save_interval": "often"}, None, "HookParameters .*save_interval must be a whole number"),
        ({"eval.save_interval": 0}, None, r"eval\.save_interval must be a whole number, 1 or more"),
        ({"save_all": "maybe"}, None, "save_all must be true or false"),
        ({"include_workers": "two"}, None, "include_workers must be 'one' or 'all'"),
        ({"tensorboard_dir": 5}, None, "tensorboard_dir must be text"),
        ({"tensorboard_dir": "C:\temp"}, None, "tensorboard_dir .*write each backslash twice"),
        (None, {"include_regex": "a,\bfc"}, "'weights'.*include_regex .*each backslash twice"),
        (None, {"include_regex": "(a{999}){999}"}, "'weights'.*include_regex .*could take hours"),
        ("text", None, "HookParameters .* must be a JSON object"),
        (None, {"reductions": "l2"}, "'weights'.*Unknown reduction 'l2'.*Closest: 'l2_norm'"),
        (None, {"include_regex": "*a"}, "'weights'.*include_regex '\\*a' is not a regular"),
        (None, {"duration": -1}, "'weights'.*duration must be a number above 0"),
    ],
)
def test_a_wrong_value_names_the_file_and_the_key(config, tmp_path, hook, weights, message):
    path = config(hook, weights=weights)
    with pytest.raises(SMDebugError, match=message) as caught:
        ToyHook.create_from_json_file(path)
    assert str(path) in str(caught.value)
    assert not (tmp_path / "run").exists()


def test_an_unknown_key_gets_one_warning_with_the_closest(config, warned):
    ToyHook.create_from_json_file(config({"save_intervall": "2"}))
    assert len(warned) == 1 and re.search("'save_intervall'.*hook.json.*'save_interval'", warned[0])


def test_a_missing_or_malformed_config(tmp_path):
    with pytest.raises(FileNotFoundError, match="SMDEBUG_CONFIG_FILE_PATH"):
        ToyHook.create_from_json_file()
    with pytest.raises(FileNotFoundError, match=r"nothing\.json"):
        ToyHook.create_from_json_file(tmp_path / "nothing.json")
    (tmp_path / "cut.json").write_text('{"LocalPath":\n "run"')
    with pytest.raises(ValueError, match=r"cut\.json is not valid JSON at line 2"):
        ToyHook.create_from_json_file(tmp_path / "cut.json")


def test_dry_run_and_resume(config, tmp_path):
    hook = ToyHook.create_from_json_file(config({"dry_run": "true"}))
    hook.run(2, loss=1)
    hook.close()
    assert hook.step == 1 and not (tmp_path / "run").exists()
    for _ in range(2):
        with ToyHook.create_from_json_file(config({"resume": True, "save_interval": 1})) as hook:
            hook.run(loss=1)
    assert hook.finish().steps() == [0, 1]


def test_get_hook(config, monkeypatch):
    assert get_hook(ToyHook, None, True) is None
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", str(config()))
    assert get_hook(ToyHook, None, False) is None
    hook = get_hook(ToyHook, None, True)
    assert isinstance(hook, ToyHook) and get_hook(ToyHook, None, False) is hook
    monkeypatch.setenv("USE_SMDEBUG", "False")
    assert get_hook(ToyHook, None, True) is None


def test_the_tensorboard_config(config, tmp_path, monkeypatch):
    (tmp_path / "board.json").write_text('{"LocalPath": "board"}')
    monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", "board.json")
    path = config({"tensorboard_dir": "own"})
    assert load_hook_config(path).arguments["tensorboard_dir"] == "own"
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    assert load_hook_config(path).arguments["tensorboard_dir"] == "board"


KEYS = st.sampled_from(
    [
        "LocalPath",
        "HookParameters",
        "CollectionConfigurations",
        "CollectionName",
        "CollectionParameters",
        "save_steps",
        "train.end_step",
        "duration",
        "reductions",
        "include_regex",
        "save_shape",
        "save_all",
    ]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text("1,a(.-", max_size=4)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner)
)


@given(hook=st.dictionaries(KEYS, VALUES, max_size=2), listed=VALUES)
def test_any_json_is_read_or_refused_by_name(tmp_path_factory, hook, listed):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(json.dumps({"HookParameters": hook, "CollectionConfigurations": listed}))
    try:
        assert load_hook_config(path).arguments["save_config"].to_json()
    except SMDebugError as error:
        assert "fuzzed.json" in str(error)
