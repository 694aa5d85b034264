"""Keeping less of the timeline and of the samples as a job grows, where no config asked for them.

Each doubling of the job's length adds about as many bytes as the one before. Which steps are kept
goes by their numbers alone, so that all ranks keep the same ones.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from smdebug_lite.profiler.inbox import STEP_PHASE_PREFIX
from smdebug_lite.storage.system_file import Metric, Sample
from smdebug_lite.storage.trace_writer import Span, Step

WHOLE_STEPS = 1024
WHOLE_SAMPLES = 600
# The argument of a step's span that says how many steps it represents, where that is not 1.
STANDS_FOR = "stands_for"

_IN_A_ROW = 8
_AT_EACH_END = 32
_OUTLIER_FACTOR, _OUTLIER_US = 3, 5_000
_OUTLIERS_BETWEEN_RUNS = 4
# A step with more spans than this, as when the script goes on after its last, is not held back.
_MAX_HELD_SPANS = 5_000
_JUMP_POINTS = 40
_SHARES = ("TotalCPUUtilization", "TotalI/OWaitPercentage", "MemoryUsedPercent", "GPUUtilization")


def _stride(count: int, whole: int) -> int:
    """1 for the first `whole`, and then twice as much with each doubling."""
    return 1 << (count // whole).bit_length()


@dataclass(slots=True)
class _Pace:
    """One mode's steps: how long they take, from the end of the step before."""

    seen: int = 0
    usual_us: float = 0
    outliers: int = 0
    longest_us: float = 0

    def is_outlier(self, took_us: float) -> bool:
        limit_us = _OUTLIER_FACTOR * self.usual_us + _OUTLIER_US
        self.seen += 1
        among = self.seen if self.seen < _AT_EACH_END else _AT_EACH_END
        if took_us <= limit_us:
            self.usual_us += (took_us - self.usual_us) / among
            return False
        self.usual_us += (limit_us - self.usual_us) / among
        if self.outliers >= _OUTLIERS_BETWEEN_RUNS and took_us < 2 * self.longest_us:
            return False
        self.outliers, self.longest_us = self.outliers + 1, max(self.longest_us, took_us)
        return True


class SpanThinner:
    """A step's spans are held until its own span comes, which is the last and shows its length."""

    def __init__(self) -> None:
        self._open: dict[Step, list[Span]] = {}
        # The latest steps, each with its spans if it was left out and may yet be wanted.
        self._latest: dict[Step, list[Span] | None] = {}
        self._order: deque[Step] = deque()
        self._paces: defaultdict[str, _Pace] = defaultdict(_Pace)
        self._end_us = 0

    def thin(self, spans: Iterable[Span]) -> list[Span]:
        """The spans to write now."""
        kept: list[Span] = []
        for span in spans:
            step = span[5]
            if step is None:
                kept.append(span)
            elif step in self._latest:  # From another thread, which outlasted the step.
                (self._latest[step] or kept).append(span)
            elif span[0].startswith(STEP_PHASE_PREFIX):
                self._decide(step, span, kept)
            elif step[2] < WHOLE_STEPS or (self._order and step[1] < self._order[0][1]):
                kept.append(span)  # An early one, or one that outlasted many steps.
            else:
                held = self._open.setdefault(step, [])
                held.append(span)
                if len(held) >= _MAX_HELD_SPANS:
                    kept += self._open.pop(step)
        return kept

    def rest(self) -> list[Span]:
        """What is held back: the last steps, and one that has not ended."""
        held = [*self._latest.values(), *self._open.values()]
        self._latest, self._open, self._order = {}, {}, deque()
        return [span for spans in held for span in spans or ()]

    def _decide(self, step: Step, span: Span, kept: list[Span]) -> None:
        number, pace = step[2], self._paces[span[0]]
        took_us, self._end_us = span[3] - (self._end_us or span[2]), span[3]
        stride, outlier = _stride(number, WHOLE_STEPS), pace.is_outlier(took_us)
        if regular := not number // _IN_A_ROW % stride:
            pace.outliers, pace.longest_us = 0, 0
        spans = self._open.pop(step, [])
        spans.append(span if stride == 1 else (*span[:6], {STANDS_FOR: stride * regular}))
        if self._open:  # Those of earlier steps were cancelled.
            self._open = {other: held for other, held in self._open.items() if other[1] >= step[1]}
        if outlier and self._order:  # A wait for data shows as the gap after the step before.
            kept += self._latest[self._order[-1]] or ()
            self._latest[self._order[-1]] = None
        keep = regular or outlier or pace.seen <= _AT_EACH_END
        kept += spans if keep else ()
        self._latest[step] = None if keep else spans
        self._order.append(step)
        if len(self._order) > _AT_EACH_END:
            del self._latest[self._order.popleft()]


class SampleThinner:
    """Gives means over ever more samples. Like a sample, a mean covers the time since the last."""

    def __init__(self) -> None:
        self._seen = self._count = self._time_us = self._next_jump = 0
        self._sums: dict[Metric, list[float]] = {}  # The total, and how many readings it has.
        self._levels: dict[Metric, float] = {}

    def thin(self, samples: Iterable[Sample]) -> list[Sample]:
        """The samples to write now. One that jumps is given as it is, once in each mean's time."""
        kept: list[Sample] = []
        for sample in samples:
            width = _stride(self._seen, WHOLE_SAMPLES)
            self._seen += 1
            if self._jumps(sample) and self._seen >= self._next_jump:
                self._next_jump = self._seen + width
                kept += [*self.rest(), sample]
                continue
            self._count, self._time_us = self._count + 1, sample[0]
            for metric, value in sample[1]:
                sums = self._sums.setdefault(metric, [0, 0])
                sums[0] += value
                sums[1] += 1
            if self._count >= width:
                kept += self.rest()
        return kept

    def rest(self) -> list[Sample]:
        """The mean of what is held back, if anything is."""
        readings = [(metric, total / count) for metric, (total, count) in self._sums.items()]
        held, self._count, self._sums = self._count, 0, {}
        if held:
            self._levels = {m: v for m, v in readings if m.name in _SHARES or m[2] in _SHARES}
        return [(self._time_us, readings)] if held else []

    def _jumps(self, sample: Sample) -> bool:
        return any(abs(v - self._levels.get(metric, v)) >= _JUMP_POINTS for metric, v in sample[1])
