import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.profiler import config as config_module
from smdebug_lite.profiler.config import (
    MetricsCategory,
    ProfilerConfigParser,
    parse_profiler_config,
)
from smdebug_lite.profiler.ranges import ProfilingRange, cProfileTimer
from tests.scripts import ROOT

DETAILED = MetricsCategory.DETAILED_PROFILING

# What sagemaker's ProfilerConfig(framework_profile_params=FrameworkProfile()) sends.
FROM_SDK = {
    "DisableProfiler": False,
    "S3OutputPath": "s3://bucket/prefix",
    "ProfilingIntervalInMilliseconds": 1000,
    "ProfilingParameters": {
        "LocalPath": "/opt/ml/output/profiler",
        "RotateMaxFileSizeInBytes": "10485760",
        "RotateFileCloseIntervalInSeconds": "60",
        "FileOpenFailThreshold": "50",
        "DetailedProfilingConfig": '{"StartStep": 5, "NumSteps": 1, }',
        "DataloaderProfilingConfig": '{"StartStep": 7, "NumSteps": 1, "MetricsRegex": ".*", }',
        "PythonProfilingConfig": '{"StartStep": 9, "NumSteps": 3, "ProfilerName": "cprofile", '
        '"cProfileTimer": "default", }',
        "HorovodProfilingConfig": '{"StartStep": 13, "NumSteps": 1, }',
        "SMDataParallelProfilingConfig": '{"StartStep": 15, "NumSteps": 1, }',
    },
}


def steps_covered(parser, category=DETAILED):
    return [step for step in range(20) if parser.should_save_metrics(category, step)]


def test_the_sdks_default_config(configure, warned):
    configure(FROM_SDK)
    parser = ProfilerConfigParser()
    assert [steps_covered(parser, kind) for kind in MetricsCategory] == [
        [5],
        [7],
        [9, 10, 11],
        [15],
    ]
    assert parser.config.interval_ms == 1000
    assert parser.config.python_profiling_config.cprofile_timer is cProfileTimer.DEFAULT
    [notice] = warned
    assert "do nothing: HorovodProfilingConfig, SMDataParallelProfilingConfig" in notice


@pytest.mark.parametrize(
    "section",
    [
        {"StartStep": 0, "NumSteps": 2},
        {"startstep": "0", "NUMSTEPS": 2.0},
        '{"StartStep": 0, "NumSteps": 2, }',
        "{'StartStep': 0, 'NumSteps': '2'}",
        {"NumSteps": 2},
    ],
)
def test_spellings_of_a_step_range(configure, warned, section):
    configure({"profilingparameters": {"DETAILEDPROFILINGCONFIG": section}})
    assert steps_covered(ProfilerConfigParser()) == [0, 1]
    assert not warned


def test_a_lone_start_step_of_zero_is_a_range(configure):
    configure(DetailedProfilingConfig='{"StartStep": 0}')
    assert steps_covered(ProfilerConfigParser()) == [0]


@pytest.mark.parametrize("key", ["Duration", "DurationInSeconds"])
def test_a_time_range_excludes_its_end(configure, key):
    configure(DetailedProfilingConfig=f'{{"StartTimeInSecSinceEpoch": 100, "{key}": 2, }}')
    parser = ProfilerConfigParser()
    times = [99, 100, 101.5, 102]
    assert [t for t in times if parser.should_save_metrics(DETAILED, 0, current_time=t)] == [
        100,
        101.5,
    ]
    assert parser.config.detailed_profiling_config.end_time == 102


def test_a_start_time_alone_covers_one_step():
    wanted = ProfilingRange(start_time_in_sec=10)
    assert [step for step in range(9) if wanted.covers(step, time_s=3 * step)] == [4]


@given(st.none() | st.integers(0, 20), st.integers(1, 20), st.integers(0, 20))
def test_a_step_range_is_pythons_range(start, count, first_asked):
    wanted = ProfilingRange(start, count)
    begins = first_asked if start is None else start
    for step in range(first_asked, 45):
        assert wanted.covers(step, 0) == (step in range(begins, begins + count))
        assert wanted.is_over(step, 0) == (step >= begins + count)


def test_paths_keep_their_case_and_regexes_their_escapes(configure):
    section = r'{"StartStep": 0, "MetricsRegex": "Data\D+::\w", }'
    configure(LocalPath="/Runs/A", DataloaderProfilingConfig=section)
    parser = ProfilerConfigParser()
    assert parser.config.local_path == "/Runs/A"
    loader = MetricsCategory.DATALOADER_PROFILING
    assert parser.should_save_metrics(loader, 0, "dataloaderiter::GetNext")
    assert not parser.should_save_metrics(loader, 0, "My DataLoaderIter::GetNext")


@pytest.mark.parametrize(
    "document",
    [{}, {"ProfilingParameters": {}}, {**FROM_SDK, "DisableProfiler": "True"}],
)
def test_configs_that_mean_off(configure, warned, document):
    configure(document)
    parser = ProfilerConfigParser()
    assert (parser.profiling_enabled, parser.config, steps_covered(parser)) == (False, None, [])
    assert not warned


@pytest.mark.parametrize(
    "section, cause",
    [
        ({"StartStep": 1, "Duration": 2}, "mixes steps and times"),
        ({"StartStep": -1}, "StartStep in DetailedProfilingConfig must be a whole number"),
        ({"NumSteps": 0}, "NumSteps in DetailedProfilingConfig must be a whole number, 1 or more"),
        ({"StartTimeInSecSinceEpoch": 1.8e12}, "Give it in seconds"),
        ('{"StartStep": __import__("os").getpid()}', "not valid JSON"),
        ([5], "must be a JSON object"),
    ],
)
def test_a_wrong_section_is_off_and_the_rest_applies(configure, warned, section, cause):
    path = configure(DetailedProfilingConfig=section, PythonProfilingConfig={"StartStep": 3})
    parser = ProfilerConfigParser()
    assert not parser.config.detailed_profiling_config.is_enabled()
    assert steps_covered(parser, MetricsCategory.PYTHON_PROFILING) == [3]
    [warning] = warned
    assert cause in warning and str(path) in warning and "DetailedProfilingConfig is off" in warning


def test_unknown_keys_and_names_get_the_closest_known_one(configure, warned):
    configure(DetailedProfilingConfg={}, PythonProfilingConfig={"ProfilerName": "cprofiler"})
    ProfilerConfigParser()
    assert "Closest: 'cprofile'" in warned[0] and "Closest: 'DetailedProfilingConfig'" in warned[1]


def test_the_file_appears_changes_breaks_and_goes(configure, warned):
    parser = ProfilerConfigParser()
    assert not parser.profiling_enabled
    path = configure(DetailedProfilingConfig={"StartStep": 2})
    parser.load_config()
    good = parser.config
    wrong_value = {"ProfilingParameters": {"DetailedProfilingConfig": {"StartStep": "x"}}}
    for number, text in enumerate(['{"ProfilingParam', json.dumps(wrong_value)], 1):
        path.write_text(text)
        for _ in range(3):
            parser.load_config()
        assert parser.config is good
        assert len(warned) == number and "The last good config stays" in warned[-1]
    configure(DetailedProfilingConfig={"StartStep": 4})
    parser.load_config()
    assert steps_covered(parser) == [4]
    path.unlink()
    parser.load_config()
    assert parser.config is None


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(configure):
    path = configure(DetailedProfilingConfig={"StartStep": 2})
    parser, before = ProfilerConfigParser(), path.stat()
    path.write_text(path.read_text().replace("2", "3"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    parser.load_config()
    assert steps_covered(parser) == [3]


def test_an_unchanged_file_keeps_the_state_of_its_ranges(configure):
    configure(DetailedProfilingConfig={"NumSteps": 2})
    parser = ProfilerConfigParser()
    assert parser.should_save_metrics(DETAILED, 7)
    parser.load_config()
    assert steps_covered(parser) == [7, 8]


def test_a_pipe_is_refused_and_not_waited_for(tmp_path, warned):
    os.mkfifo(tmp_path / "pipe")
    assert ProfilerConfigParser(tmp_path / "pipe").config is None
    assert "must be a JSON file" in warned[0]


def test_sagemakers_folder_means_the_run_folder_elsewhere(configure, monkeypatch, start, run):
    configure(FROM_SDK)
    config = ProfilerConfigParser().config
    assert start().output_dir == config.local_path == str(run)
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    assert config.local_path == "/opt/ml/output/profiler"


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/profiler*.json")), ids=lambda p: p.name)
def test_the_sample_configs_switch_profiling_on_without_a_warning(path, warned):
    assert ProfilerConfigParser(path).profiling_enabled
    assert not warned


KEYS = st.sampled_from(
    [*config_module._TOP_KEYS, *config_module._PARAMETER_KEYS, *config_module._RANGE_KEYS]
    + ["MetricsRegex", "ProfilerName", "cProfileTimer"] * 3
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(KEYS, inner, max_size=4)
        | st.dictionaries(KEYS, inner, max_size=4).map(json.dumps)
    ),
)


@given(st.dictionaries(KEYS, VALUES, max_size=5))
def test_any_document_gives_a_usable_config_or_our_own_error(parameters):
    try:
        config = parse_profiler_config({"ProfilingParameters": parameters}).config
    except SMDebugValueError as error:
        assert "LocalPath" in str(error)
    else:
        assert (config is None) == (not parameters)
        if config is not None:
            assert config.interval_ms >= 100
            assert config.detailed_profiling_config.covers(3, 1e9) in (True, False)
