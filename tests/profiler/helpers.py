import math
import time

from smdebug_lite import modes
from smdebug_lite.core.clock import now_us
from smdebug_lite.profiler import LocalAlgorithmMetricsReader, LocalSystemMetricsReader


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def events_in(folder, phase=None):
    events = LocalAlgorithmMetricsReader(folder).get_events(0, math.inf)
    return [event for event in events if phase in (None, event.event_phase)]


def readings_in(folder, name=None):
    readings = LocalSystemMetricsReader(folder).get_events(0, math.inf)
    return [reading for reading in readings if name in (None, reading.name)]


def step_numbers(events):
    return sorted({int(e.event_args["step_num"]) for e in events if "step_num" in e.event_args})


def detailed_traces(folder):
    return sorted((folder / "framework").rglob("*trace.json.gz"))


def run_steps(profiler, numbers, work=lambda: None, mode=modes.TRAIN):
    """Steps with one forward span each, which lasts as long as `work`."""
    for number in numbers:
        profiler.begin_step(mode, number, number)
        start_us = now_us()
        work()
        profiler.add_span("Forward", "Net", start_us, now_us())
