import cProfile
import json
import pstats
import sys
import threading
import time

import pytest

from smdebug_lite import modes
from smdebug_lite.exceptions import SMDebugValueError
from smdebug_lite.profiler.python_profile_analysis import (
    Metrics,
    PyinstrumentAnalysis,
    cProfileAnalysis,
)
from tests.profiler.helpers import events_in, run_steps, wait_until


def napping():
    time.sleep(0.05)


def spinning():
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        sum(range(5000))


def both():
    napping()
    spinning()


def seconds_in(stats, function):
    [found] = [f for f in stats.function_stats_list if f"({function.__name__})" in f.function_name]
    return found.cumulative_time


def phases(run):
    table = cProfileAnalysis(run).list_profile_stats()
    columns = ["start_mode", "start_step", "start_phase", "end_step", "end_phase"]
    return [tuple(row) for row in table[columns].values]


def test_each_phase_of_the_range_gets_a_file_that_pstats_opens(configure, start, run, warned):
    configure(PythonProfilingConfig={"StartStep": 1, "NumSteps": 2})
    profiler = start()
    run_steps(profiler, range(5), spinning)
    assert sys.getprofile() is None
    profiler.close()
    assert phases(run) == [
        ("train", 1, "stepstart", 1, "forwardpassend"),
        ("train", 1, "forwardpassend", 2, "stepstart"),
        ("train", 2, "stepstart", 2, "forwardpassend"),
        ("train", 2, "forwardpassend", 3, "stepstart"),
    ]
    paths = cProfileAnalysis(run).list_profile_stats().stats_path
    has_it = ["spinning" in pstats.Stats(path).get_stats_profile().func_profiles for path in paths]
    assert has_it == [True, False, True, False] and not warned


def test_the_default_timer_takes_total_cpu_and_waiting_time_in_turn(configure, start, run):
    configure(PythonProfilingConfig={"NumSteps": 3, "cProfileTimer": "default"})
    profiler = start()
    run_steps(profiler, range(3), both)
    profiler.close()
    total, cpu, off_cpu = map(cProfileAnalysis(run).fetch_profile_stats_by_step, range(3))
    assert min(seconds_in(total, napping), seconds_in(total, spinning)) >= 0.049
    assert seconds_in(cpu, napping) < 0.01 and seconds_in(cpu, spinning) >= 0.049
    assert seconds_in(off_cpu, napping) >= 0.045
    step_s = events_in(run, "Forward")[2].duration / 1e6
    assert seconds_in(off_cpu, both) <= step_s - 0.049


def test_other_threads_stay_out_of_the_profile(configure, start, run):
    configure(PythonProfilingConfig={"StartStep": 0})
    profiler, other = start(), threading.Timer(0.01, spinning)
    run_steps(profiler, [0], lambda: (other.start(), napping(), other.join()))
    profiler.close()
    stats = cProfileAnalysis(run).fetch_profile_stats_by_step(0)
    assert seconds_in(stats, napping) >= 0.049
    assert not [row for row in stats.function_stats_list if "spinning" in row.function_name]


def test_pyinstrument_leaves_a_tree_a_page_and_a_pstats_file(configure, start, run, warned):
    configure(PythonProfilingConfig={"StartStep": 0, "ProfilerName": "pyinstrument"})
    profiler = start()
    run_steps(profiler, range(2), napping)
    assert sys.getprofile() is None
    profiler.close()
    forward = PyinstrumentAnalysis(run).fetch_profile_stats_by_step(0)[0]
    assert '"napping"' in json.dumps(forward.json_stats)
    with open(forward.html_file_path) as page:
        assert "napping" in page.read()
    stats = pstats.Stats(forward.html_file_path.removesuffix(".html")).stats
    assert "napping" in {name for _, _, name in stats} and not warned


def test_without_pyinstrument_the_warning_says_what_to_do(configure, start, warned, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyinstrument", None)
    configure(PythonProfilingConfig={"NumSteps": 3, "ProfilerName": "pyinstrument"})
    run_steps(start(), range(3))
    [warning] = warned
    assert "pyinstrument is not installed" in warning


@pytest.mark.parametrize("tool", ["cprofile", "pyinstrument"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_the_scripts_own_profiler_goes_on_undisturbed(configure, start, warned, tool, steps_before):
    if steps_before and tool == "cprofile" and sys.version_info >= (3, 12):
        pytest.skip("Python itself refuses a second cProfile")
    configure(PythonProfilingConfig={"NumSteps": 9, "ProfilerName": tool})
    profiler = start()
    run_steps(profiler, range(steps_before))
    with cProfile.Profile() as own:
        run_steps(profiler, range(steps_before, steps_before + 3), napping)
    assert pstats.Stats(own).get_stats_profile().func_profiles["napping"].ncalls == "3"
    assert len(warned) == ("another Python profiler" in "".join(warned)) <= 1
    assert warned or sys.version_info >= (3, 12)


def test_step_ranges_count_training_steps(configure, start, run):
    configure(PythonProfilingConfig={"StartStep": 1, "NumSteps": 2})
    profiler = start()
    order = ["TRAIN 0", "EVAL 0", "EVAL 1", "TRAIN 1", "EVAL 2", "TRAIN 2", "EVAL 3", "TRAIN 3"]
    for step, (mode, number) in enumerate(map(str.split, order)):
        profiler.begin_step(modes[mode], step, int(number))
    profiler.close()
    assert [phase[:2] for phase in phases(run)] == [("train", 1), ("eval", 2), ("train", 2)]


def test_a_job_that_only_predicts_is_profiled_too(configure, start, run):
    configure(PythonProfilingConfig={"StartStep": 1})
    profiler = start()
    run_steps(profiler, range(3), mode=modes.PREDICT)
    profiler.close()
    assert {phase[:2] for phase in phases(run)} == {("predict", 1)}


def test_a_range_that_has_passed_gets_one_warning(configure, start, warned):
    profiler = start()
    run_steps(profiler, range(10))
    configure(PythonProfilingConfig={"StartStep": 5})
    wait_until(lambda: profiler.enabled)
    run_steps(profiler, range(10, 15))
    [warning] = warned
    assert "the job is at step 10" in warning and "Leave out the range's start" in warning


def test_smdebugs_profiles(smdebug_run, capsys):
    run = smdebug_run("pytorch_profiler")
    expected = json.loads((run / "expected.json").read_text())["profile"]["python_profiles"]
    analysis = cProfileAnalysis(run / "framework/pytorch/cprofile")
    table = analysis.list_profile_stats()
    assert list(table.start_step) == [profile["start"][1] for profile in expected]
    assert list(table.end_step) == [float(profile["end"][1]) for profile in expected]
    stats = analysis.fetch_profile_stats_by_step(3, 4)
    assert stats.ps.total_calls == expected[1]["total_calls"] + expected[2]["total_calls"]
    within_s = table.start_time_since_epoch_in_micros[1] / 1e6 + 0.001
    by_time = analysis.fetch_profile_stats_by_time(within_s, within_s)
    assert len(by_time.function_stats_list) == expected[1]["functions"]
    stats.print_top_n_functions(Metrics.TOTAL_TIME, 1)
    assert "parse_legacy_records" in capsys.readouterr().out
    with pytest.raises(SMDebugValueError, match="train 3 on 14032-algo-1"):
        analysis.fetch_profile_stats_by_step(8)
