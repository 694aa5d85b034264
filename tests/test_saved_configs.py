"""Whole config files, from their bytes to the settings in force: retyped, mangled and oversized."""

import contextlib
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.capture.hook_config import load_hook_config
from smdebug_lite.exceptions import SMDebugError
from smdebug_lite.profiler.config import MetricsCategory, ProfilerConfigParser
from tests.capture.toy_hook import ToyHook
from tests.scripts import ROOT, run_script

SAMPLES = sorted((ROOT / "config").glob("*.json"))


def settings_of(path):
    if path.name.startswith("hook"):
        return load_hook_config(path)[1:]
    config = ProfilerConfigParser(path).config
    return config and vars(config)


def changing(pattern, change):
    return lambda text: re.sub(pattern, lambda match: change(match[0]), text).encode()


RETYPED = {
    "by Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "by PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with comments": changing(r"\n", lambda end: " // it's {so}" + end),
    "with trailing commas": changing(r"\s*[}\]](?!_)", lambda end: "," + end),
    "keys in upper case": changing(r'"[\w.]+":', str.upper),
    "as strings": changing(r"(?<=: )(\d+|true)", '"{}"'.format),
    "as numbers": changing(r'"\d+"', lambda number: number.strip('"')),
    "as in Python": changing("true", str.title),
}


@pytest.mark.parametrize("how", RETYPED)
def test_a_retyped_sample_means_the_same(tmp_path, warned, how):
    for sample in SAMPLES:
        (tmp_path / sample.name).write_bytes(RETYPED[how](sample.read_text()))
        assert settings_of(tmp_path / sample.name) == settings_of(sample) is not None
    assert warned == []


PIECES = [*'{}[],:"\\\0é', "null", "NaN", "-1", "1e999", "9" * 5000, r"\ud800", "[]", "{}", '""']
EDITS = st.lists(st.tuples(st.integers(0, 99), st.sampled_from(PIECES)), min_size=1, max_size=2)


@given(st.sampled_from(SAMPLES), EDITS)
def test_a_mangled_sample_gives_settings_or_our_own_error(tmp_path_factory, sample, edits):
    tokens = re.findall(r'"[^"]*"|\w+|\S', sample.read_text())
    values = [place + 1 for place, token in enumerate(tokens) if token == ":"]
    for place, piece in edits:  # Mostly a value, so that the file often stays valid JSON.
        quoted = f'"{piece}"' if place % 3 == 1 else piece
        tokens[values[place % len(values)] if place % 3 else place % len(tokens)] = quoted
    path = tmp_path_factory.getbasetemp() / sample.name
    path.write_text("".join(tokens), encoding="utf-8")
    with contextlib.suppress(SMDebugError if sample.name.startswith("hook") else ()):
        settings_of(path)


def test_a_key_that_comes_twice_is_pointed_out(tmp_path, warned):
    text = '{"LocalPath": "a", "localpath": "b", "HookParameters": {"resume": 1, "resume": 1}}'
    for spelling in ("localpath", "LocalPath"):
        (tmp_path / "hook.json").write_text(text.replace("localpath", spelling))
        assert load_hook_config(tmp_path / "hook.json").arguments["out_dir"] == "b"
    assert [message.split(" in ")[0] for message in warned] == [
        "LocalPath is given more than once"
    ] * 2


def test_some_other_json_file_gets_a_screenful_of_warnings(tmp_path, warned):
    (tmp_path / "hook.json").write_text(json.dumps({f"word{n}": n for n in range(50_000)}))
    load_hook_config(tmp_path / "hook.json")
    assert len(warned) == 21 and warned[-1].startswith("49,980 more unknown keys")


@pytest.mark.parametrize("folder", ['"C:\\temp"', "5", "false"])
def test_a_wrong_folder_is_blamed_on_its_file(tmp_path, monkeypatch, warned, folder):
    path = tmp_path / "any.json"
    path.write_text(f'{{"LocalPath": {folder}}}')
    with pytest.raises(SMDebugError, match=r"hook config .*any\.json: LocalPath"):
        load_hook_config(path)
    monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", str(path))
    with pytest.raises(SMDebugError, match=r"TensorBoard config .*any\.json: LocalPath"):
        load_hook_config(SAMPLES[0])
    assert ProfilerConfigParser(path).config is None and "any.json: LocalPath" in warned[0]


def test_a_collection_in_other_letter_case_is_named_with_the_right_one(tmp_path, warned):
    content = {
        "LocalPath": str(tmp_path / "run"),
        "CollectionConfigurations": [{"CollectionName": "Weights"}],
    }
    (tmp_path / "hook.json").write_text(json.dumps(content))
    ToyHook.create_from_json_file(tmp_path / "hook.json").run(w=1.0)
    assert "'Weights'" in warned[0] and "Closest: 'weights'" in warned[0]


def test_a_catastrophic_metrics_regex_holds_nothing_up(tmp_path):
    section = {"StartStep": 0, "MetricsRegex": "(.*)*iter$", "NumSteps": ""}
    (tmp_path / "p.json").write_text(json.dumps({"DataloaderProfilingConfig": section}))
    parser, kind = ProfilerConfigParser(tmp_path / "p.json"), MetricsCategory.DATALOADER_PROFILING
    wanted = [parser.should_save_metrics(kind, 0, "x" * 80 + end) for end in ("Iter", "Iter!")]
    assert wanted == [True, False]


def test_a_catastrophic_include_regex_holds_up_neither_the_job_nor_a_check(tmp_path):
    listed = [{"CollectionName": "gradients", "CollectionParameters": {"include_regex": "(.+)+y$"}}]
    content = {"LocalPath": "run", "CollectionConfigurations": [*listed, {"CollectionName": "all"}]}
    (tmp_path / "hook.json").write_text(json.dumps(content))
    source = """
        from smdebug_lite.rules import check
        from tests.capture.toy_hook import ToyHook

        with ToyHook.create_from_json_file("hook.json") as hook:
            hook.run(**{"x" * 60: 0.0, "x" * 60 + "y": 0.0})
        for finding in check("run", ["VanishingGradient", "AllZero:tensor_regex=(.+)+y$"]):
            print(finding.where)
    """
    assert run_script(tmp_path, source)[0].split() == ["x" * 60 + "y"] * 2
