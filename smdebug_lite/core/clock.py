"""Unix time that never jumps: a monotonic clock, anchored to the wall clock once."""

import time

# Add to a time.perf_counter_ns() reading to get nanoseconds since the Unix epoch.
EPOCH_OFFSET_NS = time.time_ns() - time.perf_counter_ns()


def now_us() -> int:
    """Microseconds since the Unix epoch."""
    return (time.perf_counter_ns() + EPOCH_OFFSET_NS) // 1000


def unix_us(reading: float) -> int:
    """A reading of `time.perf_counter`, in microseconds since the Unix epoch."""
    return (round(reading * 1e9) + EPOCH_OFFSET_NS) // 1000
