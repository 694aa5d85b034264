import gc
import gzip
import json
import math
import threading
from collections import Counter
from datetime import datetime, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smdebug_lite import modes
from smdebug_lite.exceptions import NoMoreProfilerData, SMDebugValueError
from smdebug_lite.profiler import (
    LocalAlgorithmMetricsReader,
    LocalSystemMetricsReader,
    ProfilerSystemEvents,
    SMProfilerEvents,
    TensorboardProfilerEvents,
)
from smdebug_lite.profiler.merge_timelines import MergedTimeline, MergeUnit
from smdebug_lite.profiler.profiler_data_to_pandas import PandasFrame
from smdebug_lite.profiler.readers import TimeUnits
from smdebug_lite.storage import layout
from smdebug_lite.storage.system_file import Metric, SystemWriter
from smdebug_lite.storage.trace_writer import TimelineWriter
from smdebug_lite.trials import create_trial
from tests.profiler.helpers import detailed_traces, events_in, readings_in, step_numbers

T0 = 1_700_000_000_000_000  # 2023-11-14 22:13:20 UTC
SECOND = 1_000_000
STEP = "Step:ModeKeys.TRAIN"
MEMORY, CORE = Metric("memory", "MemoryUsedPercent"), Metric("cpu", "cpu0", "CPUUtilization")


def span(phase, start_us, end_us, step=None):
    position = None if step is None else (modes.TRAIN, step, step)
    return phase, phase, T0 + start_us, T0 + end_us, (1, "main"), position, None


@pytest.fixture
def written(run):
    """200 steps, one a second, each 0.5 s long; and a sample each second, whose value is that."""
    timeline, system = TimelineWriter(run, "7-algo-1", T0), SystemWriter(run, "algo-1")
    steps = [span(STEP, n * SECOND, n * SECOND + SECOND // 2, n) for n in range(200)]
    timeline.write(steps, max_bytes=5000)
    timeline.finish()
    system.write((T0 + n * SECOND, [(MEMORY, n), (CORE, 50)]) for n in range(200))
    system.close()
    return run


@pytest.mark.parametrize("name", ["pytorch_profiler", "keras_profiler"])
def test_smdebugs_runs_read_as_smdebug_read_them(smdebug_run, name):
    run = smdebug_run(name)
    expected = json.loads((run / "expected.json").read_text())["profile"]
    reader = LocalAlgorithmMetricsReader(run)
    events = reader.get_events(0, 4e15)
    for field in ("file_type", "node_id", "event_phase", "event_name"):
        assert Counter(getattr(event, field) for event in events) == expected[f"by_{field}"]
    assert sum(event.duration for event in events) == pytest.approx(expected["total_duration"])
    assert reader.get_timestamp_of_latest_available_file() == expected["latest_file_timestamp"]
    steps = [event for event in events if event.event_name.startswith("Step:")]
    assert [(e.event_name, e.event_args["step_num"], e.start_time, e.duration) for e in steps] == [
        tuple(step.values()) for step in expected["step_events"]
    ]


def test_smdebugs_detailed_trace_is_dated_by_its_metadata_file(smdebug_run):
    [path] = detailed_traces(smdebug_run("keras_profiler"))
    _, start_us, end_us = next(path.parents[3].glob("*.metadata")).stem.split("_")
    parser = TensorboardProfilerEvents()
    parser.read_events_from_file(path)
    assert int(start_us) <= parser.get_events_start_time_sorted()[0].start_time
    assert parser.get_events_end_time_sorted()[-1].end_time <= int(end_us)
    assert parser.get_process_info(501).name == "/host:CPU"
    assert parser.get_processes()[501].get_thread_info(1282240147).thread_name == "python"


@pytest.mark.parametrize("unit, per_second", [*zip(TimeUnits, (1, 1e3, 1e6, 1e9), strict=True)])
def test_a_range_includes_its_ends_in_every_unit(written, unit, per_second):
    start, end = ((T0 / SECOND + seconds) * per_second for seconds in (58.5, 62))
    steps = LocalAlgorithmMetricsReader(written).get_events(start, end, unit)
    assert step_numbers(steps) == [58, 59, 60, 61, 62]
    readings = LocalSystemMetricsReader(written).get_events(start, end, unit, event_type="memory")
    assert [reading.value for reading in readings] == [59, 60, 61, 62]


def test_a_range_loads_no_other_file(written, warned):
    timelines = sorted(written.glob("framework/pevents/*/*"))
    samples = sorted(written.glob("system/incremental/*/*"))
    for path in (timelines[0], timelines[-1], samples[0], samples[-1]):
        path.write_text("spoilt\n" + path.read_text())
    system, framework = PandasFrame(written).get_profiler_data_by_step(100, 101)
    assert list(framework.step) == [100, 101] and list(system.value) == [100, 50, 101, 50]
    assert not warned
    assert events_in(written) and readings_in(written) and len(warned) == 4


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), max_size=25), st.data())
def test_a_query_finds_all_that_overlaps_however_long_or_late(tmp_path_factory, times, data):
    run = tmp_path_factory.mktemp("run")
    spans = [span("User", start * SECOND, (start + length) * SECOND) for start, length in times]
    timeline = TimelineWriter(run, "1-host", T0)
    timeline.write(spans, max_bytes=700)
    if data.draw(st.booleans()):
        timeline.finish()
    low, high = sorted(T0 + data.draw(st.integers(0, 2000)) * SECOND for _ in range(2))
    found = LocalAlgorithmMetricsReader(run).get_events(low, high)
    timeline.finish()
    assert sorted((event.start_time, event.end_time) for event in found) == sorted(
        s[2:4] for s in spans if s[2] <= high and s[3] >= low
    )


def test_a_file_cut_off_anywhere_gives_its_whole_lines(run):
    timeline, system = TimelineWriter(run, "1-host", T0), SystemWriter(run, "algo-1")
    timeline.write([span("User", n, n + 1) for n in range(3)], max_bytes=9999)
    timeline.finish()
    system.write([(T0, [(MEMORY, 1), (CORE, 2)])])
    system.close()
    for pattern, read, ending in [
        ("*timeline.json", events_in, b'"ph":"X"'),
        ("*.algo-1.json", readings_in, b"Timestamp"),
    ]:
        [path] = run.rglob(pattern)
        whole = path.read_bytes()
        ends = [whole.index(b"\n", i) for i in range(len(whole)) if whole.startswith(ending, i)]
        ends = [whole.rindex(b"}", 0, end) + 1 for end in ends]
        for size in range(len(whole)):
            path.write_bytes(whole[:size])
            assert len(read(run)) == sum(end <= size for end in ends)


def test_a_cut_off_detailed_trace_gives_its_first_events(smdebug_run):
    [path] = detailed_traces(smdebug_run("keras_profiler"))
    whole, half = TensorboardProfilerEvents(), TensorboardProfilerEvents()
    whole.read_events_from_file(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    half.read_events_from_file(path)
    count = len(half.get_all_events())
    assert 100 < count < 879 and half.get_all_events() == whole.get_all_events()[:count]


def test_begin_and_end_events_pair_up(tmp_path):
    marks = [("B", "outer", 1), ("B", "inner", 2), ("E", "", 4), ("i", "instant", 5), ("E", "", 9)]
    events = [{"ph": ph, "name": name, "ts": ts, "pid": 3} for ph, name, ts in marks]
    trace = {"baseTimeNanoseconds": T0 * 1000, "traceEvents": events}
    (tmp_path / "own.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode()))
    parser = SMProfilerEvents()
    parser.read_events_from_file(tmp_path / "own.json.gz")
    moment = datetime(2023, 11, 14, 22, 13, 20, 6, timezone.utc)
    assert [(e.event_name, e.duration) for e in parser.get_all_events()] == [
        ("inner", 2),
        ("outer", 8),
    ]
    assert [e.event_name for e in parser.get_events_within_range(moment, moment)] == ["outer"]


def test_one_system_file(written):
    parser = ProfilerSystemEvents()
    parser.read_events_from_file(sorted(written.rglob("*.algo-1.json"))[1])
    assert len(parser.get_all_events()) == 120
    [reading] = parser.get_events_within_time_range(0, T0 + 60 * SECOND, event_type="memory")
    assert (reading.value, reading.node_id, reading.timestamp) == (60, "algo-1", 1_700_000_060)


def test_the_cache_follows_a_growing_file(run):
    timeline = TimelineWriter(run, "1-host", T0)
    run.mkdir()
    reader = LocalAlgorithmMetricsReader(run, use_in_memory_cache=True)
    for count in range(1, 4):
        timeline.write([span("User", 0, count)], max_bytes=9999)
        assert len(reader.get_events(0, math.inf)) == count
    timeline.finish()


def test_tables_have_smdebugs_columns(written):
    frame = PandasFrame(written)
    assert frame.get_all_system_metrics(["MemoryUsedPercent"]).iloc[3].to_dict() == {
        "timestamp": "2023-11-14T22:13:23:000000",
        "timestamp_us": 3 * SECOND,
        "value": 3,
        "system_metric": "MemoryUsedPercent",
        "dimension": "",
        "nodeID": "algo-1",
        "type": "memory",
    }
    assert frame.get_all_framework_metrics().drop(columns="pid").iloc[3].to_dict() == {
        "start_time": "2023-11-14T22:13:23:000000",
        "end_time": "2023-11-14T22:13:23:500000",
        "start_time_us": 3_000_000,
        "end_time_us": 3_500_000,
        "tid": 1,
        "framework_metric": STEP,
        "step": 3,
        "bytes": -1,
        "process": STEP,
        "nodeID": "algo-1-7",
    }
    assert [table.shape for table in frame.get_profiler_data_by_time(0, 1)] == [(0, 7), (0, 11)]


def test_a_merged_timeline_has_each_reading_over_the_time_that_it_describes(written):
    path = MergedTimeline(written).merge_timeline(10, 13, MergeUnit.STEP)
    with open(path) as file:
        events = json.load(file)
    memory = [(e["ts"], e["args"]["value"]) for e in events if e["name"] == "MemoryUsedPercent"]
    assert memory == [(0, 11), (SECOND, 12), (2 * SECOND, 13), (2.5 * SECOND, 13)]
    parser = SMProfilerEvents()
    parser.read_events_from_file(path)
    assert [e.start_time - T0 for e in parser.get_all_events()] == [10e6, 11e6, 12e6]
    assert len(list(written.glob("tensorboard/plugins/profile/*steps_10-12/*.xplane.pb"))) == 1


def test_merging_again_after_a_garbage_collection_gives_tensorboard_a_new_file(written):
    for _ in range(2):
        MergedTimeline(written).merge_timeline(10, 13, MergeUnit.STEP)
        gc.collect()  # With protobuf 4.22, this frees message classes that nobody holds.
    first, second = written.rglob("*.xplane.pb")
    assert first.read_bytes() == second.read_bytes()


def test_merged_operators_stay_nested_or_perfetto_would_drop_them(written):
    path = layout.claim_detailed_path(written, "pytorch", "7-algo-1", 0, T0, T0 + 99)
    times = [(1.1, 9.0), (1.2, 8.85)]  # A float holds a Unix time to a quarter of a microsecond.
    with layout.publishing(path) as growing:
        growing.write_text(json.dumps([{"ph": "X", "ts": ts, "dur": dur} for ts, dur in times]))
    with open(MergedTimeline(written).merge_timeline(T0, T0 + 99)) as file:
        outer, inner = (event for event in json.load(file) if event["name"] == "")
    assert outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_smdebugs_run_merges_onto_one_clock(smdebug_run, tmp_path):
    run = smdebug_run("keras_profiler")
    parser = SMProfilerEvents()
    parser.read_events_from_file(
        MergedTimeline(run, output_directory=tmp_path / "out").merge_timeline(2, 3, MergeUnit.STEP)
    )
    [step] = [event for event in parser.get_all_events() if event.event_phase == STEP]
    [call] = [event for event in parser.get_all_events() if event.event_name == "train_function"]
    assert step.start_time <= call.start_time and call.end_time <= step.end_time


def test_wrong_requests_say_what_to_do(written):
    with pytest.raises(FileNotFoundError, match="LocalPath"):
        LocalSystemMetricsReader(written / "typo")
    with pytest.raises(SMDebugValueError, match="no EVAL step from 1"):
        MergedTimeline(written).merge_timeline(1, 3, MergeUnit.STEP, mode=modes.EVAL)
    with pytest.raises(SMDebugValueError, match=r"pass unit=MergeUnit\.STEP"):
        MergedTimeline(written).merge_timeline(1, 3)


def test_a_profiler_trial_waits_for_data_until_the_job_ends(written):
    trial = create_trial(written, profiler=True)
    assert (trial.first_timestamp, trial.get_latest_timestamp()) == (T0, T0 + 180 * SECOND)
    assert (
        len(trial.get_system_metrics(T0, T0)) == 2 and len(trial.get_framework_metrics(T0, T0)) == 1
    )
    trial.wait_for_data(T0 + 190 * SECOND, T0)
    assert not trial.job_finished()
    ending = threading.Timer(0.2, layout.mark_ended, [written, True])
    ending.start()
    trial.wait_for_data(T0 + 999 * SECOND, T0 + 190 * SECOND)
    assert trial.job_finished()
    ending.join()
    with pytest.raises(NoMoreProfilerData):
        trial.wait_for_data(T0 + 999 * SECOND, T0 + 200 * SECOND)
