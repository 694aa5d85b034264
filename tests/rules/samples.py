"""A profiler's output with made-up readings of two GPUs."""

from smdebug_lite import modes
from smdebug_lite.storage import layout
from smdebug_lite.storage.system_file import Metric, SystemWriter
from smdebug_lite.storage.trace_writer import TimelineWriter

START_US = 1_700_000_000_000_000
HEALTHY = {"cpu": 40, "io": 1, "gpu0": 95, "gpu1": 88, "memory": 80}


def sampled(run, count=1700, fault=None, since=0, after_each=lambda n: None):
    """Sample n is taken at n / 2 s. Step k lasts from k s to k + 0.9 s."""
    system, timeline = SystemWriter(run, "algo-1"), TimelineWriter(run, "0-host", START_US)
    for n in range(count):
        now, time_us = HEALTHY | (fault(n) if fault and n >= since else {}), START_US + n * 500_000
        readings = [(Metric("gpu", g, "GPUUtilization"), now[g]) for g in ("gpu0", "gpu1")]
        readings += [
            (Metric("gpu", g, "GPUMemoryUtilization"), now["memory"]) for g in ("gpu0", "gpu1")
        ]
        for core in ("cpu0", "cpu1"):
            readings += [(Metric("cpu", core, "CPUUtilization"), now["cpu"])]
            readings += [(Metric("cpu", core, "I/OWaitPercentage"), now["io"])]
        system.write([(time_us, readings)])
        if n % 2:
            phase, step = "Step:ModeKeys.TRAIN", (modes.TRAIN, n // 2, n // 2)
            span = phase, phase, time_us - 500_000, time_us + 400_000, (1, "main"), step, None
            timeline.write([span], 20_000)
        after_each(n)
    system.close()
    timeline.finish()
    layout.mark_ended(run, True)
    return run
