"""A watched step's time as marks, each of which says that a phase begins.

Marks lie in one flat list, three items each: the phase, a reading of `perf_counter`, and a name for
the timeline. A mark with no name goes on with a phase that something has interrupted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from smdebug_lite.core.clock import unix_us
from smdebug_lite.core.modes import ModeKeys
from smdebug_lite.core.records import StepId
from smdebug_lite.storage.trace_writer import Span, Thread

# In the order of the vitals' columns.
DATA, FORWARD, BACKWARD, OPTIMIZER, INFERENCE, OTHER, RECORDER, COMMUNICATION = range(8)
# A compiled step, which holds the forward pass, the backward pass and the update.
WHOLE_STEP = 8
# Our own work as a model is called. With no loader in sight, the gap before it is a wait for data.
CALL = 9
# The time after an update, and after a backward pass.
GAP, GAP_IN_STEP = 10, 11

STEP_PHASE_PREFIX = "Step:ModeKeys."
STEP_PHASES = {mode: f"{STEP_PHASE_PREFIX}{mode.name}" for mode in ModeKeys}
COMMUNICATION_PHASE = "Communication"
# A backward pass that reduces nothing, as under no_sync, also takes a moment to return.
SHORTEST_WAIT_US = 100

_SPANS = {FORWARD: "Forward", BACKWARD: "Backward", OPTIMIZER: "Optimizer"}
_SPANS[COMMUNICATION] = COMMUNICATION_PHASE

# Which step, when it began, its marks since the end of the step before, and its thread.
TimedStep = tuple[StepId, float, Sequence[Any], Thread]


def spans_of(step: TimedStep) -> list[Span]:
    """Those of its phases, and last its own."""
    at, began, marks, thread = step
    position, times = (at.mode, at.step, at.mode_step), list(map(unix_us, marks[1::3]))
    parts: list[list[Any]] = []
    latest: dict[int, list[Any]] = {}
    for phase, name, start_us, end_us in zip(marks[::3], marks[2::3], times, times[1:]):  # noqa: B905
        if name is not None:
            latest[phase] = [_SPANS[phase], name, start_us, end_us]
            if phase != COMMUNICATION or end_us - start_us >= SHORTEST_WAIT_US:
                parts.append(latest[phase])
        elif phase in latest:
            latest[phase][3] = end_us
    own, began_us = STEP_PHASES[at.mode], unix_us(began)
    parts.append([own, own, began_us, max([began_us, *times[-1:]])])
    return [(phase, name, start, end, thread, position, None) for phase, name, start, end in parts]
