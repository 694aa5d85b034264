import json
import os
import shutil
import signal
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from smdebug_lite import modes
from smdebug_lite.core import threads
from smdebug_lite.core.clock import now_us
from smdebug_lite.profiler import SMProfilerEvents, inbox, writer
from smdebug_lite.profiler.curves import Curves
from smdebug_lite.storage.trace_writer import TimelineWriter
from tests.profiler.helpers import events_in, readings_in, run_steps, step_numbers, wait_until
from tests.scripts import run_script

STEP = "Step:ModeKeys.TRAIN"
PROLOGUE = """
import os, time
from smdebug_lite import modes
from smdebug_lite.core.faults import Faults
from smdebug_lite.profiler.session import Profiler
faults = Faults()
profiler = Profiler("run", faults)
"""


def timeline_files(run):
    return sorted(run.glob("framework/pevents/*/*_pythontimeline.json"))


def scalars(folder):
    accumulator = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    tags = accumulator.Tags()["scalars"]
    return {tag: {point.step: point.value for point in accumulator.Scalars(tag)} for tag in tags}


def test_with_no_config_there_is_no_thread_and_no_file(start, run):
    before = set(threads.running())
    profiler = start()
    run_steps(profiler, range(3))
    with profiler.span("augment"):
        assert set(threads.running()) <= before
    profiler.close()
    assert not profiler.enabled and not run.exists()


def test_a_step_ends_with_its_last_phase_or_when_it_is_ended(configure, start, run, warned):
    configure()
    profiler = start()
    profiler.begin_step(modes.TRAIN, 0, 0)
    forward_end_us = now_us() + 10
    profiler.add_span("Forward", "Net", forward_end_us - 5, forward_end_us)
    with profiler.span("logging"):
        time.sleep(0.01)
    profiler.begin_step(modes.EVAL, 1, 0)
    time.sleep(0.01)
    before_us = now_us()
    profiler.end_step()
    after_us = now_us()
    profiler.close()
    [train], [evaluation] = events_in(run, STEP), events_in(run, "Step:ModeKeys.EVAL")
    assert train.end_time == forward_end_us
    assert before_us <= evaluation.end_time <= after_us
    assert evaluation.event_args == {
        "pid": os.getpid(),
        "step_num": "0",
        "mode": "EVAL",
        "global_step": 1,
    }
    assert (run / "framework/training_job_end.ts").exists() and not warned


def test_user_spans_keep_their_text_and_their_thread(configure, start, run):
    configure()
    profiler = start()
    names = ['quote " and \\', "línea\n二", "\udc80", "{}"]

    def work(name):
        with pytest.raises(KeyError), profiler.span(name):
            raise KeyError

    threads = [threading.Thread(target=work, args=[name], name=f"for {name}") for name in names]
    for thread in threads:
        thread.start()
        thread.join()
    profiler.close()
    spans = events_in(run, "User")
    assert [span.event_name for span in spans] == names
    assert [span.tid for span in spans] == [thread.native_id for thread in threads]
    assert spans[1].process_info.get_thread_info(spans[1].tid).thread_name == threads[1].name


def test_files_rotate_by_size_and_each_opens_alone(configure, start, run):
    configure(RotateMaxFileSizeInBytes="3000")
    profiler = start()
    run_steps(profiler, range(100))
    profiler.close()
    steps = []
    for path in timeline_files(run):
        assert len(json.loads(path.read_text())) > 3 and path.stat().st_size < 3600
        parser = SMProfilerEvents()
        parser.read_events_from_file(path)
        events = parser.get_all_events()
        assert abs(int(path.name.split("_")[0]) - max(event.end_time for event in events)) <= 1
        steps += [int(e.event_args["step_num"]) for e in events if e.event_phase == STEP]
    assert steps == list(range(100))
    assert not list(run.rglob("*.tmp"))


def test_an_old_file_is_finished_even_if_no_more_spans_come(configure, start, run):
    configure(RotateFileCloseIntervalInSeconds=0.1)
    run_steps(start(), range(2))
    wait_until(lambda: timeline_files(run))
    assert step_numbers(events_in(run, "Forward")) == [0, 1]


def test_a_running_job_is_switched_on_moved_and_off(configure, start, run, tmp_path):
    profiler = start()
    run_steps(profiler, [0, 1])
    configure({"ProfilingIntervalInMilliseconds": 100})
    wait_until(lambda: profiler.enabled)
    run_steps(profiler, [2, 3])
    profiler.end_step()
    wait_until(lambda: run.exists() and readings_in(run) and len(events_in(run, STEP)) == 2)
    configure(LocalPath=str(tmp_path / "other"))
    wait_until(lambda: profiler.output_dir == str(tmp_path / "other"))
    run_steps(profiler, [4])
    configure({"DisableProfiler": True})
    wait_until(lambda: not profiler.enabled)
    run_steps(profiler, [5, 6])
    profiler.close()
    assert step_numbers(events_in(run, STEP)) == [2, 3]
    assert step_numbers(events_in(tmp_path / "other", STEP)) == [4]


def test_ranks_and_attempts_share_a_folder(configure, start, run):
    configure()
    for attempt in range(2):
        ranks = [start(rank=rank) for rank in range(2)]
        assert not (run / "system/training_job_end.ts").exists()
        for profiler in ranks:
            run_steps(profiler, [attempt], lambda: time.sleep(0.2))
        for profiler in ranks:
            profiler.close()
    steps = [(e.node_id[0], e.event_args["step_num"]) for e in events_in(run, STEP)]
    assert steps == [("0", "0"), ("1", "0"), ("0", "1"), ("1", "1")]
    assert {reading.node_id for reading in readings_in(run)} == {"algo-1"}
    assert not (run / "system/ranks").exists()


def test_a_failing_disk_is_given_up_and_tried_again_after_an_edit(
    configure, start, run, faults, warned, monkeypatch
):
    monkeypatch.setattr(writer, "WAKE_EVERY_S", 0.02)
    run.write_text("in the way")
    configure(FileOpenFailThreshold=2)
    profiler = start()
    wait_until(lambda: run_steps(profiler, [0]) or any("in a row" in w for w in warned))
    assert sum("stops writing" in w and "after 3 failures" in w for w in warned) == 1
    assert faults.counts["spans not written"] and len(warned) <= 3
    run.unlink()
    configure(FileOpenFailThreshold=3)
    wait_until(lambda: run_steps(profiler, [1]) or (run.exists() and events_in(run)))


def test_a_stuck_disk_costs_spans_and_holds_up_nothing(configure, start, run, faults, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(TimelineWriter, "write", lambda *_: entered.set() or released.wait())
    monkeypatch.setattr(writer, "PATIENCE_S", 0.2)
    configure()
    profiler = start()
    entered.wait()
    for _ in range(inbox.MAX_SPANS + 7):
        profiler.add_span("Forward", "Net", 1, 2)
    profiler.close()
    assert faults.counts == {"spans dropped": 7, "profiler files not finished": 1}
    released.set()
    wait_until(lambda: all(t.name != "profiler" for t in threads.running()))


def test_a_forked_child_writes_nothing(configure, tmp_path, run):
    configure(PythonProfilingConfig={"NumSteps": 5})
    source = """
import sys
profiler.begin_step(modes.TRAIN, 0, 0)
if os.fork() == 0:
    assert not profiler.enabled and sys.getprofile() is None
    profiler.begin_step(modes.TRAIN, 77, 77)
    profiler.close()
    sys.exit(0)
assert os.wait()[1] == 0
assert not os.path.exists("run/framework/training_job_end.ts")
profiler.close()
"""
    run_script(tmp_path, PROLOGUE + source)
    assert [event.event_args["step_num"] for event in events_in(run, STEP)] == ["0"]
    assert len(list(run.rglob("python_stats"))) == 1


def test_a_killed_jobs_spans_can_be_read(configure, tmp_path, run):
    configure()
    source = """
import glob
for step in range(4):
    profiler.begin_step(modes.TRAIN, step, step)
while not any(os.path.getsize(path) for path in glob.glob("run/framework/*.tmp")):
    time.sleep(0.05)
os.kill(os.getpid(), 9)
"""
    run_script(tmp_path, PROLOGUE + source, status=-signal.SIGKILL)
    assert step_numbers(events_in(run)) == [0, 1, 2]


def test_memory_stays_flat_over_a_million_spans(configure, tmp_path, run):
    configure()
    source = """
import psutil
sizes = []
for tenth in range(10):
    for number in range(100_000):
        with profiler.span(f"item {tenth} {number}"):
            pass
    sizes.append(psutil.Process().memory_info().rss)
profiler.close()
print(max(sizes) - sizes[0], faults.counts["spans dropped"])
"""
    growth, dropped = map(int, run_script(tmp_path, PROLOGUE + source)[0].split())
    assert growth < 60e6  # Kept, they would take 250 MB.
    written = sum(path.read_bytes().count(b'"ph":"X"') for path in timeline_files(run))
    assert written + dropped == 1_000_000
    shutil.rmtree(run)


def test_tensorboard_gets_phase_times_and_system_load(configure, start, run):
    configure()
    profiler = start(tensorboard_dir=str(run / "tensorboard"))
    for step in range(3):
        profiler.begin_step(modes.TRAIN, step, step)
        profiler.add_span("Backward", "Net", 1000, 1500)
        end_us = now_us()
        profiler.add_span("Backward", "Net", end_us - 1000 * step, end_us)
        time.sleep(0.1)
    profiler.close()
    curves = scalars(run / "tensorboard/profiler")
    assert curves["train_time_ms/Backward"] == {0: 0.5, 1: 1.5, 2: 2.5}
    assert list(curves["train_time_ms/BetweenSteps"]) == [1, 2]
    assert min(curves["train_time_ms/BetweenSteps"].values()) >= 100
    last_reading = readings_in(run, "MemoryUsedPercent")[-1].value
    assert curves["system/MemoryUsedPercent"][2] == pytest.approx(last_reading, abs=0.01)


def test_long_curves_are_thinned_to_means(tmp_path):
    curves = Curves(str(tmp_path))
    steps = range(20_000)
    curves.add_spans(
        ("Forward", "", 0, 1000 * n, (0, ""), (modes.TRAIN, n, n), None) for n in steps
    )
    curves.close()
    points = scalars(tmp_path)["train_time_ms/Forward"]
    assert len(points) < 900 and list(points)[:200] == list(range(200)) and 19_999 in points
    for previous, step in zip([-1, *points], points, strict=False):
        assert points[step] == (previous + 1 + step) / 2
